//! The rules of scheduling: who may do what, who runs next and where, and what an ending counts as.
//! `docs/scheduling.md` explains them for users.
//!
//! Everything here reads a [`ClusterState`](fairq_state::ClusterState) and returns a decision or a
//! refusal. Nothing here can change it.

mod access;
pub mod admission;
pub mod attempts;
pub mod budgets;
pub mod calendar;
pub mod conditions;
pub mod eligibility;
pub mod exec;
pub mod fair_share;
pub mod files;
pub mod forecast;
pub mod health;
pub mod interrupting;
pub mod membership;
pub mod notifications;
mod pipelines;
pub mod placement;
pub mod plan;
pub mod projection;
pub mod queues;
pub mod reopening;
pub mod scheduling;
pub mod secrets;
pub mod store_room;
pub mod streams;

pub use access::Sender;
