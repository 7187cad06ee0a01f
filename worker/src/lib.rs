//! The worker of fairq.
#![allow(dead_code)]

#[doc(hidden)]
pub mod holdings;
mod options;

use fairq_common::Endpoint;

#[doc(hidden)]
pub use self::options::Options;

/// A worker, and the Rust functions that it offers.
#[derive(Default)]
pub struct Worker {}

impl Worker {
    pub fn new() -> Self {
        Self::default()
    }

    /// Call it first in `main`. It never returns in a keeper or a function's process.
    #[doc(hidden)]
    pub fn serve_if_helper(&self) {}

    /// Runs the worker, on a runtime of its own, until it has drained.
    #[doc(hidden)]
    pub fn run(self, _options: Options, _endpoint: Endpoint) -> anyhow::Result<()> {
        anyhow::bail!("this build's worker can't run tasks")
    }
}
