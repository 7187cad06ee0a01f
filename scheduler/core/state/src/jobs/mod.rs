//! The unfinished jobs, with their counts and which of them have changed.
//!
//! A change marks its job as *touched*. [`Jobs::refresh`] then works out the job's state, and marks it as
//! *changed*, so that the end of the turn stores it once.

mod callers;
mod dependencies;
mod gang;
mod job;
mod lists;
mod pairs;
mod placing;
mod recalled;
mod record;
mod resize;
mod results;
mod sparse;
mod spec;
mod storing;
pub mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State, text};

pub use self::callers::{Caller, Callers};
use self::dependencies::Dependencies;
pub use self::dependencies::{DependencyNews, Fate};
pub use self::gang::Launch;
pub use self::job::Job;
pub use self::lists::{ListChanges, Lists};
use self::pairs::Pairs;
pub use self::pairs::{SPOILED_RANGES, TaskEnds};
pub use self::recalled::{KeyRecord, Recalled};
pub use self::record::{JobRecord, Kept, RECORD_BYTES};
pub use self::resize::Resize;
pub use self::results::LARGE_RESULT_BYTES;
pub use self::spec::Spec;
pub use self::storing::{JobWrite, TaskWrite};
use self::task::Shelf;

#[derive(Default)]
pub struct Jobs {
    /// The unfinished jobs, and those that finished in this turn.
    table: BTreeMap<JobId, Box<Job>>,
    totals: Totals,
    /// Unfinished jobs by queue, and then by state: pending, starting, running.
    by_queue: BTreeMap<String, [u64; 3]>,
    by_user: BTreeMap<String, UserTally>,
    with_large_results: BTreeSet<JobId>,
    dependencies: Dependencies,
    pairs: Pairs,
    touched: BTreeSet<JobId>,
    changed: BTreeSet<JobId>,
    task_writes: BTreeMap<(Shelf, JobId, u64), TaskWrite>,
}

/// The counts that include finished jobs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub last_id: JobId,
    /// The jobs that have succeeded, failed and been cancelled.
    pub finished: [u64; 3],
    /// Roughly what the finished jobs that are still stored take in Redis.
    pub history_bytes: u64,
}

/// One user's unfinished jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UserTally {
    pub pending: u64,
    /// Those that are starting or running.
    pub running: u64,
    /// Roughly what they take in Redis, without their results.
    pub bytes: u64,
}

/// What `update` may change of a job.
pub struct Settings {
    pub queue: String,
    pub priority: i32,
    pub hold: bool,
    pub time_limit_ms: Option<u64>,
    /// It is given if the demand changes.
    pub resize: Option<Resize>,
}

impl Jobs {
    pub fn with_totals(totals: Totals) -> Self {
        Self { totals, ..Self::default() }
    }

    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.table.get(&id).map(Box::as_ref)
    }

    pub fn unfinished(&self, id: JobId) -> Option<&Job> {
        self.get(id).filter(|job| !job.record.state.is_final())
    }

    /// The jobs with an id above `id`, in order.
    pub fn after(&self, id: JobId) -> impl Iterator<Item = &Job> {
        self.table.range(id.saturating_add(1)..).map(|(_, job)| job.as_ref())
    }

    /// An id below which are all the unfinished jobs that were submitted by `time`, and no later one.
    pub fn first_id_after(&self, time: Millis) -> JobId {
        // A job whose record was damaged has a new time under its old id, and is final.
        let unfinished_from = |id| self.table.range(id..).map(|(_, job)| &job.record).find(|it| !it.state.is_final());
        let is_later = |id| unfinished_from(id).is_none_or(|record| record.submitted_at > time);
        let (mut low, mut high) = (0, if is_later(0) { 0 } else { self.totals.last_id + 1 });
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if is_later(middle) { (low, middle) } else { (middle + 1, high) };
        }
        low
    }

    pub(crate) fn count_in_memory(&self) -> usize {
        self.table.len()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// For each queue with unfinished jobs, how many are pending, starting and running.
    pub fn by_queue(&self) -> &BTreeMap<String, [u64; 3]> {
        &self.by_queue
    }

    /// Each user who has unfinished jobs.
    pub fn by_user(&self) -> &BTreeMap<String, UserTally> {
        &self.by_user
    }

    pub fn tally_of(&self, user: &str) -> UserTally {
        self.by_user.get(user).copied().unwrap_or_default()
    }

    /// Whether a job waits to be refreshed, or to hear of a dependency.
    pub fn has_chores(&self) -> bool {
        !self.touched.is_empty() || self.dependencies.has_news()
    }

    pub fn touch(&mut self, id: JobId) {
        self.touched.insert(id);
    }

    pub fn next_touched(&mut self) -> Option<JobId> {
        self.touched.pop_first()
    }

    /// Takes a new job.
    pub fn admit(&mut self, mut job: Job) {
        (job.filed, job.record.counts) = (None, job.count_tasks());
        self.totals.last_id = job.id;
        self.touch(job.id);
        self.insert(Box::new(job));
    }

    /// Takes an unfinished job that is already stored, with the lists that were stored apart from it.
    pub fn restore(&mut self, mut job: Box<Job>, lists: Option<Lists>) {
        if let Some(mut lists) = lists {
            job.stored_lists = Some(Box::new(lists.clone()));
            lists.swap_with(&mut job.record);
        }
        self.insert(job);
    }

    /// Takes back a finished job for a retry. It waits only for those of its dependencies that are unfinished.
    pub fn reopen(&mut self, mut job: Job, now: Millis) {
        let record = &mut job.record;
        let finished = &mut self.totals.finished[record.state as usize - State::Succeeded as usize];
        *finished = finished.saturating_sub(1);
        self.totals.history_bytes = self.totals.history_bytes.saturating_sub(record.bytes());
        (record.state, record.finished_at, record.verdict, record.reason) = (State::Pending, None, None, None);
        // A hold ends with its job, since a finished job can't be released.
        (record.hold, record.held_for) = (false, None);
        record.after.retain(|dependency| self.unfinished(*dependency).is_some());
        (record.freed_at, job.waiting_since) = (Some(now), now);
        let awaited = BTreeSet::clone(&record.after);
        self.touch(job.id);
        self.insert(Box::new(job));
        awaited.into_iter().for_each(|dependency| self.spread_start(dependency));
    }

    pub fn update(&mut self, id: JobId, settings: Settings) {
        self.recount(id, |job| job.take_settings(settings));
        self.touch(id);
    }

    /// Puts a job on hold that nobody asked to hold.
    pub fn hold_for(&mut self, id: JobId, reason: Reason) {
        let record = &mut self.edit(id).record;
        (record.hold, record.held_for) = (true, Some(Box::new(reason)));
    }

    /// Gives up on a job that can't be run faithfully. It will end as failed.
    pub fn abandon(&mut self, id: JobId, reason: Reason) {
        self.task_writes.retain(|(shelf, job, _), _| (*shelf, *job) != (Shelf::Tried, id));
        self.pairs.note(id, std::iter::once(0..u64::MAX), false);
        let job = self.edit(id);
        (job.record.fresh, job.record.gated, job.record.dropped, job.record.cancelling) = Default::default();
        (job.tried, job.due, job.backing_off, job.ended, job.record.launch) = Default::default();
        (job.record.verdict, job.record.reason, job.filed) = (Some(State::Failed), Some(reason), None);
    }

    /// Works out a job's counts and state, and gives the state. `is_running` says whether an allocation's
    /// current task is this job's.
    pub fn refresh(&mut self, id: JobId, now: Millis, is_running: impl Fn(Token) -> bool) -> State {
        let job = self.edit_quietly(id);
        job.reopening_until.take_if(|until| *until <= now);
        job.record.counts = job.count_tasks();
        let (record, counts) = (&job.record, job.record.counts());
        let state = match record.verdict {
            // Between two of its tasks an array is still running, but not while none is placed.
            _ if !job.is_over() && !job.is_placed() => State::Pending,
            _ if !job.is_over()
                && (record.state == State::Running || job.allocations.iter().any(|token| is_running(*token))) =>
            {
                State::Running
            }
            _ if !job.is_over() && record.shelved == [0; 3] && job.ended.is_empty() => State::Starting,
            _ if !job.is_over() => State::Running,
            // Every task had succeeded before the cancel came.
            Some(State::Cancelled) if job.has_succeeded() => State::Succeeded,
            Some(verdict) => verdict,
            None if counts.failed > 0 => State::Failed,
            None if !record.dropped.is_empty() || counts.cancelled > 0 => State::Cancelled,
            None => State::Succeeded,
        };
        if state != record.state {
            self.recount(id, |job| job.record.state = state);
        }
        if state.is_final() {
            self.finish(id, now);
        }
        self.changed.insert(id);
        state
    }

    fn finish(&mut self, id: JobId, now: Millis) {
        let job = self.edit_quietly(id);
        let is_single = job.spec.task_count() == 1 || job.spec.is_gang();
        let record = &mut job.record;
        let (counts, total) = (record.counts(), record.counts.iter().sum());
        let tasks = || text::count(total, "task");
        record.finished_at = Some(now);
        record.verdict.take_if(|_| record.state == State::Succeeded);
        record.reason = match (record.state, record.reason.take()) {
            (_, reason) if record.verdict.is_some() => reason,
            (State::Failed, reason) if is_single => reason,
            (State::Failed, first) => {
                let first = first.map(|reason| format!("; {reason}")).unwrap_or_default();
                let rest = if record.has_given_up && counts.cancelled > 0 {
                    ", and max_failures cancelled the rest"
                } else {
                    ""
                };
                Some(Reason::new(Code::TasksFailed, format!("{} of {} failed{rest}{first}", counts.failed, tasks())))
            }
            (State::Cancelled, _) if let Some(other) = record.unmet => Some(Reason::new(
                Code::DependencyFailed,
                format!(
                    "{} of {} were cancelled, since those of job {other} did not succeed",
                    counts.cancelled,
                    tasks()
                ),
            )),
            (State::Cancelled, _) => {
                Some(Reason::new(Code::Cancelled, format!("{} of {} were cancelled", counts.cancelled, tasks())))
            }
            _ => None,
        };
        let record = &self.table[&id].record;
        self.totals.finished[record.state as usize - State::Succeeded as usize] += 1;
        self.totals.history_bytes += record.bytes();
        self.with_large_results.remove(&id);
        self.dependencies.forget(id, &record.after);
        self.dependencies.finished(id, record.fate());
        self.pairs.forget(id, record);
    }

    fn insert(&mut self, mut job: Box<Job>) {
        let id = job.id;
        job.announced = job.record.digest();
        self.dependencies.add(id, &job.record.after);
        self.pairs.add(id, &job.record);
        if job.record.result_bytes > LARGE_RESULT_BYTES {
            self.with_large_results.insert(id);
        }
        self.table.insert(id, job);
        self.count(id, u64::saturating_add);
    }

    /// Makes a change that may move a job between the counts.
    fn recount(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        self.count(id, u64::saturating_sub);
        change(self.edit_quietly(id));
        self.count(id, u64::saturating_add);
    }

    /// Adds an unfinished job to the counts of its queue and its user, or subtracts it.
    fn count(&mut self, id: JobId, operation: impl Fn(u64, u64) -> u64) {
        fn change<T: Default + PartialEq>(tallies: &mut BTreeMap<String, T>, name: &str, change: impl FnOnce(&mut T)) {
            let tally = match tallies.get_mut(name) {
                Some(tally) => tally,
                None => tallies.entry(name.into()).or_default(),
            };
            change(tally);
            if *tally == T::default() {
                tallies.remove(name);
            }
        }
        let record = &self.table[&id].record;
        if record.state.is_final() {
            return;
        }
        let step = |count: &mut u64, amount| *count = operation(*count, amount);
        change(&mut self.by_queue, &record.queue, |tally| step(&mut tally[record.state as usize], 1));
        change(&mut self.by_user, &record.user, |tally| {
            step(if record.state == State::Pending { &mut tally.pending } else { &mut tally.running }, 1);
            step(&mut tally.bytes, record.own_bytes);
        });
    }

    fn edit(&mut self, id: JobId) -> &mut Job {
        self.touched.insert(id);
        self.edit_quietly(id)
    }

    /// Lends a job for a change from which nothing follows for the job's state.
    fn edit_quietly(&mut self, id: JobId) -> &mut Job {
        self.table.get_mut(&id).expect("a job stays in memory until the end of its last turn")
    }
}

impl Index<JobId> for Jobs {
    type Output = Job;

    fn index(&self, id: JobId) -> &Job {
        &self.table[&id]
    }
}
