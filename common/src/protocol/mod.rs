//! The messages between the scheduler and its workers.
//!
//! Any of them may be lost, repeated or late, so each states how things stand and can be sent
//! again. A heartbeat lists what the worker holds, and the scheduler answers with whatever order
//! closes the difference. Fields are added with defaults, so that versions can be mixed.

mod capability;
mod cards;
mod encoding;
mod heartbeat;
mod orders;
mod output;
mod remembered;
mod reports;
mod tolerance;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::capability::*;
pub use self::cards::*;
pub use self::encoding::{Decoder, Encoder};
pub use self::heartbeat::*;
pub use self::orders::*;
pub use self::output::*;
pub use self::reports::*;
use crate::json::is_default;

/// A random number that names one allocation, state directory or start of a worker.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Token(pub u64);

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One start of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    /// Names the worker's state directory.
    pub home: Token,
    /// Which start in that directory this is.
    pub count: u64,
    /// Orders are routed by this.
    pub id: Token,
}

/// Numbers one worker's assignments, without gaps within a leader's epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serial {
    pub epoch: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FromWorker {
    pub worker: String,
    pub incarnation: Incarnation,
    /// The reports are applied before the heartbeat.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reports: Vec<Report>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub heartbeat: Option<Heartbeat>,
}
