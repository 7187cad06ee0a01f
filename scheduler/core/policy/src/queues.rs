//! What a queue allows, and what it adds to a job.

use fairq_common::config::{Config, JobDefaults, Queue};
use fairq_common::request::Update;
use fairq_common::spec::JobSpec;
use fairq_common::{Refusal, text, units};
use fairq_state::ClusterState;
use fairq_state::jobs::{Job, Settings};

use crate::calendar::clearing;

pub fn named<'a>(config: &'a Config, name: &str) -> Result<&'a Queue, Refusal> {
    config.queues.get(name).ok_or_else(|| {
        let known: Vec<&str> = config.queues.keys().map(String::as_str).collect();
        Refusal::new("not_found", format!("there is no queue {name:?}; the queues are {}", known.join(", ")))
            .at("queue")
    })
}

/// A queue that `user` may use.
pub(crate) fn open_to<'a>(config: &'a Config, name: &str, user: &str) -> Result<&'a Queue, Refusal> {
    let queue = named(config, name)?;
    if !queue.users.0.is_empty() && !config.lists_user(&queue.users.0, user) {
        let message = format!("queue {name:?} is only for {}, and not for {user}", queue.users.0.join(", "));
        return Err(Refusal::new("forbidden", message).at("queue"));
    }
    Ok(queue)
}

/// A job's time limit in a queue: the one it asks for, or the queue's longest.
fn limit_in(name: &str, queue: &Queue, asked: Option<u64>) -> Result<Option<u64>, String> {
    match (asked, queue.max_time.map(|most| most.0)) {
        (Some(asked), Some(most)) if asked > most => Err(format!(
            "time_limit is {}, and queue {name:?} allows {}",
            units::exact_duration(asked),
            units::exact_duration(most)
        )),
        (asked, most) => Ok(asked.or(most)),
    }
}

/// Gives a job what its queue fills in. The error is about its time limit.
pub(crate) fn fill_in(spec: &mut JobSpec, name: &str, queue: &Queue) -> Result<(), String> {
    let asked = spec.time_limit_ms;
    apply_defaults(spec, &queue.defaults);
    spec.time_limit_ms = limit_in(name, queue, spec.time_limit_ms)?;
    if asked != spec.time_limit_ms {
        spec.defaulted.fields = spec.defaulted.fields.iter().cloned().chain(["time_limit".into()]).collect();
    }
    Ok(())
}

fn apply_defaults(spec: &mut JobSpec, defaults: &JobDefaults) {
    if *defaults == JobDefaults::default() {
        return;
    }
    let unset = [
        ("cpus", spec.task.demand.cpus.is_none() && defaults.cpus.is_some()),
        ("memory", spec.task.demand.memory.is_none() && defaults.memory.is_some()),
        ("priority", spec.priority.is_none() && defaults.priority.is_some()),
        ("grace", spec.grace_ms.is_none() && defaults.grace.is_some()),
        ("retries", spec.retries.is_none() && defaults.retries.is_some()),
        ("max_lost", spec.max_lost.is_none() && defaults.max_lost.is_some()),
    ];
    spec.defaulted.fields =
        unset.into_iter().filter(|(_, is_filled)| *is_filled).map(|(name, _)| name.into()).collect();
    let variables = defaults.env.iter().map(|(name, value)| (name.clone(), value.0.clone())).collect();
    spec.fill_tasks(defaults.cpus.map(|cpus| cpus.0), defaults.memory.map(|size| size.0), &variables);
    spec.priority = spec.priority.or(defaults.priority.map(|priority| priority.0));
    spec.time_limit_ms = spec.time_limit_ms.or(defaults.time_limit.map(|limit| limit.0));
    spec.grace_ms = spec.grace_ms.or(defaults.grace.map(|grace| grace.0));
    spec.retries = spec.retries.or(defaults.retries.map(|count| count.0 as u32));
    spec.max_lost = spec.max_lost.or(defaults.max_lost.map(|count| count.0 as u32));
}

/// What an `update` makes of a job's settings.
pub fn updated(state: &ClusterState, job: &Job, update: &Update) -> Result<Settings, Refusal> {
    let (config, record) = (&state.config, &job.record);
    let name = update.queue.clone().unwrap_or_else(|| record.queue.clone());
    let queue = if name == record.queue { named(config, &name)? } else { open_to(config, &name, &record.user)? };
    let time_limit_ms = match update.queue.is_some() || update.time_limit_ms.is_some() {
        true => limit_in(&name, queue, update.time_limit_ms.unwrap_or(record.time_limit_ms))
            .map_err(|message| Refusal::new("invalid_request", message).at("time_limit"))?,
        false => record.time_limit_ms,
    };
    if time_limit_ms != record.time_limit_ms {
        clearing::check_limit(state, job, time_limit_ms)?;
    }
    if update.resizes() && !job.spec.is_array() && job.is_placed() {
        let message = format!("job {} has already started; cancel it, and retry it with the other resources", job.id);
        return Err(Refusal::new("conflict", message));
    }
    Ok(Settings {
        resize: update.resizes().then(|| record.resize.as_deref().cloned().unwrap_or_default().with(update)),
        queue: name,
        priority: update.priority.unwrap_or(record.priority),
        hold: update.hold.unwrap_or(record.hold),
        time_limit_ms,
    })
}

/// Refuses a configuration that lacks a queue with unfinished jobs.
pub fn check_config(state: &ClusterState, config: &Config) -> Result<(), Refusal> {
    match state.jobs.by_queue().iter().find(|(queue, _)| !config.queues.contains_key(*queue)) {
        Some((queue, tally)) => {
            let jobs = text::count(tally.iter().sum(), "unfinished job");
            let message = format!("queue {queue:?} still has {jobs}; move or cancel them before removing it");
            Err(Refusal::new("conflict", message).at(&format!("queues.{queue}")))
        }
        None => Ok(()),
    }
}
