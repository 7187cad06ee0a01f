//! From a message's body to checked jobs. [`super::table`] reads each field, and this file holds the
//! rules between fields.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use serde_json::value::RawValue;

use super::field::{Field, Level, Parsed};
use super::files;
use super::output_path::suits_many_tasks;
use super::table::{self, fields_of};
use super::template::Template;
use super::types::{Demand, JobSpec, Member, Program, Reply, Submission, TaskSpec, Tasks};
use crate::fields::{self, Fields};
use crate::{Refusal, limits};

const CODE: &str = "invalid_job";
/// Editors add this field, and it is ignored.
pub(super) const SCHEMA_FIELD: &str = "$schema";

static JOB_NAMES: LazyLock<Vec<&str>> =
    LazyLock::new(|| fields_of(Level::Job).map(|field| field.name).chain([SCHEMA_FIELD]).collect());
static MEMBER_NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| fields_of(Level::Member).map(|field| field.name).collect());

/// Reads one job or a list of jobs.
pub fn parse(body: &[u8]) -> Result<Submission, Refusal> {
    fields::document(body, CODE, |raw| {
        if !raw.get().starts_with('[') {
            return Ok(Submission { jobs: vec![job(raw)?], is_list: false });
        }
        let list = fields::items(raw).map_err(|cause| Refusal::new(CODE, format!("the message {cause}")))?;
        if list.is_empty() || list.len() > limits::JOBS_IN_LIST {
            let message = format!("the list has {} jobs, and must have 1 to {}", list.len(), limits::JOBS_IN_LIST);
            return Err(Refusal::new(CODE, message));
        }
        let jobs = list.into_iter().enumerate().map(|(at, raw)| job(raw).map_err(|refusal| refusal.in_list(Some(at))));
        let mut jobs = jobs.collect::<Result<Vec<_>, _>>()?;
        files::prefer_names(&mut jobs);
        Ok(Submission { jobs, is_list: true })
    })
}

fn job(raw: &RawValue) -> Result<(JobSpec, Reply), Refusal> {
    let fields = object(raw, String::new(), &JOB_NAMES)?;
    let Parsed { task, input, mut job, reply, members, .. } =
        read(&fields, fields_of(Level::Job), TaskSpec::default())?;
    if members.is_some() || job.task_count() > 1 {
        check_output_paths(&fields, &task)?;
    }
    match members {
        Some(_) if task.is_served => check_program(&fields, &task, true)?,
        Some(members) => job.tasks = Tasks::Gang(gang(&fields, &members, &task)?),
        None => check_program(&fields, &task, job.is_gang())?,
    }
    check_limits(&fields, &job, &task)?;
    job.input = input;
    *Arc::make_mut(&mut job.task) = task;
    files::check(&fields, &job)?;
    super::streams::check(&fields, &job)?;
    if job.task.expand && job.members().is_empty() {
        check_values(&fields, &job)?;
    }
    Ok((job, reply))
}

fn gang(fields: &Fields, unread: &[Box<RawValue>], of_job: &TaskSpec) -> Result<Vec<Member>, Refusal> {
    let mut members = Vec::new();
    let (mut names, mut size, mut resources) = (HashSet::new(), 0, 0);
    for (at, raw) in unread.iter().enumerate() {
        let own = object(raw, format!("gang[{at}]."), &MEMBER_NAMES)?;
        let Parsed { task, input, member, .. } = read(&own, fields_of(Level::Member), of_job.clone())?;
        let (name, replicas) = (own.required("name", member.name)?, member.replicas.unwrap_or(1));
        if !names.insert(name.clone()) {
            return Err(own.refuse("name", &format!("is {name:?}, like an earlier member's")));
        }
        check_program(&own, &task, true)?;
        if replicas > 1 {
            check_output_paths(&own, &task)?;
        }
        size += replicas;
        if size > limits::GANG_TASKS {
            return Err(fields.refuse("gang", &format!("has more than {} tasks", limits::GANG_TASKS)));
        }
        resources += task.demand.resources.iter().count();
        if resources > limits::GANG_RESOURCES {
            let cause = format!("has members that name more than {} resources in all", limits::GANG_RESOURCES);
            return Err(fields.refuse("gang", &cause));
        }
        members.push(Member { name, replicas: replicas as u32, service: member.service, task: Arc::new(task), input });
    }
    if members.iter().all(|member| member.service) {
        return Err(fields.refuse("gang", "needs at least one member that is not a service"));
    }
    Ok(members)
}

fn object<'a>(raw: &'a RawValue, prefix: String, names: &[&'static str]) -> Result<Fields<'a>, Refusal> {
    let fields = Fields::new(raw, CODE, prefix)?.never_quoting(table::is_private);
    fields.only(&[names])?;
    Ok(fields)
}

/// Reads those of the `declared` fields that are given, on top of an `inherited` task.
fn read<'a>(
    fields: &Fields,
    declared: impl Iterator<Item = &'a Field>,
    inherited: TaskSpec,
) -> Result<Parsed, Refusal> {
    let mut parsed = Parsed { task: inherited, ..Parsed::default() };
    for field in declared.filter(|field| fields.raw(field.name).is_some()) {
        for other in field.excludes {
            fields.one_of(&[other, field.name])?;
        }
        (field.read)(fields, &mut parsed)?;
        parsed.task.needs.extend(field.capability.clone());
    }
    settle_cards(fields, &mut parsed.task.demand)?;
    Ok(parsed)
}

/// `gpu_memory` and `gpu_model` imply a card, and a member with `gpus: 0` inherits neither.
fn settle_cards(fields: &Fields, demand: &mut Demand) -> Result<(), Refusal> {
    let is_given = |name: &str| fields.raw(name).is_some();
    if demand.gpus > 0 {
        return Ok(());
    }
    if !is_given("gpu_memory") && !is_given("gpu_model") {
        (demand.gpu_memory, demand.gpu_model) = (None, None);
    } else if is_given("gpus") {
        return Err(fields.refuse("gpus", "is 0, but gpu_memory or gpu_model asks for a card"));
    } else {
        demand.gpus = 1;
    }
    Ok(())
}

fn check_program(fields: &Fields, task: &TaskSpec, in_gang: bool) -> Result<(), Refusal> {
    match task.program {
        _ if task.program == Program::default() => {
            Err(fields.refuse("command", "is missing; give a command, a script or a function"))
        }
        Program::Function(_) if task.image.is_some() => Err(fields.refuse("image", "and function exclude one another")),
        Program::Function(_) if in_gang => {
            Err(fields.refuse("function", "can't run in a gang; give a command or a script"))
        }
        _ if task.is_served && in_gang => {
            Err(fields.refuse("serve", "can't run in a gang; give a command or a script"))
        }
        Program::Shell(_) | Program::Argv(_) if !task.args.is_empty() => {
            Err(fields.refuse("args", "are a script's; a command has its arguments in itself"))
        }
        _ => Ok(()),
    }
}

fn check_limits(fields: &Fields, job: &JobSpec, task: &TaskSpec) -> Result<(), Refusal> {
    if job.max_requeues.is_some() && !job.continues {
        return Err(fields.refuse("max_requeues", "counts for nothing unless on_time_limit is requeue"));
    }
    if let Some((field, _)) =
        [("same", &job.same), ("near", &job.near)].iter().find(|it| it.1.is_some() && !job.is_gang())
    {
        return Err(fields.refuse(field, "counts for nothing without nodes or gang"));
    }
    if job.batch.is_some() && !task.is_served {
        return Err(fields.refuse("batch", "counts for nothing without serve"));
    }
    let tasks = job.members().iter().map(|member| &*member.task).chain([task]);
    match tasks.filter_map(|task| task.signal).find(|it| job.time_limit_ms.is_some_and(|ms| it.before_ms >= ms)) {
        Some(warning) => Err(fields.refuse("signal", &format!("is {warning}, which is not within the time_limit"))),
        None => Ok(()),
    }
}

/// For a task that is one of many.
fn check_output_paths(fields: &Fields, task: &TaskSpec) -> Result<(), Refusal> {
    match [("stdout", &task.stdout), ("stderr", &task.stderr)].iter().find(|(_, path)| !suits_many_tasks(path)) {
        Some((name, _)) => Err(fields.refuse(name, "would be one file that every task writes over; put {index} in it")),
        None => Ok(()),
    }
}

/// Refuses a sweep of which some task could not be expanded, before any has run.
fn check_values(fields: &Fields, job: &JobSpec) -> Result<(), Refusal> {
    let template = Template::of(&job.task);
    let inputs = if let Tasks::Each(values) = &job.tasks { values.count() } else { 1 };
    (0..inputs).try_for_each(|position| {
        let index = job.index_at(position);
        let values = template.values(index, job.input_at(position).as_ref());
        values.map(drop).map_err(|cause| fields.refuse("expand", &format!("is on, but task {index} {cause}")))
    })
}

#[test]
fn a_field_that_is_given_brings_the_capability_that_it_needs() {
    use crate::protocol::{Capabilities, Capability};

    let capability = |name: &str| Capability::Other(name.into());
    let declared = ["pty", "files"]
        .map(|name| Field::new(Level::Task, name, super::kinds::boolean(), |_, _| {}).needs(capability(name)));
    let task = |json: &str, inherited: TaskSpec| {
        let fields = object(serde_json::from_str(json).unwrap(), String::new(), &["pty", "files"]).unwrap();
        read(&fields, declared.iter(), inherited).unwrap().task
    };
    assert_eq!(task(r#"{"pty": null}"#, TaskSpec::default()).needs(), Capabilities::new());
    let of_job = task(r#"{"pty": true}"#, TaskSpec::default());
    assert_eq!(of_job.needs(), Capabilities::from([capability("pty")]));
    let of_member = task(r#"{"files": true}"#, of_job);
    assert_eq!(of_member.needs(), Capabilities::from([capability("pty"), capability("files")]));
}
