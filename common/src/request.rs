//! The messages of the request queue.

use crate::fields::{self, Fields};
use crate::indices::Indices;
use crate::protocol::Stream;
use crate::spec::{self, Program, Submission};
use crate::time::{DAY_MS, Timestamp};
use crate::{JobId, Refusal, State, limits, text, units};

const CODE: &str = "invalid_request";

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// Is a scheduler there?
    Ping,
    Job(JobRef, JobOp),
    Jobs(JobFilter, Page),
    Rejected(Page),
    Summary,
    Workers(Page),
    /// Paged by worker.
    Bookings(Page),
    Users(Page),
    Queues,
    Usage {
        from_day: Option<u64>,
        to_day: Option<u64>,
        by_group: bool,
    },
    Drain {
        worker: String,
        on: bool,
    },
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
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobRef {
    Id(JobId),
    Key { key: String, user: Option<String> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobOp {
    Status,
    Wait,
    Why,
    Tasks { state: Option<State>, page: Page },
    Logs(LogQuery),
    Cancel(Option<Indices>),
    Retry(Option<Indices>),
    Update(Update),
    Exec { hosts: Vec<String>, command: Program },
    Place { workers: Vec<String> },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogQuery {
    /// The job's first if `None`.
    pub task: Option<u64>,
    /// The latest if `None`.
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
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobFilter {
    pub user: Option<String>,
    pub state: Option<State>,
    pub queue: Option<String>,
    /// Part of the name or key, in any letter case.
    pub search: Option<String>,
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

const JOB: &[&str] = &["job", "key", "user"];
const PAGE: &[&str] = &["cursor", "limit"];

/// Each operation with its arguments.
pub const OPS: &[(&str, &[&[&str]])] = &[
    ("ping", &[]),
    ("status", &[JOB]),
    ("wait", &[JOB]),
    ("why", &[JOB]),
    ("tasks", &[JOB, PAGE, &["state"]]),
    ("logs", &[JOB, &["task", "attempt", "stream", "offset", "wait"]]),
    ("cancel", &[JOB, &["tasks"]]),
    ("retry", &[JOB, &["tasks"]]),
    ("update", &[JOB, &["priority", "queue", "time_limit", "hold"]]),
    ("exec", &[JOB, &["hosts", "command"]]),
    ("place", &[JOB, &["workers"]]),
    ("jobs", &[PAGE, &["user", "state", "queue", "search"]]),
    ("rejected", &[PAGE]),
    ("summary", &[]),
    ("workers", &[PAGE]),
    ("bookings", &[PAGE]),
    ("users", &[PAGE]),
    ("queues", &[]),
    ("usage", &[&["from", "to", "by"]]),
    ("drain", &[&["worker", "queue"]]),
    ("resume", &[&["worker", "queue"]]),
    ("snapshot", &[PAGE]),
    ("events", &[&["after", "cursor", "limit"]]),
    ("set_resource", &[&["name", "total", "worker"]]),
    ("config", &[]),
    ("apply_config", &[&["text", "dry_run"]]),
    ("dry_run", &[&["jobs"]]),
];

pub fn parse(body: &[u8]) -> Result<Request, Refusal> {
    fields::document(body, CODE, |raw| {
        let fields = Fields::new(raw, CODE, String::new())?;
        let op = fields.required("op", fields.get("op", fields::string)?)?;
        let Some((_, arguments)) = OPS.iter().find(|(name, _)| *name == op) else {
            let hint = text::suggestion(&op, OPS.iter().map(|(name, _)| *name)).unwrap_or_default();
            return Err(Refusal::new("unknown_op", format!("unknown op {:?}{hint}", text::excerpt(&op))).at("op"));
        };
        fields.only(&[&[&["op"][..]], *arguments].concat())?;
        match job_op(&op, &fields)? {
            Some(op) => Ok(Request::Job(job_ref(&fields)?, op)),
            None => cluster_op(&op, &fields),
        }
    })
}

fn job_op(op: &str, fields: &Fields) -> Result<Option<JobOp>, Refusal> {
    let names = |field| match fields.list(field, fields::name)? {
        names if names.len() as u64 > limits::GANG_TASKS => {
            Err(fields.refuse(field, &format!("has more than {} names", limits::GANG_TASKS)))
        }
        names => fields.required(field, Some(names).filter(|names| !names.is_empty())),
    };
    Ok(Some(match op {
        "status" => JobOp::Status,
        "wait" => JobOp::Wait,
        "why" => JobOp::Why,
        "tasks" => JobOp::Tasks { state: fields.choice("state", &State::NAMED)?, page: page(fields)? },
        "logs" => JobOp::Logs(LogQuery {
            task: fields.count("task", 0..=limits::INDEX)?,
            attempt: fields.count("attempt", 1..=u32::MAX.into())?.map(|n| n as u32),
            stream: fields
                .choice("stream", &[("stdout", Stream::Stdout), ("stderr", Stream::Stderr)])?
                .unwrap_or_default(),
            offset: fields.count("offset", 0..=limits::INDEX)?.unwrap_or(0),
            wait_ms: fields.parsed("wait", units::parse_duration)?.unwrap_or(0).min(10_000),
        }),
        "cancel" => JobOp::Cancel(fields.parsed("tasks", str::parse)?),
        "retry" => JobOp::Retry(fields.parsed("tasks", str::parse)?),
        "update" => JobOp::Update(update(fields)?),
        "exec" => JobOp::Exec {
            hosts: names("hosts")?,
            command: fields.required("command", fields.get("command", spec::command)?)?,
        },
        "place" => JobOp::Place { workers: names("workers")? },
        _ => return Ok(None),
    }))
}

fn cluster_op(op: &str, fields: &Fields) -> Result<Request, Refusal> {
    Ok(match op {
        "jobs" => {
            let filter = JobFilter {
                user: fields.name("user")?,
                state: fields.choice("state", &State::NAMED)?,
                queue: fields.name("queue")?,
                search: fields.line("search", limits::LABEL_BYTES)?,
            };
            Request::Jobs(filter, page(fields)?)
        }
        "rejected" => Request::Rejected(page(fields)?),
        "summary" => Request::Summary,
        "workers" => Request::Workers(page(fields)?),
        "bookings" => Request::Bookings(page(fields)?),
        "users" => Request::Users(page(fields)?),
        "queues" => Request::Queues,
        "usage" => usage(fields)?,
        "drain" | "resume" => {
            fields.one_of(&["worker", "queue"])?;
            match fields.name("queue")? {
                Some(queue) => Request::Pause { queue, on: op == "drain" },
                None => {
                    Request::Drain { worker: fields.required("worker", fields.name("worker")?)?, on: op == "drain" }
                }
            }
        }
        "snapshot" => Request::Snapshot(page(fields)?),
        "events" => {
            let page = page(fields)?;
            let after = page.number()?.or(fields.count("after", 0..=limits::INDEX)?);
            Request::Events { after: after.unwrap_or(0), limit: page.limit }
        }
        "set_resource" => Request::SetResource {
            name: fields.required("name", fields.name("name")?)?,
            total: fields.required("total", fields.count("total", 0..=limits::COUNT)?)?,
            worker: fields.name("worker")?,
        },
        "config" => Request::Config,
        "apply_config" => Request::ApplyConfig {
            text: fields.required("text", fields.get("text", fields::string)?)?,
            dry_run: fields.flag("dry_run")?.unwrap_or(false),
        },
        "dry_run" => Request::DryRun(spec::parse(fields.required("jobs", fields.raw("jobs"))?.get().as_bytes())?),
        _ => Request::Ping,
    })
}

fn job_ref(fields: &Fields) -> Result<JobRef, Refusal> {
    fields.one_of(&["job", "key"])?;
    match fields.line("key", limits::LABEL_BYTES)? {
        Some(key) => Ok(JobRef::Key { key, user: fields.name("user")? }),
        None => fields.required("job", fields.count("job", 0..=limits::INDEX)?).map(JobRef::Id),
    }
}

fn page(fields: &Fields) -> Result<Page, Refusal> {
    Ok(Page {
        cursor: fields.line("cursor", limits::LABEL_BYTES)?,
        limit: fields.count("limit", 1..=limits::INDEX)?.map(|limit| limit.min(limits::PAGE_ITEMS)),
    })
}

fn update(fields: &Fields) -> Result<Update, Refusal> {
    let limit = |text: &str| match text.trim().eq_ignore_ascii_case("none") {
        true => Ok(None),
        false => units::parse_positive_duration(text).map(Some),
    };
    let update = Update {
        priority: fields.priority()?,
        queue: fields.name("queue")?,
        time_limit_ms: fields.parsed("time_limit", limit)?,
        hold: fields.flag("hold")?,
    };
    if update == Update::default() {
        return Err(Refusal::new(CODE, "nothing to update; give priority, queue, time_limit or hold"));
    }
    Ok(update)
}

fn usage(fields: &Fields) -> Result<Request, Refusal> {
    let day = |text: &str| match format!("{}T00:00:00Z", text.trim()).parse::<Timestamp>() {
        Ok(Timestamp(ms)) => Ok(ms / DAY_MS),
        Err(_) => Err("is not a date such as 2026-12-25".to_owned()),
    };
    let (from_day, to_day) = (fields.parsed("from", day)?, fields.parsed("to", day)?);
    if from_day.zip(to_day).is_some_and(|(from, to)| from > to) {
        return Err(fields.refuse("to", "is before from"));
    }
    let by_group = fields.choice("by", &[("user", false), ("group", true)])?.unwrap_or(false);
    Ok(Request::Usage { from_day, to_day, by_group })
}
