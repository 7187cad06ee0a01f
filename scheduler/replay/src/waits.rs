//! The usual figures of a schedule.

use fairq_common::time::Millis;
use serde::Serialize;

/// Bounded slowdown treats a shorter job as this long, so that tiny jobs don't swamp the mean.
const SHORTEST_MS: u64 = 10_000;

/// Times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Waits {
    pub jobs: u64,
    pub mean_wait: f64,
    pub mean_bounded_slowdown: f64,
    pub longest_wait: f64,
}

impl Waits {
    /// Works them out from each job's times of submission, start and end.
    pub fn of(jobs: impl IntoIterator<Item = (Millis, Millis, Millis)>) -> Self {
        let mut all = Self::default();
        for (submitted, started, ended) in jobs {
            let (wait, run) = (started.saturating_sub(submitted), ended.saturating_sub(started));
            all.jobs += 1;
            all.mean_wait += wait as f64 / 1000.0;
            all.mean_bounded_slowdown += ((wait + run) as f64 / run.max(SHORTEST_MS) as f64).max(1.0);
            all.longest_wait = all.longest_wait.max(wait as f64 / 1000.0);
        }
        all.mean_wait /= all.jobs.max(1) as f64;
        all.mean_bounded_slowdown /= all.jobs.max(1) as f64;
        all
    }
}
