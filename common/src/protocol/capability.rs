//! What a worker can do beyond what every worker of release 1 can.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// A worker offers a set of these, and a job's fields imply those that it needs. A worker of
/// release 1 offers none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Capability {
    /// It reads orders in which what several assignments share is sent once, and remembers the large
    /// parts between messages.
    SharedParts,
    /// A capability of a later release, by its name.
    #[serde(untagged)]
    Other(String),
}

pub type Capabilities = BTreeSet<Capability>;
