//! `after`: jobs that wait for others to succeed.

use std::collections::{BTreeSet, VecDeque};

use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, State};

use crate::Cluster;

#[derive(Default)]
pub(crate) struct Dependencies {
    /// Pairs of a job and one that waits for it.
    edges: BTreeSet<(JobId, JobId)>,
    /// Waiting jobs that have yet to hear how a job ended. A long chain takes several turns.
    news: VecDeque<(JobId, JobId, State)>,
}

impl Dependencies {
    pub fn add(&mut self, dependency: JobId, dependent: JobId) {
        self.edges.insert((dependency, dependent));
    }

    pub fn remove(&mut self, dependency: JobId, dependent: JobId) {
        self.edges.remove(&(dependency, dependent));
    }

    pub fn finished(&mut self, id: JobId, state: State) {
        let edges = self.edges.extract_if((id, 0)..=(id, JobId::MAX), |_| true);
        self.news.extend(edges.map(|(_, dependent)| (dependent, id, state)));
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    pub fn awaited(&self) -> impl Iterator<Item = JobId> {
        self.edges.iter().map(|(dependency, _)| *dependency).collect::<BTreeSet<_>>().into_iter()
    }
}

pub(crate) fn failure(dependency: JobId, state: State) -> Reason {
    let ended = if state == State::Cancelled { "was cancelled" } else { "failed" };
    Reason::new(Code::DependencyFailed, format!("job {dependency}, which had to succeed first, {ended}"))
}

impl Cluster {
    /// Frees or cancels the jobs that waited for finished ones. False if there was nothing to do.
    pub(crate) fn pass_on_outcomes(&mut self, budget: &mut usize) -> bool {
        let steps = self.dependencies.news.len().min(*budget);
        *budget -= steps;
        for (id, dependency, state) in self.dependencies.news.drain(..steps).collect::<Vec<_>>() {
            let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.record.state.is_final()) else { continue };
            if state == State::Succeeded {
                job.record.after.remove(&dependency);
                (job.record.freed_at, job.waiting_since) = (Some(self.now), self.now);
                self.touch(id);
            } else {
                self.cancel_job(id, failure(dependency, state));
            }
        }
        steps > 0
    }
}
