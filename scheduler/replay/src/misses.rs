//! How far the expected starts were from the real ones.

use fairq_common::time::Millis;
use serde::Serialize;

use crate::Visit;

/// An estimate is near if it is off by no more than this, or by half of the real wait.
const NEAR_MS: u64 = 600_000;

/// Of the jobs that had to wait, by what each was told on arrival. Times are in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Misses {
    pub waited: usize,
    pub estimated: usize,
    pub median_wait: f64,
    pub median_error: f64,
    pub p90_error: f64,
    /// The parts of the estimates that were near, and of those that the job started before or after by more.
    pub near: f64,
    pub started_sooner: f64,
    pub started_later: f64,
}

impl Misses {
    /// Works them out from each job's time of submission, and its visit.
    pub fn of<'a>(jobs: impl IntoIterator<Item = (Millis, &'a Visit)>) -> Self {
        let started = jobs.into_iter().filter_map(|(at, visit)| Some((at, visit.started_at?, visit.expected_at)));
        let waited = Vec::from_iter(started.filter(|(at, start, _)| start > at));
        let told =
            Vec::from_iter(waited.iter().filter_map(|(at, start, expected)| Some((start - at, *start, (*expected)?))));
        let quantile = |mut values: Vec<u64>, part: f64| {
            values.sort_unstable();
            values.get((values.len() as f64 * part) as usize).map_or(0.0, |ms| *ms as f64 / 1000.0)
        };
        let errors = Vec::from_iter(told.iter().map(|(_, start, expected)| start.abs_diff(*expected)));
        let part = |is_counted: fn(Millis, Millis, u64) -> bool| {
            let counted =
                told.iter().filter(|(wait, start, expected)| is_counted(*start, *expected, NEAR_MS.max(wait / 2)));
            counted.count() as f64 / told.len().max(1) as f64
        };
        Self {
            waited: waited.len(),
            estimated: told.len(),
            median_wait: quantile(told.iter().map(|(wait, ..)| *wait).collect(), 0.5),
            median_error: quantile(errors.clone(), 0.5),
            p90_error: quantile(errors, 0.9),
            near: part(|start, expected, margin| start.abs_diff(expected) <= margin),
            started_sooner: part(|start, expected, margin| start + margin < expected),
            started_later: part(|start, expected, margin| start > expected + margin),
        }
    }
}
