//! The stored history of tasks.

use fairq_common::json::{is_default, to_bytes};
use fairq_common::protocol::{End, Outcome, Tail, Token};
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State, Timestamp, units, view};
use serde::{Deserialize, Serialize};

use crate::stored::{numbered, past, split_number};

/// Older attempts are forgotten. Only `retry` and preemption can make this many.
const ATTEMPTS_KEPT: usize = 256;

/// Task records are kept apart by state, so that the failed tasks of a million are quick to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    Succeeded,
    Failed,
    /// Tasks that were cancelled after an attempt. Those that never had one are only a range in their job.
    Cancelled,
    /// Unfinished tasks that have had an attempt.
    Tried,
    /// Exec tasks, however they ended.
    Exec,
}

impl Shelf {
    pub const FINAL: [Self; 3] = [Self::Succeeded, Self::Failed, Self::Cancelled];
    pub const ALL: [Self; 5] = [Self::Succeeded, Self::Failed, Self::Cancelled, Self::Tried, Self::Exec];

    pub fn of(state: State) -> Self {
        match state {
            State::Succeeded => Self::Succeeded,
            State::Failed => Self::Failed,
            State::Cancelled => Self::Cancelled,
            _ => Self::Tried,
        }
    }

    /// Its place in [`Shelf::FINAL`].
    pub fn slot(self) -> Option<usize> {
        Self::FINAL.iter().position(|shelf| *shelf == self)
    }

    pub fn prefix(self) -> &'static str {
        ["s", "f", "c", "t", "e"][self as usize]
    }

    pub fn key(self, job: JobId, position: u64) -> String {
        format!("{}{}{}", self.prefix(), numbered(job), numbered(position))
    }

    /// The keys of a job's records: from the first, up to the second.
    pub fn range(self, job: JobId) -> (String, String) {
        let prefix = format!("{}{}", self.prefix(), numbered(job));
        (prefix.clone(), past(&prefix))
    }

    /// The job, first position and record of a stored member.
    pub fn split(member: &[u8]) -> Option<(JobId, u64, &[u8])> {
        let (job, rest) = split_number(member.get(1..)?)?;
        let (position, record) = split_number(rest)?;
        Some((job, position, record))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskRecord {
    pub state: State,
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    /// Those that have ended, oldest first.
    pub attempts: Vec<AttemptRecord>,
    /// Counted against `retries`, since the job was submitted or retried.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    /// Counted against `max_lost`, likewise.
    #[serde(skip_serializing_if = "is_default")]
    pub losses: u32,
    /// Attempts that a worker could not start by its own fault, likewise.
    #[serde(skip_serializing_if = "is_default")]
    pub host_faults: u32,
    /// Counted against `max_requeues`, likewise.
    #[serde(skip_serializing_if = "is_default")]
    pub requeues: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Option<Millis>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub number: u32,
    pub state: State,
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    pub site: Site,
    pub finished_at: Millis,
    /// Its `end` is spent: `state` and `reason` say what was made of it.
    pub outcome: Outcome,
    /// The worker gave no outcome, so the sizes of its output are unknown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_lost: bool,
}

/// Where an attempt ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub worker: String,
    pub token: Token,
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpus: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stored<T, S, O> {
    Task(T),
    /// Consecutive tasks of one run that succeeded at their first attempt.
    Run(S, O),
}

pub fn encode_run(site: &Site, outcomes: &[Outcome]) -> Vec<u8> {
    to_bytes(&Stored::<(), _, _>::Run(site, outcomes))
}

pub fn finish_time(outcome: &Outcome) -> Option<Millis> {
    outcome.started.as_ref().map(|started| started.at + outcome.micros / 1000)
}

impl TaskRecord {
    pub fn encode(&self) -> Vec<u8> {
        to_bytes(&Stored::<_, (), ()>::Task(self))
    }

    /// The records of consecutive tasks that one stored member holds.
    pub fn decode(bytes: &[u8]) -> Option<Vec<Self>> {
        Some(match serde_json::from_slice::<Stored<Self, Site, Vec<Outcome>>>(bytes).ok()? {
            Stored::Task(record) => vec![record],
            Stored::Run(site, outcomes) => {
                outcomes.into_iter().map(|outcome| Self::first_success(site.clone(), outcome)).collect()
            }
        })
    }

    fn first_success(site: Site, outcome: Outcome) -> Self {
        let finished_at = finish_time(&outcome).unwrap_or(0);
        let state = State::Succeeded;
        let attempt = AttemptRecord { number: 1, state, reason: None, site, finished_at, outcome, is_lost: false };
        Self { state, attempts: vec![attempt], ..Self::default() }
    }

    /// Roughly what it takes in Redis.
    pub fn weight(&self) -> u64 {
        self.attempts.iter().map(|attempt| attempt.outcome.weight() as u64 + 300).sum()
    }

    pub fn attempts_made(&self) -> u32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    /// Only the latest attempt keeps the end of its output.
    pub fn push(&mut self, mut attempt: AttemptRecord) {
        if let Some(previous) = self.attempts.last_mut() {
            previous.outcome.stdout.bytes = Vec::new();
            previous.outcome.stderr.bytes = Vec::new();
            (previous.outcome.result, previous.outcome.notes) = (None, Vec::new());
        }
        if self.attempts.len() == ATTEMPTS_KEPT {
            self.attempts.remove(0);
        }
        attempt.outcome.end = End::default();
        self.attempts.push(attempt);
    }

    /// The task without its index and input.
    pub fn view(&self) -> view::Task {
        let mut task = view::Task::default();
        (task.state, task.reason, task.attempt) = (self.state, self.reason.clone(), self.attempts_made());
        task.attempts = self.attempts.iter().map(AttemptRecord::view).collect();
        let Some(last) = self.attempts.last() else { return task };
        let (outcome, started) = (&last.outcome, last.outcome.started.as_ref());
        let tail = |tail: &Tail| (!tail.bytes.is_empty()).then(|| String::from_utf8_lossy(&tail.bytes).into_owned());
        (task.worker, task.gpus) = (Some(last.site.worker.clone()), last.site.gpus.clone());
        task.ports = started.map(|started| started.ports.clone()).unwrap_or_default();
        (task.pid, task.cwd) =
            (started.and_then(|started| started.pid), started.and_then(|started| started.cwd.clone()));
        task.progress = started.and_then(|started| started.progress.clone());
        (task.exit_code, task.result) = (outcome.exit_code, outcome.result.clone());
        task.started_at = started.map(|started| Timestamp(started.at));
        task.finished_at = self.state.is_final().then_some(Timestamp(last.finished_at));
        (task.peak_memory, task.cpu_time) = (outcome.peak_memory, outcome.cpu_ms.map(|ms| ms as f64 / 1000.0));
        task.peak_cpus = outcome.peak_cpus.map(|cpus| units::cores(cpus.into()));
        if let Some(cards) = &outcome.cards {
            let seconds = |ms: u64| ms as f64 / 1000.0;
            (task.peak_gpu_memory, task.gpu_time) = (cards.peak, Some(seconds(cards.held_ms)));
            task.gpu_time_used = (cards.measured_ms > 0).then_some(seconds(cards.used_ms));
            task.gpu_idle = (self.state == State::Running && cards.idle_ms > 0).then_some(seconds(cards.idle_ms));
        }
        (task.stdout_tail, task.stderr_tail) = (tail(&outcome.stdout), tail(&outcome.stderr));
        task
    }
}

impl AttemptRecord {
    fn view(&self) -> view::Attempt {
        let mut attempt = view::Attempt::default();
        (attempt.attempt, attempt.state, attempt.exit_code) = (self.number, self.state, self.outcome.exit_code);
        (attempt.worker, attempt.reason) = (self.site.worker.clone(), self.reason.clone());
        attempt.started_at = self.outcome.started.as_ref().map(|started| Timestamp(started.at));
        attempt.finished_at = self.state.is_final().then_some(Timestamp(self.finished_at));
        attempt
    }
}

/// What an attempt's end counts as.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Succeeded,
    /// It counts against `retries`.
    Failed(Reason),
    /// It counts against `max_lost`.
    Lost(Reason),
    /// The worker could not start it, by the worker's own fault. It counts against neither.
    HostFault(Reason),
    Cancelled(Reason),
    /// It has reached its time limit, and goes on. It counts against `max_requeues`.
    Continued(Reason),
    /// It was preempted, or requeued on request. It counts against nothing.
    Preempted(Reason),
}

impl Verdict {
    pub fn reason(&self) -> Option<&Reason> {
        match self {
            Self::Succeeded => None,
            Self::Failed(reason)
            | Self::Lost(reason)
            | Self::HostFault(reason)
            | Self::Cancelled(reason)
            | Self::Continued(reason)
            | Self::Preempted(reason) => Some(reason),
        }
    }

    /// The state that the attempt is recorded with.
    pub fn state(&self) -> State {
        match self {
            Self::Succeeded => State::Succeeded,
            Self::Failed(_) | Self::Lost(_) | Self::HostFault(_) => State::Failed,
            Self::Cancelled(_) | Self::Continued(_) | Self::Preempted(_) => State::Cancelled,
        }
    }
}
