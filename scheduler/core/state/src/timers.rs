//! When the state must next be looked at. A timer only prompts a look, so one that is out of date
//! is harmless.

use std::collections::BTreeSet;

use fairq_common::JobId;
use fairq_common::time::Millis;

use crate::fleet::WorkerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Job(JobId),
    /// The task at this position may be tried again.
    BackedOff(JobId, u64),
    Worker(WorkerId),
    Plan,
    /// A reservation, a timed drain or the period of a budget may begin or end.
    Calendar,
    /// A message to a channel may be due.
    Channels,
    /// The bookkeeping that is done once a minute.
    Minute,
}

#[derive(Default)]
pub struct Timers(BTreeSet<(Millis, Timer)>);

impl Timers {
    pub fn set(&mut self, at: Millis, timer: Timer) {
        self.0.insert((at, timer));
    }

    pub fn unset(&mut self, at: Millis, timer: Timer) {
        self.0.remove(&(at, timer));
    }

    pub fn take_due(&mut self, now: Millis) -> Option<Timer> {
        self.0.first().filter(|(at, _)| *at <= now)?;
        self.0.pop_first().map(|(_, timer)| timer)
    }

    /// When the first of the chosen timers is due.
    pub fn next(&self, is_chosen: impl Fn(Timer) -> bool) -> Millis {
        self.0.iter().find(|(_, timer)| is_chosen(*timer)).map_or(Millis::MAX, |(at, _)| *at)
    }
}
