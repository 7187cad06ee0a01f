//! What answers and events say about jobs, tasks, workers and users.

mod cluster;
mod sharing;
mod unattended;

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::cluster::{
    Booking, Card, CardCounts, CardProcess, CardReading, CoreCounts, Resource, Summary, User, Worker, WorkerCounts,
    WorkerState,
};
pub use self::sharing::{Budget, PlannedDrain, Reservation, ReservedWorker, Span, WorkerTimeline};
pub use self::unattended::{After, Channel, Condition, Firing, Overlap, Schedule};
use crate::json::is_default;
use crate::{JobId, Json, Reason, Timestamp};

/// The state of a job or a task. No state will be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Pending,
    Starting,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl State {
    #[doc(hidden)]
    pub const NAMED: [(&str, State); 6] = [
        ("pending", Self::Pending),
        ("starting", Self::Starting),
        ("running", Self::Running),
        ("succeeded", Self::Succeeded),
        ("failed", Self::Failed),
        ("cancelled", Self::Cancelled),
    ];

    /// A final state changes only by `retry`.
    pub fn is_final(self) -> bool {
        self >= Self::Succeeded
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}

/// A job's tasks by state. `running` includes those that are starting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    /// In an endless job, only the tasks that wait for another attempt.
    pub pending: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

/// A job, as `status` gives it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Job {
    pub id: JobId,
    pub key: Option<String>,
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: BTreeMap<String, String>,
    pub user: String,
    pub queue: String,
    pub state: State,
    pub priority: i32,
    /// `update` has put the job on hold, so no further task starts.
    pub hold: bool,
    /// The job's array has no last task.
    #[serde(skip_serializing_if = "is_default")]
    pub endless: bool,
    /// The seconds that each attempt may take.
    pub time_limit: Option<f64>,
    /// Cores for each task.
    pub cpus: f64,
    /// The bytes of memory for each task.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<u64>,
    /// Cards for each task.
    pub gpus: u32,
    /// The bytes that a task books on each of its cards.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_memory: Option<u64>,
    /// Lists of jobs leave out `gpu_model`, `resources`, `hosts`, `labels`, `max_parallel`, `reservation`, and what is about gangs.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_model: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_parallel: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub reservation: Option<String>,
    /// The size of a gang. With a range, it is that of the latest launch, and before that the most.
    #[serde(skip_serializing_if = "is_default")]
    pub nodes: Option<u32>,
    /// The least and the most `nodes`, if it gave a range.
    #[serde(skip_serializing_if = "is_default")]
    pub node_range: Option<[u32; 2]>,
    #[serde(skip_serializing_if = "is_default")]
    pub same: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub near: Option<String>,
    /// The first 64 of the jobs that it comes after.
    #[serde(skip_serializing_if = "is_default")]
    pub after: Vec<After>,
    /// The first and the last id of the list that it came in, if jobs of that list wait for one another.
    #[serde(skip_serializing_if = "is_default")]
    pub pipeline: Option<[JobId; 2]>,
    /// The name of the schedule that submitted it.
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Option<String>,
    /// Its tasks store files when they end, which `files` lists.
    #[serde(skip_serializing_if = "is_default")]
    pub collects: bool,
    pub submitted_at: Timestamp,
    /// When its `not_before` and its dependencies let it start, if it has either. Only in `status`.
    #[serde(skip_serializing_if = "is_default")]
    pub ready_at: Option<Timestamp>,
    /// An estimate for a pending job, if there is anything to go by. Events and snapshots leave it out.
    #[serde(skip_serializing_if = "is_default")]
    pub expected_start: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    pub reason: Option<Reason>,
    pub counts: Counts,
    /// The first hundred tasks. Lists of jobs leave them out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<Task>,
}

/// A task, with the facts of its latest attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Task {
    pub index: u64,
    /// In a `gang`, the name of its member.
    #[serde(skip_serializing_if = "is_default")]
    pub member: Option<String>,
    /// It was started by `exec`, and doesn't count towards the job's result.
    #[serde(skip_serializing_if = "is_default")]
    pub exec: bool,
    pub state: State,
    /// Counted from 1, and 0 before the first.
    pub attempt: u32,
    pub worker: Option<String>,
    pub pid: Option<u32>,
    /// The UUIDs of its cards.
    pub gpus: Vec<String>,
    /// 128 plus the signal, if one ended it.
    pub exit_code: Option<i32>,
    pub result: Option<Json>,
    pub progress: Option<Json>,
    pub reason: Option<Reason>,
    pub input: Option<Json>,
    pub cwd: Option<String>,
    /// The numbers of its `ports`, on its worker or in its container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ports: std::collections::BTreeMap<String, u16>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// In bytes.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_memory: Option<u64>,
    /// In seconds.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_time: Option<f64>,
    /// The most cores that it kept busy for a second.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_cpus: Option<f64>,
    /// In bytes, on any one of its cards.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_gpu_memory: Option<u64>,
    /// In seconds of one real card. A share of a card counts by its memory.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_time: Option<f64>,
    /// The part of `gpu_time` in which its cards computed, where that can be measured.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_time_used: Option<f64>,
    /// While it runs: the seconds for which all its cards have been idle.
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_idle: Option<f64>,
    /// What its owner should know: what differed from a shell, how to retry it, or what it asked far too much of.
    #[serde(skip_serializing_if = "is_default")]
    pub hints: Vec<Reason>,
    /// The end of its output, as lossy UTF-8. `logs` gives all of it.
    #[serde(skip_serializing_if = "is_default")]
    pub stdout_tail: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr_tail: Option<String>,
    /// Every attempt, oldest first.
    pub attempts: Vec<Attempt>,
}

/// One try of a task.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Attempt {
    pub attempt: u32,
    pub state: State,
    pub worker: String,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    pub started_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
}

/// The answer to `why`, and to a dry run for each job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Outlook")]
pub struct Why {
    pub state: State,
    /// The main reason comes first. There is none if no task waits, or if one can start now.
    pub reasons: Vec<Reason>,
    /// Waiting jobs that want the same workers, and come first as things stand.
    pub ahead: u64,
    pub ahead_by_user: BTreeMap<String, u64>,
    pub expected_start: Option<Timestamp>,
}

/// A submission that was refused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Rejection")]
pub struct Rejected {
    pub time: Timestamp,
    /// The AMQP `user_id`.
    pub user: Option<String>,
    pub error: crate::Refusal,
    /// In bytes.
    pub size: u64,
    /// The start of the message, as lossy UTF-8.
    pub body: String,
}

/// The answer to `logs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Log {
    pub text: String,
    pub base64: String,
    /// Where these bytes start. Past the offset that was asked for, if the bytes between are gone.
    pub offset: u64,
    pub next_offset: u64,
    /// The attempt that was read, or 0 if the task has had none.
    pub attempt: u32,
    /// The attempt has ended, and these are its last bytes.
    pub eof: bool,
    /// The state of the task.
    pub state: State,
    /// The task's latest attempt.
    pub attempts: u32,
    /// Why output is missing.
    #[serde(skip_serializing_if = "is_default")]
    pub note: Option<String>,
}
