//! Keeps the store bounded: finished jobs expire, and an endless job keeps only its latest results.

use std::collections::VecDeque;

use fairq_common::JobId;
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

use super::{Set, Table, index, key_field};
use crate::Cluster;
use crate::jobs::JobRecord;
use crate::jobs::task::Shelf;

/// An endless job's records go in this many parts, oldest first.
const PARTS: usize = 8;

/// How much of an endless job's task records is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    /// Records below this position are gone.
    pub from: u64,
    /// The position at which each full part ends.
    parts: VecDeque<u64>,
    /// Of the part that is filling.
    bytes: u64,
}

impl Cluster {
    /// Jobs that finished before this have outlived their retention.
    pub fn retention_horizon(&self) -> Millis {
        self.now.saturating_sub(self.config.retention.0)
    }

    /// Deletes the job of an entry of [`index::finished`]. `record` is what is stored for it.
    pub fn expire(&mut self, entry: String, record: Option<&JobRecord>) {
        let Some(id) = index::job_of(entry.as_bytes()).filter(|id| !self.jobs.contains_key(id)) else { return };
        let commit = &mut self.changes.commit;
        commit.remove(Set::Index, entry);
        commit.delete(Table::Jobs, id.to_string());
        commit.delete(Table::Specs, id.to_string());
        if let Some(record) = record {
            index::Place::of(record).entries(id, &record.user).for_each(|entry| commit.remove(Set::Index, entry));
            record.key.iter().for_each(|key| commit.delete(Table::Keys, key_field(&record.user, key)));
        }
        for shelf in Shelf::ALL.into_iter().filter(|shelf| record.is_none_or(|record| record.may_use(*shelf))) {
            commit.sweeps.push(shelf.range(id));
        }
    }

    /// Counts `bytes` that were stored for an endless job's task at `position`.
    pub(crate) fn count_endless_bytes(&mut self, id: JobId, position: u64, bytes: usize) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.record.endless) else { return };
        let kept = &mut job.record.kept;
        kept.bytes += bytes as u64;
        if kept.bytes < self.config.endless_results_size.0 / PARTS as u64 {
            return;
        }
        kept.bytes = 0;
        kept.parts.push_back(position.max(kept.parts.back().copied().unwrap_or(0)));
        if kept.parts.len() >= PARTS {
            kept.from = kept.parts.pop_front().unwrap_or(kept.from);
            let sweeps = Shelf::FINAL.map(|shelf| (shelf.key(id, 0), shelf.key(id, kept.from)));
            self.changes.commit.sweeps.extend(sweeps);
        }
    }
}
