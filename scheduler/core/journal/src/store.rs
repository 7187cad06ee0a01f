//! What is stored, and the commits that change it. `docs/architecture.md` has the layout.
//!
//! The store knows tables of opaque records, sets that are ordered by their bytes, the ledger and
//! the event log. Everything in a commit happens at once or not at all.

use std::collections::BTreeMap;

use fairq_common::JobId;
use fairq_common::protocol::Token;
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

pub use fairq_state::accounts::{Held, StoredAccount};
pub use fairq_state::jobs::KeyRecord;
pub use fairq_state::stored::{index, key_field, numbered, past, split_number};

/// The version of everything that is stored.
pub const FORMAT: u32 = 2;

/// Fields of [`Table::State`].
pub mod names {
    pub const META: &str = "meta";
    pub const CONFIG: &str = "config";
    /// Set by an administrator who has restored a backup.
    pub const RESTORED: &str = "restored";
    /// What leaders were working on when they failed.
    pub const SUSPECTS: &str = "suspects";
    /// Whose budgets have been announced as low or spent.
    pub const ALERTS: &str = "alerts";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    State,
    /// By job id. A spec never changes, and may be large.
    Specs,
    Jobs,
    /// By [`key_field`].
    Keys,
    Allocations,
    Workers,
    /// By the [`key_field`] of the user and the name: how each stands, and the jobs that it submits.
    Schedules,
    ScheduledJobs,
    /// By name: what each has yet to be told.
    Channels,
    /// By the [`key_field`] of the user and the name. Each is sealed.
    Secrets,
    /// By name.
    Reservations,
    /// Records that could not be read, as they were.
    Damaged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Set {
    /// A [`Shelf::key`](fairq_state::jobs::task::Shelf::key), then the record.
    Tasks,
    /// See [`index`].
    Index,
    /// A [`numbered`] key, then the record.
    Rejected,
    Receipts,
    /// The items of unfinished jobs' long [`Lists`](fairq_state::jobs::Lists).
    Lists,
}

/// The counters of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Meta {
    /// The time of the last commit. The next leader's clock starts no earlier.
    pub now: Millis,
    pub last_job: JobId,
    /// The last event's number.
    pub seq: u64,
    pub rejected: u64,
    pub receipts: u64,
    /// Jobs that have succeeded, failed and been cancelled.
    pub finished: [u64; 3],
    /// Roughly what the finished jobs that are still stored take. Those of format 1 are not counted.
    pub history_bytes: u64,
    /// The fingerprint of the `--config` file that was last applied.
    pub config_file: Option<String>,
    /// Names the primary of a replicated store. Another one may lack the latest commits.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub lineage: String,
}

/// Deletions and removals are applied before puts and insertions.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub now: Millis,
    pub half_life_ms: u64,
    /// Applied in order.
    pub ledger: Vec<Entry>,
    pub deletions: BTreeMap<Table, Vec<String>>,
    pub removals: BTreeMap<Set, Vec<String>>,
    /// Small ranges to remove: from the first key, up to the second.
    pub clearings: Vec<(Set, String, String)>,
    /// Ranges of [`Set::Tasks`] that nothing needs any more. They may go over several commits.
    pub sweeps: Vec<(String, String)>,
    pub puts: BTreeMap<Table, Vec<(String, Vec<u8>)>>,
    pub insertions: BTreeMap<Set, Vec<Vec<u8>>>,
    /// One JSON object a line.
    pub events: Vec<u8>,
    /// The last event's number.
    pub seq: u64,
    pub event_log_bytes: u64,
}

/// A line of the ledger. A *slot* is anything with a capacity: a worker's cores, a card's memory.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Entry {
    /// Lowering it below what is booked stops nothing. 0 removes the slot.
    Capacity { slot: String, total: u64 },
    Book {
        #[serde(serialize_with = "as_text")]
        token: Token,
        user: String,
        amounts: Vec<(String, u64)>,
        held: Held,
    },
    Release {
        #[serde(serialize_with = "as_text")]
        token: Token,
    },
    /// Brings a user's usage up to date, and counts jobs that they have finished.
    Charge { user: String, jobs: u64 },
    /// Adds to a user's totals of today: card time whose use was measured, and the part that was used.
    CardUse { user: String, measured_ms: u64, used_ms: u64 },
    /// Deletes a dormant user's account. The daily totals stay.
    Forget { user: String },
}

/// Lua's numbers can't hold a token.
fn as_text<S: serde::Serializer>(token: &Token, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(token)
}

impl Commit {
    pub fn is_empty(&self) -> bool {
        self.ledger.is_empty()
            && self.events.is_empty()
            && self.deletions.is_empty()
            && self.removals.is_empty()
            && self.clearings.is_empty()
            && self.sweeps.is_empty()
            && self.puts.is_empty()
            && self.insertions.is_empty()
    }

    pub fn put(&mut self, table: Table, field: String, record: Vec<u8>) {
        self.puts.entry(table).or_default().push((field, record));
    }

    pub fn delete(&mut self, table: Table, field: String) {
        self.deletions.entry(table).or_default().push(field);
    }

    pub fn insert(&mut self, set: Set, member: Vec<u8>) {
        self.insertions.entry(set).or_default().push(member);
    }

    pub fn remove(&mut self, set: Set, member: String) {
        self.removals.entry(set).or_default().push(member);
    }

    /// Removes the record that is stored under `key`.
    pub fn clear(&mut self, set: Set, key: &str) {
        self.clearings.push((set, key.into(), past(key)));
    }

    /// Adds record `number` to a set that keeps its latest `kept`.
    pub fn append(&mut self, set: Set, number: u64, kept: u64, record: &[u8]) {
        self.insert(set, [numbered(number).as_bytes(), record].concat());
        if number > kept && number.is_multiple_of(100) {
            self.clearings.push((set, numbered(0), numbered(number - kept)));
        }
    }
}
