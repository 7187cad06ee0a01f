//! What was fetched from the store for one turn, or for one dry run.

use std::collections::HashMap;

use fairq_common::JobId;
use serde::{Deserialize, Serialize};

use super::{JobRecord, Jobs};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRecord {
    pub job: JobId,
    pub fingerprint: String,
}

#[derive(Clone, Debug, Default)]
pub struct Recalled {
    /// By [`key_field`](crate::stored::key_field).
    pub keys: HashMap<String, KeyRecord>,
    /// Jobs that are not in memory.
    pub jobs: HashMap<JobId, JobRecord>,
}

impl Recalled {
    /// The record of a job that is in memory or was fetched.
    pub fn record<'a>(&'a self, jobs: &'a Jobs, id: JobId) -> Option<&'a JobRecord> {
        jobs.get(id).map(|job| &job.record).or_else(|| self.jobs.get(&id))
    }
}
