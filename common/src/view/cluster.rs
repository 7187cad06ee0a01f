//! What answers and events say about workers, cards, users and the cluster as a whole.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Budget, PlannedDrain, State};
use crate::json::is_default;
use crate::{JobId, Reason};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    #[default]
    Ready,
    Draining,
    Lost,
}

impl fmt::Display for WorkerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["ready", "draining", "lost"][*self as usize])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Worker {
    pub name: String,
    pub state: WorkerState,
    /// Why it is not ready.
    pub reason: Option<Reason>,
    pub address: String,
    pub version: String,
    pub cpus: f64,
    pub cpus_allocated: f64,
    pub memory: u64,
    pub memory_allocated: u64,
    pub gpus: Vec<Card>,
    pub labels: BTreeMap<String, String>,
    pub functions: Vec<String>,
    pub resources: BTreeMap<String, Resource>,
    pub containers: bool,
    /// How many allocations the worker holds. A draining worker with none is drained.
    pub allocations: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub drain: Option<PlannedDrain>,
}

impl Worker {
    /// Makes its reasons, and those of its cards, fit for anyone to read.
    pub fn hide_private_text(&mut self) {
        let faults = self.gpus.iter_mut().filter_map(|card| card.fault.as_mut());
        for reason in faults.chain(&mut self.reason) {
            *reason = reason.public().into_owned();
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Card {
    pub uuid: String,
    pub index: u32,
    pub model: String,
    pub memory: u64,
    pub memory_allocated: u64,
    pub fake: bool,
    /// The number of this MIG instance within card `index`.
    #[serde(skip_serializing_if = "is_default")]
    pub instance: Option<u32>,
    /// The `index` of each card that NVLink joins it to.
    #[serde(skip_serializing_if = "is_default")]
    pub nvlink: Vec<u32>,
    /// The bytes that count as taken by processes outside fairq.
    pub memory_outside: u64,
    /// Why it is withdrawn.
    pub fault: Option<Reason>,
    /// Only the answer to `workers` has a reading, since no event reports its changes.
    #[serde(skip_serializing_if = "is_default")]
    pub reading: Option<CardReading>,
}

/// A card's latest sample. What its driver can't tell is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CardReading {
    pub memory_used: Option<u64>,
    /// In percent.
    pub utilization: Option<u32>,
    /// In degrees Celsius.
    pub temperature: Option<u32>,
    /// In watts.
    pub power: Option<f64>,
    /// The processes that hold the most memory, unless the worker can't tell whose they are.
    pub processes: Option<Vec<CardProcess>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CardProcess {
    pub pid: u32,
    pub memory: u64,
    /// Neither is set for an outsider, or for a function's process between calls.
    pub job: Option<JobId>,
    pub task: Option<u64>,
    /// It is not fairq's, or its job has not booked this card.
    pub outside: bool,
}

/// All that one job holds on one worker.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Booking {
    pub worker: String,
    pub user: String,
    /// A booking has no job while it is being released.
    pub job: Option<JobId>,
    pub cpus: f64,
    pub memory: u64,
    /// Bytes, by the card's UUID.
    pub gpus: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Resource {
    pub total: u64,
    pub allocated: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct User {
    pub name: String,
    pub group: Option<String>,
    /// Decayed usage, in seconds of one card or of as many cores or bytes as count for one.
    pub usage: f64,
    pub weight: f64,
    /// The part of the cluster that is due to this user when all the listed ones want it.
    pub share: f64,
    /// What the user holds now. A share of a card counts by its memory.
    pub gpus: f64,
    pub cpus: f64,
    pub pending_jobs: u64,
    pub running_jobs: u64,
    /// The user's own, and their group's. The one with the least left is first.
    #[serde(skip_serializing_if = "is_default")]
    pub budgets: Vec<Budget>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Summary {
    pub name: Option<String>,
    pub leader: String,
    /// Final states count every job that has ended so, also past its retention.
    pub jobs: BTreeMap<State, u64>,
    pub gpus: CardCounts,
    pub cpus: CoreCounts,
    pub workers: WorkerCounts,
    pub resources: BTreeMap<String, Resource>,
    /// Worker messages that named an unknown worker or another attempt, since this leader began.
    pub ignored_reports: u64,
}

/// The cards of workers that are not lost. A card is free only while a task could have all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CardCounts {
    pub total: u64,
    pub free: u64,
    pub in_use: u64,
    pub fake: u64,
    pub withdrawn: u64,
    /// The cards on which processes outside fairq hold memory that counts as taken.
    pub outside: u64,
    /// The cards' utilisation added up, in cards, where any can be read.
    #[serde(skip_serializing_if = "is_default")]
    pub busy: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CoreCounts {
    pub total: f64,
    pub free: f64,
    pub in_use: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkerCounts {
    pub ready: u64,
    pub draining: u64,
    pub lost: u64,
}

impl Card {
    /// Its model as people are shown it, so that nobody takes a fake card for a real one.
    #[doc(hidden)]
    pub fn shown_model(&self) -> String {
        if self.fake && !self.model.starts_with("Fake") { format!("{} (fake)", self.model) } else { self.model.clone() }
    }
}

#[test]
fn a_workers_private_reasons_are_hidden_and_its_public_ones_kept() {
    use crate::reason::Code;
    let card = |code| Card { fault: Some(Reason::new(code, "text")), ..Card::default() };
    let reason = Some(Reason::new(Code::SpawnFailed, "text"));
    let mut worker = Worker { reason, gpus: vec![card(Code::GpuXid), card(Code::CwdMissing)], ..Worker::default() };
    worker.hide_private_text();
    let is_kept = |reason: &Option<Reason>| reason.as_ref().unwrap().message == "text";
    assert_eq!([&worker.reason, &worker.gpus[0].fault, &worker.gpus[1].fault].map(is_kept), [false, true, false]);
}
