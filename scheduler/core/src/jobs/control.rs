//! What people do to an unfinished job: wait for it, cancel it, change it.

use fairq_common::indices::Indices;
use fairq_common::ranges::Ranges;
use fairq_common::reason::Code;
use fairq_common::request::Update;
use fairq_common::spec::Reply;
use fairq_common::{JobId, Reason, Refusal, State};

use super::Job;
use super::admit::limit_in;
use super::task::TaskRecord;
use crate::cluster::Timer;
use crate::workers::allocation::Stop;
use crate::{Caller, Cluster, Sender};

/// Callers that went away can't be told from patient ones, so the oldest make room.
const CALLERS_KEPT: usize = 256;

impl Job {
    /// The positions of `tasks`, or of every task.
    pub(crate) fn select(&self, tasks: Option<&Indices>) -> Result<Ranges, Refusal> {
        let Some(tasks) = tasks else { return Ok(std::iter::once(0..self.spec.task_count()).collect()) };
        let refuse = |cause: String| Refusal::new("invalid_request", format!("tasks {cause}")).at("tasks");
        if self.spec.is_gang() {
            return Err(refuse("can't be given for a gang, which starts and stops as one".into()));
        }
        match self.spec.indices().select(tasks).map_err(refuse)? {
            none if none.is_empty() => {
                Err(refuse(format!("names none of job {}'s, which are {}", self.id, self.spec.indices())))
            }
            positions => Ok(positions),
        }
    }

    /// Every task of its own has, though exec tasks may still be stopping.
    fn has_succeeded(&self) -> bool {
        let members = self.ended.iter().filter(|rank| self.tried[rank].state == State::Succeeded).count();
        self.record.shelved[0] + members as u64 == self.spec.task_count()
    }

    pub(crate) fn cancel_reason(&self) -> Reason {
        let whole = self.record.reason.clone().filter(|_| self.record.verdict == Some(State::Cancelled));
        whole.unwrap_or_else(|| Reason::new(Code::Cancelled, "cancelled"))
    }
}

impl Cluster {
    /// The job, if it is unfinished and the sender's to change.
    pub(crate) fn own_job(&self, id: JobId, sender: &Sender) -> Result<Option<&Job>, Refusal> {
        let job = self.job(id).filter(|job| !job.record.state.is_final());
        job.map(|job| sender.check_owner(&self.config, &job.record.user).map(|()| job)).transpose()
    }

    /// Stores the sender with the job, to be told of its end. False if the job is not unfinished.
    pub fn wait(&mut self, id: JobId, sender: &Sender) -> Result<bool, Refusal> {
        let is_open = self.own_job(id, sender)?.is_some();
        Ok(is_open && sender.caller.as_ref().is_none_or(|caller| self.subscribe(id, caller, Reply::Finished)))
    }

    pub(crate) fn subscribe(&mut self, id: JobId, caller: &Caller, reply: Reply) -> bool {
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let callers = if reply == Reply::Events { &mut job.record.following } else { &mut job.record.waiting };
        if !callers.contains(caller) {
            // The first is usually the submitter, who has no reason to ask again.
            if callers.len() == CALLERS_KEPT {
                callers.remove(1);
            }
            callers.push(caller.clone());
            self.changes.jobs.insert(id);
        }
        true
    }

    /// Cancelling a job that is final, or unknown here, does nothing.
    pub fn cancel(&mut self, id: JobId, tasks: Option<&Indices>, sender: &Sender) -> Result<(), Refusal> {
        if self.own_job(id, sender)?.is_none() || tasks.is_some_and(|tasks| self.cancel_execs(id, tasks)) {
            return Ok(());
        }
        let job = &self.jobs[&id];
        let positions = job.select(tasks)?;
        if positions.count() < job.spec.task_count() {
            self.cancel_tasks(id, &positions);
            return Ok(());
        }
        let by = sender.login.as_ref().filter(|_| self.config.require_identity.0).map(|login| format!(" by {login}"));
        self.cancel_job(
            id,
            Reason::new(Code::Cancelled, format!("cancelled{}", by.unwrap_or_else(|| " on request".into()))),
        );
        Ok(())
    }

    pub(crate) fn cancel_job(&mut self, id: JobId, reason: Reason) {
        let job = self.job_mut(id);
        // A job whose last task ended earlier in this turn keeps its result.
        if job.record.verdict.is_none() && !job.is_over() && !job.has_succeeded() {
            (job.record.verdict, job.record.reason) = (Some(State::Cancelled), Some(reason));
        }
        let all = std::iter::once(0..job.spec.task_count()).collect();
        self.cancel_tasks(id, &all);
    }

    fn cancel_tasks(&mut self, id: JobId, positions: &Ranges) {
        let job = self.job_mut(id);
        let record = &mut job.record;
        for range in positions.iter() {
            record.fresh.remove(range.clone()).into_iter().for_each(|range| record.dropped.insert(range));
            if job.tried.range(range.clone()).next().is_some() {
                record.cancelling.get_or_insert_default().insert(range);
            }
        }
        for token in job.allocations.clone() {
            self.stop_tasks(token, &Stop::Cancel, |task| task.job == id && positions.contains(task.position));
        }
        self.touch(id);
    }

    /// Each tried task has a record to move, so many take several turns. True when none is left.
    pub(crate) fn cancel_tried_tasks(&mut self, id: JobId, budget: &mut usize) -> bool {
        let job = self.job_mut(id);
        let Some(positions) = job.record.cancelling.take() else { return true };
        let waiting =
            positions.iter().flat_map(|range| job.due.range(range.clone()).chain(job.backing_off.range(range)));
        let mut chosen: Vec<u64> = waiting.copied().take(*budget + 1).collect();
        let is_done = chosen.len() <= *budget;
        chosen.truncate(*budget);
        *budget -= chosen.len();
        job.record.cancelling = (!is_done).then_some(positions);
        for position in chosen {
            self.cancel_unstarted(id, position);
        }
        is_done
    }

    /// Cancels a task that is in no allocation any more, without a further attempt.
    pub(crate) fn cancel_unstarted(&mut self, id: JobId, position: u64) {
        let job = self.job_mut(id);
        job.due.remove(&position);
        job.backing_off.remove(&position);
        let Some(task) = job.tried.get(&position).cloned() else {
            return job.record.dropped.insert(position..position + 1);
        };
        let reason = Some(job.cancel_reason());
        if let Some(at) = task.not_before {
            self.timers.remove(&(at, Timer::BackedOff(id, position)));
        }
        self.shelve(id, position, TaskRecord { state: State::Cancelled, reason, not_before: None, ..task });
    }

    /// False if the job is not unfinished.
    pub fn update(&mut self, id: JobId, update: &Update, sender: &Sender) -> Result<bool, Refusal> {
        let Some(job) = self.own_job(id, sender)? else { return Ok(false) };
        let old_limit = job.record.time_limit_ms;
        let name = update.queue.clone().unwrap_or_else(|| job.record.queue.clone());
        let queue =
            if name == job.record.queue { self.queue(&name)? } else { self.open_queue(&name, &job.record.user)? };
        let time_limit_ms = match update.queue.is_some() || update.time_limit_ms.is_some() {
            true => limit_in(&name, queue, update.time_limit_ms.unwrap_or(old_limit))
                .map_err(|message| Refusal::new("invalid_request", message).at("time_limit"))?,
            false => old_limit,
        };
        self.tally(id, false);
        let job = self.job_mut(id);
        job.record.queue = name;
        job.record.priority = update.priority.unwrap_or(job.record.priority);
        job.record.hold = update.hold.unwrap_or(job.record.hold);
        job.record.time_limit_ms = time_limit_ms;
        if time_limit_ms != old_limit {
            job.allocations.clone().into_iter().for_each(|token| self.retime(token));
        }
        self.tally(id, true);
        self.touch(id);
        Ok(true)
    }
}
