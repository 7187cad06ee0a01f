//! Sees every commit and every process, and panics when a promise is broken.
//!
//! It takes nothing from the leader's memory: what it knows was stored, or really happened.

mod conditions;
mod events;
mod gangs;
mod history;
mod preemption;
mod processes;
mod records;
mod reload;
mod schedules;
mod sharing;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use fairq_common::config::Config;
use fairq_common::indices::Indices;
use fairq_common::protocol::Token;
use fairq_common::time::Millis;
use fairq_common::view::Condition;
use fairq_common::{JobId, State};
use fairq_core::jobs::{Job, JobRecord};
use fairq_core::store::{Commit, Entry, Set, Table};

pub use self::processes::Process;
pub use self::reload::check_reload;
use crate::store::{Removed, Store};

/// How often each thing happened.
pub type Tally = BTreeMap<String, u64>;
/// A job, and a task's index in it.
type TaskId = (JobId, u64);
/// A job, with some of its tasks or all.
type Choice = (JobId, Option<Indices>);

/// The requests that a turn granted.
#[derive(Default)]
pub struct Causes {
    pub cancels: Vec<Choice>,
    pub retry: Option<Choice>,
}

#[derive(Default)]
pub struct Witness {
    pub tally: Tally,
    digest: DefaultHasher,
    seq: u64,
    jobs: BTreeMap<JobId, Job>,
    /// The final records that are stored.
    results: BTreeMap<TaskId, State>,
    /// Each task's last attempt whose end is recorded, and the task's state after it.
    ended: BTreeMap<TaskId, (u32, State)>,
    /// With the number and the time of the commit.
    cancels: Vec<(u64, Millis, Choice)>,
    /// The allocations that were told to make room for other work.
    preempted: BTreeSet<Token>,
    /// The jobs that have reached their `max_failures`.
    gave_up: BTreeSet<JobId>,
    /// The cores that each job has asked for at some time. An update changes them, also under booked work.
    cores: BTreeSet<(JobId, u64)>,
    /// The jobs that clients have submitted, by name.
    ids: BTreeMap<String, JobId>,
    /// What each job has done at some time.
    met: BTreeSet<(JobId, Condition)>,
    /// When each of the schedule's firings was due, by its first job.
    firings: BTreeMap<JobId, Millis>,
    expired: BTreeSet<JobId>,
    booked_in: BTreeMap<Token, u64>,
    /// Every one that has started, by pid.
    processes: Vec<Process>,
    /// The pid of each attempt.
    attempts: BTreeMap<(TaskId, u32), u32>,
    /// When each process that has succeeded did so.
    successes: BTreeMap<u32, Millis>,
    /// The pid that runs in each allocation.
    running: BTreeMap<Token, u32>,
    gangs: gangs::Gangs,
}

impl Witness {
    /// Checks a commit that `store` has just taken.
    pub fn commit(&mut self, commit: &Commit, removed: &Removed, causes: Causes, store: &Store, config: &Config) {
        (&commit.events, Vec::from_iter(commit.puts.values()), Vec::from_iter(commit.insertions.values()))
            .hash(&mut self.digest);
        self.note("commits");
        self.cancels.extend(causes.cancels.into_iter().map(|cancel| (store.last_commit, commit.now, cancel)));
        self.check_records(commit, &removed.cleared, causes.retry.as_ref(), store);
        self.check_history(commit, &removed.swept, store, config);
        self.check_firings(commit);
        self.check_preemptions(commit, config);
        self.check_sharing(commit, store, config);
        let lost_workers = self.check_events(commit);
        for entry in &commit.ledger {
            match entry {
                Entry::Book { token, .. } => _ = self.booked_in.insert(*token, store.last_commit),
                Entry::Release { token } => self.check_release(*token, &lost_workers),
                Entry::Capacity { .. } | Entry::Charge { .. } | Entry::CardUse { .. } | Entry::Forget { .. } => {}
            }
        }
    }

    pub fn check_end(&self, store: &Store, submitted: usize) {
        assert_eq!(self.ids.len(), submitted, "an accepted job is missing");
        assert_eq!(self.jobs.len() - submitted, 2 * self.firings.len(), "a firing has too few jobs, or too many");
        assert!(self.running.is_empty(), "a process still runs");
        assert!(!store.ledger.has_ports(), "a port is still in the ledger");
        assert_eq!(store.table(Table::Allocations).count(), 0, "an allocation is still stored");
        assert_eq!(store.members(Set::Tasks, "t").count(), 0, "an unfinished task is still stored");
        assert_eq!(store.members(Set::Lists, "").count(), 0, "a finished job's lists are still stored apart");
        for (_, state) in State::NAMED {
            let ids = self
                .jobs
                .values()
                .filter(|job| job.record.state == state && !self.has_expired(job.id))
                .map(|job| job.id);
            assert_eq!(store.listed(state), ids.collect::<Vec<_>>(), "the list of {state} jobs is wrong");
        }
    }

    pub fn id_of(&self, name: &serde_json::Value) -> Option<JobId> {
        self.ids.get(name.as_str()?).copied()
    }

    pub fn is_single_or_array(&self, job: JobId) -> bool {
        self.jobs.get(&job).is_some_and(|job| !job.spec.is_gang())
    }

    pub fn has_unfinished_jobs(&self) -> bool {
        self.jobs.values().any(|job| !job.record.state.is_final())
    }

    pub fn jobs_where(&self, is_wanted: impl Fn(&JobRecord) -> bool) -> Vec<JobId> {
        self.jobs.values().filter(|job| is_wanted(&job.record)).map(|job| job.id).collect()
    }

    pub fn note(&mut self, what: &str) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    /// Of everything that was stored.
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }
}

fn is_chosen((job, tasks): &Choice, task: TaskId) -> bool {
    *job == task.0 && tasks.as_ref().is_none_or(|tasks| tasks.position_of(task.1).is_some())
}
