//! What a scheduler holds in memory. It is only a cache of what is stored.
//!
//! Each part of [`ClusterState`] owns its indexes and its record of what has changed, and its methods
//! keep them true. An owner lends a job, an allocation or a worker only for reading, so their public
//! fields can't be changed from outside.

pub mod accounts;
pub mod allocations;
pub mod backlog;
pub mod budgets;
pub mod channels;
pub mod estimates;
pub mod fleet;
pub mod hashing;
pub mod jobs;
pub mod learned;
pub mod ranking;
pub mod reservations;
pub mod schedules;
pub mod secrets;
pub mod stored;
pub mod timers;

use std::sync::atomic::{AtomicU64, Ordering};

use fairq_common::config::Config;
use fairq_common::ranges::Ranges;
use fairq_common::time::Millis;
use fairq_common::{JobId, State, view};

use self::accounts::Accounts;
use self::allocations::{Allocation, Allocations, Role};
use self::backlog::{Backlog, Shape};
use self::channels::Channels;
use self::estimates::LastEstimates;
use self::fleet::{Fleet, Worker};
use self::jobs::{Job, Jobs, Launch};
use self::learned::{Mix, RunTimes};
use self::ranking::Ranking;
use self::reservations::Reservations;
use self::schedules::Schedules;
use self::secrets::Secrets;
use self::timers::Timers;

/// With fewer jobs, packing a spec and unpacking it would cost more than the room is worth.
pub const MANY_JOBS: usize = 50_000;

#[derive(Default)]
pub struct ClusterState {
    pub now: Millis,
    pub config: Config,
    pub jobs: Jobs,
    pub allocations: Allocations,
    pub fleet: Fleet,
    pub accounts: Accounts,
    pub backlog: Backlog,
    pub ranking: Ranking,
    pub reservations: Reservations,
    pub schedules: Schedules,
    pub channels: Channels,
    pub secrets: Secrets,
    pub facilities: Facilities,
    pub mix: Mix,
    pub run_times: RunTimes,
    pub estimates: LastEstimates,
    pub timers: Timers,
    pub store: StoreUse,
    /// See [`ClusterState::examine`].
    examined: AtomicU64,
}

/// What the leader was started with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Facilities {
    pub has_file_store: bool,
    pub has_secret_key: bool,
}

/// How full Redis is.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreUse {
    /// Redis's `maxmemory`, if it has one.
    pub most: Option<u64>,
    /// The bytes of history that should still leave, since the last reading.
    pub to_free: u64,
    /// A job whose results take more than this starts no further task.
    pub result_cap: Option<u64>,
}

impl ClusterState {
    /// Whether something has happened that may let a job start.
    pub fn needs_plan(&self) -> bool {
        self.backlog.has_news() || self.fleet.has_news() || self.allocations.has_news()
    }

    /// A plan has taken account of all that has happened.
    pub fn clear_news(&mut self) {
        self.backlog.clear_news();
        self.fleet.clear_news();
        self.allocations.clear_news();
    }

    /// Packs the spec of a pending job, if there are very many jobs.
    pub fn pack_if_crowded(&mut self, id: JobId) {
        if self.jobs.count_in_memory() > MANY_JOBS && self.jobs[id].record.state == State::Pending {
            let listed = self.backlog.listing(id).map(|listing| self.backlog[listing.shape].shape.clone());
            self.jobs.pack(id, listed.unwrap_or_else(|| Shape::of(&self.jobs[id]).into()));
        }
    }

    /// The allocations that a worker holds.
    pub fn held_on<'a>(&'a self, worker: &'a Worker) -> impl Iterator<Item = &'a Allocation> + Clone {
        worker.allocations.iter().map(|token| &self.allocations[*token])
    }

    /// A cluster-wide resource.
    pub fn resource(&self, name: &str) -> Option<view::Resource> {
        let total = self.config.resources.get(name)?.0;
        Some(view::Resource { total, allocated: self.allocations.booked_of(name) })
    }

    /// The job that an allocation is working for.
    pub fn job_of(&self, allocation: &Allocation) -> Option<&Job> {
        self.jobs.get(allocation.job()?)
    }

    /// The launch that an allocation is a member of.
    pub fn launch_of(&self, allocation: &Allocation) -> Option<&Launch> {
        let Role::Member { job, .. } = allocation.role else { return None };
        self.jobs.get(job)?.record.launch.as_deref()
    }

    /// Whether an allocation is a gang's member that has been told to start, and has not said that it has.
    pub fn awaits_start(&self, allocation: &Allocation) -> bool {
        allocation.is_untouched() && self.launch_of(allocation).is_some_and(|launch| launch.is_started)
    }

    /// The positions of a job's tasks that are in allocations.
    pub fn placed_positions(&self, job: &Job) -> Ranges {
        let tasks = job.allocations.iter().flat_map(|token| self.allocations[*token].open_tasks());
        tasks.filter(|task| task.job == job.id).map(|task| task.position..task.position + 1).collect()
    }

    /// Names the job that is being worked on, so that a panic can be blamed on it. No decision reads it.
    pub fn examine(&self, job: Option<JobId>) {
        self.examined.store(job.unwrap_or(0), Ordering::Relaxed);
    }

    pub fn examined(&self) -> Option<JobId> {
        Some(self.examined.load(Ordering::Relaxed)).filter(|job| *job > 0)
    }
}
