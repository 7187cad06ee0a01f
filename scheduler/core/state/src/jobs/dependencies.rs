//! `after`: jobs that wait for others to succeed.

use std::collections::{BTreeSet, VecDeque};

use fairq_common::time::Millis;
use fairq_common::{JobId, State};

use super::Jobs;

#[derive(Default)]
pub(super) struct Dependencies {
    /// Pairs of a job and one that waits for it.
    edges: BTreeSet<(JobId, JobId)>,
    /// A long chain takes several turns to hear these.
    news: VecDeque<DependencyEnd>,
}

/// How a job ended, for one that waits for it.
pub struct DependencyEnd {
    pub dependent: JobId,
    pub dependency: JobId,
    pub state: State,
}

impl Dependencies {
    pub fn add(&mut self, dependent: JobId, after: &BTreeSet<JobId>) {
        self.edges.extend(after.iter().map(|dependency| (*dependency, dependent)));
    }

    pub fn forget(&mut self, dependent: JobId, after: &BTreeSet<JobId>) {
        for dependency in after {
            self.edges.remove(&(*dependency, dependent));
        }
    }

    pub fn finished(&mut self, id: JobId, state: State) {
        let edges = self.edges.extract_if((id, 0)..=(id, JobId::MAX), |_| true);
        self.news.extend(edges.map(|(dependency, dependent)| DependencyEnd { dependent, dependency, state }));
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }
}

impl Jobs {
    /// The finished jobs that unfinished ones still wait for, as after a leader died between two commits.
    pub fn finished_dependencies(&self) -> Vec<JobId> {
        let mut ids: Vec<JobId> = self.dependencies.edges.iter().map(|(dependency, _)| *dependency).collect();
        ids.dedup();
        ids.retain(|id| !self.table.contains_key(id));
        ids
    }

    /// Takes the end of one of the [`Jobs::finished_dependencies`].
    pub fn restore_dependency(&mut self, id: JobId, state: State) {
        self.dependencies.finished(id, state);
    }

    /// Hands over up to `most` ends that waiting jobs have yet to hear.
    pub fn take_dependency_ends(&mut self, most: usize) -> Vec<DependencyEnd> {
        let news = &mut self.dependencies.news;
        news.drain(..most.min(news.len())).collect()
    }

    /// A job that `id` waited for has succeeded.
    pub fn free(&mut self, id: JobId, dependency: JobId, now: Millis) {
        let job = self.edit(id);
        job.record.after.remove(&dependency);
        if let Some(stored) = &mut job.stored_lists {
            stored.free(dependency);
        }
        (job.record.freed_at, job.waiting_since) = (Some(now), now);
    }
}
