//! Works out a job's state from its tasks, and what follows from a change of it.

use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, State, text};

use super::Job;
use crate::Cluster;
use crate::cluster::{STEPS_PER_TURN, Timer};
use crate::store::Entry;

impl Cluster {
    /// Marks a job as changed.
    pub(crate) fn touch(&mut self, id: JobId) {
        self.changes.touched.insert(id);
    }

    /// Takes an unfinished job into memory.
    pub(crate) fn adopt(&mut self, job: Job) {
        for dependency in &job.record.after {
            self.dependencies.add(*dependency, job.id);
        }
        if let Some(at) = job.record.not_before.filter(|at| *at > self.now) {
            self.timers.insert((at, Timer::Job(job.id)));
        }
        self.mix.learn(&job.spec.task_at(0).demand, job.spec.task_count());
        let id = job.id;
        self.jobs.insert(id, Box::new(job));
        self.tally(id, true);
    }

    /// Adds a job to the counts of its state, or takes it out.
    pub(crate) fn tally(&mut self, id: JobId, add: bool) {
        let record = &self.jobs[&id].record;
        let step = |count: &mut u64| *count = if add { *count + 1 } else { count.saturating_sub(1) };
        let slot = record.state as usize;
        if record.state.is_final() {
            return step(&mut self.meta.finished[slot - State::Succeeded as usize]);
        }
        if !self.tallies.contains_key(&record.queue) {
            self.tallies.insert(record.queue.clone(), [0; 3]);
        }
        self.tallies.get_mut(&record.queue).into_iter().for_each(|tally| step(&mut tally[slot]));
        let user = self.accounts.id(&record.user, &self.config);
        step(&mut self.accounts[user].jobs[slot.min(1)]);
    }

    /// Brings every touched job up to date. Work that would make the commit large is left touched.
    pub(crate) fn settle(&mut self) {
        let mut budget = STEPS_PER_TURN;
        let mut unfinished = Vec::new();
        loop {
            while let Some(id) = self.changes.touched.pop_first() {
                if self.jobs.get(&id).is_some_and(|job| !job.record.state.is_final()) {
                    self.wind_down(id);
                    self.advance_gang(id);
                    unfinished.extend((!self.cancel_tried_tasks(id, &mut budget)).then_some(id));
                    self.refresh(id);
                }
            }
            if !self.pass_on_outcomes(&mut budget) {
                break;
            }
        }
        self.changes.touched.extend(unfinished);
    }

    fn refresh(&mut self, id: JobId) {
        let now = self.now;
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.reopening_until.take_if(|until| *until <= now);
        job.record.counts = job.count_tasks();
        let state = self.state_of(&self.jobs[&id]);
        if state != self.jobs[&id].record.state {
            self.tally(id, false);
            self.job_mut(id).record.state = state;
            self.tally(id, true);
        }
        if state.is_final() {
            self.finish_job(id);
        }
        self.relist(id);
        self.changes.jobs.insert(id);
    }

    fn state_of(&self, job: &Job) -> State {
        let counts = job.record.counts();
        let is_placed = !(job.allocations.is_empty() && job.execs.is_empty() && job.ended.is_empty());
        let has_started = |token| self.allocations[token].current_task().is_some_and(|task| task.job == job.id);
        match job.record.verdict {
            // Between two of its tasks an array is still running, but not while none is placed.
            _ if !job.is_over() && !is_placed => State::Pending,
            _ if !job.is_over() && (job.record.state == State::Running || job.allocations.iter().any(has_started)) => {
                State::Running
            }
            _ if !job.is_over() && job.record.shelved == [0; 3] && job.ended.is_empty() => State::Starting,
            _ if !job.is_over() => State::Running,
            Some(verdict) => verdict,
            None if counts.failed > 0 => State::Failed,
            None if !job.record.dropped.is_empty() || counts.cancelled > 0 => State::Cancelled,
            None => State::Succeeded,
        }
    }

    fn finish_job(&mut self, id: JobId) {
        let now = self.now;
        let job = self.job_mut(id);
        let is_single = job.spec.task_count() == 1 || job.spec.is_gang();
        let record = &mut job.record;
        let counts = record.counts();
        let tasks = text::count(record.counts.iter().sum(), "task");
        record.finished_at = Some(now);
        record.reason = match (record.state, record.reason.take()) {
            (_, reason) if record.verdict.is_some() => reason,
            (State::Failed, reason) if is_single => reason,
            (State::Failed, first) => {
                let first = first.map(|reason| format!("; {reason}")).unwrap_or_default();
                Some(Reason::new(Code::TasksFailed, format!("{} of {tasks} failed{first}", counts.failed)))
            }
            (State::Cancelled, _) => {
                Some(Reason::new(Code::Cancelled, format!("{} of {tasks} were cancelled", counts.cancelled)))
            }
            _ => None,
        };
        let (state, user, after, not_before) =
            (record.state, record.user.clone(), record.after.clone(), record.not_before);
        after.into_iter().for_each(|dependency| self.dependencies.remove(dependency, id));
        self.dependencies.finished(id, state);
        if let Some(at) = not_before {
            self.timers.remove(&(at, Timer::Job(id)));
        }
        match self.changes.commit.ledger.last_mut() {
            Some(Entry::Charge { user: same, jobs }) if *same == user => *jobs += 1,
            _ => {
                let account = self.accounts.id(&user, &self.config);
                self.accounts[account].charge(now, self.config.half_life.0);
                self.changes.commit.ledger.push(Entry::Charge { user, jobs: 1 });
            }
        }
    }

    /// A job that the caller knows to be in memory.
    pub(crate) fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a job stays in memory until the end of its last turn")
    }
}
