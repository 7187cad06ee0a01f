//! Keeps Redis from filling up. As it nears its `maxmemory`, history leaves first. Then the jobs whose
//! results fill it are held back, and so are the new jobs of a user whose waiting ones fill it.

use fairq_common::time::Millis;
use fairq_common::{Refusal, units};
use fairq_state::jobs::{Job, JobRecord, LARGE_RESULT_BYTES};
use fairq_state::{ClusterState, StoreUse};

/// Each of these is a percentage of `maxmemory`.
const HISTORY_LEAVES_AT: u64 = 70;
const HOLDS_END_AT: u64 = 75;
const HOLDS_BEGIN_AT: u64 = 80;
const NEARLY_FULL_AT: u64 = 90;
/// This much history stays however full Redis is, so that jobs can still be asked how they ended.
const LEAST_HISTORY: u64 = 5;
const LARGE_RESULTS: u64 = 1;
const LARGE_BACKLOG: u64 = 40;

/// A finished job stays at least this long, so that its callers can be answered.
const LEAST_AGE_MS: u64 = 5000;
const LEAST_AGE_WHEN_FULL_MS: u64 = 1000;
/// What a job of format 1, which has no size on record, is taken to free.
const USUAL_BYTES: u64 = 2000;

/// How things stand after a reading of Redis's memory.
pub fn after_reading(state: &ClusterState, used: u64, most: Option<u64>) -> StoreUse {
    let Some(bytes) = most else { return StoreUse::default() };
    let part = |percent| bytes / 100 * percent;
    // The results of tasks that are already out will come whatever is held back. This is a guess, so nothing is
    // deleted for it.
    let coming = |job: &Job| job.record.result_bytes / job.record.shelved.iter().sum::<u64>().max(1) * job.out;
    let expected = used + state.jobs.with_large_results().map(coming).sum::<u64>();
    let holds_from = if state.store.result_cap.is_some() { HOLDS_END_AT } else { HOLDS_BEGIN_AT };
    let result_cap = match used > part(NEARLY_FULL_AT) {
        true => Some(LARGE_RESULT_BYTES),
        false => (expected > part(holds_from)).then_some(part(LARGE_RESULTS).max(LARGE_RESULT_BYTES)),
    };
    StoreUse { most, to_free: used.saturating_sub(part(HISTORY_LEAVES_AT)), result_cap }
}

/// Whether a job must start no further task, for the size of its results.
pub fn holds_back(state: &ClusterState, job: &Job) -> bool {
    state.store.result_cap.is_some_and(|cap| job.record.result_bytes > cap)
}

/// Refuses further jobs of a user whose unfinished ones are what fills Redis.
pub(crate) fn check_user(state: &ClusterState, user: &str) -> Result<(), Refusal> {
    let Some(most) = state.store.most.filter(|_| state.store.result_cap.is_some()) else { return Ok(()) };
    match state.jobs.tally_of(user).bytes {
        bytes if bytes > most / 100 * LARGE_BACKLOG => {
            let message = format!(
                "Redis is nearly full, and the unfinished jobs of {user} take {}; send it again when some have ended",
                units::size(bytes)
            );
            Err(Refusal::new("busy", message))
        }
        _ => Ok(()),
    }
}

/// Jobs that finished before this time may have to be deleted.
pub fn history_horizon(state: &ClusterState) -> Millis {
    let age = match state.store.to_free > 0 || is_over_size(state) {
        true if state.store.result_cap.is_some() => LEAST_AGE_WHEN_FULL_MS,
        true => LEAST_AGE_MS,
        false => u64::MAX,
    };
    state.now.saturating_sub(age.min(state.config.retention.0))
}

/// Whether the oldest finished job must go. If so, it gives roughly the bytes that this frees.
pub fn must_expire(state: &ClusterState, finished_at: Millis, record: Option<&JobRecord>) -> Option<u64> {
    let counted = record.map(JobRecord::bytes).filter(|bytes| *bytes > 0);
    let least = state.store.most.unwrap_or(0) / 100 * LEAST_HISTORY;
    let makes_room = state.store.to_free > 0 && (counted.is_none() || state.jobs.totals().history_bytes > least);
    let is_old = finished_at + state.config.retention.0 < state.now;
    (is_old || is_over_size(state) || makes_room).then_some(counted.unwrap_or(USUAL_BYTES))
}

fn is_over_size(state: &ClusterState) -> bool {
    state.jobs.totals().history_bytes > state.config.history_size.0
}
