//! The cluster's time: read from Redis once a term, and counted on from there by a monotonic clock.

use std::time::Duration;

use fairq_common::time::Millis;
use rustix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy)]
pub struct Clock {
    start: Millis,
    boot_ms: u64,
}

impl Clock {
    pub fn starting_at(start: Millis) -> Self {
        Self { start, boot_ms: boot_ms() }
    }

    /// Skips forward if the stored time is ahead of Redis's.
    pub fn at_least(self, time: Millis) -> Self {
        Self { start: self.start + time.saturating_sub(self.now()), ..self }
    }

    pub fn now(&self) -> Millis {
        self.start + boot_ms().saturating_sub(self.boot_ms)
    }

    pub fn until(&self, time: Millis) -> Duration {
        Duration::from_millis(time.saturating_sub(self.now()))
    }
}

/// Unlike `Instant`, this counts a suspend.
fn boot_ms() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec.unsigned_abs() * 1000 + time.tv_nsec.unsigned_abs() / 1_000_000
}
