//! Who runs next, where, and in runs of how many. `docs/scheduling.md` explains it for users.

pub(crate) mod backlog;
pub(crate) mod explain;
pub(crate) mod fair_share;
pub(crate) mod fit;
pub(crate) mod forecast;
mod nvlink;
mod order;
pub(crate) mod packing;
pub(crate) mod placement;
mod plan;
mod preemption;
pub(crate) mod reclaim;
pub(crate) mod reservation;
pub(crate) mod runs;
mod scraps;
mod why;
