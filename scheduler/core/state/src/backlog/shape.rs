//! All that decides where a task or a gang fits.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::protocol::Capabilities;
use fairq_common::spec::{Demand, JobSpec, Program, TaskSpec, Tasks};

use crate::jobs::Job;

/// Placing this many tasks, or matching this many hosts and labels, costs about as much as one shape.
const ITEMS_PER_WEIGHT: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub queue: Arc<str>,
    pub demand: Demand,
    pub function: Option<String>,
    pub needs_containers: bool,
    pub needs: Capabilities,
    /// A gang's members, with their replicas. Its own demand is then only their cards and resources, summed.
    pub members: Vec<(Shape, u32)>,
    /// No two members may share a worker.
    pub is_spread: bool,
    pub stay: Stay,
}

/// How long a task may hold its room.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stay {
    pub time_limit_ms: Option<u64>,
}

impl Shape {
    pub fn of(job: &Job) -> Self {
        Self::asked_by(&job.record.queue, &job.spec, job.record.time_limit_ms)
    }

    /// Whether `update` has left the job's queue and time limit as they were when this shape was made.
    pub(super) fn has_settings_of(&self, job: &Job) -> bool {
        *self.queue == job.record.queue && self.stay.time_limit_ms == job.record.time_limit_ms
    }

    pub fn asked_by(queue: &str, spec: &JobSpec, time_limit_ms: Option<u64>) -> Self {
        let (queue, stay): (Arc<str>, _) = (queue.into(), Stay { time_limit_ms });
        let of_task = |task: &TaskSpec| Self::of_task(queue.clone(), stay.clone(), task);
        let mut members: Vec<(Self, u32)> = match &spec.tasks {
            Tasks::Nodes(nodes) => vec![(of_task(&spec.task), *nodes)],
            Tasks::Gang(members) => members.iter().map(|member| (of_task(&member.task), member.replicas)).collect(),
            _ => return of_task(&spec.task),
        };
        // Neighbours that differ only in what they run are placed like replicas.
        members.dedup_by(|next, kept| {
            let is_like = next.0 == kept.0;
            kept.1 += if is_like { next.1 } else { 0 };
            is_like
        });
        let (mut demand, mut resources) = (Demand::default(), BTreeMap::new());
        for (member, replicas) in &members {
            demand.gpus += if member.demand.gpu_memory.is_some() { 0 } else { member.demand.gpus * replicas };
            for (name, amount) in &member.demand.resources {
                *resources.entry(name.clone()).or_default() += amount * u64::from(*replicas);
            }
        }
        demand.resources = resources.into();
        Self { queue, stay, demand, members, is_spread: matches!(spec.tasks, Tasks::Nodes(_)), ..Self::default() }
    }

    fn of_task(queue: Arc<str>, stay: Stay, task: &TaskSpec) -> Self {
        Self {
            queue,
            stay,
            demand: Demand { cpus: Some(task.demand.cpus()), ..task.demand.clone() },
            function: if let Program::Function(name) = &task.program { Some(name.clone()) } else { None },
            needs_containers: task.image.is_some(),
            needs: task.needs(),
            members: Vec::new(),
            is_spread: false,
        }
    }

    pub fn is_gang(&self) -> bool {
        !self.members.is_empty()
    }

    pub fn wants_cards(&self) -> bool {
        self.parts().any(|part| part.demand.gpus > 0)
    }

    /// The shapes of its tasks: a gang's members, or itself.
    pub fn parts(&self) -> impl Iterator<Item = &Shape> {
        self.members.iter().map(|(member, _)| member).chain((!self.is_gang()).then_some(self))
    }

    /// How many names must be matched to try a demand on one worker.
    pub fn constraints_of(demand: &Demand) -> usize {
        demand.hosts.len() + demand.labels.iter().count() + demand.resources.iter().count()
    }

    /// Roughly what trying it costs, where a plain task's shape costs 1.
    pub(super) fn weight(&self) -> usize {
        let tasks: usize = self.members.iter().map(|(_, replicas)| *replicas as usize).sum();
        self.parts().map(|part| 1 + Self::constraints_of(&part.demand) / ITEMS_PER_WEIGHT).sum::<usize>()
            + tasks / ITEMS_PER_WEIGHT
    }
}
