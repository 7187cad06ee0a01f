//! The messages between the scheduler and its workers.
//!
//! Any of them may be lost, repeated or late, so each states how things stand and can be sent
//! again. A heartbeat lists what the worker holds, and the scheduler answers with whatever order
//! closes the difference. Fields are added with defaults, so that versions can be mixed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::json::is_default;
use crate::spec::TaskSpec;
use crate::time::Millis;
use crate::{JobId, Json, Reason};

/// A random number that names one allocation, state directory or start of a worker.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Token(pub u64);

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One start of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// Its state directory.
    pub home: Token,
    /// Which start in that directory this is.
    pub count: u64,
    /// Orders are routed by this.
    pub id: Token,
}

/// Numbers one worker's assignments, without gaps within a leader's epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serial {
    pub epoch: u64,
    pub number: u64,
}

// From the scheduler.

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub epoch: u64,
    /// The incarnation's id, or `None` for every worker.
    pub to: Option<Token>,
    pub sent_at: Millis,
    pub orders: Vec<Order>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Send a heartbeat now.
    Hello,
    /// The worker is a member, on these terms.
    Welcome(Terms),
    /// The worker can't join, and should exit.
    Refuse(Reason),
    Assign(Box<Assignment>),
    Steer(Steer),
    /// Send this allocation's report.
    Ask(Token),
    /// The scheduler no longer holds this allocation. Stop it if it runs, and forget it.
    Release(Token),
    ReadLog(LogRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub heartbeat_ms: u64,
    /// A keeper that no daemon adopts for this long stops its task.
    pub timeout_ms: u64,
}

impl Terms {
    pub fn for_timeout(timeout_ms: u64) -> Self {
        Self { heartbeat_ms: (timeout_ms / 10).clamp(100, 3000), timeout_ms }
    }
}

/// An allocation, and the run of tasks to execute in it, one after another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub token: Token,
    pub serial: Serial,
    pub user: String,
    /// The broker vouched for `user`, or for an admin who named it, as `require_identity` demands.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_verified: bool,
    pub booking: Booking,
    /// The cluster's variables. A job's `env` overrides them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars: BTreeMap<String, String>,
    /// The run is these, end to end.
    pub legs: Vec<Leg>,
    /// A gang's member is only held, and acknowledged by a report, until a [`Steer`] says `start`.
    /// An exec task has its host's, and starts at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gang: Option<Gang>,
    /// For `exec`: the allocation that it runs inside, whose `booking` it repeats and shares.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inside: Option<Token>,
    /// The worker's total of each resource in `booking`, which `set_resource` may have changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub totals: BTreeMap<String, u64>,
}

impl Assignment {
    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        let vars: usize = self.vars.iter().map(|(name, value)| name.len() + value.len()).sum();
        let calls: usize = self.tasks().map(|(_, call)| call.weight()).sum();
        300 + self.gang.as_ref().map_or(0, |gang| 150 * gang.peers.len())
            + vars
            + calls
            + self.legs.iter().map(|leg| leg.spec.weight()).sum::<usize>()
    }

    /// What it takes of its worker. An exec task takes nothing more than its host has.
    pub fn own_booking(&self) -> Booking {
        if self.inside.is_some() { Booking::default() } else { self.booking.clone() }
    }

    /// The run's tasks, in order. Reports and orders name a task by its place here.
    pub fn tasks(&self) -> impl Iterator<Item = (&Leg, &Call)> {
        self.legs.iter().flat_map(|leg| leg.calls.iter().map(move |call| (leg, call)))
    }
}

/// One attempt of a gang, as one member sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    /// Names what the members share, such as their network.
    pub id: Token,
    pub rank: u32,
    /// Booked for rank 0 to listen on.
    pub port: u16,
    /// In rank order.
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// `trainer-2` for a replica of a member, and `task-2` under `nodes`.
    pub name: String,
    pub worker: String,
    pub address: String,
    /// Its cards, or without any its whole cores.
    pub slots: u32,
    /// If it runs in a container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
}

/// A container engine. Workers on one host may share it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Engine {
    pub id: String,
    /// The swarm in which it can make overlay networks.
    pub swarm: Option<String>,
}

/// What an allocation holds on its worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Booking {
    /// In thousandths of a core.
    pub cpus: u64,
    /// Booked, and also the limit.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<u64>,
    /// UUIDs with the bytes booked on each. A whole card is all of its memory.
    #[serde(skip_serializing_if = "is_default")]
    pub cards: Vec<(String, u64)>,
    /// Those of the worker's own resources.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, u64>,
}

/// Consecutive tasks of a run that belong to one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    pub job: JobId,
    pub spec: Arc<TaskSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit_ms: Option<u64>,
    pub grace_ms: u64,
    pub calls: Vec<Call>,
}

/// A task's index, the number of this attempt, and its input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call(pub u64, pub u32, pub Option<Json>);

impl Call {
    pub fn weight(&self) -> usize {
        20 + self.2.as_ref().map_or(0, |input| input.text().len())
    }
}

/// Everything that has changed for an allocation since it was assigned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steer {
    pub token: Token,
    pub serial: Serial,
    /// Places in the run. If there are any, start no further task, and if the current task is one
    /// of them, stop it: TERM, its grace, KILL. It then ends as [`End::Stopped`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: Vec<u32>,
    /// New time limits by job, counted from each task's start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limits_ms: Vec<(JobId, Option<u64>)>,
    /// Every worker of the gang has acknowledged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogRequest {
    /// Repeated in the answer.
    pub id: Token,
    pub token: Token,
    pub job: JobId,
    pub task: u64,
    pub attempt: u32,
    pub stream: Stream,
    pub offset: u64,
    /// With nothing to give yet, wait this long for output or for the attempt's end.
    pub wait_ms: u64,
}

// From a worker.

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FromWorker {
    pub worker: String,
    pub incarnation: Incarnation,
    /// Applied before the heartbeat.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reports: Vec<Report>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub heartbeat: Option<Heartbeat>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Counts this incarnation's heartbeats, so that a late one can be dropped.
    pub number: u64,
    pub offer: Offer,
    pub phase: Phase,
    /// The terms that the worker knows, if it has been welcomed.
    pub terms: Option<Terms>,
    /// Every allocation that runs or whose final report is unconfirmed, with its report's revision.
    pub held: Vec<(Token, u64)>,
    /// In the order of the offer's cards. Empty if they are fake.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cards: Vec<CardState>,
    /// For each running task with real cards: its allocation, its place in the run, and its use so far.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uses: Vec<(Token, u32, CardUse)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Serving,
    /// It got SIGTERM, and exits when its tasks have ended.
    Draining,
    /// Its last heartbeat.
    Leaving,
}

/// What a worker has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    pub address: String,
    pub version: String,
    /// In thousandths of a core.
    pub cpus: u64,
    pub memory: u64,
    pub cards: Vec<Card>,
    pub labels: BTreeMap<String, String>,
    pub functions: Vec<String>,
    pub resources: BTreeMap<String, u64>,
    /// If it runs containers.
    pub engine: Option<Engine>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub uuid: String,
    /// As `nvidia-smi` numbers it.
    pub index: u32,
    pub model: String,
    pub memory: u64,
    pub fake: bool,
    /// It is this MIG instance of card `index`.
    #[serde(skip_serializing_if = "is_default")]
    pub instance: Option<u32>,
    /// The `index` of each offered card that NVLink joins it to.
    #[serde(skip_serializing_if = "is_default")]
    pub nvlink: Vec<u32>,
}

impl Card {
    /// For people: `2`, or `2:0` for a MIG instance.
    pub fn label(&self) -> String {
        self.instance.map_or(self.index.to_string(), |instance| format!("{}:{instance}", self.index))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardState {
    #[serde(skip_serializing_if = "is_default")]
    pub condition: Condition,
    /// `None` while the card doesn't answer.
    pub reading: Option<Reading>,
}

/// All that scheduling needs to know of a card. It changes seldom, and each change is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    /// The bytes that count as taken by outsiders.
    pub outside: u64,
    pub fault: Option<Reason>,
}

/// It changes all the time, and is only shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub memory: Option<u64>,
    /// In percent.
    pub utilization: Option<u32>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    /// The pid, memory and owner of the largest, if their owners can be told.
    pub processes: Option<Vec<(u32, u64, Owner)>>,
}

impl Reading {
    /// The most that are listed.
    pub const PROCESSES: usize = 16;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Allocation(Token),
    /// A function's process between calls.
    Warm,
    Outsider,
}

/// What one attempt has made of its real cards. A share of a card counts by its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardUse {
    /// In milliseconds of one card.
    pub held_ms: u64,
    /// The part of `held_ms` whose use is known.
    pub measured_ms: u64,
    /// The part of `measured_ms` in which the cards computed.
    pub used_ms: u64,
    /// For how long all its cards have been idle.
    pub idle_ms: u64,
    /// How many of its cards were measured, and never seen computing.
    pub unused_cards: u32,
    /// The most bytes booked on one card.
    pub booked: u64,
    /// The most bytes seen on one card.
    pub peak: Option<u64>,
}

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
    /// Of the first tasks of the run. Each is given only when its whole process tree is gone.
    #[serde(skip_serializing_if = "is_default")]
    pub outcomes: Vec<Outcome>,
    /// The task after those, once it has started.
    #[serde(skip_serializing_if = "is_default")]
    pub current: Option<Started>,
    #[serde(skip_serializing_if = "is_default")]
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
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "is_default")]
    pub end: End,
    /// `None` if it could not be started. It has no progress.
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
}

impl Outcome {
    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        let cwd = self.started.as_ref().and_then(|started| started.cwd.as_ref()).map_or(0, String::len);
        let tails = (self.stdout.bytes.len() + self.stderr.bytes.len()) * 4 / 3;
        100 + 150 * usize::from(self.cards.is_some())
            + cwd
            + tails
            + self.result.as_ref().map_or(0, |json| json.text().len())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    #[default]
    Succeeded,
    /// By its own doing: an exit code, an error, a limit, a missing program or directory.
    Failed(Reason),
    /// By the worker's fault, such as a full log disk. It fails the attempt too.
    Faulted(Reason),
    /// As a [`Steer`] asked, whatever its exit code.
    Stopped,
    /// By the worker itself, whatever its exit code. It is requeued under `max_lost`.
    Interrupted(Reason),
}

/// The end of one stream of output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tail {
    /// The offset of the end of the stream, as `logs` counts it.
    pub size: u64,
    /// Its last bytes, at most `limits::TAIL_BYTES`.
    #[serde(with = "base64_text")]
    pub bytes: Vec<u8>,
}

/// The answer to a [`LogRequest`]. It travels apart from reports, so that it never delays one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogChunk {
    pub id: Token,
    /// Where `bytes` start: past the offset that was asked for, if the bytes between are gone.
    pub offset: u64,
    /// At most `limits::LOG_CHUNK_BYTES`. Empty if there is no file.
    #[serde(with = "base64_text")]
    pub bytes: Vec<u8>,
    /// The file could not be read.
    pub error: Option<String>,
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
