//! How long a task will run, from its time limit and from what its user has run before.

use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::jobs::Job;
use fairq_state::learned::Times;

/// When an allocation should be free again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Expected {
    pub at: Millis,
    /// Neither a limit nor the history says so.
    pub is_guess: bool,
}

/// `None` if there is nothing to go by.
pub fn run_time(state: &ClusterState, job: &Job) -> Option<u64> {
    // Without a limit nothing bounds the harm of too short a forecast, so that takes the longer of the two means.
    let Some(limit) = job.record.time_limit_ms else { return usual(state, job) };
    let typical = times(state, job).map_or(limit, |times| times.typical.min(limit));
    // A limit that is new for its user is a sign of other work, so it counts as much as their history.
    let is_known = state.run_times.knows_limit(job.likeness, limit);
    Some(if is_known { typical } else { (u128::from(typical) * u128::from(limit)).isqrt() as u64 })
}

/// What tasks like it have taken on average. A limit alone says too little.
pub(crate) fn usual(state: &ClusterState, job: &Job) -> Option<u64> {
    times(state, job).map(|times| times.mean.min(job.record.time_limit_ms.unwrap_or(u64::MAX)))
}

/// The task's limit, or else the longest that its like has lately taken.
pub(crate) fn longest(state: &ClusterState, job: &Job) -> Option<u64> {
    job.record.time_limit_ms.or_else(|| times(state, job).map(|times| times.longest))
}

/// With `by_limit`, a time limit overrides the forecast.
pub(crate) fn expected_end(state: &ClusterState, allocation: &Allocation, by_limit: bool) -> Expected {
    let began = allocation.began_at();
    let ran = state.now.saturating_sub(began);
    let Some(job) = state.job_of(allocation) else { return Expected { at: state.now, is_guess: true } };
    if !allocation.stops.is_empty() {
        return Expected { at: state.now + job.grace_ms().min(ran), is_guess: false };
    }
    let limit = job.record.time_limit_ms;
    match limit.filter(|_| by_limit).or(allocation.forecast_ms.filter(|ms| *ms > ran)) {
        Some(ms) => Expected { at: began + ms.min(limit.unwrap_or(ms)).max(ran), is_guess: false },
        // What has outrun its forecast is given its whole limit, or else as long again.
        None => Expected { at: began + limit.unwrap_or(2 * ran).max(ran), is_guess: limit.is_none() },
    }
}

fn times<'a>(state: &'a ClusterState, job: &Job) -> Option<&'a Times> {
    state.run_times.of(job.likeness, job.record.time_limit_ms)
}
