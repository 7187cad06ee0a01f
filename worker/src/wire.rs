//! What the daemon and its keepers tell each other, as one line of JSON a message.
//!
//! After an upgrade a new daemon talks to old keepers. So fields are added with defaults, and both
//! sides skip a line that they can't read.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::protocol::{Assignment, Booking, CardUse, End, Leg, Report, Serial, Steer, Token};
use fairq_common::shared::SharedMap;
use fairq_common::spec::TaskSpec;
use fairq_common::time::Millis;
use fairq_common::{Reason, json};
use serde::{Deserialize, Serialize};

use crate::account::RunAs;
use crate::clock::Moment;
use crate::container::Settings;

/// Until a scheduler has given its terms.
pub const DEFAULT_TIMEOUT_MS: u64 = 30_000;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToKeeper {
    /// The first message to a new keeper.
    Setup(Setup),
    /// How long to carry on without a daemon.
    TimeoutMs(u64),
    /// Only to an idle keeper.
    Start(Start),
    Steer(Steer),
    /// Stop the whole run, and give its current task this end.
    Stop(End),
    /// Only to an idle keeper: stop the warm process, if there is one, and exit.
    Leave,
    /// After each round of samples, to a keeper whose run has real cards.
    Cards(Glance),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub worker: String,
    /// The `--function` commands by name. Any other function is built into the program.
    pub commands: BTreeMap<String, String>,
    pub max_log: u64,
    /// The delegated cgroup, if there is one.
    pub cgroup: Option<PathBuf>,
    pub run_as: Option<RunAs>,
    pub containers: Option<Settings>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub assignment: Box<Assignment>,
    /// One moment, on the cluster's clock and on the host's.
    pub sent_at: Millis,
    pub received_at: Moment,
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub grant: Grant,
}

/// What a keeper needs to know of the booked cards. The lists are in the booking's order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    /// All that each card has.
    pub memories: Vec<u64>,
    /// As CUDA numbers them by their PCI addresses, where that is certain.
    pub numbers: Option<Vec<usize>>,
    /// Between samples. `None` unless the cards are real.
    pub interval: Option<Duration>,
}

/// How a run's cards stand.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Glance {
    /// When the oldest of the samples began.
    pub at: Moment,
    /// In the booking's order.
    pub shares: Vec<Share>,
    /// One of them is withdrawn.
    pub fault: Option<Reason>,
    /// The run must stop for that.
    pub is_broken: bool,
}

impl Glance {
    /// The most that the run is known to hold of any one card.
    pub fn most_memory(&self) -> Option<u64> {
        self.shares.iter().filter_map(|share| share.memory).max()
    }
}

/// What a run uses of one card, as far as that can be told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    pub memory: Option<u64>,
    /// In percent of the whole card.
    pub utilization: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromKeeper {
    /// The first message to each daemon. `record` is the current run, or an ended one that could
    /// not be stored.
    Hello { pid: i32, record: Option<Record>, warm: Option<Booking> },
    /// `warm` comes with a final report: the process that the run leaves behind.
    Report { report: Report, warm: Option<Shape> },
    /// The allocation, the current task's place in the run, and its use of its cards so far.
    CardUse(Token, u32, CardUse),
    /// It waits for a [`Glance`] that is newer than this message.
    SampleNow,
}

/// All that a daemon needs to take over an allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub keeper: Token,
    pub serial: Serial,
    pub booking: Booking,
    pub report: Report,
    /// For `exec`: the allocation that it runs inside.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub inside: Option<Token>,
}

/// The calls that one warm process may serve.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    user: String,
    vars: SharedMap<String>,
    spec: Arc<TaskSpec>,
    pub booking: Booking,
}

impl Shape {
    pub fn of(assignment: &Assignment, leg: &Leg) -> Self {
        let Assignment { user, vars, booking, .. } = assignment;
        Self { user: user.clone(), vars: vars.clone(), spec: leg.spec.clone(), booking: booking.clone() }
    }

    pub fn serves(&self, assignment: &Assignment, leg: &Leg) -> bool {
        (&self.user, &self.vars, &self.booking) == (&assignment.user, &assignment.vars, &assignment.booking)
            && self.spec == leg.spec
    }
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = json::to_bytes(message);
    line.push(b'\n');
    line
}
