//! Tasks whose attempt has ended: they wait for another, or go on a shelf, from which a retry takes them.

use fairq_common::ranges::Ranges;
use fairq_common::time::Millis;
use fairq_common::{JobId, State};

use super::task::{Shelf, TaskRecord};
use super::{Job, Jobs, SPOILED_RANGES, TaskWrite};

/// A job whose results take less than this is never held back for them.
pub const LARGE_RESULT_BYTES: u64 = 64 << 10;
/// An endless job's records go in this many parts, oldest first.
const PARTS: usize = 8;

impl Jobs {
    /// One of the job's own tasks has left its allocation, and will be requeued or shelved.
    pub fn end_attempt(&mut self, id: JobId) {
        self.edit(id).out -= 1;
    }

    /// Counts a first attempt's success, which shares a record with the rest of its run.
    pub fn count_success(&mut self, id: JobId, position: u64) {
        self.pairs.note(id, std::iter::once(position..position + 1), true);
        let job = self.edit_quietly(id);
        job.out -= 1;
        job.record.shelved[0] += 1;
    }

    /// Puts a task back for a further attempt.
    pub fn requeue(&mut self, id: JobId, position: u64, task: TaskRecord) {
        let job = self.edit(id);
        if task.not_before.is_some() { &mut job.backing_off } else { &mut job.due }.insert(position);
        self.keep_tried(id, position, task);
    }

    pub fn end_back_off(&mut self, id: JobId, position: u64, now: Millis) {
        let Some(job) = self.table.get_mut(&id) else { return };
        if job.tried.get(&position).is_some_and(|task| task.not_before <= Some(now))
            && job.backing_off.remove(&position)
        {
            job.due.insert(position);
            self.touch(id);
        }
    }

    /// Stores a task that has reached its final state.
    pub fn shelve(&mut self, id: JobId, position: u64, task: TaskRecord) {
        let has_succeeded = task.state == State::Succeeded;
        self.pairs.note(id, std::iter::once(position..position + 1), has_succeeded);
        let (shelf, job) = (Shelf::of(task.state), self.edit(id));
        if !has_succeeded && job.record.numbering.is_some() && job.record.spoiled.pieces() < SPOILED_RANGES {
            job.record.spoiled.insert(position..position + 1);
        }
        if let Some(slot) = shelf.slot() {
            job.record.shelved[slot] += 1;
        }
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
            self.task_writes.insert((Shelf::Tried, id, position), TaskWrite { replaces: true, record: None });
        }
        // A retry in this turn may have taken an older record off the same shelf.
        self.task_writes.entry((shelf, id, position)).or_default().record = Some(task);
    }

    pub fn shelve_exec(&mut self, id: JobId, position: u64, task: TaskRecord) {
        let record = &mut self.edit(id).record;
        record.exec_callers.remove(&position);
        record.result_bytes += task.weight();
        if record.result_bytes > LARGE_RESULT_BYTES {
            self.with_large_results.insert(id);
        }
        self.task_writes.insert((Shelf::Exec, id, position), TaskWrite { replaces: false, record: Some(task) });
    }

    /// Counts `bytes` that were stored for the task at `position`. An endless job keeps `endless_bytes` at
    /// most, so this may give a position below which its records must be deleted.
    pub fn count_results(&mut self, id: JobId, position: u64, bytes: u64, endless_bytes: u64) -> Option<u64> {
        let record = &mut self.edit(id).record;
        record.result_bytes += bytes;
        if record.result_bytes > LARGE_RESULT_BYTES {
            self.with_large_results.insert(id);
        }
        let record = Some(&mut self.edit_quietly(id).record).filter(|record| record.endless)?;
        let kept = &mut *record.kept;
        kept.bytes += bytes;
        if kept.bytes < endless_bytes / PARTS as u64 {
            return None;
        }
        kept.bytes = 0;
        kept.parts.push_back(position.max(kept.parts.back().copied().unwrap_or(0)));
        if kept.parts.len() < PARTS {
            return None;
        }
        kept.from = kept.parts.pop_front()?;
        record.result_bytes -= record.result_bytes / PARTS as u64;
        Some(kept.from)
    }

    /// The unfinished jobs whose results take more than [`LARGE_RESULT_BYTES`].
    pub fn with_large_results(&self) -> impl Iterator<Item = &Job> {
        self.with_large_results.iter().filter_map(|id| self.get(*id))
    }

    /// Has each job with large results looked at again, since the room for results has changed.
    pub fn touch_large(&mut self) {
        self.touched.extend(&self.with_large_results);
    }

    /// Puts one page of a retry back in line: tasks that never ran, and the records of those that did. The
    /// job doesn't finish before `next_page_by`. It gives the positions of those that never ran.
    pub fn unshelve(
        &mut self,
        id: JobId,
        positions: &Ranges,
        records: Vec<(u64, TaskRecord)>,
        next_page_by: Option<Millis>,
    ) -> Ranges {
        let job = self.edit(id);
        job.reopening_until = next_page_by;
        let untried = job.record.dropped.remove_all(positions);
        job.record.fresh.insert_all(&untried);
        for (position, task) in records {
            let (shelf, job) = (Shelf::of(task.state), self.edit_quietly(id));
            if let Some(slot) = shelf.slot() {
                job.record.shelved[slot] = job.record.shelved[slot].saturating_sub(1);
            }
            job.record.result_bytes = job.record.result_bytes.saturating_sub(task.weight());
            job.record.spoiled.remove(position..position + 1);
            job.due.insert(position);
            self.task_writes.insert((shelf, id, position), TaskWrite { replaces: true, record: None });
            self.keep_tried(id, position, TaskRecord { attempts: task.attempts, ..TaskRecord::default() });
        }
        let record = &mut self.edit_quietly(id).record;
        (record.has_given_up, record.earlier_failures) = (false, record.shelved[1]);
        record.unmet.take_if(|_| record.dropped.is_empty());
        untried
    }

    pub(super) fn keep_tried(&mut self, id: JobId, position: u64, task: TaskRecord) {
        let replaces = self.edit(id).tried.insert(position, task.clone()).is_some();
        self.task_writes.insert((Shelf::Tried, id, position), TaskWrite { replaces, record: Some(task) });
    }
}
