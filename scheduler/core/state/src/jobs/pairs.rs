//! `on: each`: arrays whose tasks each wait for the same task of another.
//!
//! A task that waits so is *gated*. The ends of the other's tasks reach it within their own turn, so the stored
//! gates are always true.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use fairq_common::ranges::Ranges;
use fairq_common::spec::JobSpec;
use fairq_common::time::Millis;
use fairq_common::{JobId, limits, text};

use super::{JobRecord, Jobs};

/// A job stops noting where its failures are at this many separate ranges.
pub const SPOILED_RANGES: usize = 1000;

#[derive(Default)]
pub(super) struct Pairs {
    /// Pairs of a job and an unfinished one that waits for its tasks.
    edges: BTreeSet<(JobId, JobId)>,
    news: BTreeMap<JobId, TaskEnds>,
}

/// The positions at which a job's tasks have ended in this turn.
#[derive(Default)]
pub struct TaskEnds {
    pub succeeded: Ranges,
    pub others: Ranges,
}

impl Pairs {
    pub fn add(&mut self, id: JobId, record: &JobRecord) {
        self.edges.extend(record.paired().map(|dependency| (dependency, id)));
    }

    pub fn forget(&mut self, id: JobId, record: &JobRecord) {
        record.paired().for_each(|dependency| _ = self.edges.remove(&(dependency, id)));
    }

    pub fn note(&mut self, id: JobId, positions: impl IntoIterator<Item = Range<u64>>, has_succeeded: bool) {
        if self.dependents(id).next().is_some() {
            let ends = self.news.entry(id).or_default();
            if has_succeeded { &mut ends.succeeded } else { &mut ends.others }.extend(positions);
        }
    }

    fn dependents(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.edges.range((id, 0)..=(id, JobId::MAX)).map(|(_, dependent)| *dependent)
    }
}

impl JobRecord {
    /// A short text that is equal for two arrays with the same indices. An endless one has none.
    pub fn numbering_of(spec: &JobSpec) -> Option<String> {
        let count = Some(spec.task_count()).filter(|_| spec.is_array() && !spec.is_endless())?;
        Some(match (spec.index_at(0), spec.index_at(count - 1)) {
            (first, last) if last - first == count - 1 => format!("{first}-{last}"),
            _ => text::fingerprint(spec.indices().to_string().as_bytes()),
        })
    }

    pub fn paired(&self) -> impl Iterator<Item = JobId> {
        self.paired.iter().copied()
    }

    /// The jobs that a retry of it depends on.
    pub fn awaited(&self) -> BTreeSet<JobId> {
        self.after.iter().copied().chain(self.paired()).collect()
    }

    /// The positions of an array's failed and cancelled tasks, if all are known.
    pub fn unsuccessful(&self) -> Option<Ranges> {
        let is_known = self.spoiled.count() == self.shelved[1] + self.shelved[2] && !self.is_damaged();
        is_known.then(|| self.spoiled.iter().chain(self.dropped.iter()).collect())
    }
}

impl Jobs {
    /// The unfinished jobs that wait for this one task by task.
    pub fn paired_dependents(&self, id: JobId) -> impl Iterator<Item = JobId> {
        self.pairs.dependents(id)
    }

    pub fn take_task_ends(&mut self) -> Option<(JobId, TaskEnds)> {
        self.pairs.news.pop_first()
    }

    /// Whether this task has ended badly, and its dependents have yet to hear of it.
    pub fn is_bad_news(&self, id: JobId, position: u64) -> bool {
        self.pairs.news.get(&id).is_some_and(|ends| ends.others.contains(position))
    }

    pub fn close_gates(&mut self, id: JobId, positions: &Ranges) {
        let record = &mut self.edit(id).record;
        record.gated.insert_all(&record.fresh.remove_all(positions));
    }

    pub fn open_gates(&mut self, id: JobId, positions: &Ranges, now: Millis) {
        let job = self.edit(id);
        job.waiting_since = if job.ready_tasks() == 0 { now } else { job.waiting_since };
        job.record.fresh.insert_all(&job.record.gated.remove_all(positions));
    }

    /// Cancels the gated tasks at these positions, where those of `dependency` did not succeed.
    pub fn spoil(&mut self, id: JobId, dependency: JobId, positions: &Ranges) {
        let record = &mut self.edit(id).record;
        let mut lost = record.gated.remove_all(positions);
        if record.dropped.pieces() + lost.pieces() > limits::CANCELLED_RANGES {
            lost.insert_all(&std::mem::take(&mut record.gated));
        }
        if !lost.is_empty() {
            record.dropped.insert_all(&lost);
            record.unmet.get_or_insert(dependency);
            self.pairs.note(id, lost.iter(), false);
        }
    }
}
