//! Who runs next, where, and in runs of how many. `docs/scheduling.md` explains it for users.

pub(crate) mod backlog;
pub(crate) mod explain;
pub(crate) mod fair_share;
pub(crate) mod fit;
pub(crate) mod placement;
mod plan;
pub(crate) mod runs;
