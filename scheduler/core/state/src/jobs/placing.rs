//! Tasks on their way into allocations and back: starts, hand-backs, cancels and exec tasks.

use std::collections::BTreeSet;
use std::ops::Range;

use fairq_common::protocol::Token;
use fairq_common::ranges::Ranges;
use fairq_common::spec::Program;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State};

use super::task::TaskRecord;
use super::{Caller, Jobs};

impl Jobs {
    /// Takes one of the [`Job::ready_ranges`](super::Job::ready_ranges), or its start, for an allocation.
    pub fn take(&mut self, id: JobId, positions: Range<u64>) {
        let job = self.edit(id);
        if job.due.contains(&positions.start) {
            for position in positions {
                job.due.remove(&position);
            }
        } else {
            job.record.fresh.remove(positions);
        }
    }

    /// The job has just been served, so its wait begins anew.
    pub fn note_served(&mut self, id: JobId, now: Millis) {
        self.edit(id).waiting_since = now;
    }

    /// An allocation holds `tasks` of the job's own tasks, or is kept for it.
    pub fn attach(&mut self, id: JobId, token: Token, tasks: u64) {
        if let Some(job) = self.table.get_mut(&id) {
            job.out += tasks;
            job.allocations.insert(token);
        }
    }

    pub fn detach(&mut self, id: JobId, token: Token) {
        if let Some(job) = self.table.get_mut(&id) {
            job.allocations.remove(&token);
        }
        self.touch(id);
    }

    /// Takes back tasks that an allocation never started.
    pub fn put_back(&mut self, id: JobId, positions: Range<u64>) {
        let job = self.edit(id);
        job.out -= positions.end - positions.start;
        let mut start = positions.start;
        for (tried, _) in job.tried.range(positions.clone()) {
            job.due.insert(*tried);
            job.record.fresh.insert(start..*tried);
            start = tried + 1;
        }
        job.record.fresh.insert(start..positions.end);
    }

    /// Notes that a task has started. If it is the job's first, it gives how long the job had waited.
    pub fn note_start(&mut self, id: JobId, at: Millis) -> Option<u64> {
        let record = &mut self.edit(id).record;
        if record.started_at.is_some() {
            return None;
        }
        record.started_at = Some(at);
        let waited_ms = at.saturating_sub(record.ready_at().unwrap_or(record.submitted_at));
        self.spread_start(id);
        Some(waited_ms)
    }

    /// The job will end as cancelled, unless its last task has ended earlier in this turn.
    pub fn mark_cancelled(&mut self, id: JobId, reason: Reason) {
        let job = self.edit(id);
        if job.record.verdict.is_none() && !job.is_over() && !job.has_succeeded() {
            (job.record.verdict, job.record.reason) = (Some(State::Cancelled), Some(reason));
        }
    }

    /// The job's other tasks are about to be cancelled for `max_failures`.
    pub fn give_up(&mut self, id: JobId) {
        self.edit(id).record.has_given_up = true;
    }

    /// Cancels the waiting tasks at these positions. Those that have been tried each have a record to move,
    /// so they are left for [`Jobs::next_to_cancel`].
    pub fn cancel_waiting(&mut self, id: JobId, positions: &Ranges) {
        let job = self.edit(id);
        let mut untried = job.record.fresh.remove_all(positions);
        untried.insert_all(&job.record.gated.remove_all(positions));
        job.record.dropped.insert_all(&untried);
        let tried = positions.iter().filter(|range| job.tried.range(range.clone()).next().is_some()).collect();
        job.record.cancelling.insert_all(&tried);
        self.pairs.note(id, untried.iter(), false);
    }

    /// Up to `most` tried tasks that wait to be cancelled. The job's `cancelling` is cleared with the last.
    pub fn next_to_cancel(&mut self, id: JobId, most: usize) -> Vec<u64> {
        let job = self.edit_quietly(id);
        let waiting = job
            .record
            .cancelling
            .iter()
            .flat_map(|range| job.due.range(range.clone()).chain(job.backing_off.range(range)));
        let mut chosen: Vec<u64> = waiting.copied().take(most + 1).collect();
        if chosen.len() <= most {
            job.record.cancelling = Default::default();
        }
        chosen.truncate(most);
        chosen
    }

    /// Takes one waiting task out of line. It gives the task's record, which must be shelved, if it has one.
    pub fn cancel_one(&mut self, id: JobId, position: u64) -> Option<TaskRecord> {
        let job = self.edit(id);
        job.due.remove(&position);
        job.backing_off.remove(&position);
        if !job.record.fresh.remove(position..position + 1).is_empty() {
            job.record.dropped.insert(position..position + 1);
            self.pairs.note(id, std::iter::once(position..position + 1), false);
        }
        self[id].tried.get(&position).cloned()
    }

    /// Numbers `count` new exec tasks, and gives their positions.
    pub fn add_execs(&mut self, id: JobId, count: u64, command: Program, caller: Option<&Caller>) -> Range<u64> {
        let job = self.edit(id);
        let first = job.spec.first_exec() + job.record.execs;
        job.record.execs += count;
        job.record.exec_callers.extend((first..first + count).filter_map(|position| Some((position, caller?.clone()))));
        self.set_exec_command(id, first..first + count, command);
        first..first + count
    }

    pub fn set_exec_command(&mut self, id: JobId, positions: Range<u64>, command: Program) {
        self.edit(id).record.exec_commands.insert(positions.start, (positions.end, command));
    }

    pub fn attach_exec(&mut self, id: JobId, position: u64, token: Token) {
        if let Some(job) = self.table.get_mut(&id) {
            job.execs.insert(position, token);
        }
    }

    /// A command is forgotten with the last exec task that runs it.
    pub fn detach_exec(&mut self, id: JobId, position: u64) {
        self.touch(id);
        let Some(job) = self.table.get_mut(&id) else { return };
        job.execs.remove(&position);
        if let Some((&first, &(end, _))) = job.record.exec_commands.range(..=position).next_back()
            && job.execs.range(first..end).next().is_none()
        {
            job.record.exec_commands.remove(&first);
        }
    }

    /// Takes the stored record of an unfinished task. False if its job is not in memory.
    pub fn restore_tried(&mut self, id: JobId, position: u64, task: TaskRecord) -> bool {
        self.table.get_mut(&id).map(|job| job.tried.insert(position, task)).is_some()
    }

    /// Puts each restored task that is not `placed` where it waits. It gives the times and positions of
    /// those that are backing off.
    pub fn restore_waiting(&mut self, id: JobId, placed: &BTreeSet<u64>, now: Millis) -> Vec<(Millis, u64)> {
        let (job, mut backing_off) = (self.edit_quietly(id), Vec::new());
        for (position, task) in job.tried.iter().filter(|(position, _)| !placed.contains(position)) {
            if job.record.launch.is_some() {
                job.ended.insert(*position);
            } else if let Some(at) = task.not_before.filter(|at| *at > now) {
                job.backing_off.insert(*position);
                backing_off.push((at, *position));
            } else {
                job.due.insert(*position);
            }
        }
        backing_off
    }
}
