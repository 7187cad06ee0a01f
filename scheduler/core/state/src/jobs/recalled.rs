//! What was fetched from the store for one turn, or for one dry run.

use std::collections::HashMap;

use fairq_common::{JobId, State};
use serde::{Deserialize, Serialize};

use super::Jobs;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyRecord {
    pub job: JobId,
    pub fingerprint: String,
}

#[derive(Clone, Debug, Default)]
pub struct Recalled {
    /// By [`key_field`](crate::stored::key_field).
    pub keys: HashMap<String, KeyRecord>,
    /// The owner and state of jobs that are not in memory.
    pub jobs: HashMap<JobId, (String, State)>,
}

impl Recalled {
    /// The owner and state of a job that is in memory or was fetched.
    pub fn owner_and_state<'a>(&'a self, jobs: &'a Jobs, id: JobId) -> Option<(&'a str, State)> {
        let live = jobs.get(id).map(|job| (job.record.user.as_str(), job.record.state));
        live.or_else(|| self.jobs.get(&id).map(|(user, state)| (user.as_str(), *state)))
    }
}
