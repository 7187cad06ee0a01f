//! What answers say about budgets, reservations and what is planned for each worker.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::is_default;
use crate::{JobId, Timestamp};

/// How a `gpu_hours` stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Budget {
    /// The user or the group that has it.
    pub owner: String,
    pub gpu_hours: f64,
    /// `day`, `week` or `month`.
    pub period: String,
    pub gpu_hours_left: f64,
    /// A fifth or less is left.
    pub is_low: bool,
    /// When the next period begins.
    pub renews_at: Timestamp,
}

impl fmt::Display for Budget {
    /// `12.5 of 200 GPU-hours left this week`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A budget that has anything left doesn't read as 0.
        let scale = if self.gpu_hours_left < 1.0 { 10_000.0 } else { 10.0 };
        let left = ((self.gpu_hours_left * scale).ceil() / scale).min(self.gpu_hours);
        let period = if self.period == "day" { "today".into() } else { format!("this {}", self.period) };
        write!(f, "{left} of {} GPU-hours left {period}", self.gpu_hours)
    }
}

/// Cards or hosts that are kept for someone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Reservation {
    pub name: String,
    /// The users and user groups whose jobs may name it.
    pub users: Vec<String>,
    pub from: Timestamp,
    pub until: Timestamp,
    pub is_active: bool,
    /// How many cards it has.
    pub gpus: u32,
    pub workers: Vec<ReservedWorker>,
    /// What it lacks, or what keeps its users from all of it.
    #[serde(skip_serializing_if = "is_default")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReservedWorker {
    pub name: String,
    /// All of the worker is kept, and not only some cards.
    pub is_whole: bool,
    /// The UUIDs of the cards.
    pub gpus: Vec<String>,
}

/// A drain that has yet to begin.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PlannedDrain {
    pub at: Timestamp,
    pub reason: Option<String>,
}

/// What holds one worker, now and later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct WorkerTimeline {
    pub worker: String,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Span {
    /// `running`, `reservation` or `drain`. Later releases may add kinds.
    pub kind: String,
    pub from: Timestamp,
    /// When it is expected to end, if anything says so.
    pub until: Option<Timestamp>,
    /// The UUIDs of the cards that it holds.
    pub gpus: Vec<String>,
    /// The user whose task it is, or the users of a reservation.
    pub users: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub job: Option<JobId>,
    /// A reservation's name, or a drain's reason.
    #[serde(skip_serializing_if = "is_default")]
    pub label: Option<String>,
}
