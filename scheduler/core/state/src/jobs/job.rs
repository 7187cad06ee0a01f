//! One job, with the places of its tasks.
//!
//! Each task is in exactly one place: `gated`, `fresh`, `dropped`, an allocation, `due`, `backing_off`, `ended`, or
//! a final record that the job only counts. So a waiting task that has never been tried costs no memory,
//! and neither does a finished one.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ops::Range;
use std::sync::Arc;

use fairq_common::protocol::Token;
use fairq_common::ranges::Ranges;
use fairq_common::reason::Code;
use fairq_common::spec::{After, DEFAULT_GRACE_MS, DEFAULT_MAX_LOST, Dependency, JobSpec, Program, Tasks};
use fairq_common::time::Millis;
use fairq_common::view::Condition;
use fairq_common::{JobId, Reason, State};

use super::task::{Shelf, TaskRecord};
use super::{JobRecord, Lists, Settings, Spec};
use crate::backlog::Shape;
use crate::learned::Likeness;
use crate::stored::index::Filing;

#[derive(Debug)]
pub struct Job {
    pub id: JobId,
    pub spec: Spec,
    pub record: JobRecord,
    /// The history of each unfinished task that has had an attempt.
    pub tried: BTreeMap<u64, TaskRecord>,
    /// Tried tasks that may start again.
    pub due: BTreeSet<u64>,
    pub backing_off: BTreeSet<u64>,
    /// A gang's members whose attempt is over, while others' are not.
    pub ended: BTreeSet<u64>,
    /// The allocations of its exec tasks, by position.
    pub execs: BTreeMap<u64, Token>,
    /// The allocations that hold an unfinished task of this job, or are kept for it.
    pub allocations: BTreeSet<Token>,
    /// How many tasks are in those.
    pub out: u64,
    pub likeness: Likeness,
    /// When it became free to start, or when its latest task was placed.
    pub waiting_since: Millis,
    /// The conditions in its `after` other than success.
    conditions: BTreeMap<JobId, Condition>,
    /// A large retry is still arriving, so the job must not finish yet.
    pub(super) reopening_until: Option<Millis>,
    /// Where the stored index has it.
    pub(super) filed: Option<Filing>,
    /// What is stored of its lists, if they are stored apart from the record.
    pub(super) stored_lists: Option<Box<Lists>>,
    /// The digest of what events have last said about it.
    pub(super) announced: u64,
}

impl Job {
    /// A job as its record has it, without its tried tasks and its allocations.
    pub fn stored(id: JobId, mut spec: Arc<JobSpec>, record: JobRecord) -> Self {
        if let Some(resize) = &record.resize {
            resize.apply_to(Arc::make_mut(&mut spec));
        }
        if let Some(width) = record.width {
            Arc::make_mut(&mut spec).tasks = Tasks::Nodes(width);
        }
        let condition = |after: &After| match after.job {
            Dependency::Id(id) if after.on != Condition::Success => Some((id, after.on)),
            _ => None,
        };
        Self {
            id,
            conditions: spec.after.iter().filter_map(condition).collect(),
            likeness: Likeness::of(&record.user, &spec),
            waiting_since: record.ready_at().unwrap_or(record.submitted_at),
            filed: Some(Filing::of(&record)),
            announced: record.digest(),
            spec: Spec::new(spec),
            record,
            tried: BTreeMap::new(),
            due: BTreeSet::new(),
            backing_off: BTreeSet::new(),
            ended: BTreeSet::new(),
            execs: BTreeMap::new(),
            allocations: BTreeSet::new(),
            out: 0,
            reopening_until: None,
            stored_lists: None,
        }
    }

    /// Packs its spec. `shapes` are those of its neighbours, which it shares if it can.
    pub fn pack(&mut self, shapes: &mut HashSet<Arc<Shape>>) {
        let own = Shape::of(self);
        let shape = shapes.get(&own).cloned().unwrap_or_else(|| Arc::new(own));
        shapes.insert(shape.clone());
        self.spec.pack(shape);
    }

    /// A job that is in memory gets them through [`Jobs::update`](super::Jobs::update).
    pub fn take_settings(&mut self, Settings { queue, priority, hold, time_limit_ms, resize }: Settings) {
        let record = &mut self.record;
        (record.queue, record.priority, record.time_limit_ms, record.hold) = (queue, priority, time_limit_ms, hold);
        record.held_for.take_if(|_| !hold);
        if let Some(resize) = resize {
            resize.apply_to(self.spec.edit());
            (record.asks, record.resize) = (JobRecord::asks_of(&self.spec), Some(Box::new(resize)));
            self.likeness = Likeness::of(&record.user, &self.spec);
        }
    }

    pub fn condition_on(&self, dependency: JobId) -> Condition {
        self.conditions.get(&dependency).copied().unwrap_or_default()
    }

    pub fn max_lost(&self) -> u32 {
        self.spec.max_lost.unwrap_or(DEFAULT_MAX_LOST)
    }

    pub fn grace_ms(&self) -> u64 {
        self.spec.grace_ms.unwrap_or(DEFAULT_GRACE_MS)
    }

    /// How many tasks could start, if nothing else held the job back.
    pub fn ready_tasks(&self) -> u64 {
        self.record.fresh.count() + self.due.len() as u64
    }

    /// The positions of those tasks, in the order in which they start. Tasks that were tried before go first.
    pub fn ready_ranges(&self, longest: u64) -> impl Iterator<Item = Range<u64>> {
        let mut due = self.due.iter().copied().peekable();
        let tried = std::iter::from_fn(move || {
            let first = due.next()?;
            let mut end = first + 1;
            while end - first < longest && due.next_if_eq(&end).is_some() {
                end += 1;
            }
            Some(first..end)
        });
        tried.chain(self.record.fresh.iter())
    }

    /// How many more allocations its `max_parallel` allows.
    pub fn parallel_room(&self) -> u64 {
        self.spec.most_parallel().map_or(u64::MAX, |most| most.saturating_sub(self.allocations.len() as u64))
    }

    pub fn is_over(&self) -> bool {
        self.ready_tasks() == 0
            && self.record.gated.is_empty()
            && self.backing_off.is_empty()
            && !self.is_placed()
            && self.reopening_until.is_none()
    }

    pub fn is_placed(&self) -> bool {
        !(self.allocations.is_empty() && self.execs.is_empty() && self.ended.is_empty())
    }

    /// Whether every task of its own has succeeded. Exec tasks may still be stopping.
    pub fn has_succeeded(&self) -> bool {
        let members = self.ended.iter().filter(|rank| self.tried[rank].state == State::Succeeded).count();
        self.record.shelved[0] + members as u64 == self.spec.task_count()
    }

    /// Whether it is a gang of which a retry has brought back only some members.
    pub fn is_half_retried(&self) -> bool {
        self.spec.is_gang() && self.ready_tasks() > 0 && self.record.shelved != [0; 3] && self.record.verdict.is_none()
    }

    /// The shelves that a retry reads. A gang is retried as one, with the members that succeeded.
    pub fn shelves_to_retry(&self) -> &'static [Shelf] {
        if self.spec.is_gang() { &Shelf::FINAL } else { &Shelf::FINAL[1..] }
    }

    /// The number of the attempt that this task is making, or will make next.
    pub fn attempt_at(&self, position: u64) -> u32 {
        self.tried.get(&position).map_or(0, TaskRecord::attempts_made) + 1
    }

    /// What the exec task at this position runs.
    pub fn exec_command(&self, position: u64) -> Option<&Program> {
        let (_, (end, command)) = self.record.exec_commands.range(..=position).next_back()?;
        (position < *end).then_some(command)
    }

    pub fn cancel_reason(&self) -> Reason {
        let whole = self.record.reason.clone().filter(|_| self.record.verdict == Some(State::Cancelled));
        whole.unwrap_or_else(|| match self.spec.max_failures.filter(|_| self.record.has_given_up) {
            Some(most) => Reason::new(Code::MaxFailures, format!("cancelled, since max_failures is {most}")),
            None if let Some(other) = self.record.unmet => {
                Reason::new(Code::DependencyFailed, format!("the same task of job {other} did not succeed"))
            }
            None => Reason::new(Code::Cancelled, "cancelled"),
        })
    }

    /// The part of `positions` that runs on to the end of an endless job.
    pub fn endless_tail(&self, positions: &Ranges) -> Option<Range<u64>> {
        positions.iter().next_back().filter(|last| self.record.endless && last.end == self.spec.task_count())
    }

    pub(super) fn count_tasks(&self) -> [u64; 5] {
        let count = |positions: &Ranges| {
            positions.count() - self.endless_tail(positions).map_or(0, |tail| tail.end - tail.start)
        };
        // An allocation executes one task at a time. The rest of its run is still pending.
        let running = self.out.min(self.allocations.len() as u64);
        let pending = count(&self.record.fresh)
            + self.record.gated.count()
            + (self.due.len() + self.backing_off.len()) as u64
            + self.out
            - running;
        let [succeeded, failed, cancelled] = self.record.shelved;
        [pending, running + self.ended.len() as u64, succeeded, failed, cancelled + count(&self.record.dropped)]
    }

    pub fn accounts_for_every_task(&self) -> bool {
        let record = &self.record;
        let elsewhere = (self.backing_off.len() + self.ended.len()) as u64
            + self.out
            + record.gated.count()
            + record.dropped.count()
            + record.shelved.iter().sum::<u64>();
        self.ready_tasks() + elsewhere == self.spec.task_count()
    }
}
