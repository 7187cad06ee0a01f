//! All that decides where a task or a gang fits.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::protocol::Capabilities;
use fairq_common::spec::{DEFAULT_GRACE_MS, Demand, JobSpec, Program, TaskSpec, Tasks};
use fairq_common::time::Millis;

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
    /// With a range of `nodes`, `members` has the least, and this is the most.
    pub most_nodes: Option<u32>,
    /// A gang's `same` and `near`. Its members have `same` too, since their workers need that label.
    pub same: Option<String>,
    pub near: Option<String>,
    pub stay: Stay,
}

/// When and for how long a task may hold its room, which reservations and timed drains must know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stay {
    pub time_limit_ms: Option<u64>,
    /// How much longer than the usual its `grace` is.
    pub extra_grace_ms: u64,
    /// It may be stopped and run again.
    pub may_rerun: bool,
    /// The reservation that it names, and its user.
    pub reservation: Option<(String, String)>,
    pub start: Start,
}

/// When a shape is taken to start. It is always now for a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Start {
    #[default]
    Now,
    At(Millis),
    /// At a time that no reservation and no timed drain touches.
    Whenever,
}

impl Stay {
    pub fn of(job: &Job) -> Self {
        Self {
            time_limit_ms: job.record.time_limit_ms,
            extra_grace_ms: job.grace_ms().saturating_sub(DEFAULT_GRACE_MS),
            may_rerun: job.max_lost() > 0,
            reservation: job.spec.reservation.clone().map(|name| (name, job.record.user.clone())),
            start: Start::Now,
        }
    }
}

impl Shape {
    pub fn of(job: &Job) -> Self {
        let known = job.spec.packed_shape().filter(|shape| shape.has_settings_of(job));
        known.cloned().unwrap_or_else(|| Self::asked_by(&job.record.queue, &job.spec, Stay::of(job)))
    }

    /// Whether `update` has left the job's queue and time limit as they were when this shape was made.
    pub(super) fn has_settings_of(&self, job: &Job) -> bool {
        *self.queue == job.record.queue && self.stay.time_limit_ms == job.record.time_limit_ms
    }

    pub fn asked_by(queue: &str, spec: &JobSpec, stay: Stay) -> Self {
        let common = Self { queue: queue.into(), stay, same: spec.same.clone(), ..Self::default() };
        let of_task = |task: &TaskSpec| common.clone().for_task(task);
        let mut members: Vec<(Self, u32)> = match &spec.tasks {
            Tasks::Nodes(nodes) => vec![(of_task(&spec.task), spec.node_range.map_or(*nodes, |[least, _]| least))],
            Tasks::Gang(members) => members.iter().map(|member| (of_task(&member.task), member.replicas)).collect(),
            _ => return common.for_task(&spec.task),
        };
        // Neighbours that differ only in what they run are placed like replicas.
        members.dedup_by(|next, kept| {
            let is_like = next.0 == kept.0;
            kept.1 += if is_like { next.1 } else { 0 };
            is_like
        });
        let (is_spread, most_nodes) = (matches!(spec.tasks, Tasks::Nodes(_)), spec.node_range.map(|[_, most]| most));
        Self { is_spread, most_nodes, near: spec.near.clone(), ..common }.with_members(members)
    }

    /// The same gang on this many workers.
    pub fn with_nodes(&self, nodes: u32) -> Self {
        self.clone().with_members(self.members.iter().map(|(member, _)| (member.clone(), nodes)).collect())
    }

    pub fn starting(&self, start: Start) -> Self {
        let mut shape = self.clone();
        shape.set_start(start);
        shape
    }

    pub fn set_start(&mut self, start: Start) {
        self.stay.start = start;
        self.members.iter_mut().for_each(|(member, _)| member.set_start(start));
    }

    fn with_members(self, members: Vec<(Self, u32)>) -> Self {
        let (mut demand, mut resources) = (Demand::default(), BTreeMap::new());
        for (member, replicas) in &members {
            demand.gpus += if member.demand.gpu_memory.is_some() { 0 } else { member.demand.gpus * replicas };
            for (name, amount) in &member.demand.resources {
                *resources.entry(name.clone()).or_default() += amount * u64::from(*replicas);
            }
        }
        demand.resources = resources.into();
        Self { demand, members, ..self }
    }

    fn for_task(self, task: &TaskSpec) -> Self {
        Self {
            demand: Demand { cpus: Some(task.demand.cpus()), ..task.demand.clone() },
            function: if let Program::Function(name) = &task.program { Some(name.clone()) } else { None },
            needs_containers: task.image.is_some(),
            needs: task.needs(),
            ..self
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
