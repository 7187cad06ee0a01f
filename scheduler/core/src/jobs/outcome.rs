//! What becomes of a task when an attempt ends.

use fairq_common::protocol::{End, Outcome};
use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, State};

use serde::{Deserialize, Serialize};

use super::task::{self, AttemptRecord, Shelf, Site, TaskRecord};
use crate::Cluster;
use crate::cluster::Timer;
use crate::policy::reclaim;
use crate::store::Set;
use crate::turn::TaskWrite;
use crate::workers::allocation::{RunTask, Stop};

const FIRST_BACK_OFF_MS: u64 = 1000;
const LONGEST_BACK_OFF_MS: u64 = 5 * 60_000;
/// A stored run of results is cut at this size, so that a page reads little more than it shows.
const RUN_RECORD_BYTES: usize = 64 * 1024;
const REASON_BYTES: usize = 2000;

/// An attempt that has ended.
pub(crate) struct Ending {
    pub task: RunTask,
    pub outcome: Outcome,
    pub stop: Option<Stop>,
    /// The outcome is the scheduler's, since the worker gave none.
    pub is_lost: bool,
    /// Its start was reported on its own.
    pub was_running: bool,
}

/// What an attempt's end counts as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Succeeded,
    /// Counted against `retries`.
    Failed(Reason),
    /// Counted against `max_lost`.
    Lost(Reason),
    Cancelled(Reason),
    /// Counted against nothing.
    Preempted(Reason),
}

impl Verdict {
    pub fn reason(&self) -> Option<&Reason> {
        match self {
            Self::Succeeded => None,
            Self::Failed(reason) | Self::Lost(reason) | Self::Cancelled(reason) | Self::Preempted(reason) => {
                Some(reason)
            }
        }
    }
}

/// Consecutive first-time successes of one job, on their way to one record.
#[derive(Default)]
struct Streak {
    first: (JobId, u64),
    outcomes: Vec<Outcome>,
    bytes: usize,
}

pub(crate) fn back_off_ms(failures: u32) -> u64 {
    (FIRST_BACK_OFF_MS << failures.saturating_sub(1).min(20)).min(LONGEST_BACK_OFF_MS)
}

impl Cluster {
    /// Records attempts that ended one after another in one allocation.
    pub(crate) fn end_attempts(&mut self, site: &Site, endings: Vec<Ending>) {
        let mut streak = Streak::default();
        let ran_its_course =
            |ending: &&Ending| ending.stop.is_none() && !ending.is_lost && ending.outcome.started.is_some();
        for ending in endings.iter().rev().take(2).filter(ran_its_course) {
            let job = self.jobs.get(&ending.task.job).filter(|job| ending.task.position < job.spec.task_count());
            job.into_iter().for_each(|job| self.history.learn(job, ending.outcome.micros / 1000));
        }
        for ending in endings {
            let RunTask { job: id, position, .. } = ending.task;
            if let Some(started) = ending.outcome.started.as_ref().filter(|_| !ending.was_running) {
                self.announce_start(id, position, &site.worker, started);
            }
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            let is_exec = position >= job.spec.task_count();
            job.out -= u64::from(!is_exec);
            let is_plain =
                ending.outcome.end == End::Succeeded && ending.stop.is_none() && ending.outcome.started.is_some();
            // A caller who waits for one task is answered from its own record, without a read.
            let is_awaited = !job.record.waiting.is_empty() && job.spec.task_count() == 1;
            if !is_plain || is_awaited || is_exec || job.spec.is_gang() || job.tried.contains_key(&position) {
                self.end_attempt(site, ending);
                continue;
            }
            job.record.shelved[0] += 1;
            self.announce_success(id, position, &site.worker, &ending.outcome);
            if (streak.first.0, streak.first.1 + streak.outcomes.len() as u64) != (id, position)
                || streak.bytes > RUN_RECORD_BYTES
            {
                self.store_streak(
                    site,
                    std::mem::replace(&mut streak, Streak { first: (id, position), ..Streak::default() }),
                );
            }
            streak.bytes += ending.outcome.weight();
            streak.outcomes.push(ending.outcome);
        }
        self.store_streak(site, streak);
    }

    fn store_streak(&mut self, site: &Site, streak: Streak) {
        if streak.outcomes.is_empty() {
            return;
        }
        let (id, position) = streak.first;
        let member =
            [Shelf::Succeeded.key(id, position).into_bytes(), task::encode_run(site, &streak.outcomes)].concat();
        self.count_endless_bytes(id, position, member.len());
        self.changes.commit.insert(Set::Tasks, member);
        self.touch(id);
    }

    fn end_attempt(&mut self, site: &Site, ending: Ending) {
        let (RunTask { job: id, position, .. }, now) = (ending.task, self.now);
        let verdict = self.verdict(&ending);
        let job = &self.jobs[&id];
        let mut task = job.tried.get(&position).cloned().unwrap_or_default();
        let (state, reason) = match &verdict {
            Verdict::Succeeded => (State::Succeeded, None),
            Verdict::Failed(reason) | Verdict::Lost(reason) => (State::Failed, Some(reason.clone())),
            Verdict::Cancelled(reason) | Verdict::Preempted(reason) => (State::Cancelled, Some(reason.clone())),
        };
        task.push(AttemptRecord {
            number: task.attempts_made() + 1,
            state,
            reason: reason.clone(),
            site: site.clone(),
            finished_at: task::finish_time(&ending.outcome).filter(|_| !ending.is_lost).unwrap_or(now),
            outcome: ending.outcome,
            is_lost: ending.is_lost,
        });
        (task.state, task.reason, task.not_before) = (state, reason, None);
        match verdict {
            _ if position >= job.spec.task_count() => self.end_exec(id, position, task),
            _ if job.spec.is_gang() => self.end_member(id, position, task, verdict),
            Verdict::Failed(_) if task.failures < job.spec.retries.unwrap_or(0) => {
                task.failures += 1;
                task.not_before = Some(now + back_off_ms(task.failures));
                self.requeue(id, position, task);
            }
            Verdict::Preempted(_) => self.requeue(id, position, task),
            Verdict::Lost(reason) if task.losses < job.max_lost() => {
                task.losses += 1;
                task.not_before = reclaim::pause_ms(&reason).map(|pause| now + pause);
                self.requeue(id, position, task);
            }
            Verdict::Lost(reason) => {
                let message = format!("{reason}; max_lost is {}, so it is not run again", job.max_lost());
                self.shelve(id, position, TaskRecord { reason: Some(reason.reworded(message)), ..task });
            }
            _ => self.shelve(id, position, task),
        }
    }

    /// Once a cancel has been committed, the task ends cancelled however it exits.
    fn verdict(&self, ending: &Ending) -> Verdict {
        let bounded = |reason: &Reason| reason.shortened(REASON_BYTES);
        match (&ending.stop, &ending.outcome.end) {
            (Some(Stop::Cancel), _) => Verdict::Cancelled(self.jobs[&ending.task.job].cancel_reason()),
            (_, End::Succeeded) => Verdict::Succeeded,
            (_, End::Failed(reason) | End::Faulted(reason)) => Verdict::Failed(bounded(reason)),
            (_, End::Interrupted(reason)) => Verdict::Lost(bounded(reason)),
            (Some(Stop::Gang), End::Stopped) => self.stopped_member(ending.task.job),
            (Some(Stop::Host), End::Stopped) => {
                Verdict::Cancelled(Reason::new(Code::JobEnded, "stopped, since its job has ended there"))
            }
            (Some(Stop::Idle(reason)), End::Stopped) => Verdict::Lost(reason.clone()),
            (Some(Stop::Preempt(reason)), End::Stopped) => Verdict::Preempted(reason.clone()),
            (None, End::Stopped) => Verdict::Lost(Reason::new(Code::WorkerStopped, "the worker stopped it unasked")),
        }
    }

    /// Puts a task back for a further attempt.
    pub(super) fn requeue(&mut self, id: JobId, position: u64, mut task: TaskRecord) {
        task.state = State::Pending;
        self.announce_end(id, position, &task);
        self.timers.extend(task.not_before.map(|at| (at, Timer::BackedOff(id, position))));
        let job = self.job_mut(id);
        if task.not_before.is_some() { &mut job.backing_off } else { &mut job.due }.insert(position);
        let replaces = job.tried.insert(position, task.clone()).is_some();
        self.changes.tasks.insert((Shelf::Tried, id, position), TaskWrite { replaces, record: Some(task) });
        self.touch(id);
    }

    pub(crate) fn end_back_off(&mut self, id: JobId, position: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.tried.get(&position).is_some_and(|task| task.not_before <= Some(self.now))
            && job.backing_off.remove(&position)
        {
            job.due.insert(position);
            self.touch(id);
        }
    }

    /// Stores a task that has reached its final state.
    pub(crate) fn shelve(&mut self, id: JobId, position: u64, task: TaskRecord) {
        self.announce_end(id, position, &task);
        let shelf = Shelf::of(task.state);
        let job = self.job_mut(id);
        shelf.slot().into_iter().for_each(|slot| job.record.shelved[slot] += 1);
        if let Some(reason) =
            task.reason.as_ref().filter(|_| task.state == State::Failed && job.record.reason.is_none())
        {
            let place = if job.spec.task_count() > 1 {
                format!("task {}: ", job.spec.index_at(position))
            } else {
                String::new()
            };
            job.record.reason = Some(reason.reworded(format!("{place}{reason}")));
        }
        if job.tried.remove(&position).is_some() {
            self.changes.tasks.insert((Shelf::Tried, id, position), TaskWrite { replaces: true, record: None });
        }
        let bytes = task.attempts.iter().map(|attempt| attempt.outcome.weight() + 300).sum();
        self.count_endless_bytes(id, position, bytes);
        // A retry in this turn may have taken an older record off the same shelf.
        let write =
            self.changes.tasks.entry((shelf, id, position)).or_insert(TaskWrite { replaces: false, record: None });
        write.record = Some(task);
        self.touch(id);
    }
}
