//! The last estimates of when jobs start. Only queries read them, and no decision does.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use fairq_common::JobId;
use fairq_common::time::Millis;

/// Estimates are kept for a millisecond for each so many steps that they took, so that however often people ask,
/// making them takes a small part of the leader's time.
const STEPS_PER_MS: u64 = 200;
/// While nothing happens, they are kept this long.
const QUIET_MS: u64 = 2000;

pub struct Estimates {
    pub starts: HashMap<JobId, Millis>,
    /// What it cost to make them.
    pub steps: usize,
}

/// With their time, and the number of the last event before them.
#[derive(Default)]
pub struct LastEstimates(Mutex<Option<(Arc<Estimates>, Millis, u64)>>);

impl LastEstimates {
    pub fn get(&self, now: Millis, seq: u64, make: impl FnOnce() -> Estimates) -> Arc<Estimates> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        last.take_if(|(old, at, old_seq)| {
            now >= *at + if seq == *old_seq { QUIET_MS } else { old.steps as u64 / STEPS_PER_MS }
        });
        last.get_or_insert_with(|| (Arc::new(make()), now, seq)).0.clone()
    }
}
