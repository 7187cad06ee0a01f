//! What is booked on one worker, and the run of tasks that it carries.

use std::collections::BTreeMap;

use fairq_common::json::is_default;
use fairq_common::protocol::{Booking, CardUse, Outcome, Serial, SignalOrder, Started, Token};
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};
use serde::{Deserialize, Serialize};

use crate::accounts::Held;
use crate::jobs::task::Site;
use crate::stored::slot;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub token: Token,
    pub serial: Serial,
    pub worker: String,
    pub user: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// An exec task's. Any other task has that of its job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub console: Option<fairq_common::streams::console::Kind>,
    pub booking: Booking,
    /// What it books of cluster-wide resources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: BTreeMap<String, u64>,
    pub held: Held,
    pub assigned_at: Millis,
    /// The run: jobs, each with a range of positions.
    pub legs: Vec<(JobId, u64, u64)>,
    /// How many of its tasks have been accounted for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub done: u32,
    /// The task after those, once it has started.
    #[serde(default, skip_serializing_if = "is_default")]
    pub current: Option<Started>,
    /// Why each stopping task is stopped, by its place in the run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stops: BTreeMap<u32, Stop>,
    /// When one of its tasks was last cancelled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelled_at: Option<Millis>,
    /// A time limit has changed since the assignment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retimed: bool,
    /// The latest that were asked for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub signals: Vec<SignalOrder>,
    /// How long its task was expected to run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forecast_ms: Option<u64>,
    /// A digest of its tasks' user, program and request. Tasks of one kind tend to behave alike.
    pub kind: u64,
    /// It took earmarked room, since it was expected to be gone in time.
    #[serde(skip)]
    pub has_passed: bool,
    /// The revision of the last report that this leader applied.
    #[serde(skip)]
    pub revision: u64,
    #[serde(skip)]
    pub sent_at: Millis,
    /// This leader has heard that its worker holds it.
    #[serde(skip)]
    pub is_acknowledged: bool,
    /// The ledger lost it, so there is nothing to release there.
    #[serde(skip)]
    pub is_unbooked: bool,
    /// The last that this leader has heard of the current task's cards.
    #[serde(skip)]
    pub card_use: Option<Box<CardUse>>,
    /// An earlier leader has counted an unknown part of the current task's use of its cards.
    #[serde(skip)]
    pub is_partly_counted: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// It is released when its own tasks have ended.
    #[default]
    Run,
    /// A run inside which a job has had exec tasks. It stays booked until those have ended too.
    Host { job: JobId },
    /// One member of a gang. It stays booked until the whole gang has ended. Rank 0 books the port.
    Member { job: JobId, port: Option<u16> },
    /// An exec task. It books nothing, and runs inside the allocation of its job's task at `rank`.
    Exec { host: Token, rank: u64 },
}

/// Why the scheduler stops a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Cancel,
    /// The rest of its gang has ended.
    Gang,
    /// What this exec task ran inside has ended.
    Host,
    /// The reason says who displaced it.
    Preempt(Reason),
    /// Its cards were idle while other work waited.
    Idle(Reason),
    /// The reason says who asked.
    Requeue(Reason),
    /// Likewise, and it gets no warning.
    RequeueAtOnce(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RunTask {
    /// Its place in the run.
    pub place: u32,
    pub job: JobId,
    /// Its place in the job.
    pub position: u64,
}

/// An attempt that has ended.
pub struct Ending {
    pub task: RunTask,
    pub outcome: Outcome,
    pub stop: Option<Stop>,
    /// The outcome is the scheduler's, since the worker gave none.
    pub is_lost: bool,
    /// Its start was reported on its own.
    pub was_running: bool,
}

impl Allocation {
    /// Whether a stored record could have been written by a scheduler.
    pub fn is_well_formed(&self) -> bool {
        self.legs.iter().all(|(_, start, end)| start < end && end - start <= u16::MAX.into())
            && self.done <= self.task_count()
    }

    /// The tasks that have not been accounted for.
    pub fn open_tasks(&self) -> impl Iterator<Item = RunTask> + '_ {
        let tasks = self.legs.iter().flat_map(|(job, start, end)| (*start..*end).map(|position| (*job, position)));
        (0..).zip(tasks).skip(self.done as usize).map(|(place, (job, position))| RunTask { place, job, position })
    }

    /// Each leg's job, with the number of its tasks there that are open, if any are.
    pub fn open_legs(&self) -> impl Iterator<Item = (JobId, u64)> + '_ {
        let mut passed = 0;
        self.legs.iter().filter_map(move |(job, start, end)| {
            passed += end - start;
            let open = passed.saturating_sub(u64::from(self.done)).min(end - start);
            (open > 0).then_some((*job, open))
        })
    }

    /// The jobs of its open tasks, in order and without repeats.
    pub fn open_jobs(&self) -> Vec<JobId> {
        let mut jobs: Vec<JobId> = self.open_legs().map(|(job, _)| job).collect();
        jobs.sort_unstable();
        jobs.dedup();
        jobs
    }

    /// The job that it is working for.
    pub fn job(&self) -> Option<JobId> {
        self.open_legs().next().map(|(job, _)| job).or(self.kept_for())
    }

    /// The job for which it stays booked after its own tasks.
    pub fn kept_for(&self) -> Option<JobId> {
        match self.role {
            Role::Host { job } | Role::Member { job, .. } => Some(job),
            Role::Run | Role::Exec { .. } => None,
        }
    }

    /// The allocation that an exec task runs inside.
    pub fn host(&self) -> Option<Token> {
        if let Role::Exec { host, .. } = self.role { Some(host) } else { None }
    }

    pub fn port(&self) -> Option<u16> {
        if let Role::Member { port, .. } = self.role { port } else { None }
    }

    pub fn current_task(&self) -> Option<RunTask> {
        self.current.as_ref().and_then(|_| self.open_tasks().next())
    }

    pub fn task_count(&self) -> u32 {
        self.legs.iter().map(|(_, start, end)| end - start).sum::<u64>() as u32
    }

    /// When its current task began, or else when it was assigned.
    pub fn began_at(&self) -> Millis {
        self.current.as_ref().map_or(self.assigned_at, |current| current.at)
    }

    /// Whether no task of it is known to have started.
    pub fn is_untouched(&self) -> bool {
        self.done == 0 && self.current.is_none()
    }

    pub fn is_steered(&self) -> bool {
        self.retimed || !self.stops.is_empty() || !self.signals.is_empty()
    }

    pub fn has_card(&self, uuid: &str) -> bool {
        self.booking.cards.iter().any(|(own, _)| own == uuid)
    }

    pub fn site(&self) -> Site {
        let gpus = self.booking.cards.iter().map(|(uuid, _)| uuid.clone()).collect();
        Site { worker: self.worker.clone(), token: self.token, gpus }
    }

    /// What it takes of each of the ledger's slots.
    pub fn amounts(&self) -> Vec<(String, u64)> {
        let (worker, booking) = (&self.worker, &self.booking);
        let mut amounts = vec![(slot::cpus(worker), booking.cpus)];
        amounts.extend(booking.memory.map(|bytes| (slot::memory(worker), bytes)));
        amounts.extend(booking.cards.iter().map(|(uuid, bytes)| (slot::card(uuid), *bytes)));
        amounts.extend(booking.resources.iter().map(|(name, amount)| (slot::local(worker, name), *amount)));
        amounts.extend(self.shared.iter().map(|(name, amount)| (slot::shared(name), *amount)));
        amounts.extend(self.port().map(|port| (slot::port(port), 1)));
        amounts.retain(|(_, amount)| *amount > 0);
        amounts
    }
}
