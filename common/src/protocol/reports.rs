//! What a worker says of an allocation.

use serde::{Deserialize, Serialize};

use super::tolerance::or_unknown;
use super::{CardUse, Tail, Token};
use crate::json::is_default;
use crate::time::Millis;
use crate::{Json, Reason};

/// How an allocation stands. Each report holds all that the earlier ones did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub token: Token,
    /// Grows with each change. 0 is an assignment that has only been received.
    pub revision: u64,
    /// Only this many of the run's tasks are executed here. The rest were never started, and are
    /// handed back.
    pub keep: u32,
    /// How the run's first tasks ended. Each is given only when the task's whole process tree is gone.
    #[serde(skip_serializing_if = "is_default")]
    pub outcomes: Vec<Outcome>,
    /// The task after those, once it has started.
    #[serde(skip_serializing_if = "is_default")]
    pub current: Option<Started>,
    #[serde(skip_serializing_if = "is_default", deserialize_with = "or_unknown")]
    pub trouble: Option<Trouble>,
}

impl Report {
    /// Nothing of the allocation runs, or will.
    pub fn is_final(&self) -> bool {
        self.outcomes.len() >= self.keep as usize || self.trouble.is_some()
    }

    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        let progress = self.current.as_ref().and_then(|current| current.progress.as_ref());
        200 + progress.map_or(0, |json| json.text().len()) + self.outcomes.iter().map(Outcome::weight).sum::<usize>()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trouble {
    /// The worker can't take the allocation now. Nothing was started, and `keep` is 0.
    Refused(Reason),
    /// The tasks without an outcome may have started, and their processes are gone.
    Lost(Reason),
}

/// Times are on the cluster's clock: the `sent_at` of the assignment, plus the time since on the
/// worker's monotonic clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Started {
    pub at: Millis,
    #[serde(skip_serializing_if = "is_default")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub cwd: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub progress: Option<Json>,
    #[serde(skip_serializing_if = "is_default")]
    pub ports: std::collections::BTreeMap<String, u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "is_default", deserialize_with = "or_unknown")]
    pub end: End,
    /// The task's start, without its progress, or `None` if it could not be started.
    #[serde(skip_serializing_if = "is_default")]
    pub started: Option<Started>,
    /// From its start to its end, in microseconds.
    pub micros: u64,
    /// 128 plus the signal, if one ended it.
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub result: Option<Json>,
    #[serde(skip_serializing_if = "is_default")]
    pub stdout: Tail,
    #[serde(skip_serializing_if = "is_default")]
    pub stderr: Tail,
    #[serde(skip_serializing_if = "is_default")]
    pub peak_memory: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_ms: Option<u64>,
    /// In thousandths of a core.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_cpus: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub cards: Option<Box<CardUse>>,
    /// What the worker did otherwise than a shell would have.
    #[serde(skip_serializing_if = "is_default")]
    pub notes: Vec<Reason>,
}

impl Outcome {
    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        let cwd = self.started.as_ref().and_then(|started| started.cwd.as_ref()).map_or(0, String::len);
        let tails = (self.stdout.bytes.len() + self.stderr.bytes.len()) * 4 / 3;
        100 + 150 * usize::from(self.cards.is_some())
            + cwd
            + self.notes.iter().map(|note| 40 + note.message.len()).sum::<usize>()
            + tails
            + self.result.as_ref().map_or(0, |json| json.text().len())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    #[default]
    Succeeded,
    /// The task failed by its own doing: an exit code, an error, a limit, a missing program or directory.
    Failed(Reason),
    /// The task ended by the worker's fault, such as a full log disk. That fails the attempt too.
    Faulted(Reason),
    /// The task was stopped as a [`super::Steer`] asked, whatever its exit code.
    Stopped,
    /// The worker itself stopped the task, whatever its exit code. It is requeued under `max_lost`.
    Interrupted(Reason),
}
