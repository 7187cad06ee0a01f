//! Remembers recent submissions that had a `message_id`.
//!
//! If a leader dies between its commit and its acknowledgement, the broker delivers the message again. Only
//! unacknowledged messages can come back, so a leader keeps a few times the prefetch of its own receipts. The
//! broker may hold a dead node's deliveries for minutes, so the receipts that it inherits last by age.

use std::collections::{HashMap, VecDeque};

use fairq_common::JobId;
use fairq_common::json::{is_default, to_bytes};
use fairq_common::time::Millis;
use fairq_journal::Journal;
use fairq_journal::store::{Set, numbered, split_number};
use serde::{Deserialize, Serialize};

/// How many of its own latest receipts a leader keeps.
pub const RECEIPTS_KEPT: usize = 20_000;
const INHERITED_MS: u64 = 15 * 60_000;
/// It takes ten busy leaders, one after another within [`INHERITED_MS`], to reach this.
const INHERITED_AT_MOST: usize = 10 * RECEIPTS_KEPT;
const DROPPED_AT_ONCE: usize = 100;

#[derive(Serialize, Deserialize)]
struct Receipt {
    message: String,
    /// Format 1 lists each id.
    #[serde(default, skip_serializing_if = "is_default")]
    jobs: Vec<JobId>,
    /// The first and the last of each run of consecutive ids.
    #[serde(default, skip_serializing_if = "is_default")]
    runs: Vec<(JobId, JobId)>,
}

/// Receipts in the order of their numbers, each with its message's digest.
type Line = VecDeque<(u64, String)>;

pub(crate) struct Receipts {
    /// By digest, the latest receipt's number and its runs.
    by_message: HashMap<String, (u64, Vec<(JobId, JobId)>)>,
    own: Line,
    inherited: Line,
    inherited_at: Millis,
}

impl Receipts {
    pub fn new(now: Millis) -> Self {
        Self { by_message: HashMap::new(), own: Line::new(), inherited: Line::new(), inherited_at: now }
    }

    /// The ids that a message was given.
    pub fn find(&self, digest: &str) -> Option<impl Iterator<Item = JobId>> {
        Some(self.by_message.get(digest)?.1.iter().flat_map(|(first, last)| *first..=*last))
    }

    pub fn keep(&mut self, digest: String, ids: &[JobId], journal: &mut Journal) {
        let receipt = Receipt { message: digest, jobs: Vec::new(), runs: runs_of(ids) };
        let number = journal.keep_receipt(&to_bytes(&receipt));
        self.own.push_back((number, receipt.message.clone()));
        self.by_message.insert(receipt.message, (number, receipt.runs));
        if self.own.len() >= RECEIPTS_KEPT + DROPPED_AT_ONCE {
            let oldest = self.own.drain(..DROPPED_AT_ONCE).collect();
            self.forget(oldest, journal);
        }
    }

    /// Takes a stored member. They must come in order.
    pub fn inherit(&mut self, member: &[u8]) {
        let Some((number, bytes)) = split_number(member) else { return };
        let Ok(Receipt { message, jobs, runs }) = serde_json::from_slice(bytes) else { return };
        self.inherited.push_back((number, message.clone()));
        self.by_message.insert(message, (number, if runs.is_empty() { runs_of(&jobs) } else { runs }));
    }

    /// Drops the inherited receipts that are too old or too many.
    pub fn prune(&mut self, now: Millis, journal: &mut Journal) {
        let kept = if now < self.inherited_at + INHERITED_MS { INHERITED_AT_MOST } else { 0 };
        let oldest = self.inherited.drain(..self.inherited.len().saturating_sub(kept)).collect();
        self.forget(oldest, journal);
    }

    fn forget(&mut self, receipts: Line, journal: &mut Journal) {
        if let Some(((first, _), (last, _))) = receipts.front().zip(receipts.back()) {
            journal.commit().clearings.push((Set::Receipts, numbered(*first), numbered(last + 1)));
        }
        for (number, digest) in receipts {
            if self.by_message.get(&digest).is_some_and(|(latest, _)| *latest == number) {
                self.by_message.remove(&digest);
            }
        }
    }
}

fn runs_of(ids: &[JobId]) -> Vec<(JobId, JobId)> {
    ids.chunk_by(|id, next| id.checked_add(1) == Some(*next)).map(|run| (run[0], run[run.len() - 1])).collect()
}
