//! `retry`: reopens a job for its failed and cancelled tasks.
//!
//! Their histories are in the store, and there may be a million, so they come a page a turn.

use fairq_common::indices::Indices;
use fairq_common::{JobId, Refusal, State};

use super::Job;
use super::task::{Shelf, TaskRecord};
use crate::cluster::Timer;
use crate::turn::TaskWrite;
use crate::{Cluster, Sender};

/// If the next page is later than this, its sender has gone and the job may finish.
const PAGE_PATIENCE_MS: u64 = 10_000;

/// What was fetched for one page of a retry. It must be the first thing in its turn, so that
/// nothing has changed since.
pub struct Reopening {
    /// The job, unless it is in memory.
    pub stored: Option<Job>,
    /// Records from [`Job::shelves_to_retry`], with their positions.
    pub records: Vec<(u64, TaskRecord)>,
    pub is_first: bool,
    pub is_last: bool,
}

impl Job {
    /// A gang is retried as one, with the members that succeeded.
    pub fn shelves_to_retry(&self) -> &'static [Shelf] {
        if self.spec.is_gang() { &Shelf::FINAL } else { &Shelf::FINAL[1..] }
    }
}

impl Cluster {
    pub fn retry(
        &mut self,
        id: JobId,
        tasks: Option<&Indices>,
        page: Reopening,
        sender: &Sender,
    ) -> Result<(), Refusal> {
        // A deposed leader reads pages that its successor wrote, which need not fit its memory. Its
        // commit is fenced, so it only has to get that far.
        let stored = page.stored.as_ref().filter(|job| job.record.state.is_final());
        let job = self.job(id).or(stored).ok_or_else(|| Refusal::no_job(id))?;
        sender.check_owner(&self.config, &job.record.user)?;
        let positions = job.select(tasks)?;
        let mut records = page.records;
        records.retain(|(position, _)| positions.contains(*position) && *position >= job.record.kept.from);
        let mut dropped = job.record.dropped.clone();
        let undropped: Vec<_> = positions.iter().flat_map(|range| dropped.remove(range)).collect();
        let has_work = !records.is_empty() || !undropped.is_empty();
        self.check_retry(job, has_work || !page.is_first || !page.is_last)?;
        match page.stored {
            Some(job) if has_work && !self.jobs.contains_key(&id) => self.reopen(job),
            _ if !self.jobs.contains_key(&id) => return Ok(()),
            _ => {}
        }
        let until = (!page.is_last).then_some(self.now + PAGE_PATIENCE_MS);
        self.timers.extend(until.map(|at| (at, Timer::Job(id))));
        let job = self.job_mut(id);
        job.reopening_until = until;
        job.record.dropped = dropped;
        undropped.into_iter().for_each(|range| job.record.fresh.insert(range));
        for (position, record) in records {
            self.unshelve(id, position, record);
        }
        self.touch(id);
        Ok(())
    }

    fn check_retry(&self, job: &Job, has_work: bool) -> Result<(), Refusal> {
        let (id, record) = (job.id, &job.record);
        let conflict = |message: String| Err(Refusal::new("conflict", message));
        if record.is_damaged() {
            return conflict(format!("job {id}'s stored record was damaged; submit it again"));
        }
        if !record.state.is_final() && (record.verdict.is_some() || record.cancelling.is_some()) {
            return conflict(format!("job {id} is still being cancelled; retry it when it has ended"));
        }
        if !has_work || record.state == State::Succeeded {
            return conflict(format!("job {id} has no failed or cancelled task to retry, or none among those named"));
        }
        self.open_queue(&record.queue, &record.user)?;
        if record.state.is_final() {
            self.check_pending_cap(&record.user, 1)?;
        }
        for dependency in record.after.iter().filter(|_| record.state.is_final()) {
            match self.owner_and_state(*dependency) {
                Some((_, State::Failed | State::Cancelled)) => {
                    return conflict(format!(
                        "job {id} comes after job {dependency}, which did not succeed; retry that first"
                    ));
                }
                None => return conflict(format!("job {id} comes after job {dependency}, which is past its retention")),
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn reopen(&mut self, mut job: Job) {
        let id = job.id;
        (job.record.freed_at, job.waiting_since) = (Some(self.now), self.now);
        let finished = &mut self.meta.finished[job.record.state as usize - State::Succeeded as usize];
        *finished = finished.saturating_sub(1);
        let record = &mut job.record;
        (record.state, record.finished_at, record.verdict, record.reason) = (State::Pending, None, None, None);
        // A hold ends with its job, since a finished job can't be released.
        record.hold = false;
        record.after.retain(|dependency| self.owner_and_state(*dependency).is_some_and(|(_, state)| !state.is_final()));
        self.adopt(job);
        self.announce_arrival(id, "job.retried");
    }

    fn unshelve(&mut self, id: JobId, position: u64, record: TaskRecord) {
        let shelf = Shelf::of(record.state);
        let record = TaskRecord { attempts: record.attempts, ..TaskRecord::default() };
        self.changes.tasks.insert((shelf, id, position), TaskWrite { replaces: true, record: None });
        self.changes
            .tasks
            .insert((Shelf::Tried, id, position), TaskWrite { replaces: false, record: Some(record.clone()) });
        let job = self.job_mut(id);
        shelf.slot().into_iter().for_each(|slot| job.record.shelved[slot] = job.record.shelved[slot].saturating_sub(1));
        job.tried.insert(position, record);
        job.due.insert(position);
    }
}
