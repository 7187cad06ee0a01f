//! Rebuilds a cluster from the store.
//!
//! A record that can't be read is copied to [`Table::Damaged`] and named, and the rest loads. A job
//! that lost part of its state fails with the reason `damaged`, since it can't be run faithfully.

use std::collections::BTreeSet;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::spec::JobSpec;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, State};
use serde::de::DeserializeOwned;

use super::{Entry, Set, Table, index, split_number};
use crate::Cluster;
use crate::cluster::Timer;
use crate::jobs::task::{Shelf, TaskRecord};
use crate::jobs::{Job, JobRecord};
use crate::workers::allocation::Allocation;

/// More than any leader gives out in a millisecond.
const IDS_PER_MS: u64 = 100;
const EVENTS_PER_MS: u64 = 5000;
/// A new generation starts after a multiple of this.
const GENERATION_STEP: u64 = 1_000_000;

/// A user's usage, as the ledger holds it.
#[derive(Clone, Copy, Debug, Default, serde::Deserialize)]
pub struct StoredAccount {
    pub usage: f64,
    pub at: Millis,
}

/// Takes the stored records, in the order of its methods.
pub struct Loader {
    cluster: Cluster,
    /// What was set aside, for the log.
    damage: Vec<String>,
    broken: BTreeSet<JobId>,
    bookings: BTreeSet<Token>,
}

impl Loader {
    /// Without its counters and its configuration a cluster can't be run safely, so damage to
    /// those is an error.
    pub fn new(epoch: u64, seed: u64, now: Millis, meta: Option<&[u8]>, config: Option<&[u8]>) -> Result<Self, String> {
        fn read<T: DeserializeOwned + Default>(name: &str, bytes: Option<&[u8]>) -> Result<T, String> {
            let record = bytes.map(serde_json::from_slice).transpose();
            record
                .map(Option::unwrap_or_default)
                .map_err(|error| format!("the stored {name} record is damaged: {error}"))
        }
        let meta: super::Meta = read(super::names::META, meta)?;
        let mut cluster = Cluster::new(epoch, seed, now.max(meta.now));
        cluster.meta = meta;
        cluster.config = read(super::names::CONFIG, config)?;
        cluster.enter_resource_totals(&Default::default());
        Ok(Self { cluster, damage: Vec::new(), broken: BTreeSet::new(), bookings: BTreeSet::new() })
    }

    /// Takes the store's lineage. If commits may have been lost, it starts a new generation and says
    /// so: job ids and event numbers skip all that those commits could have used.
    pub fn follow(&mut self, lineage: &str, was_restored: bool) -> bool {
        let Cluster { meta, changes, now, .. } = &mut self.cluster;
        let is_new = (was_restored || meta.lineage != lineage) && meta.now > 0;
        if is_new {
            let unknown_ms = *now - meta.now + 1;
            meta.last_job = (meta.last_job + unknown_ms * IDS_PER_MS).next_multiple_of(GENERATION_STEP);
            meta.seq = (meta.seq + unknown_ms * EVENTS_PER_MS).next_multiple_of(GENERATION_STEP);
        }
        meta.lineage = lineage.into();
        // It also makes the first turn wait for a replica, so that no worker hears of an epoch that
        // only a replaced primary knows.
        changes.commit.delete(Table::State, super::names::RESTORED.into());
        is_new
    }

    pub fn account(&mut self, user: &str, stored: StoredAccount) {
        let id = self.cluster.accounts.id(user, &self.cluster.config);
        self.cluster.accounts[id].restore(stored);
    }

    /// A token that the ledger holds.
    pub fn booking(&mut self, token: &str) {
        self.bookings.extend(u64::from_str_radix(token, 16).map(Token));
    }

    pub fn worker(&mut self, name: &str, record: &[u8]) {
        match self.read(Table::Workers, name, Some(record)) {
            Some(record) => self.cluster.restore_worker(record),
            None => self.cluster.changes.commit.delete(Table::Workers, name.into()),
        }
    }

    /// A job that the index lists as pending or running.
    pub fn job(&mut self, id: JobId, record: Option<&[u8]>, spec: Option<&[u8]>) {
        let spec: Option<JobSpec> = self.read(Table::Specs, &id.to_string(), spec);
        let record: Option<JobRecord> = self.read(Table::Jobs, &id.to_string(), record);
        let is_whole = spec.is_some() && record.as_ref().is_some_and(|record| !record.state.is_final());
        if spec.is_none() {
            self.cluster.changes.commit.put(Table::Specs, id.to_string(), to_bytes(&JobSpec::default()));
        }
        let spec = Arc::new(spec.unwrap_or_default());
        let mut record = record.unwrap_or_else(|| JobRecord::new(&spec, self.cluster.now));
        if !is_whole {
            (record.state, record.finished_at) = (State::Pending, None);
            self.broken.insert(id);
        }
        self.cluster.adopt(Job::stored(id, spec, record));
    }

    /// A member of [`Set::Tasks`] on [`Shelf::Tried`].
    pub fn tried_task(&mut self, member: &[u8]) {
        let Some((id, position, bytes)) = Shelf::split(member) else { return };
        match (TaskRecord::decode(bytes).and_then(|mut records| records.pop()), self.cluster.jobs.get_mut(&id)) {
            (Some(record), Some(job)) => drop(job.tried.insert(position, record)),
            _ => {
                self.set_aside(&format!("task {position} of job {id}"), bytes, "it is not a task of an unfinished job");
                self.cluster.changes.commit.clear(Set::Tasks, &Shelf::Tried.key(id, position));
            }
        }
    }

    pub fn allocation(&mut self, token: &str, record: &[u8]) {
        match self.read::<Allocation>(Table::Allocations, token, Some(record)) {
            Some(allocation) => self.cluster.restore_allocation(allocation),
            None => self.cluster.changes.commit.delete(Table::Allocations, token.into()),
        }
    }

    /// A member of [`Set::Receipts`].
    pub fn receipt(&mut self, member: &[u8]) {
        if let Some(receipt) = split_number(member).and_then(|(_, bytes)| serde_json::from_slice(bytes).ok()) {
            self.cluster.receipts.remember(receipt);
        }
    }

    /// The finished jobs that unfinished ones still wait for: a leader died between the two commits.
    pub fn finished_dependencies(&self) -> Vec<JobId> {
        self.cluster.dependencies.awaited().filter(|id| !self.cluster.jobs.contains_key(id)).collect()
    }

    /// `None` if its record is gone.
    pub fn finished_dependency(&mut self, id: JobId, record: Option<&JobRecord>) {
        self.cluster.dependencies.finished(id, record.map_or(State::Failed, |record| record.state));
    }

    /// Gives the cluster, and a line for each thing that was set aside. Its first turn commits the
    /// repairs.
    pub fn finish(mut self) -> (Cluster, Vec<String>) {
        let ids: Vec<JobId> = self.cluster.jobs.keys().copied().collect();
        for id in &ids {
            self.restore_waiting_tasks(*id);
        }
        self.drop_unsound_allocations();
        for id in ids {
            if self.broken.contains(&id) {
                self.fail(id);
            } else {
                self.cluster.relist(id);
            }
        }
        self.cluster.hear_anew();
        (self.cluster, self.damage)
    }

    fn restore_waiting_tasks(&mut self, id: JobId) {
        let Cluster { jobs, allocations, timers, now, .. } = &mut self.cluster;
        let Some(job) = jobs.get_mut(&id) else { return };
        if !job.tried.is_empty() {
            let open = job.allocations.iter().flat_map(|token| allocations[token].open_tasks());
            let out: BTreeSet<u64> = open.filter(|task| task.job == id).map(|task| task.position).collect();
            for (position, task) in job.tried.iter().filter(|(position, _)| !out.contains(position)) {
                if job.record.launch.is_some() {
                    job.ended.insert(*position);
                } else if let Some(at) = task.not_before.filter(|at| at > now) {
                    job.backing_off.insert(*position);
                    timers.insert((at, Timer::BackedOff(id, *position)));
                } else {
                    job.due.insert(*position);
                }
            }
        }
        if !job.accounts_for_every_task() && self.broken.insert(id) {
            self.damage.push(format!("job {id}: the records of some of its tasks are missing"));
        }
        if job.record.cancelling.is_some() || job.record.launch.is_some() || job.is_over() {
            self.cluster.touch(id);
        }
    }

    /// Makes the ledger and the allocations agree.
    fn drop_unsound_allocations(&mut self) {
        let cluster = &mut self.cluster;
        let mut tokens: Vec<Token> = cluster.allocations.keys().copied().collect();
        tokens.sort();
        for token in &self.bookings {
            if !cluster.allocations.contains_key(token) {
                cluster.changes.commit.ledger.push(Entry::Release { token: *token });
            }
        }
        for token in tokens {
            let Some(allocation) = cluster.allocations.get_mut(&token) else { continue };
            allocation.is_unbooked = allocation.exec.is_none() && !self.bookings.contains(&token);
            let is_known = |job| cluster.jobs.contains_key(&job) && !self.broken.contains(&job);
            let has_worker = cluster.workers.id(&allocation.worker).is_some();
            if allocation.is_unbooked
                || !has_worker
                || !allocation.open_jobs().into_iter().chain(allocation.kept_for).all(is_known)
            {
                cluster.lose_allocation(token, &Reason::new(Code::Damaged, "its stored state was damaged"));
            }
        }
    }

    fn fail(&mut self, id: JobId) {
        let Some(job) = self.cluster.jobs.get_mut(&id) else { return };
        let commit = &mut self.cluster.changes.commit;
        for state in [State::Pending, State::Running] {
            let entries = index::Place { state, finished_at: None }.entries(id, &job.record.user);
            entries.for_each(|entry| commit.remove(Set::Index, entry));
        }
        commit.sweeps.push(Shelf::Tried.range(id));
        self.cluster.changes.tasks.retain(|(shelf, job, _), _| (*shelf, *job) != (Shelf::Tried, id));
        job.indexed = None;
        job.abandon(Reason::new(
            Code::Damaged,
            "its stored record was damaged, and has been set aside; submit it again",
        ));
        self.cluster.touch(id);
    }

    fn read<T: DeserializeOwned>(&mut self, table: Table, field: &str, bytes: Option<&[u8]>) -> Option<T> {
        let bytes = bytes.unwrap_or_default();
        let name = || match table {
            Table::Specs => format!("the spec of job {field}"),
            Table::Jobs => format!("job {field}"),
            Table::Workers => format!("worker {field}"),
            _ => format!("allocation {field}"),
        };
        serde_json::from_slice(bytes).map_err(|error| self.set_aside(&name(), bytes, &error.to_string())).ok()
    }

    fn set_aside(&mut self, name: &str, bytes: &[u8], cause: &str) {
        self.cluster.changes.commit.put(Table::Damaged, name.into(), bytes.to_vec());
        self.damage.push(format!("{name}: {cause}"));
    }
}
