//! Replays workloads through the scheduler's own core, on virtual time.
//!
//! The core is told only what a real one would be: a task's true run time stays with the stand-in
//! for its worker until the task ends.

pub mod history;
mod input;
mod misses;
pub mod openb;
mod stage;
pub mod swf;
mod waits;

pub use misses::Misses;
pub use stage::{Arrival, Stage, Visit};
pub use waits::Waits;
