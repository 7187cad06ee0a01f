//! How long a task will run, from its time limit and from what its user has run before.
//!
//! The history is in memory only, so a new leader starts from time limits alone.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::spec::{DEFAULT_GRACE_MS, JobSpec};
use fairq_common::time::Millis;

use super::packing::{Unhashed, scramble};
use crate::Cluster;
use crate::jobs::Job;
use crate::workers::allocation::Allocation;

const HISTORIES_KEPT: usize = 100_000;

/// The last two run times, in ms, of each group of tasks that tend to be alike.
#[derive(Default)]
pub(crate) struct History(HashMap<u64, [u64; 2], Unhashed>);

/// What a job's groups are made from: its user, and its program with its request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Likeness(u64, u64);

impl Likeness {
    pub fn of(user: &str, spec: &JobSpec) -> Self {
        let mut hasher = DefaultHasher::new();
        user.hash(&mut hasher);
        let (user, task) = (hasher.finish(), spec.task_at(0));
        (&task.program, &task.demand).hash(&mut hasher);
        Self(user, hasher.finish())
    }
}

/// From the closest to the widest: the same program, request and limit; the same limit; and the
/// user's other jobs with a limit, or without one.
fn groups(job: &Job) -> [u64; 3] {
    let (Likeness(user, program), limit) = (job.likeness, job.record.time_limit_ms);
    [
        scramble(program, limit.unwrap_or(0)),
        scramble(user, limit.unwrap_or(0)),
        scramble(user, limit.map_or(0, |_| u64::MAX)),
    ]
}

impl History {
    pub fn learn(&mut self, job: &Job, ms: u64) {
        if self.0.len() > HISTORIES_KEPT {
            self.0.retain(|key, _| key.is_multiple_of(2) == ms.is_multiple_of(2));
        }
        for group in groups(job) {
            self.0.entry(group).and_modify(|times| *times = [times[1], ms]).or_insert([ms; 2]);
        }
    }

    /// `None` if there is nothing to go by.
    pub fn run_time(&self, job: &Job) -> Option<u64> {
        let limit = job.record.time_limit_ms;
        // Run times are skewed, and a mean would let one long run keep a user's short ones waiting.
        let learned = groups(job).iter().find_map(|group| self.0.get(group)).map(|times| times[0].min(times[1]));
        learned.map(|ms| ms.min(limit.unwrap_or(ms))).or(limit)
    }
}

/// When an allocation should be free again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Expected {
    pub at: Millis,
    /// Neither a limit nor the history says so.
    pub is_guess: bool,
}

impl Cluster {
    /// With `by_limit`, a time limit overrides the forecast.
    pub(crate) fn expected_end(&self, allocation: &Allocation, by_limit: bool) -> Expected {
        let began = allocation.current.as_ref().map_or(allocation.assigned_at, |current| current.at);
        let ran = self.now.saturating_sub(began);
        let Some(job) = allocation.job().and_then(|id| self.job(id)) else {
            return Expected { at: self.now, is_guess: true };
        };
        if !allocation.stops.is_empty() {
            return Expected { at: self.now + job.spec.grace_ms.unwrap_or(DEFAULT_GRACE_MS).min(ran), is_guess: false };
        }
        let limit = job.record.time_limit_ms;
        match limit.filter(|_| by_limit).or(allocation.forecast_ms.filter(|ms| *ms > ran)) {
            Some(ms) => Expected { at: began + ms.min(limit.unwrap_or(ms)).max(ran), is_guess: false },
            // What has outrun its forecast is given its whole limit, or else as long again.
            None => Expected { at: began + limit.unwrap_or(2 * ran).max(ran), is_guess: limit.is_none() },
        }
    }
}
