//! What the scheduler tells a worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Engine, LogRequest, Serial, Token};
use crate::json::is_default;
use crate::spec::TaskSpec;
use crate::time::Millis;
use crate::{JobId, Json, Reason};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub epoch: u64,
    /// The incarnation's id, or `None` for every worker.
    pub to: Option<Token>,
    pub sent_at: Millis,
    pub orders: Vec<Order>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// Send a heartbeat now.
    Hello,
    /// The worker is a member, on these terms.
    Welcome(Terms),
    /// The worker can't join, and should exit.
    Refuse(Reason),
    Assign(Box<Assignment>),
    Steer(Steer),
    /// Send this allocation's report.
    Ask(Token),
    /// The scheduler no longer holds this allocation. Stop it if it runs, and forget it.
    Release(Token),
    ReadLog(LogRequest),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub heartbeat_ms: u64,
    /// A keeper that no daemon adopts for this long stops its task.
    pub timeout_ms: u64,
}

impl Terms {
    pub fn for_timeout(timeout_ms: u64) -> Self {
        Self { heartbeat_ms: (timeout_ms / 10).clamp(100, 3000), timeout_ms }
    }
}

/// An allocation, and the run of tasks to execute in it, one after another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub token: Token,
    pub serial: Serial,
    pub user: String,
    /// The broker vouched for `user`, or for an admin who named it, as `require_identity` demands.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_verified: bool,
    pub booking: Booking,
    /// The cluster's variables. A job's `env` overrides them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vars: BTreeMap<String, String>,
    /// The run is these, end to end.
    pub legs: Vec<Leg>,
    /// A gang's member is only held, and acknowledged by a report, until a [`Steer`] says `start`.
    /// An exec task has its host's, and starts at once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gang: Option<Gang>,
    /// For `exec`: the allocation that it runs inside, whose `booking` it repeats and shares.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inside: Option<Token>,
    /// The worker's total of each resource in `booking`, which `set_resource` may have changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub totals: BTreeMap<String, u64>,
}

impl Assignment {
    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        let vars: usize = self.vars.iter().map(|(name, value)| name.len() + value.len()).sum();
        let calls: usize = self.tasks().map(|(_, call)| call.weight()).sum();
        300 + self.gang.as_ref().map_or(0, |gang| 150 * gang.peers.len())
            + vars
            + calls
            + self.legs.iter().map(|leg| leg.spec.weight()).sum::<usize>()
    }

    /// What it takes of its worker. An exec task takes nothing more than its host has.
    pub fn own_booking(&self) -> Booking {
        if self.inside.is_some() { Booking::default() } else { self.booking.clone() }
    }

    /// The run's tasks, in order. Reports and orders name a task by its place here.
    pub fn tasks(&self) -> impl Iterator<Item = (&Leg, &Call)> {
        self.legs.iter().flat_map(|leg| leg.calls.iter().map(move |call| (leg, call)))
    }
}

/// One attempt of a gang, as one member sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gang {
    /// Names what the members share, such as their network.
    pub id: Token,
    pub rank: u32,
    /// Booked for rank 0 to listen on.
    pub port: u16,
    /// In rank order.
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// `trainer-2` for a replica of a member, and `task-2` under `nodes`.
    pub name: String,
    pub worker: String,
    pub address: String,
    /// Its cards, or without any its whole cores.
    pub slots: u32,
    /// If it runs in a container.
    #[serde(default, skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
}

/// What an allocation holds on its worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Booking {
    /// In thousandths of a core.
    pub cpus: u64,
    /// Booked, and also the limit.
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<u64>,
    /// UUIDs with the bytes booked on each. A whole card is all of its memory.
    #[serde(skip_serializing_if = "is_default")]
    pub cards: Vec<(String, u64)>,
    /// Those of the worker's own resources.
    #[serde(skip_serializing_if = "is_default")]
    pub resources: BTreeMap<String, u64>,
}

/// Consecutive tasks of a run that belong to one job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    pub job: JobId,
    pub spec: Arc<TaskSpec>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limit_ms: Option<u64>,
    pub grace_ms: u64,
    pub calls: Vec<Call>,
}

/// A task's index, the number of this attempt, and its input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call(pub u64, pub u32, pub Option<Json>);

impl Call {
    pub fn weight(&self) -> usize {
        20 + self.2.as_ref().map_or(0, |input| input.text().len())
    }
}

/// Everything that has changed for an allocation since it was assigned.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steer {
    pub token: Token,
    pub serial: Serial,
    /// Grows with each steer that one leader sends, so that two of one millisecond have an order. A
    /// leader of release 1 sends none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub number: u64,
    /// Places in the run. If there are any, start no further task, and if the current task is one
    /// of them, stop it: TERM, its grace, KILL. It then ends as [`super::End::Stopped`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub stop: Vec<u32>,
    /// New time limits by job, counted from each task's start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub time_limits_ms: Vec<(JobId, Option<u64>)>,
    /// Every worker of the gang has acknowledged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub start: bool,
}
