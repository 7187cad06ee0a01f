//! Jobs and their tasks.
//!
//! Each task of a job is in exactly one place: `fresh`, `dropped`, an allocation, `due`,
//! `backing_off`, `ended`, or a final record that the job only counts. So a waiting task that has never been
//! tried costs no memory, and neither does a finished one.

mod admit;
mod control;
pub(crate) mod dependencies;
pub(crate) mod exec;
pub(crate) mod gang;
mod lifecycle;
pub(crate) mod outcome;
pub mod peek;
pub mod receipts;
mod retry;
mod sizing;
pub mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use fairq_common::json::is_default;
use fairq_common::protocol::Token;
use fairq_common::ranges::Ranges;
use fairq_common::spec::{DEFAULT_MAX_LOST, DEFAULT_QUEUE, JobSpec, NotBefore};
use fairq_common::time::Millis;
use fairq_common::{Counts, JobId, Reason, State, Timestamp, limits, units, view};
use serde::{Deserialize, Serialize};

pub(crate) use self::admit::Candidate;
pub use self::admit::{Admission, Lookups};
pub use self::retry::Reopening;
use self::task::{Shelf, TaskRecord};
use crate::Caller;
use crate::policy::backlog::Listing;
use crate::policy::forecast::Likeness;
use crate::store::{Kept, index};

#[derive(Debug)]
pub struct Job {
    pub id: JobId,
    pub spec: Arc<JobSpec>,
    pub record: JobRecord,
    /// The history of each unfinished task that has had an attempt.
    pub(crate) tried: BTreeMap<u64, TaskRecord>,
    /// Tried tasks that may start again.
    pub(crate) due: BTreeSet<u64>,
    pub(crate) backing_off: BTreeSet<u64>,
    /// A gang's members whose attempt is over, while others' are not.
    pub(crate) ended: BTreeSet<u64>,
    /// The allocations of its exec tasks.
    pub(crate) execs: BTreeSet<Token>,
    /// Those that hold an unfinished task of this job, or are kept for it.
    pub(crate) allocations: BTreeSet<Token>,
    /// How many tasks are in those.
    pub(crate) out: u64,
    /// A large retry is still arriving, so the job must not finish yet.
    pub(crate) reopening_until: Option<Millis>,
    pub(crate) listing: Option<Listing>,
    pub(crate) likeness: Likeness,
    /// Since it became free to start, or since its latest task did.
    pub(crate) waiting_since: Millis,
    pub(crate) indexed: Option<index::Place>,
    /// The digest of what events have last said about it.
    pub(crate) announced: u64,
}

/// The stored state of a job. It holds all that a list of jobs shows, so lists read no specs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub user: String,
    pub queue: String,
    pub name: String,
    pub state: State,
    pub submitted_at: Millis,
    /// Cores in thousandths, memory, cards, and memory of each card, for one task.
    pub asks: (u64, Option<u64>, u32, Option<u64>),
    /// Pending, running, succeeded, failed and cancelled tasks.
    pub counts: [u64; 5],
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub endless: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Option<Millis>,
    /// When its last dependency succeeded, or it was retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub freed_at: Option<Millis>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_at: Option<Millis>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub finished_at: Option<Millis>,
    /// Why it was cancelled as a whole, or else why its first failed task failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    /// It was submitted under `require_identity`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) is_verified: bool,
    /// It will end so, whatever its tasks do.
    #[serde(default, skip_serializing_if = "is_default")]
    pub verdict: Option<State>,
    /// Positions that wait, and have never been tried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) fresh: Ranges,
    /// Positions that were cancelled before any attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dropped: Ranges,
    /// Final records on the shelves for succeeded, failed and cancelled tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) shelved: [u64; 3],
    /// Tried tasks at these positions are still being cancelled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cancelling: Option<Ranges>,
    /// The jobs that have yet to succeed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: BTreeSet<JobId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kept: Kept,
    /// A gang's current attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) launch: Option<Box<gang::Launch>>,
    /// How many exec tasks it has had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) execs: u64,
    /// Who wants the events of each unfinished exec task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) exec_callers: BTreeMap<u64, Caller>,
    /// Callers who want its end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) waiting: Vec<Caller>,
    /// Callers who want each of its events.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) following: Vec<Caller>,
}

impl JobRecord {
    pub(crate) fn new(spec: &JobSpec, now: Millis) -> Self {
        let demand = &spec.task_at(0).demand;
        Self {
            user: spec.user.clone().unwrap_or_else(|| "unknown".into()),
            queue: spec.queue.clone().unwrap_or_else(|| DEFAULT_QUEUE.into()),
            name: spec.label(),
            submitted_at: now,
            asks: (demand.cpus(), demand.memory, demand.gpus, demand.gpu_memory),
            key: spec.key.clone(),
            priority: spec.priority.unwrap_or(0),
            endless: spec.is_endless(),
            time_limit_ms: spec.time_limit_ms,
            not_before: spec.not_before.map(|time| match time {
                NotBefore::At(at) => at,
                NotBefore::DelayMs(delay) => now + delay,
            }),
            fresh: std::iter::once(0..spec.task_count()).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn ready_at(&self) -> Option<Millis> {
        self.not_before.max(self.freed_at).map(|at| at.max(self.submitted_at))
    }

    pub fn counts(&self) -> Counts {
        let [pending, running, succeeded, failed, cancelled] = self.counts;
        Counts { pending, running, succeeded, failed, cancelled }
    }

    /// The job without its tasks, and without the reason for which it may be waiting.
    pub fn view(&self, id: JobId) -> view::Job {
        let mut job = view::Job::default();
        job.id = id;
        job.key.clone_from(&self.key);
        job.name.clone_from(&self.name);
        job.user.clone_from(&self.user);
        job.queue.clone_from(&self.queue);
        (job.state, job.priority, job.hold, job.endless) = (self.state, self.priority, self.hold, self.endless);
        job.time_limit = self.time_limit_ms.map(|ms| ms as f64 / 1000.0);
        (job.cpus, job.memory, job.gpus, job.gpu_memory) =
            (units::cores(self.asks.0), self.asks.1, self.asks.2, self.asks.3);
        job.submitted_at = Timestamp(self.submitted_at);
        job.started_at = self.started_at.map(Timestamp);
        job.finished_at = self.finished_at.map(Timestamp);
        job.reason = self.shown_reason().cloned();
        job.counts = self.counts();
        job
    }

    pub(crate) fn shown_reason(&self) -> Option<&Reason> {
        self.reason.as_ref().filter(|_| self.state.is_final() || self.verdict.is_some())
    }

    pub(crate) fn may_use(&self, shelf: Shelf) -> bool {
        self.is_damaged()
            || (shelf == Shelf::Exec && self.execs > 0)
            || shelf.slot().is_some_and(|slot| self.shelved[slot] > 0)
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.verdict == Some(State::Failed)
    }
}

impl Job {
    /// A job as it is stored. What is not in its record is still to be attached.
    pub fn stored(id: JobId, spec: Arc<JobSpec>, record: JobRecord) -> Self {
        Self {
            id,
            likeness: Likeness::of(&record.user, &spec),
            waiting_since: record.ready_at().unwrap_or(record.submitted_at),
            spec,
            indexed: Some(index::Place::of(&record)),
            announced: crate::events::digest(&record),
            record,
            tried: BTreeMap::new(),
            due: BTreeSet::new(),
            backing_off: BTreeSet::new(),
            ended: BTreeSet::new(),
            execs: BTreeSet::new(),
            allocations: BTreeSet::new(),
            out: 0,
            reopening_until: None,
            listing: None,
        }
    }

    pub(crate) fn max_lost(&self) -> u32 {
        self.spec.max_lost.unwrap_or(DEFAULT_MAX_LOST)
    }

    /// Tasks that could start, if nothing else held the job back.
    pub(crate) fn ready_tasks(&self) -> u64 {
        self.record.fresh.count() + self.due.len() as u64
    }

    pub(crate) fn is_over(&self) -> bool {
        self.ready_tasks() == 0
            && self.backing_off.is_empty()
            && self.allocations.is_empty()
            && self.execs.is_empty()
            && self.ended.is_empty()
            && self.reopening_until.is_none()
    }

    /// Takes up to `most` consecutive tasks to start. Those that were tried before go first.
    pub(crate) fn take(&mut self, most: u64) -> Option<Range<u64>> {
        let Some(first) = self.due.pop_first() else { return self.record.fresh.take_first(most) };
        let mut end = first + 1;
        while end - first < most && self.due.remove(&end) {
            end += 1;
        }
        Some(first..end)
    }

    /// Takes back tasks that were never started.
    pub(crate) fn put_back(&mut self, positions: Range<u64>) {
        let mut start = positions.start;
        for (tried, _) in self.tried.range(positions.clone()) {
            self.due.insert(*tried);
            self.record.fresh.insert(start..*tried);
            start = tried + 1;
        }
        self.record.fresh.insert(start..positions.end);
    }

    /// The number of the attempt that this task is making, or will make next.
    pub(crate) fn attempt_at(&self, position: u64) -> u32 {
        self.tried.get(&position).map_or(0, TaskRecord::attempts_made) + 1
    }

    /// The members of `positions`, less the tail of an endless job.
    pub(crate) fn finite<'a>(&self, positions: &'a Ranges) -> impl Iterator<Item = Range<u64>> + use<'a> {
        let end = if self.record.endless { self.spec.task_count() } else { limits::INDEX + 2 };
        positions.iter().filter(move |range| range.end != end)
    }

    pub(crate) fn count_tasks(&self) -> [u64; 5] {
        let count = |positions| self.finite(positions).map(|range| range.end - range.start).sum::<u64>();
        // An allocation executes one task at a time. The rest of its run is still pending.
        let running = self.out.min(self.allocations.len() as u64);
        let pending = count(&self.record.fresh) + (self.due.len() + self.backing_off.len()) as u64 + self.out - running;
        let [succeeded, failed, cancelled] = self.record.shelved;
        [pending, running + self.ended.len() as u64, succeeded, failed, cancelled + count(&self.record.dropped)]
    }

    pub(crate) fn accounts_for_every_task(&self) -> bool {
        let record = &self.record;
        let elsewhere = (self.backing_off.len() + self.ended.len()) as u64
            + self.out
            + record.dropped.count()
            + record.shelved.iter().sum::<u64>();
        self.ready_tasks() + elsewhere == self.spec.task_count()
    }

    /// Gives up on a job whose state is damaged.
    pub(crate) fn abandon(&mut self, reason: Reason) {
        (self.record.fresh, self.record.dropped, self.record.cancelling) = Default::default();
        (self.tried, self.due, self.backing_off, self.ended, self.record.launch) = Default::default();
        self.record.verdict = Some(State::Failed);
        self.record.reason = Some(reason);
    }
}
