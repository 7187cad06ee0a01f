//! The event log. `docs/reference.md` lists the types.
//!
//! Job, worker and resource events carry the values that result, not differences, so applying one to a snapshot
//! that already shows it does no harm. The log is public within the cluster, so it holds no commands,
//! environments, inputs or results, and only the public form of each reason. Callers that follow their own job
//! get more.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::protocol::{Outcome, Started};
use fairq_common::reason::Code;
use fairq_common::streams::Target;
use fairq_common::{Counts, JobId, Json, Reason, State, Timestamp, units, view};
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::fleet::{Fleet, FleetChange};
use fairq_state::jobs::task::TaskRecord;
use fairq_state::jobs::{Caller, Job};
use serde::Serialize;
use serde_json::json;

use crate::store::{Entry, Table};
use crate::{Journal, Notice};

#[derive(Serialize)]
struct Event<'a, T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    ok: Option<bool>,
    seq: u64,
    time: &'a str,
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(flatten)]
    body: &'a T,
}

/// All of a job that can change.
#[derive(Clone, Serialize)]
struct JobChange<'a> {
    job: JobId,
    state: State,
    queue: &'a str,
    priority: i32,
    hold: bool,
    time_limit: Option<f64>,
    started_at: Option<Timestamp>,
    finished_at: Option<Timestamp>,
    reason: Option<Cow<'a, Reason>>,
    counts: Counts,
}

#[derive(Clone, Default, Serialize)]
struct TaskChange<'a> {
    job: JobId,
    task: u64,
    attempt: u32,
    worker: Option<&'a str>,
    state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Cow<'a, Reason>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a Json>,
}

/// What a worker holds after an allocation was booked or released.
#[derive(Serialize)]
struct AllocationChange<'a> {
    worker: &'a str,
    user: &'a str,
    /// The first job of its run.
    job: Option<JobId>,
    cpus_allocated: f64,
    memory_allocated: u64,
    gpus: Vec<CardChange<'a>>,
    resources: BTreeMap<String, view::Resource>,
    allocations: usize,
}

#[derive(Serialize)]
struct CardChange<'a> {
    uuid: &'a str,
    memory_allocated: u64,
}

#[derive(Serialize)]
struct Arrival {
    job: JobId,
    #[serde(flatten)]
    view: view::Job,
}

#[derive(Serialize)]
struct WorkerChange {
    worker: String,
    #[serde(flatten)]
    view: view::Worker,
}

impl Journal {
    pub fn announce(&mut self, kind: &str, body: &impl Serialize) {
        if !self.keeps_events {
            return;
        }
        self.meta.seq += 1;
        let time = self.turn.time.get_or_insert_with(|| Timestamp(self.now).to_string());
        let (event, lines) = (Event { ok: None, seq: self.meta.seq, time, kind, body }, &mut self.turn.commit.events);
        serde_json::to_writer(&mut *lines, &event).expect("events have string keys");
        lines.push(b'\n');
    }

    /// A job has joined the unfinished ones.
    pub fn announce_arrival(&mut self, kind: &str, job: &Job) {
        self.announce(kind, &Arrival { job: job.id, view: job.record.view(job.id) });
    }

    pub fn announce_start(&mut self, job: &Job, position: u64, worker: &str, started: &Started) {
        let (attempt, worker, state) = (job.attempt_at(position), Some(worker), State::Running);
        self.announce_task(
            "task.started",
            job,
            position,
            TaskChange { attempt, worker, state, pid: started.pid, ..TaskChange::default() },
        );
    }

    /// A task has succeeded at its first attempt.
    pub fn announce_success(&mut self, job: &Job, position: u64, worker: &str, outcome: &Outcome) {
        let (worker, state, exit_code, result) =
            (Some(worker), State::Succeeded, outcome.exit_code, outcome.result.as_ref());
        self.announce_task(
            "task.finished",
            job,
            position,
            TaskChange { attempt: 1, worker, state, exit_code, result, ..TaskChange::default() },
        );
    }

    /// A task has reached its final state, or goes back for a further attempt.
    pub fn announce_end(&mut self, job: &Job, position: u64, task: &TaskRecord) {
        let last = task.attempts.last();
        let kind = match &task.reason {
            _ if task.state.is_final() => "task.finished",
            Some(reason) if reason.is(Code::Preempted) => "task.preempted",
            Some(reason) if reason.is(Code::Requeued) => "task.requeued",
            Some(reason) if reason.is(Code::TimeLimit) && task.not_before.is_none() => "task.requeued",
            _ => "task.failed",
        };
        let change = TaskChange {
            attempt: task.attempts_made(),
            worker: last.map(|attempt| attempt.site.worker.as_str()),
            state: task.state,
            exit_code: last.and_then(|attempt| attempt.outcome.exit_code),
            reason: task.reason.as_ref().map(Cow::Borrowed),
            result: last.and_then(|attempt| attempt.outcome.result.as_ref()),
            ..TaskChange::default()
        };
        self.announce_task(kind, job, position, change);
    }

    /// `user` has opened a stream to a task.
    pub fn announce_stream(&mut self, job: JobId, task: u64, user: Option<&str>, to: &Target) {
        let port = if let Target::Port(port) = to { Some(port) } else { None };
        self.announce("stream.opened", &json!({"job": job, "task": task, "user": user, "port": port}));
    }

    pub fn announce_allocation(&mut self, kind: &str, fleet: &Fleet, allocation: &Allocation) {
        let Allocation { worker: name, user, token, legs, .. } = allocation;
        for (job, ..) in legs.iter().take_while(|_| tracing::enabled!(tracing::Level::DEBUG)) {
            tracing::debug_span!("allocation", job, worker = name, user).in_scope(|| tracing::debug!(%token, "{kind}"));
        }
        self.turn.resources.extend(allocation.shared.keys().cloned());
        let Some(worker) = fleet.find(name).filter(|_| self.keeps_events) else { return };
        let cards = worker
            .record
            .offer
            .cards
            .iter()
            .zip(&worker.used.cards)
            .filter(|(card, _)| allocation.has_card(&card.uuid));
        let change = AllocationChange {
            worker: name,
            user,
            job: legs.first().map(|leg| leg.0),
            cpus_allocated: units::cores(worker.used.cpus),
            memory_allocated: worker.used.memory,
            gpus: cards.map(|(card, used)| CardChange { uuid: &card.uuid, memory_allocated: *used }).collect(),
            resources: worker.resources(),
            allocations: worker.allocations.len(),
        };
        self.announce(kind, &change);
    }

    /// A cluster-wide resource has another total. The end of the turn announces it.
    pub fn note_resource(&mut self, name: &str) {
        self.turn.resources.insert(name.into());
    }

    /// Passes what the fleet has to tell on to the event log and the ledger.
    pub fn take_fleet_changes(&mut self, fleet: &mut Fleet) {
        for change in fleet.take_changes() {
            match change {
                FleetChange::Joined(view) => self.announce_worker("worker.joined", view),
                FleetChange::Updated(view) => self.announce_worker("worker.updated", view),
                FleetChange::Lost(view) => {
                    self.turn.tally.lost_workers += 1;
                    self.announce_worker("worker.lost", view);
                }
                FleetChange::Left(name) => self.announce("worker.removed", &json!({"worker": name})),
                FleetChange::Removed(name) => {
                    self.announce("worker.removed", &json!({"worker": name}));
                    self.turn.commit.delete(Table::Workers, name);
                }
                FleetChange::Card { worker, uuid, index, fault } => {
                    let kind = if fault.is_some() { "gpu.withdrawn" } else { "gpu.restored" };
                    self.announce(kind, &json!({"worker": worker, "uuid": uuid, "index": index, "reason": fault.as_ref().map(Reason::public)}));
                }
                FleetChange::Capacity { slot, total } => self.enter(Entry::Capacity { slot, total }),
            }
        }
    }

    pub(crate) fn announce_job(&mut self, job: &Job) {
        let record = &job.record;
        let kind = if record.state.is_final() { "job.finished" } else { "job.updated" };
        tracing::debug_span!("job", job = job.id, user = record.user)
            .in_scope(|| tracing::debug!(state = %record.state, "{kind}"));
        let full = JobChange {
            job: job.id,
            state: record.state,
            queue: &record.queue,
            priority: record.priority,
            hold: record.hold,
            time_limit: record.time_limit_ms.map(|ms| ms as f64 / 1000.0),
            started_at: record.started_at.map(Timestamp),
            finished_at: record.finished_at.map(Timestamp),
            reason: record.shown_reason().map(Cow::Borrowed),
            counts: record.counts(),
        };
        self.announce(kind, &JobChange { reason: record.shown_reason().map(Reason::public), ..full.clone() });
        if record.state.is_final() {
            self.tell(record.following.iter(), kind, &full);
        }
    }

    pub(crate) fn announce_resources(&mut self, state: &ClusterState) {
        for name in std::mem::take(&mut self.turn.resources) {
            match state.resource(&name) {
                Some(view::Resource { total, allocated }) => self
                    .announce("resource.updated", &json!({"resource": name, "total": total, "allocated": allocated})),
                None => self.announce("resource.removed", &json!({"resource": name})),
            }
        }
    }

    fn announce_task(&mut self, kind: &str, job: &Job, position: u64, change: TaskChange<'_>) {
        let (record, full) = (&job.record, TaskChange { job: job.id, task: job.spec.index_at(position), ..change });
        let span =
            tracing::debug_span!("task", job = job.id, task = full.task, worker = full.worker, user = record.user);
        span.in_scope(|| tracing::debug!(attempt = full.attempt, state = %full.state, "{kind}"));
        self.announce(
            kind,
            &TaskChange { reason: full.reason.as_deref().map(Reason::public), result: None, ..full.clone() },
        );
        self.tell(record.following.iter().chain(record.exec_callers.get(&full.task)), kind, &full);
    }

    fn announce_worker(&mut self, kind: &str, mut view: view::Worker) {
        view.hide_private_text();
        self.announce(kind, &WorkerChange { worker: view.name.clone(), view });
    }

    /// Sends the event that was just written, in its full form, to those who follow the job.
    fn tell<'c>(&mut self, callers: impl Iterator<Item = &'c Caller>, kind: &str, body: &impl Serialize) {
        let event = Event {
            ok: Some(true),
            seq: self.meta.seq,
            time: self.turn.time.as_deref().unwrap_or_default(),
            kind,
            body,
        };
        let bytes = LazyCell::new(|| Arc::new(to_bytes(&event)));
        self.turn.notices.extend(callers.map(|caller| Notice::Event(caller.clone(), Arc::clone(&bytes))));
    }
}
