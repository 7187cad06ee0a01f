//! The scheduler's decisions, with no I/O, clock or ambient randomness.
//!
//! A [`Cluster`] is a cache of what Redis holds. Its owner tells it the time and what has arrived,
//! then calls [`Cluster::finish_turn`] and gets a [`Turn`]: one commit, and the messages to send
//! once that commit is stored. If the commit is refused or its fate stays unknown, the owner drops
//! the cluster and loads a new one. The daemon and the simulations all work this way.

mod access;
mod bookings;
mod cluster;
mod configure;
mod events;
mod inspect;
pub mod jobs;
pub mod policy;
pub mod store;
mod turn;
pub mod workers;

pub use access::{Caller, Sender};
pub use cluster::Cluster;
pub use inspect::{QueueView, Snapshot};
pub use turn::{Notice, Tally, Turn};
