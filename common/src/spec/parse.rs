//! From a message's body to checked jobs.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::{Demand, Dependency, JobSpec, Member, NotBefore, Program, Reply, Submission, TaskSpec, Tasks};
use crate::fields::{self, Fields};
use crate::json::{Json, Values};
use crate::time::Timestamp;
use crate::{Refusal, limits, text, units};

const CODE: &str = "invalid_job";

const TASK_FIELDS: &[&str] = &[
    "command",
    "script",
    "function",
    "input",
    "image",
    "cpus",
    "memory",
    "gpus",
    "gpu_memory",
    "gpu_model",
    "resources",
    "hosts",
    "labels",
    "env",
    "cwd",
    "cwd_optional",
];
const JOB_FIELDS: &[&str] = &[
    "name",
    "key",
    "user",
    "queue",
    "priority",
    "array",
    "each",
    "max_parallel",
    "nodes",
    "gang",
    "after",
    "not_before",
    "time_limit",
    "grace",
    "retries",
    "max_lost",
    "reply",
];
const MEMBER_FIELDS: &[&str] = &["name", "replicas", "service"];
/// Every field of a job.
pub const FIELDS: &[&[&str]] = &[TASK_FIELDS, JOB_FIELDS];
/// Editors add `$schema`.
const IGNORED_FIELDS: &[&str] = &["$schema"];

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
        Ok(Submission { jobs: jobs.collect::<Result<_, _>>()?, is_list: true })
    })
}

fn job(raw: &RawValue) -> Result<(JobSpec, Reply), Refusal> {
    let fields = Fields::new(raw, CODE, String::new())?;
    fields.only(&[TASK_FIELDS, JOB_FIELDS, IGNORED_FIELDS])?;
    let task = task(&fields, &TaskSpec::default())?;
    let tasks = tasks(&fields, &task)?;
    if !matches!(tasks, Tasks::Gang(_)) {
        check_task(&fields, &task, matches!(tasks, Tasks::Nodes(_)))?;
    }
    fields.one_of(&["each", "input"])?;
    fields.one_of(&["nodes", "gang", "max_parallel"])?;
    let spec = JobSpec {
        task: Arc::new(task),
        tasks,
        input: fields.get("input", Json::checked)?,
        name: fields.line("name", limits::LABEL_BYTES)?,
        key: fields.line("key", limits::LABEL_BYTES)?,
        user: fields.name("user")?,
        queue: fields.name("queue")?,
        priority: fields.priority()?,
        max_parallel: fields.count("max_parallel", 1..=limits::COUNT)?,
        after: fields.list("after", dependency)?,
        not_before: fields.parsed("not_before", not_before)?,
        time_limit_ms: fields.parsed("time_limit", units::parse_positive_duration)?,
        grace_ms: fields.parsed("grace", units::parse_duration)?,
        retries: fields.count("retries", 0..=limits::RETRIES)?.map(|n| n as u32),
        max_lost: fields.count("max_lost", 0..=limits::RETRIES)?.map(|n| n as u32),
    };
    if spec.after.len() > limits::DEPENDENCIES {
        return Err(fields.refuse("after", &format!("names more than {} jobs", limits::DEPENDENCIES)));
    }
    let replies = [("accepted", Reply::Accepted), ("finished", Reply::Finished), ("events", Reply::Events)];
    Ok((spec, fields.choice("reply", &replies)?.unwrap_or_default()))
}

/// Reads the task fields. What is not given comes from `base`: a gang's members share the job's.
fn task(fields: &Fields, base: &TaskSpec) -> Result<TaskSpec, Refusal> {
    let program = match fields.one_of(&["command", "script", "function"])? {
        Some("command") => fields.get("command", command)?,
        Some("script") => fields.get("script", script)?,
        _ => fields.name("function")?.map(Program::Function),
    };
    let env = fields.map("env", fields::scalar)?;
    for (name, value) in &env {
        text::check_variable(name, value).map_err(|cause| fields.refuse("env", &cause))?;
    }
    Ok(TaskSpec {
        program: program.unwrap_or_else(|| base.program.clone()),
        image: fields.line("image", limits::LABEL_BYTES)?.map(Into::into).or_else(|| base.image.clone()),
        demand: demand(fields, &base.demand)?,
        env: base.env.with(env.into_iter().map(|(name, value)| (name, Some(value)))),
        cwd: fields.get("cwd", directory)?.map(Into::into).or_else(|| base.cwd.clone()),
        cwd_optional: fields.flag("cwd_optional")?.unwrap_or(base.cwd_optional && fields.raw("cwd").is_none()),
        needs: base.needs(),
    })
}

fn check_task(fields: &Fields, task: &TaskSpec, in_gang: bool) -> Result<(), Refusal> {
    match task.program {
        _ if task.program == Program::default() => {
            Err(fields.refuse("command", "is missing; give a command, a script or a function"))
        }
        Program::Function(_) if task.image.is_some() => Err(fields.refuse("image", "and function exclude one another")),
        Program::Function(_) if in_gang => {
            Err(fields.refuse("function", "can't run in a gang; give a command or a script"))
        }
        _ => Ok(()),
    }
}

fn demand(fields: &Fields, base: &Demand) -> Result<Demand, Refusal> {
    let gpu_memory = fields.parsed("gpu_memory", units::parse_size)?;
    let gpu_model = fields.name("gpu_model")?;
    let names_cards = gpu_memory.is_some() || gpu_model.is_some();
    let gpus = match fields.count("gpus", 0..=limits::GPUS)? {
        Some(0) if names_cards => {
            return Err(fields.refuse("gpus", "is 0, but gpu_memory or gpu_model asks for a card"));
        }
        Some(gpus) => gpus as u32,
        None => base.gpus.max(u32::from(names_cards)),
    };
    let resources = fields.map("resources", |raw| fields::count(raw, 0..=limits::COUNT))?;
    let labels = fields.map("labels", fields::scalar)?;
    let booked = resources.iter().filter(|(_, amount)| **amount > 0);
    for (field, name) in booked.map(|(name, _)| ("resources", name)).chain(labels.keys().map(|name| ("labels", name))) {
        text::check_name(name).map_err(|cause| fields.refuse(field, &format!("has a name that {cause}")))?;
    }
    let hosts = fields.list("hosts", fields::name)?;
    Ok(Demand {
        cpus: fields.parsed("cpus", units::parse_cpus)?.or(base.cpus),
        memory: fields.parsed("memory", units::parse_size)?.or(base.memory),
        gpus,
        gpu_memory: gpu_memory.or(base.gpu_memory).filter(|_| gpus > 0),
        gpu_model: gpu_model.or_else(|| base.gpu_model.clone()).filter(|_| gpus > 0),
        resources: base.resources.with(resources.into_iter().map(|(name, n)| (name, (n > 0).then_some(n)))),
        hosts: if hosts.is_empty() { base.hosts.clone() } else { hosts.into() },
        labels: base.labels.with(labels.into_iter().map(|(name, value)| (name, Some(value)))),
    })
}

fn tasks(fields: &Fields, base: &TaskSpec) -> Result<Tasks, Refusal> {
    let tasks = match fields.one_of(&["array", "each", "nodes", "gang"])? {
        // A bare 100 could mean one task or a hundred.
        Some("array") => fields.get("array", |raw| match fields::string(raw) {
            Ok(text) => text.parse().map(Tasks::Array),
            Err(_) => Err("is not a string of indices, such as \"0-99\"".into()),
        })?,
        Some("each") => fields.get("each", each)?,
        Some("nodes") => fields.count("nodes", 1..=limits::GANG_TASKS)?.map(|nodes| Tasks::Nodes(nodes as u32)),
        Some(_) => Some(gang(fields, base)?),
        None => None,
    };
    Ok(tasks.unwrap_or_default())
}

fn each(raw: &RawValue) -> Result<Tasks, String> {
    let mut values = Values::default();
    fields::items(raw)?.into_iter().try_for_each(|value| values.push(value))?;
    if values.count() == 0 { Err("has no values".into()) } else { Ok(Tasks::Each(values)) }
}

fn gang(fields: &Fields, base: &TaskSpec) -> Result<Tasks, Refusal> {
    let mut members: Vec<Member> = Vec::new();
    let (mut names, mut size, mut resources) = (HashSet::new(), 0, 0);
    for (at, raw) in fields.get("gang", fields::items)?.unwrap_or_default().into_iter().enumerate() {
        let own = Fields::new(raw, CODE, format!("gang[{at}]."))?;
        own.only(&[TASK_FIELDS, MEMBER_FIELDS])?;
        let name = own.required("name", own.parsed("name", member_name)?)?;
        if !names.insert(name.clone()) {
            return Err(own.refuse("name", &format!("is {name:?}, like an earlier member's")));
        }
        let task = task(&own, base)?;
        check_task(&own, &task, true)?;
        let replicas = own.count("replicas", 1..=limits::GANG_TASKS)?.unwrap_or(1);
        size += replicas;
        if size > limits::GANG_TASKS {
            return Err(fields.refuse("gang", &format!("has more than {} tasks", limits::GANG_TASKS)));
        }
        resources += task.demand.resources.iter().count();
        if resources > limits::GANG_RESOURCES {
            let cause = format!("has members that name more than {} resources in all", limits::GANG_RESOURCES);
            return Err(fields.refuse("gang", &cause));
        }
        members.push(Member {
            name,
            replicas: replicas as u32,
            service: own.flag("service")?.unwrap_or(false),
            task: Arc::new(task),
            input: own.get("input", Json::checked)?,
        });
    }
    if members.iter().all(|member| member.service) {
        return Err(fields.refuse("gang", "needs at least one member that is not a service"));
    }
    Ok(Tasks::Gang(members))
}

/// Members reach each other by name, so it must be a host name.
fn member_name(name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.len() <= 50 && name.chars().all(allowed) {
        Ok(name.to_owned())
    } else {
        Err("is not a letter followed by up to 49 letters, digits, hyphens and underscores".into())
    }
}

pub(crate) fn command(raw: &RawValue) -> Result<Program, String> {
    let argument = |text: String| match text.len() {
        _ if text.contains('\0') => Err("holds a NUL character".to_owned()),
        bytes if bytes > limits::ARGUMENT_BYTES => Err("is over Linux's limit of 128 KiB; use script or input".into()),
        _ => Ok(text),
    };
    if raw.get().starts_with('[') {
        let word =
            |raw| fields::scalar(raw).map_err(|cause| format!("has an argument that {cause}")).and_then(argument);
        let argv: Vec<String> = fields::items(raw)?.into_iter().map(word).collect::<Result<_, _>>()?;
        return if argv.first().is_none_or(String::is_empty) {
            Err("names no program".into())
        } else {
            Ok(Program::Argv(argv.into()))
        };
    }
    match fields::string(raw) {
        Ok(text) if text.trim().is_empty() => Err("is empty".into()),
        Ok(text) => argument(text).map(|line| Program::Shell(line.into())),
        Err(cause) => Err(format!("{cause} or a list of arguments")),
    }
}

fn script(raw: &RawValue) -> Result<Program, String> {
    let script = fields::string(raw)?;
    let script = script.trim_start_matches('\u{feff}');
    if script.trim().is_empty() {
        return Err("is empty".into());
    }
    // Only a script saved with Windows line ends is changed: another may hold `\r` on purpose.
    let from_windows = script.split('\n').next().is_some_and(|line| line.ends_with('\r'));
    let script = if from_windows { text::unix_lines(script) } else { script.to_owned() };
    Ok(Program::Script(if script.trim_start().starts_with("#!") { script.trim_start().into() } else { script.into() }))
}

fn directory(raw: &RawValue) -> Result<String, String> {
    match fields::string(raw)? {
        path if !path.starts_with('/') => Err("is not an absolute path".into()),
        path if path.contains('\0') => Err("holds a NUL character".into()),
        path if path.len() > 4095 => Err("is longer than the 4095 bytes that Linux allows".into()),
        path => Ok(path),
    }
}

fn dependency(raw: &RawValue) -> Result<Dependency, String> {
    match fields::string(raw) {
        Ok(key) => text::check_line(&key, limits::LABEL_BYTES).map(|()| Dependency::Key(key)),
        Err(_) => {
            fields::count(raw, 1..=limits::INDEX).map(Dependency::Id).map_err(|_| "is neither an id nor a key".into())
        }
    }
}

fn not_before(text: &str) -> Result<NotBefore, String> {
    let is_date = text.trim().split_once('-').is_some_and(|(year, rest)| year.len() == 4 && rest.contains('-'));
    if is_date {
        text.parse().map(|Timestamp(at)| NotBefore::At(at))
    } else {
        units::parse_duration(text).map(NotBefore::DelayMs)
    }
}
