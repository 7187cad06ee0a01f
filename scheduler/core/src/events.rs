//! The event log. `docs/reference.md` lists the types.
//!
//! Job, worker and resource events carry the values that result, not differences, so applying one
//! to a snapshot that already shows it does no harm. The log is public within the cluster, so it
//! holds no commands, environments, inputs or results. Callers that follow their own job get more.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::json::to_bytes;
use fairq_common::protocol::{Outcome, Started};
use fairq_common::{Counts, JobId, Json, Reason, State, Timestamp, units, view};
use serde::Serialize;

use crate::jobs::JobRecord;
use crate::jobs::task::TaskRecord;
use crate::workers::WorkerId;
use crate::workers::allocation::Allocation;
use crate::{Caller, Cluster, Notice};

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
#[derive(Serialize)]
pub struct JobChange<'a> {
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

impl<'a> JobChange<'a> {
    pub fn of(id: JobId, record: &'a JobRecord) -> Self {
        Self {
            job: id,
            state: record.state,
            queue: &record.queue,
            priority: record.priority,
            hold: record.hold,
            time_limit: record.time_limit_ms.map(|ms| ms as f64 / 1000.0),
            started_at: record.started_at.map(Timestamp),
            finished_at: record.finished_at.map(Timestamp),
            reason: record.shown_reason().map(Cow::Borrowed),
            counts: record.counts(),
        }
    }
}

/// Changes when a [`JobChange`] would.
pub(crate) fn digest(record: &JobRecord) -> u64 {
    let mut hasher = DefaultHasher::new();
    let JobRecord { state, queue, priority, hold, time_limit_ms, started_at, verdict, counts, .. } = record;
    (state, queue, priority, hold, time_limit_ms, started_at, verdict, counts).hash(&mut hasher);
    hasher.finish()
}

/// A reason without the text that a task or its program supplied.
fn public(reason: &Reason) -> Cow<'_, Reason> {
    let quotes_the_task = ["function_", "spawn_", "cwd_", "tasks_failed", "container_"];
    match quotes_the_task.iter().any(|code| reason.code.starts_with(code)) {
        true => Cow::Owned(reason.reworded("the job's status has the details")),
        false => Cow::Borrowed(reason),
    }
}

/// The parts of a cluster that writing an event needs, so that its body can borrow the others.
struct Log<'a> {
    is_kept: bool,
    seq: &'a mut u64,
    lines: &'a mut Vec<u8>,
    notices: &'a mut Vec<Notice>,
    time: &'a str,
}

macro_rules! log {
    ($cluster:ident) => {
        Log {
            is_kept: $cluster.keeps_events,
            seq: &mut $cluster.meta.seq,
            lines: &mut $cluster.changes.commit.events,
            notices: &mut $cluster.changes.notices,
            time: $cluster.changes.time.get_or_insert_with(|| Timestamp($cluster.now).to_string()),
        }
    };
}

impl Log<'_> {
    fn write(&mut self, kind: &str, body: &impl Serialize) {
        if !self.is_kept {
            return;
        }
        *self.seq += 1;
        let event = Event { ok: None, seq: *self.seq, time: self.time, kind, body };
        serde_json::to_writer(&mut *self.lines, &event).expect("events have string keys");
        self.lines.push(b'\n');
    }

    /// Sends the event that was just written, in its full form, to those who follow the job.
    fn tell<'c>(&mut self, callers: impl IntoIterator<Item = &'c Caller>, kind: &str, body: &impl Serialize) {
        for caller in callers {
            let event = Event { ok: Some(true), seq: *self.seq, time: self.time, kind, body };
            self.notices.push(Notice::Event(caller.clone(), to_bytes(&event)));
        }
    }

    fn task(&mut self, record: &JobRecord, kind: &str, full: &TaskChange<'_>) {
        self.write(kind, &TaskChange { reason: full.reason.as_deref().map(public), result: None, ..full.clone() });
        self.tell(record.following.iter().chain(record.exec_callers.get(&full.task)), kind, full);
    }
}

impl Cluster {
    pub(crate) fn announce(&mut self, kind: &str, body: &impl Serialize) {
        log!(self).write(kind, body);
    }

    /// A job has joined the unfinished ones.
    pub(crate) fn announce_arrival(&mut self, id: JobId, kind: &str) {
        #[derive(Serialize)]
        struct Arrival {
            job: JobId,
            #[serde(flatten)]
            view: view::Job,
        }
        let job = self.job_mut(id);
        job.announced = digest(&job.record);
        let arrival = Arrival { job: id, view: job.record.view(id) };
        self.announce(kind, &arrival);
    }

    /// Once a turn, for each job that changed.
    pub(crate) fn announce_job(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let digest = digest(&job.record);
        if std::mem::replace(&mut job.announced, digest) == digest {
            return;
        }
        let full = JobChange::of(id, &job.record);
        let kind = if job.record.state.is_final() { "job.finished" } else { "job.updated" };
        let mut log = log!(self);
        log.write(kind, &JobChange { reason: full.reason.as_deref().map(public), ..JobChange::of(id, &job.record) });
        if job.record.state.is_final() {
            log.tell(&job.record.following, kind, &full);
        }
    }

    pub(crate) fn announce_start(&mut self, id: JobId, position: u64, worker: &str, started: &Started) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        if job.record.started_at.is_none() {
            job.record.started_at = Some(started.at);
            let since = job.record.ready_at().unwrap_or(job.record.submitted_at);
            self.changes.tally.waits_ms.push(started.at.saturating_sub(since));
        }
        let change = TaskChange {
            job: id,
            task: job.spec.index_at(position),
            attempt: job.attempt_at(position),
            worker: Some(worker),
            state: State::Running,
            pid: started.pid,
            ..TaskChange::default()
        };
        log!(self).task(&job.record, "task.started", &change);
    }

    /// A task has succeeded at its first attempt.
    pub(crate) fn announce_success(&mut self, id: JobId, position: u64, worker: &str, outcome: &Outcome) {
        let job = &self.jobs[&id];
        let change = TaskChange {
            job: id,
            task: job.spec.index_at(position),
            attempt: 1,
            worker: Some(worker),
            state: State::Succeeded,
            exit_code: outcome.exit_code,
            result: outcome.result.as_ref(),
            ..TaskChange::default()
        };
        log!(self).task(&job.record, "task.finished", &change);
    }

    /// A task has reached its final state, or goes back for a further attempt.
    pub(crate) fn announce_end(&mut self, id: JobId, position: u64, task: &TaskRecord) {
        let (job, last) = (&self.jobs[&id], task.attempts.last());
        let kind = match &task.reason {
            _ if task.state.is_final() => "task.finished",
            Some(reason) if reason.code == "preempted" => "task.preempted",
            _ => "task.failed",
        };
        let change = TaskChange {
            job: id,
            task: job.spec.index_at(position),
            attempt: task.attempts_made(),
            worker: last.map(|attempt| attempt.site.worker.as_str()),
            state: task.state,
            pid: None,
            exit_code: last.and_then(|attempt| attempt.outcome.exit_code),
            reason: task.reason.as_ref().map(Cow::Borrowed),
            result: last.and_then(|attempt| attempt.outcome.result.as_ref()),
        };
        log!(self).task(&job.record, kind, &change);
    }

    /// An allocation was booked or released. The event says what its worker then holds.
    pub(crate) fn announce_allocation(&mut self, kind: &str, allocation: &Allocation) {
        #[derive(Serialize)]
        struct Change<'a> {
            worker: &'a str,
            user: &'a str,
            /// The first of its run.
            job: Option<JobId>,
            cpus_allocated: f64,
            memory_allocated: u64,
            gpus: Vec<CardChange<'a>>,
            resources: std::collections::BTreeMap<String, view::Resource>,
            allocations: usize,
        }
        #[derive(Serialize)]
        struct CardChange<'a> {
            uuid: &'a str,
            memory_allocated: u64,
        }
        let Some(worker) = self.workers.find(&allocation.worker) else { return };
        let cards = worker.record.offer.cards.iter().zip(&worker.used.cards);
        let change = Change {
            worker: &allocation.worker,
            user: &allocation.user,
            job: allocation.legs.first().map(|leg| leg.0),
            cpus_allocated: units::cores(worker.used.cpus),
            memory_allocated: worker.used.memory,
            gpus: cards
                .filter(|(card, _)| allocation.booking.cards.iter().any(|(uuid, _)| *uuid == card.uuid))
                .map(|(card, used)| CardChange { uuid: &card.uuid, memory_allocated: *used })
                .collect(),
            resources: worker.resources(),
            allocations: worker.allocations.len(),
        };
        log!(self).write(kind, &change);
    }

    pub(crate) fn announce_worker(&mut self, kind: &str, id: WorkerId) {
        #[derive(Serialize)]
        struct Change {
            worker: String,
            #[serde(flatten)]
            view: view::Worker,
        }
        self.changes.tally.lost_workers += u64::from(kind == "worker.lost");
        let view = self.workers[id].view();
        self.announce(kind, &Change { worker: view.name.clone(), view });
    }

    /// Once a turn, for each cluster-wide resource whose total or use changed.
    pub(crate) fn announce_resources(&mut self) {
        for name in std::mem::take(&mut self.changes.resources) {
            match self.resource(&name) {
                Some(view::Resource { total, allocated }) => {
                    self.announce(
                        "resource.updated",
                        &serde_json::json!({"resource": name, "total": total, "allocated": allocated}),
                    );
                }
                None => self.announce("resource.removed", &serde_json::json!({"resource": name})),
            }
        }
    }
}
