//! A two-way stream of bytes between a client and a task's keeper.
//!
//! The leader and the worker's daemon only pass its frames on, and may lose any. The two ends number their bytes, and
//! keep each until the other has consumed it, so a stream outlasts all that lies between them.

#[cfg(feature = "client")]
mod carry;
pub mod console;
mod flow;
mod frame;

#[cfg(feature = "client")]
pub use self::carry::{Line, Lines, Side};
pub use self::flow::Flow;
pub use self::frame::{Frame, GONE, Head, Open, Target};
