//! What answers say about conditions, schedules and channels.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::State;
use crate::{JobId, Timestamp};

/// A job that another waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct After {
    pub job: JobId,
    pub on: Condition,
}

/// What a job must do before another may start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Condition {
    #[default]
    Success,
    /// It fails, or is cancelled.
    Failure,
    End,
    Start,
    /// Each task waits for the success of the task with the same index.
    Each,
}

impl Condition {
    #[doc(hidden)]
    pub const NAMED: [(&str, Self); 5] = [
        ("success", Self::Success),
        ("failure", Self::Failure),
        ("end", Self::End),
        ("start", Self::Start),
        ("each", Self::Each),
    ];
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}

/// What a schedule does when it is due, and its earlier jobs have not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Overlap {
    #[default]
    Skip,
    Allow,
}

/// Jobs that the leader submits again and again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Schedule {
    pub name: String,
    pub user: String,
    pub cron: String,
    pub timezone: String,
    pub overlap: Overlap,
    pub paused: bool,
    /// When it is next due, unless it is paused.
    pub next_at: Option<Timestamp>,
    /// Its last ten firings, newest first.
    pub firings: Vec<Firing>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Firing {
    /// When it was due.
    pub at: Timestamp,
    /// The first and the last id of its jobs, unless they were refused.
    pub jobs: Option<[JobId; 2]>,
    /// It is `running` until all of them have ended.
    pub state: State,
    /// The code of the refusal, if there was one.
    pub refused: Option<String>,
    /// How many later firings were skipped, since its jobs had not ended.
    pub skipped: u64,
}

/// Where notifications go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Channel {
    pub name: String,
    /// `webhook` or `mail`.
    pub kind: String,
    /// How many occasions have yet to be told.
    pub waiting: u64,
    /// How many messages it has taken, and how many were given up.
    pub sent: u64,
    pub dropped: u64,
    /// Why the last try failed, until one succeeds.
    pub error: Option<String>,
}
