//! The stored state of a job.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::files::Digest;
use fairq_common::json::is_default;
use fairq_common::ranges::Ranges;
use fairq_common::spec::{DEFAULT_QUEUE, Dependency, Input, JobSpec, Program};
use fairq_common::time::Millis;
use fairq_common::view::Condition;
use fairq_common::{Counts, JobId, Reason, State, Timestamp, units, view};
use serde::{Deserialize, Serialize};

use super::callers::{Caller, Callers};
use super::gang::Launch;
use super::resize::Resize;
use super::sparse::{Empty, Sparse};
use super::task::Shelf;

/// Roughly what a job takes in Redis besides its spec and its results.
pub const RECORD_BYTES: u64 = 800;

/// It holds all that a list of jobs shows, so lists read no specs. While a job is unfinished, its long
/// lists are stored apart from it: see [`Lists`](super::Lists).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub user: String,
    pub queue: String,
    pub name: String,
    pub state: State,
    pub submitted_at: Millis,
    /// Cores in thousandths, memory, cards, and memory of each card, for one task.
    pub asks: (u64, Option<u64>, u32, Option<u64>),
    /// Pending, running, succeeded, failed and cancelled tasks.
    pub counts: [u64; 5],
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tags: Sparse<BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold: bool,
    /// Why the scheduler put it on hold, if nobody asked for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_for: Option<Box<Reason>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub endless: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_before: Option<Millis>,
    /// When its last dependency succeeded, or it was retried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub freed_at: Option<Millis>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_at: Option<Millis>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub finished_at: Option<Millis>,
    /// Why it was cancelled as a whole, or else why its first failed task failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reason: Option<Reason>,
    /// It was submitted under `require_identity`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_verified: bool,
    /// The state in which it will end, unless every task has succeeded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub verdict: Option<State>,
    /// Positions that wait, and have never been tried.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fresh: Ranges,
    /// Positions that wait for the same task of another job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gated: Sparse<Ranges>,
    /// An array's positions on the shelves for failed and cancelled tasks, unless they are too scattered.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spoiled: Sparse<Ranges>,
    /// The first job whose tasks' ends have cancelled gated ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unmet: Option<JobId>,
    /// See [`Self::numbering_of`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub numbering: Option<String>,
    /// Positions that were cancelled before any attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dropped: Sparse<Ranges>,
    /// Final records on the shelves for succeeded, failed and cancelled tasks.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shelved: [u64; 3],
    /// Its other tasks were cancelled for `max_failures`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_given_up: bool,
    /// The failed tasks that its last retry left out, which no longer count towards `max_failures`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_failures: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub resize: Option<Box<Resize>>,
    /// Tried tasks at these positions are still being cancelled.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cancelling: Sparse<Ranges>,
    /// The jobs that it waits for task by task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paired: Sparse<Vec<JobId>>,
    /// The first of the jobs that it comes after, to be shown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sources: Sparse<Vec<(JobId, Condition)>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipeline: Option<[JobId; 2]>,
    /// The name of its user's schedule that submitted it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub schedule: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub files: Option<Box<JobFiles>>,
    /// The jobs that have yet to meet their conditions, `each` aside.
    #[serde(default, skip_serializing_if = "is_default")]
    pub after: Sparse<BTreeSet<JobId>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept: Sparse<Kept>,
    /// Roughly what it takes in Redis without its tasks' records. Format 1 has no sizes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub own_bytes: u64,
    /// Roughly what its tasks' records take in Redis.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result_bytes: u64,
    /// A gang's current attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub launch: Option<Box<Launch>>,
    /// How many tasks the latest launch had, if the job gave a range of `nodes`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub width: Option<u32>,
    /// How many exec tasks it has had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub execs: u64,
    /// What its unfinished exec tasks run: by first position, the position after the last and the command.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exec_commands: Sparse<BTreeMap<u64, (u64, Program)>>,
    /// Who wants the events of each unfinished exec task.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exec_callers: Sparse<BTreeMap<u64, Caller>>,
    /// Callers who want its end.
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting: Callers,
    /// Callers who want each of its events.
    #[serde(default, skip_serializing_if = "is_default")]
    pub following: Callers,
}

/// What a job needs of the file store, for as long as it is retained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobFiles {
    pub snapshot: Option<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub kept: Vec<Digest>,
    /// The jobs whose collected files it takes.
    pub inputs: Vec<JobId>,
    pub collects: bool,
}

impl JobFiles {
    pub fn trees(&self) -> impl Iterator<Item = Digest> {
        self.snapshot.into_iter().chain(self.kept.iter().copied())
    }

    fn of(spec: &JobSpec) -> Option<Box<Self>> {
        let id = |input: &Input| if let Dependency::Id(id) = input.job { Some(id) } else { None };
        // Any answer of a served function may name files to collect.
        (spec.uses_store() || spec.task.is_served).then(|| {
            let collects = spec.all_tasks().any(|task| !task.collect.is_empty());
            Box::new(Self {
                snapshot: spec.task.files,
                kept: spec.keep.clone(),
                inputs: spec.inputs.iter().filter_map(id).collect(),
                collects,
            })
        })
    }
}

/// How much of an endless job's task records is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    /// Records below this position are gone.
    pub from: u64,
    /// The position at which each full part ends.
    pub(super) parts: VecDeque<u64>,
    /// The size of the part that is filling.
    pub(super) bytes: u64,
}

impl Empty for Kept {
    const EMPTY: &'static Self = &Self { from: 0, parts: VecDeque::new(), bytes: 0 };
}

impl JobRecord {
    pub fn new(spec: &JobSpec, now: Millis) -> Self {
        Self {
            user: spec.user.clone().unwrap_or_else(|| "unknown".into()),
            queue: spec.queue.clone().unwrap_or_else(|| DEFAULT_QUEUE.into()),
            name: spec.label(),
            submitted_at: now,
            asks: Self::asks_of(spec),
            key: spec.key.clone(),
            tags: spec.tags.clone().into(),
            hold: spec.hold,
            files: JobFiles::of(spec),
            numbering: Self::numbering_of(spec),
            priority: spec.priority.unwrap_or(0),
            endless: spec.is_endless(),
            time_limit_ms: spec.time_limit_ms,
            not_before: spec.not_before.map(|time| time.after(now)),
            fresh: std::iter::once(0..spec.task_count()).collect(),
            ..Self::default()
        }
    }

    pub(super) fn asks_of(spec: &JobSpec) -> (u64, Option<u64>, u32, Option<u64>) {
        let demand = &spec.task_at(0).demand;
        (demand.cpus(), demand.memory, demand.gpus, demand.gpu_memory)
    }

    /// What can safely be kept of a job that is given up: what it was, and who waits for it.
    pub fn remains(self) -> Self {
        let Self {
            user,
            queue,
            name,
            key,
            submitted_at,
            started_at,
            asks,
            shelved,
            waiting,
            following,
            schedule,
            files,
            ..
        } = self;
        let shelved = shelved.map(|count| count.min(fairq_common::limits::INDEX));
        Self {
            user,
            queue,
            name,
            key,
            submitted_at,
            started_at,
            asks,
            shelved,
            waiting,
            following,
            schedule,
            files,
            ..Self::default()
        }
    }

    pub fn ready_at(&self) -> Option<Millis> {
        self.not_before.max(self.freed_at).map(|at| at.max(self.submitted_at))
    }

    pub fn counts(&self) -> Counts {
        let [pending, running, succeeded, failed, cancelled] = self.counts;
        Counts { pending, running, succeeded, failed, cancelled }
    }

    /// Roughly what it takes in Redis.
    pub fn bytes(&self) -> u64 {
        self.own_bytes + self.result_bytes
    }

    /// The job without its tasks, and without the reason for which it may be waiting.
    pub fn view(&self, id: JobId) -> view::Job {
        let mut job = view::Job::default();
        job.id = id;
        job.key.clone_from(&self.key);
        job.name.clone_from(&self.name);
        job.tags.clone_from(&self.tags);
        job.user.clone_from(&self.user);
        job.queue.clone_from(&self.queue);
        (job.state, job.priority, job.hold, job.endless) = (self.state, self.priority, self.hold, self.endless);
        job.time_limit = self.time_limit_ms.map(|ms| ms as f64 / 1000.0);
        (job.cpus, job.memory, job.gpus, job.gpu_memory) =
            (units::cores(self.asks.0), self.asks.1, self.asks.2, self.asks.3);
        job.submitted_at = Timestamp(self.submitted_at);
        job.started_at = self.started_at.map(Timestamp);
        job.finished_at = self.finished_at.map(Timestamp);
        job.reason = self.shown_reason().cloned();
        (job.counts, job.collects) = (self.counts(), self.collects());
        job.after = self.sources.iter().map(|(job, on)| view::After { job: *job, on: *on }).collect();
        (job.pipeline, job.schedule) = (self.pipeline, self.schedule.clone());
        job
    }

    pub fn collects(&self) -> bool {
        self.files.as_ref().is_some_and(|files| files.collects)
    }

    pub fn shown_reason(&self) -> Option<&Reason> {
        self.reason.as_ref().filter(|_| self.state.is_final() || self.verdict.is_some())
    }

    /// Whether the job may have records on this shelf, once it is final.
    pub fn may_use(&self, shelf: Shelf) -> bool {
        self.is_damaged()
            || (shelf == Shelf::Exec && (self.execs > 0 || self.width.is_some()))
            || shelf.slot().is_some_and(|slot| self.shelved[slot] > 0)
    }

    pub fn is_damaged(&self) -> bool {
        self.verdict == Some(State::Failed)
    }

    /// A digest of all that a job's events show and that can change.
    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let Self { state, queue, priority, hold, time_limit_ms, started_at, verdict, counts, .. } = self;
        (state, queue, priority, hold, time_limit_ms, started_at, verdict, counts).hash(&mut hasher);
        hasher.finish()
    }
}
