//! `after`: jobs that wait for others as a whole. [`super::pairs`] has those that wait task by task.

use std::collections::{BTreeSet, VecDeque};

use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::view::Condition;
use fairq_common::{JobId, State};

use super::{JobRecord, Jobs};

#[derive(Default)]
pub(super) struct Dependencies {
    /// Pairs of a job and one that waits for it.
    edges: BTreeSet<(JobId, JobId)>,
    /// A long chain takes several turns to hear these.
    news: VecDeque<DependencyNews>,
}

/// That a job has started or ended, for one that waits for it.
pub struct DependencyNews {
    pub dependent: JobId,
    pub dependency: JobId,
    pub fate: Fate,
}

/// All that a condition reads of a job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    pub state: State,
    pub has_started: bool,
    /// It was cancelled because the failure that it was there for didn't happen.
    pub was_not_needed: bool,
}

impl JobRecord {
    pub fn fate(&self) -> Fate {
        let was_not_needed = self.shown_reason().is_some_and(|reason| reason.is(Code::NotNeeded));
        Fate { state: self.state, has_started: self.started_at.is_some(), was_not_needed }
    }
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

    pub fn finished(&mut self, id: JobId, fate: Fate) {
        let edges = self.edges.extract_if((id, 0)..=(id, JobId::MAX), |_| true);
        self.news.extend(edges.map(|(dependency, dependent)| DependencyNews { dependent, dependency, fate }));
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
    pub fn restore_dependency(&mut self, id: JobId, fate: Fate) {
        self.dependencies.finished(id, fate);
    }

    /// Tells those who wait for a job's start, if it has started.
    pub fn spread_start(&mut self, id: JobId) {
        let Some(fate) = self.unfinished(id).map(|job| job.record.fate()).filter(|fate| fate.has_started) else {
            return;
        };
        let Dependencies { edges, news } = &mut self.dependencies;
        let wants = |dependent| self.table.get(&dependent).is_some_and(|job| job.condition_on(id) == Condition::Start);
        let edges = edges.extract_if((id, 0)..=(id, JobId::MAX), |(_, dependent)| wants(*dependent));
        news.extend(edges.map(|(dependency, dependent)| DependencyNews { dependent, dependency, fate }));
    }

    /// Hands over up to `most` pieces of news that waiting jobs have yet to hear.
    pub fn take_dependency_news(&mut self, most: usize) -> Vec<DependencyNews> {
        let news = &mut self.dependencies.news;
        news.drain(..most.min(news.len())).collect()
    }

    /// A job that `id` waited for has met its condition.
    pub fn free(&mut self, id: JobId, dependency: JobId, now: Millis) {
        let job = self.edit(id);
        job.record.after.remove(&dependency);
        if let Some(stored) = &mut job.stored_lists {
            stored.free(dependency);
        }
        (job.record.freed_at, job.waiting_since) = (Some(now), now);
    }
}
