//! The samples behind the charts. They are in this process's memory alone.

use std::collections::VecDeque;
use std::sync::Arc;

use fairq_common::State;
use fairq_common::time::{DAY_MS, Millis};

use super::Totals;
use crate::text::percent;

pub const SAMPLE_MS: u64 = 5000;
/// The ranges that can be shown, each with the time between its samples.
const RANGES: [(&str, u64, u64); 3] =
    [("hour", 3_600_000, SAMPLE_MS), ("day", DAY_MS, 180_000), ("week", 7 * DAY_MS, 1_200_000)];
/// A sample has this many users: those with the most usage.
const USERS: usize = 24;

pub struct Sample {
    pub at: Millis,
    /// These three are in percent.
    pub gpus_booked: f64,
    pub gpus_used: Option<f64>,
    pub cpus_booked: f64,
    pub pending: f64,
    pub running: f64,
    /// Each user with their part of all usage and their share, in percent.
    pub users: Vec<(String, f64, f64)>,
}

#[derive(Default)]
pub struct History([VecDeque<Arc<Sample>>; RANGES.len()]);

/// The samples of one range, oldest first.
pub struct Range {
    pub name: &'static str,
    pub step_ms: u64,
    pub samples: Vec<Arc<Sample>>,
}

impl Sample {
    pub fn of(totals: &Totals, at: Millis) -> Self {
        let (summary, all_usage) = (&totals.summary, totals.all_usage());
        let cards = summary.gpus.total as f64;
        let users = totals.users_by_usage().into_iter().take(USERS);
        Self {
            at,
            gpus_booked: percent(totals.gpus_booked(), cards),
            gpus_used: summary.gpus.busy.map(|busy| percent(busy, cards)),
            cpus_booked: percent(summary.cpus.in_use, summary.cpus.total),
            pending: totals.jobs(&[State::Pending]) as f64,
            running: totals.jobs(&[State::Starting, State::Running]) as f64,
            users: users
                .map(|user| (user.name.clone(), percent(user.usage, all_usage), percent(user.share, 1.0)))
                .collect(),
        }
    }
}

impl History {
    pub fn add(&mut self, sample: Sample) {
        let sample = Arc::new(sample);
        for (samples, (_, length_ms, step_ms)) in self.0.iter_mut().zip(RANGES) {
            // The latest takes the place of the one before, until that is a step from its own predecessor.
            if samples.len() > 1 && samples[samples.len() - 1].at < samples[samples.len() - 2].at + step_ms * 9 / 10 {
                samples.pop_back();
            }
            samples.push_back(sample.clone());
            samples.retain(|old| sample.at.checked_sub(old.at).is_some_and(|age| age <= length_ms));
        }
    }

    /// The range of this name, or else the shortest.
    pub fn range(&self, name: &str) -> Range {
        let at = RANGES.iter().position(|(known, ..)| *known == name).unwrap_or(0);
        Range { name: RANGES[at].0, step_ms: RANGES[at].2, samples: self.0[at].iter().cloned().collect() }
    }
}

impl Range {
    pub fn names(&self) -> [&'static str; RANGES.len()] {
        RANGES.map(|(name, ..)| name)
    }
}

#[test]
fn each_range_stays_bounded_and_ends_with_the_latest_sample() {
    let (mut history, totals, end) = (History::default(), Totals::default(), 8 * DAY_MS);
    (0..=end).step_by(60_000).for_each(|at| history.add(Sample::of(&totals, at)));
    for (name, length_ms, step_ms) in RANGES {
        let samples = history.range(name).samples;
        assert!(samples.len() < 800 && samples.last().unwrap().at == end, "{name} has {}", samples.len());
        assert!((length_ms - step_ms..=length_ms).contains(&(end - samples[0].at)), "{name}");
    }
}
