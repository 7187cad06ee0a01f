//! The end of a turn: plan, then gather what changed into one commit.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use fairq_common::json::to_bytes;
use fairq_common::protocol::{Order, Orders, Token};
use fairq_common::{JobId, State};

use crate::jobs::peek::Peek;
use crate::jobs::task::{Shelf, TaskRecord};
use crate::store::{Commit, KeyRecord, Set, Table, index, names};
use crate::workers::WorkerId;
use crate::{Caller, Cluster};

/// Nothing else in a turn may be sent until its commit is stored.
#[derive(Debug)]
pub struct Turn {
    pub commit: Commit,
    pub orders: Vec<Orders>,
    pub notices: Vec<Notice>,
    /// The jobs that changed.
    pub jobs: Vec<JobId>,
    pub tally: Tally,
}

/// What a turn adds to the metrics.
#[derive(Debug, Default)]
pub struct Tally {
    /// Of each job whose first task started.
    pub waits_ms: Vec<u64>,
    pub lost_workers: u64,
}

/// Something to tell a caller that is stored with a job.
#[derive(Debug)]
pub enum Notice {
    /// The body of the message.
    Event(Caller, Vec<u8>),
    Finished(Vec<Caller>, Box<Peek>),
}

/// What has happened in this turn. Records are written once, as they stand at its end.
#[derive(Default)]
pub(crate) struct Changes {
    pub commit: Commit,
    /// Jobs whose state and place in the backlog must be worked out again.
    pub touched: BTreeSet<JobId>,
    pub jobs: BTreeSet<JobId>,
    pub tasks: BTreeMap<(Shelf, JobId, u64), TaskWrite>,
    pub allocations: BTreeSet<Token>,
    pub workers: BTreeSet<WorkerId>,
    pub resources: BTreeSet<String>,
    /// By incarnation, or `None` for every worker.
    pub orders: BTreeMap<Option<Token>, Vec<Order>>,
    pub notices: Vec<Notice>,
    pub tally: Tally,
    /// The turn's time, as events write it.
    pub time: Option<String>,
    /// The time is stored even if nothing else has changed.
    pub notes_time: bool,
    /// Keys and final states that were fetched for this turn, and keys that were added in it.
    pub keys: HashMap<String, KeyRecord>,
    pub finished: HashMap<JobId, (String, State)>,
}

pub(crate) struct TaskWrite {
    /// An earlier record may be stored in this place.
    pub replaces: bool,
    /// `None` deletes.
    pub record: Option<TaskRecord>,
}

impl Cluster {
    pub fn finish_turn(&mut self) -> Turn {
        self.settle();
        self.plan();
        self.settle();
        let jobs: Vec<JobId> = mem::take(&mut self.changes.jobs).into_iter().collect();
        for id in &jobs {
            self.write_job(*id);
        }
        self.write_workers();
        self.announce_resources();
        let Changes { mut commit, touched, tasks, allocations, orders, notices, notes_time, tally, .. } =
            mem::take(&mut self.changes);
        self.changes.touched = touched;
        for ((shelf, job, position), write) in tasks {
            let key = shelf.key(job, position);
            if write.replaces {
                commit.clear(Set::Tasks, &key);
            }
            if let Some(record) = write.record {
                commit.insert(Set::Tasks, [key.into_bytes(), record.encode()].concat());
            }
        }
        for token in allocations {
            match self.allocations.get(&token) {
                Some(allocation) => commit.put(Table::Allocations, token.to_string(), to_bytes(allocation)),
                None => commit.delete(Table::Allocations, token.to_string()),
            }
        }
        commit.now = self.now;
        commit.half_life_ms = self.config.half_life.0;
        commit.event_log_bytes = self.config.event_log_size.0;
        commit.seq = self.meta.seq;
        if notes_time || !commit.is_empty() {
            self.meta.now = self.now;
            commit.put(Table::State, names::META.into(), to_bytes(&self.meta));
        }
        Turn { commit, orders: self.envelopes(orders), notices, jobs, tally }
    }

    /// Ends a turn that nobody will store, as in a replay, and gives only its orders.
    pub fn finish_turn_unstored(&mut self) -> Vec<Orders> {
        self.settle();
        self.plan();
        self.settle();
        let Changes { touched, jobs, orders, .. } = mem::take(&mut self.changes);
        self.changes.touched = touched;
        for id in jobs.into_iter().filter(|id| self.jobs[id].record.state.is_final()).collect::<Vec<_>>() {
            self.jobs.remove(&id);
        }
        self.envelopes(orders)
    }

    /// Stores a job that changed, and lets go of it if it is final.
    fn write_job(&mut self, id: JobId) {
        self.announce_job(id);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let waiting = if job.record.state.is_final() { mem::take(&mut job.record.waiting) } else { Vec::new() };
        if job.record.state.is_final() {
            job.record.following.clear();
        }
        let commit = &mut self.changes.commit;
        let place = index::Place::of(&job.record);
        if job.indexed != Some(place) {
            let entries = |place: index::Place| place.entries(id, &job.record.user);
            job.indexed.into_iter().flat_map(entries).for_each(|entry| commit.remove(Set::Index, entry));
            entries(place).for_each(|entry| commit.insert(Set::Index, entry.into_bytes()));
            job.indexed = Some(place);
        }
        commit.put(Table::Jobs, id.to_string(), to_bytes(&job.record));
        if job.record.state.is_final() {
            if !waiting.is_empty() {
                self.changes.notices.push(Notice::Finished(waiting, Box::new(self.peek_finished(id))));
            }
            self.jobs.remove(&id);
        }
    }

    fn envelopes(&self, orders: BTreeMap<Option<Token>, Vec<Order>>) -> Vec<Orders> {
        let envelope = |(to, orders): (_, Vec<Order>)| {
            let worker = orders.iter().find_map(|order| match order {
                Order::Assign(assignment) => self.workers.find(&self.allocations.get(&assignment.token)?.worker),
                _ => None,
            });
            let envelope = Orders::new(self.epoch, to, self.now, orders);
            match worker {
                Some(worker) => envelope.for_worker(&worker.record.offer.capabilities),
                None => envelope,
            }
        };
        orders.into_iter().map(envelope).collect()
    }

    pub(crate) fn order(&mut self, incarnation: Token, order: Order) {
        self.changes.orders.entry(Some(incarnation)).or_default().push(order);
    }
}
