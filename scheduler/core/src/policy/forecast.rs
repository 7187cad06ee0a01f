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

/// For each group of tasks that tend to be alike.
#[derive(Default)]
pub(crate) struct History(HashMap<u64, RunTimes, Unhashed>);

/// In ms.
#[derive(Clone, Copy)]
struct RunTimes {
    last_two: [u64; 2],
    /// It shrinks by a fifth with each shorter run.
    longest: u64,
}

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
            let times = self.0.entry(group).or_insert(RunTimes { last_two: [ms; 2], longest: ms });
            *times = RunTimes { last_two: [times.last_two[1], ms], longest: ms.max(times.longest - times.longest / 5) };
        }
    }

    fn of(&self, job: &Job) -> Option<&RunTimes> {
        groups(job).iter().find_map(|group| self.0.get(group))
    }

    /// `None` if there is nothing to go by.
    pub fn run_time(&self, job: &Job) -> Option<u64> {
        let limit = job.record.time_limit_ms;
        // Run times are skewed, and a mean would let one long run keep a user's short ones waiting.
        let learned = self.of(job).map(|times| times.last_two[0].min(times.last_two[1]));
        learned.map(|ms| ms.min(limit.unwrap_or(ms))).or(limit)
    }

    /// What tasks like it have taken. A limit alone says too little.
    pub fn usual(&self, job: &Job) -> Option<u64> {
        self.of(job).map(|times| times.last_two[0].midpoint(times.last_two[1]))
    }

    /// For when it must not take longer: its limit, or else the longest lately.
    pub fn bound(&self, job: &Job) -> Option<u64> {
        job.record.time_limit_ms.or_else(|| self.of(job).map(|times| times.longest))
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
    /// How long a task is taken to run, when it asks to pass the reserved job.
    pub(super) fn time_to_pass(&self, job: &Job) -> Option<u64> {
        let is_aged = self.reservation.as_ref().is_some_and(|held| held.is_aged);
        if is_aged { self.history.bound(job) } else { self.history.run_time(job) }
    }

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
