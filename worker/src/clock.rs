//! The clock of every limit and deadline on a worker.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Time since boot. It is the same in every process of the host, counts a suspend, and ignores
/// changes of the date.
pub type Moment = Duration;

pub fn now() -> Moment {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The first of the deadlines that are set.
pub fn earliest(deadlines: impl IntoIterator<Item = Option<Moment>>) -> Option<Moment> {
    deadlines.into_iter().flatten().min()
}
