//! The scheduler's decisions, with no I/O, clock or ambient randomness.
//!
//! A [`Cluster`] is a cache of what Redis holds. Its owner tells it the time, applies a [`Command`] for each
//! thing that has arrived, then calls [`Cluster::finish_turn`] and gets a [`Turn`]: one commit, and the messages
//! to send once that commit is stored. If the commit is refused or its fate stays unknown, the owner drops
//! the cluster and loads a new one. The daemon and the simulations all work this way.
//!
//! The layers below are crates, so that imports can run only one way: `fairq-state`, `fairq-policy`,
//! `fairq-query` and `fairq-journal`. The `lifecycle` module is the only one that changes the state.

mod cluster;
mod command;
mod lifecycle;
mod load;
mod receipts;
mod suspects;

pub use fairq_journal::{Notice, Tally, Turn};
pub use fairq_policy::notifications::Letter;
pub use fairq_policy::scheduling::check_timing;
pub use fairq_policy::secrets::no_key;
pub use fairq_policy::{Sender, files, streams};
pub use fairq_query::{Query, QueueView, Snapshot};
pub use fairq_state::Facilities;
pub use fairq_state::jobs::Caller;

pub use self::cluster::Cluster;
pub use self::command::{AdminChange, Admission, Applied, Command, JobChange, Message, Reopening};
pub use self::load::Loader;
pub use self::receipts::RECEIPTS_KEPT;
pub use self::suspects::Crash;

/// Jobs and tasks, as they are read from the store.
pub mod jobs {
    pub use fairq_policy::admission::Lookups;
    pub use fairq_policy::reopening::downstream;
    pub use fairq_query::peek;
    pub use fairq_state::jobs::{Job, JobRecord, Lists, Recalled, task};
}

pub use fairq_journal::store;
