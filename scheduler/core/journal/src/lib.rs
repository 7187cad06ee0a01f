//! What a turn stores and sends.
//!
//! The lifecycle tells the [`Journal`] of events, ledger entries and orders as they happen. At the end of the
//! turn, [`Journal::seal`] adds the records that the state's owners have marked as changed, each written once
//! as it then stands. Nothing here decides anything.

mod events;
mod orders;
mod records;
pub mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::protocol::{Order, Orders, Token};
use fairq_common::time::Millis;
use fairq_common::{JobId, Refusal};
use fairq_policy::notifications::Letter;
use fairq_query::peek::Peek;
use fairq_state::ClusterState;
use fairq_state::jobs::{Caller, Totals};

use self::store::{Commit, Entry, Meta, Set, Table, names};

const REJECTED_KEPT: u64 = 1000;
/// More than any leader gives out in a millisecond.
const IDS_PER_MS: u64 = 100;
const EVENTS_PER_MS: u64 = 5000;
/// A new generation starts after a multiple of this.
const GENERATION_STEP: u64 = 1_000_000;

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
    /// The wait of each job whose first task started.
    pub waits_ms: Vec<u64>,
    pub lost_workers: u64,
}

/// Something to tell a caller that is stored with a job, or a channel.
#[derive(Debug)]
pub enum Notice {
    /// It holds the body of the message.
    Event(Caller, Arc<Vec<u8>>),
    Finished(Vec<Caller>, Box<Peek>),
    /// The caller is no longer stored with the job.
    Refused(Caller, Refusal),
    /// The cluster must be told how sending it went.
    Letter(Box<Letter>),
}

pub struct Journal {
    epoch: u64,
    now: Millis,
    meta: Meta,
    /// How many steers this leader has sent.
    steers: u64,
    keeps_events: bool,
    turn: OpenTurn,
}

#[derive(Default)]
struct OpenTurn {
    commit: Commit,
    /// The cluster-wide resources whose total or use has changed.
    resources: BTreeSet<String>,
    /// By incarnation, or `None` for every worker.
    orders: BTreeMap<Option<Token>, Vec<Order>>,
    notices: Vec<Notice>,
    tally: Tally,
    /// The turn's time, as events write it.
    time: Option<String>,
    /// The time is stored even if nothing else has changed.
    notes_time: bool,
}

impl Meta {
    pub fn totals(&self) -> Totals {
        Totals { last_id: self.last_job, finished: self.finished, history_bytes: self.history_bytes }
    }

    /// Takes the store's lineage. If commits may have been lost, it starts a new generation and says so: job ids
    /// and event numbers skip all that those commits could have used.
    pub fn follow(&mut self, lineage: &str, was_restored: bool, now: Millis) -> bool {
        let is_new = (was_restored || self.lineage != lineage) && self.now > 0;
        if is_new {
            let unknown_ms = now.saturating_sub(self.now) + 1;
            self.last_job = (self.last_job + unknown_ms * IDS_PER_MS).next_multiple_of(GENERATION_STEP);
            self.seq = (self.seq + unknown_ms * EVENTS_PER_MS).next_multiple_of(GENERATION_STEP);
        }
        self.lineage = lineage.into();
        is_new
    }
}

impl Journal {
    pub fn new(epoch: u64, now: Millis, meta: Meta) -> Self {
        Self { epoch, now, meta, steers: 0, keeps_events: true, turn: OpenTurn::default() }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn meta(&self) -> &Meta {
        &self.meta
    }

    /// A replay has no reader for events.
    pub fn keep_no_events(&mut self) {
        self.keeps_events = false;
    }

    pub fn set_time(&mut self, now: Millis) {
        (self.now, self.turn.time) = (now, None);
    }

    /// Has the time stored even by a turn that changes nothing. Under a replicated store, the longer ago the last
    /// commit was, the further a new generation's ids must skip.
    pub fn note_time(&mut self) {
        self.turn.notes_time = !self.meta.lineage.is_empty();
    }

    /// This turn's commit, for the records that no owner keeps in memory.
    pub fn commit(&mut self) -> &mut Commit {
        &mut self.turn.commit
    }

    pub fn enter(&mut self, entry: Entry) {
        self.turn.commit.ledger.push(entry);
    }

    /// Has the ledger count a job that a user has finished.
    pub fn count_finished(&mut self, user: &str) {
        match self.turn.commit.ledger.last_mut() {
            Some(Entry::Charge { user: same, jobs }) if same == user => *jobs += 1,
            _ => self.enter(Entry::Charge { user: user.into(), jobs: 1 }),
        }
    }

    pub fn notify(&mut self, notice: Notice) {
        self.turn.notices.push(notice);
    }

    pub fn note_wait(&mut self, ms: u64) {
        self.turn.tally.waits_ms.push(ms);
    }

    pub fn note_config_file(&mut self, fingerprint: String) {
        self.meta.config_file = Some(fingerprint);
    }

    pub fn keep_rejected(&mut self, rejected: &fairq_common::view::Rejected) {
        self.meta.rejected += 1;
        self.turn.commit.append(Set::Rejected, self.meta.rejected, REJECTED_KEPT, &to_bytes(rejected));
    }

    /// Stores a receipt, and gives its number.
    pub fn keep_receipt(&mut self, record: &[u8]) -> u64 {
        self.meta.receipts += 1;
        self.turn.commit.insert(Set::Receipts, [store::numbered(self.meta.receipts).as_bytes(), record].concat());
        self.meta.receipts
    }

    /// Ends the turn.
    pub fn seal(&mut self, state: &mut ClusterState) -> Turn {
        let jobs: Vec<JobId> = state.jobs.take_changed().into_iter().collect();
        for id in &jobs {
            state.examine(Some(*id));
            self.write_job(state, *id);
        }
        state.examine(None);
        self.take_fleet_changes(&mut state.fleet);
        self.announce_resources(state);
        let OpenTurn { mut commit, orders, notices, notes_time, tally, .. } = mem::take(&mut self.turn);
        records::write_tasks(&mut commit, &mut state.jobs);
        records::write_allocations(&mut commit, &mut state.allocations);
        records::write_workers(&mut commit, &mut state.fleet);
        records::write_schedules_and_channels(&mut commit, state);
        records::write_secrets(&mut commit, state);
        records::write_reservations(&mut commit, state);
        (commit.now, commit.seq) = (self.now, self.meta.seq);
        (commit.half_life_ms, commit.event_log_bytes) = (state.config.half_life.0, state.config.event_log_size.0);
        if notes_time || !commit.is_empty() {
            let Totals { last_id: last_job, finished, history_bytes } = state.jobs.totals();
            self.meta = Meta { now: self.now, last_job, finished, history_bytes, ..mem::take(&mut self.meta) };
            commit.put(Table::State, names::META.into(), to_bytes(&self.meta));
        }
        Turn { commit, orders: self.envelopes(state, orders), notices, jobs, tally }
    }

    /// Ends a turn that nobody will store, as in a replay, and gives only its orders.
    pub fn discard(&mut self, state: &mut ClusterState) -> Vec<Orders> {
        for id in state.jobs.take_changed() {
            state.jobs.drop_if_final(id);
        }
        drop((state.jobs.take_task_writes(), state.allocations.take_changed(), state.fleet.take_changed()));
        let orders = mem::take(&mut self.turn).orders;
        self.envelopes(state, orders)
    }
}
