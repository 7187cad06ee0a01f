//! A worker's cards, how they stand, and what tasks make of them.

use serde::{Deserialize, Serialize};

use super::Token;
use crate::Reason;
use crate::json::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub uuid: String,
    /// As `nvidia-smi` numbers it.
    pub index: u32,
    pub model: String,
    pub memory: u64,
    pub fake: bool,
    /// It is this MIG instance of card `index`.
    #[serde(skip_serializing_if = "is_default")]
    pub instance: Option<u32>,
    /// The `index` of each offered card that NVLink joins it to.
    #[serde(skip_serializing_if = "is_default")]
    pub nvlink: Vec<u32>,
}

impl Card {
    /// For people: `2`, or `2:0` for a MIG instance.
    pub fn label(&self) -> String {
        self.instance.map_or(self.index.to_string(), |instance| format!("{}:{instance}", self.index))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardState {
    #[serde(skip_serializing_if = "is_default")]
    pub condition: Condition,
    /// `None` while the card doesn't answer.
    pub reading: Option<Reading>,
}

/// All that scheduling needs to know of a card. It changes seldom, and each change is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    /// The bytes that count as taken by outsiders.
    pub outside: u64,
    pub fault: Option<Reason>,
}

/// It changes all the time, and is only shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    pub memory: Option<u64>,
    /// In percent.
    pub utilization: Option<u32>,
    pub celsius: Option<u32>,
    pub milliwatts: Option<u32>,
    /// The pid, memory and owner of the largest, if their owners can be told.
    pub processes: Option<Vec<(u32, u64, Owner)>>,
}

impl Reading {
    /// The most that are listed.
    pub const PROCESSES: usize = 16;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    Allocation(Token),
    /// A function's process between calls.
    Warm,
    Outsider,
}

/// What one attempt has made of its real cards. A share of a card counts by its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardUse {
    /// In milliseconds of one card.
    pub held_ms: u64,
    /// The part of `held_ms` whose use is known.
    pub measured_ms: u64,
    /// The part of `measured_ms` in which the cards computed.
    pub used_ms: u64,
    /// For how long all its cards have been idle.
    pub idle_ms: u64,
    /// How many of its cards were measured, and never seen computing.
    pub unused_cards: u32,
    /// The most bytes booked on one card.
    pub booked: u64,
    /// The most bytes seen on one card.
    pub peak: Option<u64>,
}
