//! Remembers recent submissions that had a `message_id`.
//!
//! If a leader dies between its commit and its acknowledgement, the broker delivers the message
//! again. Only unacknowledged messages can come back, so a few times the prefetch is enough.

use std::collections::{HashMap, VecDeque};

use fairq_common::JobId;
use fairq_common::json::to_bytes;
use serde::{Deserialize, Serialize};

use crate::Cluster;
use crate::store::Set;

pub const KEPT: usize = 10_000;

/// What tells one message from another.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// Of its `message_id`, sender and body.
    pub fingerprint: String,
    pub is_redelivered: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    message: String,
    jobs: Vec<JobId>,
}

#[derive(Default)]
pub(crate) struct Receipts {
    jobs: HashMap<String, Vec<JobId>>,
    order: VecDeque<String>,
}

impl Receipts {
    pub fn find(&self, delivery: &Delivery) -> Option<&Vec<JobId>> {
        delivery.is_redelivered.then(|| self.jobs.get(&delivery.fingerprint)).flatten()
    }

    pub fn remember(&mut self, receipt: Receipt) {
        if self.jobs.insert(receipt.message.clone(), receipt.jobs).is_none() {
            self.order.push_back(receipt.message);
        }
        if self.order.len() > KEPT
            && let Some(oldest) = self.order.pop_front()
        {
            self.jobs.remove(&oldest);
        }
    }
}

impl Cluster {
    pub(crate) fn keep_receipt(&mut self, delivery: &Delivery, jobs: &[JobId]) {
        let receipt = Receipt { message: delivery.fingerprint.clone(), jobs: jobs.to_vec() };
        self.meta.receipts += 1;
        self.changes.commit.append(Set::Receipts, self.meta.receipts, KEPT as u64, &to_bytes(&receipt));
        self.receipts.remember(receipt);
    }
}
