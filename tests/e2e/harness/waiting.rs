use std::fmt::Debug;
use std::time::{Duration, Instant};

/// Long enough for a heavily loaded machine. Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// Calls `look` until what it sees is `wanted`, and returns that.
#[track_caller]
pub fn eventually<T: Debug>(what: &str, look: impl FnMut() -> T, wanted: impl FnMut(&T) -> bool) -> T {
    eventually_within(DEADLINE, what, look, wanted)
}

#[track_caller]
pub fn eventually_within<T: Debug>(
    patience: Duration,
    what: &str,
    mut look: impl FnMut() -> T,
    mut wanted: impl FnMut(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if wanted(&seen) {
            return seen;
        }
        assert!(start.elapsed() < patience, "waited {patience:?} until {what}, and last saw {seen:?}");
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(100)));
    }
}
