//! Events as their readers see them. `docs/reference.md` says which type has which fields.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_default;
use crate::{Counts, JobId, Reason, State, Timestamp};

/// One entry of the event log. Its type decides which of the optional fields it has, and may add others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Event {
    /// The events are numbered without gaps.
    pub seq: u64,
    pub time: Timestamp,
    /// Such as `job.finished`. Later releases add types.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "is_default")]
    pub job: Option<JobId>,
    #[serde(skip_serializing_if = "is_default")]
    pub task: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub attempt: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub worker: Option<String>,
    /// The index of a card.
    #[serde(skip_serializing_if = "is_default")]
    pub index: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub resource: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub queue: Option<String>,
    /// The state of the job, the task or the worker.
    #[serde(skip_serializing_if = "is_default")]
    pub state: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    /// How much of the resource is booked.
    #[serde(skip_serializing_if = "is_default")]
    pub allocated: Option<u64>,
    /// How much of the resource there is.
    #[serde(skip_serializing_if = "is_default")]
    pub total: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
}

/// What a follower gets who submits the key of a job that has already ended. It is not in the log, so
/// it has no `seq`.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename = "job.finished")]
pub struct AlreadyFinished {
    pub time: Timestamp,
    pub job: JobId,
    pub state: State,
    pub reason: Option<Reason>,
    pub counts: Counts,
}
