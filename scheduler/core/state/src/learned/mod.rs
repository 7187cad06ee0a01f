//! What the leader has learned of the workload. None of it is stored, so a new leader starts afresh.

mod mix;
mod paces;
mod run_times;

pub use self::mix::{Class, Mix};
pub use self::paces::Paces;
pub use self::run_times::{Likeness, RunTimes, Times};
