//! A cluster's own jobs and workers, from its answers.
//!
//! A job arrives when it really became free to start, and each task runs as long as its last
//! attempt did. Tasks that never started are left out, and a gang's members all ask as its first.

use std::sync::Arc;

use fairq_common::config::Config;
use fairq_common::indices::Indices;
use fairq_common::protocol::{Card, Offer};
use fairq_common::spec::{Demand, JobSpec, Program, TaskSpec, Tasks};
use fairq_common::units::CORE;
use fairq_common::{Job, Task, view};

use crate::Arrival;

/// An endless job is cut to this many tasks.
const MOST_TASKS: u64 = 1_000_000;

/// `job` is a status whose tasks have all started. A queue that `config` lacks becomes the default.
pub fn arrival(job: &Job, config: &Config) -> Arrival {
    let run_ms =
        |task: &Task| task.finished_at.zip(task.started_at).map_or(0, |(end, start)| end.0.saturating_sub(start.0));
    let count = (job.counts.succeeded + job.counts.failed).max(job.tasks.len() as u64).min(MOST_TASKS);
    let demand = Demand {
        cpus: Some((job.cpus * CORE as f64).round() as u64),
        memory: job.memory,
        gpus: job.gpus,
        gpu_memory: job.gpu_memory,
        gpu_model: job.gpu_model.clone(),
        resources: job.resources.clone().into(),
        hosts: job.hosts.clone().into(),
        labels: job.labels.clone().into(),
    };
    let spec = JobSpec {
        task: Arc::new(TaskSpec {
            program: Program::Argv(vec![job.name.clone()].into()),
            demand,
            ..TaskSpec::default()
        }),
        tasks: match job.nodes {
            Some(nodes) => Tasks::Nodes(job.node_range.map_or(nodes, |[_, most]| most)),
            None if count > 1 => Tasks::Array(Indices::up_to(count)),
            None => Tasks::One,
        },
        node_range: job.node_range,
        same: job.same.clone(),
        near: job.near.clone(),
        reservation: job.reservation.clone(),
        user: Some(job.user.clone()),
        queue: Some(job.queue.clone()).filter(|queue| config.queues.contains_key(queue)),
        priority: Some(job.priority),
        max_parallel: job.max_parallel,
        time_limit_ms: job.time_limit.map(|seconds| (seconds * 1000.0) as u64),
        ..JobSpec::default()
    };
    Arrival { at: job.ready_at.unwrap_or(job.submitted_at).0, spec, run_ms: job.tasks.iter().map(run_ms).collect() }
}

pub fn offer(worker: &view::Worker) -> Offer {
    let card = |(index, card): (u32, &view::Card)| Card {
        uuid: format!("{}/{index}", worker.name),
        index,
        model: card.model.clone(),
        memory: card.memory,
        fake: true,
        ..Card::default()
    };
    Offer {
        cpus: (worker.cpus * CORE as f64).round() as u64,
        memory: worker.memory,
        cards: (0..).zip(&worker.gpus).map(card).collect(),
        labels: worker.labels.clone(),
        resources: worker.resources.iter().map(|(name, resource)| (name.clone(), resource.total)).collect(),
        ..Offer::default()
    }
}
