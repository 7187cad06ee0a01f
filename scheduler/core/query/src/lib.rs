//! The answers that come from a scheduler's memory. A [`Query`] can only read.

mod bookings;
mod cluster;
mod explain;
mod hints;
pub mod peek;
mod sharing;
mod sizing;
mod unattended;
mod why;

use fairq_common::JobId;
use fairq_common::config::Config;
use fairq_common::protocol::{Terms, Token};
use fairq_common::spec::Submission;
use fairq_common::time::Millis;
use fairq_policy::admission::{self, Lookups};
use fairq_policy::{Sender, store_room};
use fairq_state::ClusterState;
use fairq_state::jobs::Job;

pub use self::cluster::{QueueView, Snapshot, public_config};

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub state: &'a ClusterState,
    pub counters: Counters,
}

/// What the leader counts beside its state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// The last event's number.
    pub seq: u64,
    /// How many submissions the cluster has ever refused.
    pub rejected: u64,
    /// The reports that this leader could not use.
    pub ignored_reports: u64,
}

impl<'a> Query<'a> {
    pub fn now(&self) -> Millis {
        self.state.now
    }

    pub fn config(&self) -> &'a Config {
        &self.state.config
    }

    pub fn seq(&self) -> u64 {
        self.counters.seq
    }

    pub fn rejected_count(&self) -> u64 {
        self.counters.rejected
    }

    pub fn terms(&self) -> Terms {
        Terms::for_timeout(self.state.config.worker_timeout.0)
    }

    /// A job that is unfinished, or has finished in this turn.
    pub fn job(&self, id: JobId) -> Option<&'a Job> {
        self.state.jobs.get(id)
    }

    /// The incarnation that orders for a worker go to, and the broker account that its answers must come
    /// from, unless it is lost.
    pub fn contact_of(&self, worker: &str) -> Option<(Token, &'a str)> {
        let record = &self.state.fleet.find(worker).filter(|worker| !worker.is_lost())?.record;
        Some((record.incarnation.id, &record.login))
    }

    /// Adds what must be fetched from the store before a submission can be judged.
    pub fn note_lookups(&self, submission: &Submission, sender: &Sender, lookups: &mut Lookups) {
        lookups.add(self.state, submission, sender);
    }

    /// Whether a submission must wait, since its user's unfinished jobs are filling Redis.
    pub fn must_wait_for_room(&self, submission: &Submission, sender: &Sender) -> bool {
        admission::must_wait_for_room(self.state, submission, sender)
    }

    /// Jobs that finished before this time may have to be deleted.
    pub fn history_horizon(&self) -> Millis {
        store_room::history_horizon(self.state)
    }

    /// The gangs whose retry an earlier leader began and did not finish.
    pub fn half_retried_gangs(&self) -> Vec<JobId> {
        self.state.jobs.after(0).filter(|job| job.is_half_retried()).map(|job| job.id).collect()
    }
}
