//! Requests as the scheduler carries them out: checked, and in the core's units. [`crate::api::op`]
//! declares how each is written.

pub use crate::api::parse;
use crate::indices::Indices;
use crate::protocol::{Secret, Stream};
use crate::spec::{Program, Signal, Submission};
use crate::streams::console;
use crate::time::When;
use crate::view::Overlap;
use crate::{JobId, Json, Refusal, State};

pub(crate) const CODE: &str = "invalid_request";

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Is a scheduler there?
    Ping,
    Job(JobRef, JobOp),
    Jobs(JobFilter, Page),
    Rejected(Page),
    Summary,
    Workers(Page),
    /// The page's limit counts workers.
    Bookings(Page),
    Users(Page),
    Queues,
    Usage {
        from_day: Option<u64>,
        to_day: Option<u64>,
        by_group: bool,
    },
    /// Without a drain, the worker is resumed.
    Drain {
        worker: String,
        drain: Option<Drain>,
    },
    Reservations(Page),
    /// Without a wish, the reservation is removed.
    Reserve {
        name: String,
        wish: Option<Wish>,
    },
    Timeline(Page),
    RemoveWorker(String),
    Pause {
        queue: String,
        on: bool,
    },
    Snapshot(Page),
    Events {
        after: u64,
        limit: Option<u64>,
    },
    SetResource {
        name: String,
        total: u64,
        worker: Option<String>,
    },
    Config,
    /// The text of a cluster.toml.
    ApplyConfig {
        text: String,
        dry_run: bool,
    },
    /// What would become of these jobs.
    DryRun(Submission),
    Schedules {
        user: Option<String>,
        page: Page,
    },
    Schedule {
        name: String,
        user: Option<String>,
        change: ScheduleChange,
    },
    Channels,
    Store {
        user: Option<String>,
    },
    Secrets {
        user: Option<String>,
    },
    /// Without a value, the secret is removed.
    Secret {
        name: String,
        user: Option<String>,
        value: Option<Secret>,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Drain {
    pub at: Option<When>,
    pub reason: Option<String>,
}

/// What a reservation is asked to be.
#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    pub users: Vec<String>,
    pub from: When,
    pub length: Length,
    /// `None` keeps the whole hosts.
    pub gpus: Option<u32>,
    pub gpu_model: Option<String>,
    pub hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Ms(u64),
    Until(When),
}

impl Wish {
    pub fn new(
        users: Vec<String>,
        from: Option<When>,
        duration: Option<u64>,
        until: Option<When>,
        gpus: Option<u32>,
        gpu_model: Option<String>,
        hosts: Option<Vec<String>>,
    ) -> Result<Self, Refusal> {
        let refuse = |field, message| Err(Refusal::new(CODE, message).at(field));
        let length = match (duration, until) {
            (Some(_), Some(_)) => return refuse("until", "until and duration exclude one another"),
            (None, None) => return refuse("duration", "duration is missing; give that, or until"),
            (Some(ms), _) => Length::Ms(ms),
            (_, Some(time)) => Length::Until(time),
        };
        match (gpus, &hosts) {
            (None, None) => refuse("gpus", "gpus is missing; give that, or hosts to keep them whole"),
            (None, _) if gpu_model.is_some() => refuse("gpu_model", "gpu_model counts for nothing without gpus"),
            _ => Ok(Self {
                users,
                from: from.unwrap_or(When::DelayMs(0)),
                length,
                gpus,
                gpu_model,
                hosts: hosts.unwrap_or_default(),
            }),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ScheduleChange {
    /// It replaces one of the same name.
    Add {
        cron: String,
        timezone: String,
        overlap: Overlap,
        jobs: Json,
    },
    Pause(bool),
    Run,
    Remove,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobRef {
    Id(JobId),
    /// `user` is who asks, which counts only where the cluster doesn't require identity.
    AskedBy {
        id: JobId,
        user: String,
    },
    Key {
        key: String,
        user: Option<String>,
    },
}

/// No job has this id.
impl Default for JobRef {
    fn default() -> Self {
        Self::Id(0)
    }
}

impl From<JobId> for JobRef {
    fn from(id: JobId) -> Self {
        Self::Id(id)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Exec {
    pub hosts: Vec<String>,
    /// In place of `hosts`: the index of the task that it runs beside.
    pub task: Option<u64>,
    pub command: Program,
    pub console: Option<console::Kind>,
}

impl Exec {
    pub(crate) fn new(
        hosts: Option<Vec<String>>,
        task: Option<u64>,
        command: Program,
        [pty, stdin]: [Option<bool>; 2],
    ) -> Result<Self, Refusal> {
        let refuse = |field, message| Err(Refusal::new(CODE, message).at(field));
        let console = match (pty.unwrap_or(false), stdin.unwrap_or(false)) {
            (true, true) => return refuse("pty", "pty and stdin exclude one another"),
            (pty, stdin) => pty.then_some(console::Kind::Terminal).or(stdin.then_some(console::Kind::Stdin)),
        };
        match (hosts.unwrap_or_default(), task) {
            (hosts, None) if hosts.is_empty() => refuse("hosts", "hosts is missing; give that, or a task"),
            (hosts, Some(_)) if !hosts.is_empty() => refuse("task", "task and hosts exclude one another"),
            (hosts, _) if hosts.len() > 1 && console.is_some() => refuse("hosts", "pty and stdin are for one host"),
            (hosts, task) => Ok(Self { hosts, task, command, console }),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobOp {
    Status,
    Wait,
    Why,
    Spec,
    Tasks { state: Option<State>, page: Page },
    Logs(LogQuery),
    Files { is_checkpoint: bool, page: Page },
    RemoveFiles,
    Cancel(Option<Indices>),
    Retry { tasks: Option<Indices>, update: Update, downstream: bool },
    Update(Update),
    Signal(Signal, Option<Indices>),
    Requeue { tasks: Option<Indices>, warns: bool },
    Exec(Exec),
    Place { workers: Vec<String> },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogQuery {
    /// `None` means the job's first task.
    pub task: Option<u64>,
    /// `None` means the latest attempt.
    pub attempt: Option<u32>,
    pub stream: Stream,
    pub offset: u64,
    pub wait_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    pub priority: Option<i32>,
    pub queue: Option<String>,
    /// `Some(None)` removes the limit.
    pub time_limit_ms: Option<Option<u64>>,
    pub hold: Option<bool>,
    /// In thousandths of a core.
    pub cpus: Option<u64>,
    pub memory: Option<u64>,
    pub gpus: Option<u32>,
    pub gpu_memory: Option<u64>,
    pub gpu_model: Option<String>,
}

impl Update {
    /// Whether it changes what each task books.
    pub fn resizes(&self) -> bool {
        self.cpus.or(self.memory).or(self.gpu_memory).is_some() || self.gpus.is_some() || self.gpu_model.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobFilter {
    pub user: Option<String>,
    /// Any state, if it is empty.
    pub states: Vec<State>,
    pub queue: Option<String>,
    /// A pattern for the whole name.
    pub name: Option<String>,
    pub ids: Option<std::ops::RangeInclusive<JobId>>,
    /// Part of the name or key, in any letter case.
    pub search: Option<String>,
    /// Jobs that had ended before this are left out.
    pub since: Option<crate::Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Page {
    /// The `next` of the page before.
    pub cursor: Option<String>,
    pub limit: Option<u64>,
}

impl Page {
    pub fn limit_or(&self, default: u64) -> usize {
        self.limit.unwrap_or(default) as usize
    }

    /// The cursor of a list that is paged by a number.
    pub fn number(&self) -> Result<Option<u64>, Refusal> {
        self.cursor.as_deref().map(|cursor| cursor.parse().map_err(|_| Self::foreign_cursor())).transpose()
    }

    pub fn foreign_cursor() -> Refusal {
        Refusal::new(CODE, "cursor is not the `next` of a page of this list").at("cursor")
    }
}
