//! The largest of the recent values.

use std::collections::VecDeque;

use crate::clock::Moment;

/// Holds only the values that no later one has reached, so the first is the largest.
#[derive(Default)]
pub struct Peak(VecDeque<(Moment, u64)>);

impl Peak {
    pub fn note(&mut self, at: Moment, value: u64) {
        while self.0.back().is_some_and(|(_, earlier)| *earlier <= value) {
            self.0.pop_back();
        }
        self.0.push_back((at, value));
    }

    /// Forgets what was noted before `from`.
    pub fn since(&mut self, from: Moment) -> u64 {
        while self.0.front().is_some_and(|(at, _)| *at < from) {
            self.0.pop_front();
        }
        self.0.front().map_or(0, |(_, value)| *value)
    }
}
