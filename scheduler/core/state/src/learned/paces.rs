//! What one user's kinds of task have lately been like.

use std::collections::BTreeMap;

use fairq_common::time::Millis;

/// What was learned of a kind is dropped after this long without news.
const LASTS_MS: u64 = 10_000;
const KINDS_BEFORE_PRUNING: usize = 64;

#[derive(Default)]
pub struct Paces {
    kinds: BTreeMap<u64, Pace>,
    /// How many kinds the last pruning left. The next waits for twice as many.
    kept: usize,
}

#[derive(Default)]
struct Pace {
    length: u64,
    at: Millis,
    /// Where and when one last succeeded.
    success: Option<(String, Millis)>,
}

impl Paces {
    /// How many tasks of this kind a run may have.
    pub fn length(&self, kind: u64, now: Millis) -> u64 {
        self.kinds.get(&kind).filter(|pace| pace.at + LASTS_MS > now).map_or(1, |pace| pace.length)
    }

    /// Where and when a task of this kind last succeeded.
    pub fn last_success(&self, kind: u64) -> Option<(&str, Millis)> {
        let (worker, at) = self.kinds.get(&kind)?.success.as_ref()?;
        Some((worker, *at))
    }

    pub(crate) fn set(&mut self, kind: u64, length: u64, succeeded_on: Option<&str>, now: Millis) {
        if self.kinds.len() > KINDS_BEFORE_PRUNING.max(2 * self.kept) {
            self.kinds.retain(|_, pace| pace.at + LASTS_MS > now);
            self.kept = self.kinds.len();
        }
        let pace = self.kinds.entry(kind).or_default();
        (pace.length, pace.at) = (length, now);
        if let Some(worker) = succeeded_on {
            pace.success = Some((worker.into(), now));
        }
    }
}
