//! The jobs that could start, indexed by the shape of their request and by user.
//!
//! Planning looks at shapes, not at jobs. A shape that fitted nowhere is *blocked*, and is tried
//! again only on workers that have gained room, so the cost of a turn follows what changed in it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use fairq_common::JobId;

use fairq_common::spec::{Demand, JobSpec, Program, TaskSpec, Tasks};

use super::fair_share::UserId;
use crate::Cluster;
use crate::jobs::Job;
use crate::workers::WorkerId;

/// All that decides where a task or a gang fits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub queue: String,
    pub demand: Demand,
    pub function: Option<String>,
    pub needs_containers: bool,
    /// A gang's, with their replicas. Its own demand is then only their cards and resources, summed.
    pub members: Vec<(Shape, u32)>,
    /// No two members may share a worker.
    pub is_spread: bool,
}

impl Shape {
    pub fn of(queue: &str, spec: &JobSpec) -> Self {
        let members = match &spec.tasks {
            Tasks::Nodes(nodes) => vec![(Self::of_task(queue, &spec.task), *nodes)],
            Tasks::Gang(members) => {
                members.iter().map(|member| (Self::of_task(queue, &member.task), member.replicas)).collect()
            }
            _ => return Self::of_task(queue, &spec.task),
        };
        let (mut demand, mut resources) = (Demand::default(), BTreeMap::new());
        for (member, replicas) in &members {
            demand.gpus += if member.demand.gpu_memory.is_some() { 0 } else { member.demand.gpus * replicas };
            for (name, amount) in &member.demand.resources {
                *resources.entry(name.clone()).or_default() += amount * u64::from(*replicas);
            }
        }
        demand.resources = resources.into();
        Self {
            queue: queue.into(),
            demand,
            members,
            is_spread: matches!(spec.tasks, Tasks::Nodes(_)),
            ..Self::default()
        }
    }

    fn of_task(queue: &str, task: &TaskSpec) -> Self {
        Self {
            queue: queue.into(),
            demand: Demand { cpus: Some(task.demand.cpus()), ..task.demand.clone() },
            function: if let Program::Function(name) = &task.program { Some(name.clone()) } else { None },
            needs_containers: task.image.is_some(),
            ..Self::default()
        }
    }

    pub fn wants_cards(&self) -> bool {
        self.parts().any(|part| part.demand.gpus > 0)
    }

    /// The shapes of its tasks: a gang's members, or itself.
    pub fn parts(&self) -> impl Iterator<Item = &Shape> {
        self.members.iter().map(|(member, _)| member).chain(self.members.is_empty().then_some(self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ShapeId(u64);

/// Sorts by priority, then by arrival.
pub(crate) type Ticket = (Reverse<i32>, JobId);

/// Where a job stands in the backlog.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Listing {
    pub shape: ShapeId,
    pub user: UserId,
    pub ticket: Ticket,
    pub tasks: u64,
}

#[derive(Default)]
pub(crate) struct Backlog {
    pub shapes: BTreeMap<ShapeId, Waiting>,
    ids: HashMap<Arc<Shape>, ShapeId>,
    last_id: u64,
    /// Workers that have gained room since the last plan.
    pub roomier: BTreeSet<WorkerId>,
    is_stirred: bool,
}

pub(crate) struct Waiting {
    pub shape: Arc<Shape>,
    pub lines: BTreeMap<UserId, Line>,
    pub is_blocked: bool,
    /// Whether idle workers could hold it, as of a roster.
    pub servable: Option<(u64, bool)>,
}

/// One user's jobs of one shape.
#[derive(Default)]
pub(crate) struct Line {
    pub tickets: BTreeSet<Ticket>,
    pub tasks: u128,
}

impl Backlog {
    /// Something has happened that may let a job start.
    pub fn stir(&mut self) {
        self.is_stirred = true;
    }

    pub fn is_stirred(&self) -> bool {
        self.is_stirred
    }

    pub fn calm(&mut self) {
        self.is_stirred = false;
        self.roomier.clear();
    }

    pub fn note_room(&mut self, worker: WorkerId) {
        self.roomier.insert(worker);
        self.stir();
    }

    pub fn line(&self, shape: ShapeId, user: UserId) -> Option<&Line> {
        self.shapes.get(&shape)?.lines.get(&user)
    }

    fn intern(&mut self, shape: Shape) -> ShapeId {
        if let Some(id) = self.ids.get(&shape) {
            return *id;
        }
        self.last_id += 1;
        let (id, shape) = (ShapeId(self.last_id), Arc::new(shape));
        self.ids.insert(shape.clone(), id);
        self.shapes.insert(id, Waiting { shape, lines: BTreeMap::new(), is_blocked: false, servable: None });
        id
    }

    fn line_mut(&mut self, listing: Listing) -> &mut Line {
        let waiting = self.shapes.get_mut(&listing.shape).expect("a shape outlives its listings");
        waiting.lines.entry(listing.user).or_default()
    }

    fn replace(&mut self, old: Option<Listing>, new: Option<Listing>) {
        if let Some(old) = old {
            let line = self.line_mut(old);
            line.tickets.remove(&old.ticket);
            line.tasks -= u128::from(old.tasks);
        }
        if let Some(new) = new {
            let line = self.line_mut(new);
            line.tickets.insert(new.ticket);
            line.tasks += u128::from(new.tasks);
            self.is_stirred |= old.is_none_or(|old| (old.shape, old.ticket) != (new.shape, new.ticket));
        }
        if let Some(old) = old.filter(|old| self.line_mut(*old).tickets.is_empty())
            && let Some(waiting) = self.shapes.get_mut(&old.shape)
        {
            waiting.lines.remove(&old.user);
            if waiting.lines.is_empty() {
                self.ids.remove(&waiting.shape);
                self.shapes.remove(&old.shape);
            }
        }
    }
}

impl Cluster {
    /// Puts a job where it now belongs in the backlog, or takes it out.
    pub(crate) fn relist(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let old = job.listing;
        let new = self.may_start(job).then(|| {
            let is_same_queue = |old: &Listing| self.backlog.shapes[&old.shape].shape.queue == job.record.queue;
            let known = old.filter(is_same_queue).map(|old| old.shape);
            Listing {
                shape: known.unwrap_or_else(|| self.backlog.intern(Shape::of(&job.record.queue, &job.spec))),
                user: old.map_or_else(|| self.accounts.id(&job.record.user, &self.config), |old| old.user),
                ticket: (Reverse(job.record.priority), id),
                tasks: job.ready_tasks(),
            }
        });
        if new != old {
            self.backlog.replace(old, new);
            if new.is_none() && self.reservation.take_if(|held| held.job == id).is_some() {
                self.backlog.stir();
            }
            self.job_mut(id).listing = new;
        }
    }

    /// Whether nothing about the job itself keeps a further task from starting.
    pub(crate) fn may_start(&self, job: &Job) -> bool {
        let record = &job.record;
        job.ready_tasks() > 0
            && (job.spec.is_array()
                || (job.ready_tasks() == job.spec.task_count() && job.allocations.is_empty() && job.execs.is_empty()))
            && !record.hold
            && record.after.is_empty()
            && record.cancelling.is_none()
            && record.verdict.is_none()
            && record.not_before.is_none_or(|at| at <= self.now)
            && job.spec.max_parallel.is_none_or(|most| (job.allocations.len() as u64) < most)
    }
}
