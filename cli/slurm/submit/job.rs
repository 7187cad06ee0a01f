//! Writes the job that a set of options means, and submits it.

use std::collections::BTreeMap;
use std::path::{self, PathBuf};
use std::{env, fmt};

use anyhow::{Result, ensure};
use fairq_common::api::op;
use fairq_common::indices::Indices;
use fairq_common::spec::DEFAULT_QUEUE;
use fairq_common::{JobId, json, limits, text};
use serde_json::{Value, json};

use super::plan::{Plan, Script};
use super::sizing::{self, MEMORY_OPTIONS, Size};
use super::{dependencies, values};
use crate::session::Session;
use crate::slurm::getopt::{Fate, Options, count};
use crate::slurm::ids::MOST_SPREAD_ELEMENTS;
use crate::slurm::launch::{WARNING, WRAPPED, is_of_a_gang, is_of_a_job};
use crate::slurm::{CLUSTER, host_name, say, times, variable};

const LANE_AWAITED: usize = 32;
const TAG_BYTES: usize = 1000;

/// Gives no ids for `--test-only`.
pub async fn submit(
    options: &Options,
    name: &str,
    script: Option<Script>,
    session: &Session<'_>,
) -> Result<Vec<JobId>> {
    let name = text::shorten(
        options.text("job-name").filter(|name| !name.is_empty()).unwrap_or(name),
        limits::LABEL_BYTES - 3,
    );
    let queue = options.read("partition", |text| match text.contains(',') {
        true => Err("names several, and a job waits in one queue".into()),
        false => Ok(text.to_owned()),
    })?;
    let queue = queue.filter(|queue| !queue.is_empty()).unwrap_or(DEFAULT_QUEUE.into());
    let (array, size) = (options.read("array", values::array)?, sizing::size(options, &queue, session).await?);
    let mut job = fields(options, &size, script.is_some())?;
    let mut plan = plan(options, &size, script)?;
    let (user, after) = (session.user().await?, dependencies::after(options, &name, session).await?);
    for (suffix, value) in [("JOB_NAME", &name), ("JOB_PARTITION", &queue), ("JOB_USER", &session.own_name().await?)] {
        plan.variables.insert(format!("SLURM_{suffix}"), value.clone());
    }
    plan.own_variables =
        job["env"].as_object().into_iter().flat_map(|env| env.keys()).filter(|it| is_of_a_gang(it)).cloned().collect();
    job["reservation"] = json!(options.read("reservation", |name| Ok(name.to_owned()))?);
    (job["name"], job["queue"], job["user"], job["after"]) = (json!(name), json!(queue), json!(user), json!(after));
    let jobs = match array {
        Some((indices, most)) => array_of(job, plan, &indices, most)?,
        None => with_script(job, &plan),
    };
    options.warn_of_stored();
    if options.has("test-only") {
        let answer = session.call(&op::DryRun { jobs: serde_json::value::to_raw_value(&jobs)? }).await?;
        let waits = answer.jobs.first().and_then(|why| why.reasons.first());
        say(waits.map_or("Job would start now".into(), |reason| format!("Job would wait: {reason}")));
        return Ok(Vec::new());
    }
    let accepted = session.client().await?.submit(&jobs).await?;
    accepted.warnings.iter().take(1).for_each(|warning| say(format_args!("warning: {warning}")));
    Ok(accepted.ids)
}

fn fields(options: &Options, size: &Size, is_batch: bool) -> Result<Value> {
    let seconds = options.read("time", times::limit)?.flatten();
    let lead = options
        .read("signal", values::warning)?
        .map(|(.., lead)| lead.clamp(1, seconds.map_or(u64::MAX, |all| all - 1)));
    let whole = |text: &str| text.parse::<i32>().map_err(|_| "is no whole number".to_owned());
    let nice = options.read("nice", |text| if text.is_empty() { Ok(100) } else { whole(text) })?;
    let may_requeue =
        is_batch && options.last_of(&["requeue", "no-requeue"]).is_none_or(|given| given.name == "requeue");
    options.read("kill-on-invalid-dep", |text| {
        (text == "yes").then_some(()).ok_or("is not yes, which always holds".into())
    })?;
    let (nodes, mut resources) = (size.nodes.len() as u32, size.cards.others.clone());
    for licence in options.list("licenses") {
        let (name, amount) = licence.split_once(':').unwrap_or((&licence, "1"));
        let amount = count(amount).ok().filter(|amount| amount.is_multiple_of(nodes));
        ensure!(amount.is_some(), "the licence {licence} needs a number that its {nodes} nodes can share evenly");
        resources.extend(amount.map(|amount| (name.to_owned(), (amount / nodes).into())));
    }
    let cwd = directory(options)?;
    Ok(json!({
        // This keeps the job off workers of release 1, which lack what the holder needs.
        "args": [],
        "cwd": cwd,
        "env": environment(options.text("export").filter(|_| is_batch))?,
        "umask": format!("{:03o}", umask()),
        "nodes": (nodes > 1).then_some(nodes),
        "cpus": size.cpus,
        "memory": size.mib.map(|mib| format!("{mib}MiB")),
        "gpus": size.gpus,
        "gpu_model": size.cards.model.as_ref().filter(|_| size.gpus > 0),
        "resources": resources,
        "hosts": Some(&size.hosts).filter(|hosts| !hosts.is_empty()),
        "time_limit": seconds,
        "signal": lead.map(|lead| format!("{WARNING}@{lead}s")),
        "not_before": options.read("begin", |text| times::moment(text, true))?,
        "hold": options.has("hold"),
        "priority": options.read("priority", whole)?.or(nice.map(i32::saturating_neg)),
        "max_lost": (!may_requeue).then_some(0),
        "retries": (!is_batch).then_some(0),
        "tags": tags(options, size, &cwd, may_requeue, is_batch),
    }))
}

/// What belongs to the job that submits it stays behind, unless `--export` gives it a value.
fn environment(export: Option<&str>) -> Result<BTreeMap<String, String>> {
    let is_given = |name: &str| {
        export.iter().flat_map(|it| it.split(',')).any(|item| item.split_once('=').is_some_and(|it| it.0 == name))
    };
    let is_in_a_job = variable("SLURM_JOB_ID").is_some() || variable("FAIRQ_JOB_ID").is_some();
    let is_of_this_host =
        |name: &str| ["CUDA_VISIBLE_DEVICES", "HOSTNAME", "PWD"].contains(&name) || name.starts_with("FAIRQ_");
    let stays = |name: &str| !is_given(name) && if is_in_a_job { is_of_a_job(name) } else { is_of_this_host(name) };
    let passed = exported(export, false)?.into_iter().filter(|(name, _)| !stays(name)).enumerate();
    let wrap = |(number, (name, value)): (usize, (String, String))| match name.starts_with("BASH_FUNC_") {
        true => (format!("{WRAPPED}{number}"), format!("{name}={value}")),
        false => (name, value),
    };
    Ok(passed.map(wrap).collect())
}

fn directory(options: &Options) -> Result<PathBuf> {
    Ok(path::absolute(options.text("chdir").filter(|it| !it.is_empty()).unwrap_or("."))?.components().collect())
}

fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.as_raw_mode()
}

/// What `squeue` and `sacct` show and fairq doesn't otherwise know, and the options that are only stored.
fn tags(
    options: &Options,
    size: &Size,
    cwd: &path::Path,
    may_requeue: bool,
    is_batch: bool,
) -> BTreeMap<String, String> {
    let is_shown = |name: &str| ["dependency", "constraint", "nodelist", "exclude", "licenses"].contains(&name);
    let kept = options.0.iter().filter(|given| matches!(given.fate, Fate::Stored(_)) || is_shown(given.name));
    let mut tags = BTreeMap::from_iter(kept.map(|given| (given.name.to_owned(), given.value.clone())));
    let (tasks, cpus) = size.nodes.iter().fold((0, 0), |(tasks, cpus), node| (tasks + node.0, cpus + node.1));
    tags.insert("slurm".into(), if is_batch { "batch" } else { "interactive" }.into());
    tags.insert("workdir".into(), cwd.to_string_lossy().into());
    tags.extend((tasks > 1).then(|| ("ntasks".into(), tasks.to_string())));
    tags.extend((size.nodes.len() > 1).then(|| ("ncpus".into(), cpus.to_string())));
    tags.extend((is_batch && !may_requeue).then(|| ("no-requeue".into(), String::new())));
    tags.into_iter().map(|(name, value)| (name, text::shorten(&value, TAG_BYTES))).collect()
}

fn plan(options: &Options, size: &Size, script: Option<Script>) -> Result<Plan> {
    let mut variables = BTreeMap::new();
    let mut set = |name: &str, value: Option<&dyn fmt::Display>| {
        variables.extend(value.map(|it| (format!("SLURM_{name}"), it.to_string())))
    };
    let as_given = [
        ("NTASKS_PER_NODE", "ntasks-per-node"),
        ("NTASKS_PER_GPU", "ntasks-per-gpu"),
        ("CPUS_PER_TASK", "cpus-per-task"),
        ("CPUS_PER_GPU", "cpus-per-gpu"),
        ("GPUS", "gpus"),
        ("GPUS_PER_NODE", "gpus-per-node"),
        ("GPUS_PER_TASK", "gpus-per-task"),
        ("JOB_ACCOUNT", "account"),
        ("JOB_QOS", "qos"),
        ("JOB_DEPENDENCY", "dependency"),
        ("DISTRIBUTION", "distribution"),
    ];
    for (variable, option) in as_given {
        set(variable, options.text(option).as_ref().map(|it| it as _));
    }
    options.read("distribution", crate::slurm::launch::is_cyclic)?;
    // Steps get no more variables than the script, unless it says otherwise.
    set(
        "EXPORT_ENV",
        options
            .text("export")
            .filter(|it| script.is_some() && it.eq_ignore_ascii_case("none"))
            .as_ref()
            .map(|it| it as _),
    );
    set("OVERCOMMIT", options.has("overcommit").then_some(&1));
    for name in ["NTASKS", "NPROCS"] {
        set(name, size.tasks.as_ref().map(|it| it as _));
    }
    if let Some(given) = options.last_of(&MEMORY_OPTIONS) {
        let name =
            if given.name == "mem" { "MEM_PER_NODE".into() } else { given.name.to_uppercase().replace('-', "_") };
        set(&name, Some(given.read(values::memory)?).filter(|mib| *mib > 0).or(size.mib).as_ref().map(|it| it as _));
    }
    set("CLUSTER_NAME", Some(&CLUSTER));
    set("SUBMIT_HOST", Some(&host_name()));
    set("SUBMIT_DIR", Some(&env::current_dir()?.display()));
    Ok(Plan {
        token: format!("{:016x}", fastrand::u64(..)),
        variables,
        nodes: size.nodes.clone(),
        gpus: size.gpus,
        gres: size.cards.model.iter().chain(size.cards.others.keys()).cloned().collect(),
        warning: options.read("signal", values::warning)?.map(|(signal, is_for_shell, _)| (signal, is_for_shell)),
        files: ["input", "output", "error"].map(|name| options.text(name).map(Into::into)),
        appends: crate::slurm::launch::appends(options)?,
        script,
        ..Plan::default()
    })
}

/// The variables that `--export` passes on. Slurm's own always go with a step.
pub fn exported(export: Option<&str>, is_step: bool) -> Result<BTreeMap<String, String>> {
    let items = Vec::from_iter(export.unwrap_or("ALL").split(',').filter(|item| !item.is_empty()));
    let has = |word: &str| items.iter().any(|item| item.eq_ignore_ascii_case(word));
    ensure!(!has("none") || items.len() == 1, "--export=NONE can't go with variables");
    // These two hold passwords.
    let is_passed = |name: &str| {
        (has("all") || items.contains(&name) || name.starts_with("SLURM") || (is_step && name == "PATH" && has("none")))
            && !["FAIRQ_AMQP", "FAIRQ_REDIS"].contains(&name)
    };
    let mut variables = BTreeMap::new();
    for (name, value) in env::vars_os().filter(|(name, _)| is_passed(&name.to_string_lossy())) {
        match name.to_str().zip(value.to_str()).filter(|(name, value)| text::check_variable(name, value).is_ok()) {
            Some((name, value)) => _ = variables.insert(name.to_owned(), value.to_owned()),
            None => {
                say(format_args!("warning: {} is not passed on, since it is not UTF-8, or too long", name.display()))
            }
        }
    }
    variables
        .extend(items.iter().filter_map(|item| item.split_once('=')).map(|(name, value)| (name.into(), value.into())));
    Ok(variables)
}

fn array_of(mut job: Value, mut plan: Plan, indices: &Indices, most: Option<u32>) -> Result<Value> {
    let (count, first) = (indices.count(), indices.index_at(0));
    let last = indices.index_at(count - 1);
    let step = if count > 1 && !indices.to_string().contains(',') { indices.index_at(1) - first } else { 1 };
    for (name, value) in [("MIN", first), ("MAX", last), ("COUNT", count), ("STEP", step)] {
        plan.variables.insert(format!("SLURM_ARRAY_TASK_{name}"), value.to_string());
    }
    plan.is_array = true;
    let written = format!("{indices}{}", most.map(|most| format!("%{most}")).unwrap_or_default());
    // Without the tag, the tasks are asked for.
    job["tags"]["array"] = json!(if written.len() <= TAG_BYTES { written.as_str() } else { "" });
    if plan.nodes.len() == 1 {
        (job["array"], job["max_parallel"]) = (json!(indices), json!(most));
        return Ok(with_script(job, &plan));
    }
    ensure!(
        count <= MOST_SPREAD_ELEMENTS,
        "an array whose elements have several nodes may have {MOST_SPREAD_ELEMENTS}"
    );
    ensure!(!job["after"].to_string().contains("\"each\""), "aftercorr is for arrays whose elements have one node");
    let element = |place: u64| {
        let (mut job, index) = (job.clone(), indices.index_at(place));
        let key = |place: u64| format!("{}.{place}", plan.token);
        (job["key"], job["tags"]["array"]) = (json!(key(place)), json!(index.to_string()));
        job["tags"]["element"] = json!(format!("{place}/{count}"));
        // It waits for several before it in its lane, since one that is cancelled ends out of turn.
        let lane = most.into_iter().flat_map(|most| (0..=place).rev().step_by(most as usize).skip(1));
        let earlier = lane.take(LANE_AWAITED).map(|place| json!({"job": key(place), "on": "end"}));
        if let Some(after) = job["after"].as_array_mut() {
            after.extend(earlier);
        }
        with_script(job, &Plan { element: Some((place, index)), ..plan.clone() })
    };
    let jobs: Value = (0..count).map(element).collect();
    ensure!(
        json::to_bytes(&jobs).len() <= limits::MESSAGE_BYTES,
        "its elements' scripts and variables are over 4 MiB; submit fewer at once"
    );
    Ok(jobs)
}

fn with_script(mut job: Value, plan: &Plan) -> Value {
    job["script"] = json!(plan.to_script());
    job
}
