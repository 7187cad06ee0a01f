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
    let limit = job.record.time_limit_ms;
    // Run times are skewed, and a mean would let one long run keep a user's short ones waiting.
    let learned = times(state, job).map(|times| times.last_two[0].min(times.last_two[1]));
    learned.map(|ms| ms.min(limit.unwrap_or(ms))).or(limit)
}

/// What tasks like it have taken. A limit alone says too little.
pub(crate) fn usual(state: &ClusterState, job: &Job) -> Option<u64> {
    times(state, job).map(|times| times.last_two[0].midpoint(times.last_two[1]))
}

/// How long a task is taken to run, when it asks to pass the earmarked job. To pass a job that has waited
/// long, that is its limit, or else the longest that its like has lately taken.
pub fn time_to_pass(state: &ClusterState, job: &Job) -> Option<u64> {
    match state.backlog.earmark().is_some_and(|held| held.is_aged) {
        true => job.record.time_limit_ms.or_else(|| times(state, job).map(|times| times.longest)),
        false => run_time(state, job),
    }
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
