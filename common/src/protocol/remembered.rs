//! Large parts that a worker remembers from one message to the next, so that an array's script is sent
//! to it once, and not with each assignment.
//!
//! The leader alone decides what is remembered. When it holds too much, it forgets everything and
//! starts a new *generation*, and so does each worker that hears of that. A message that names a part
//! which its worker lacks counts as lost. The leader then sends its assignments again, and whatever it
//! sends again, it sends whole.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Serial, Token};

/// A smaller part is sent with each message that uses it.
pub const PART_BYTES: usize = 4 << 10;
/// What the leader holds of one generation, and so the most that a worker does, give or take a message.
const GENERATION_BYTES: usize = 16 << 20;
/// Roughly what the leader needs to note a worker, or one part of a worker.
const NOTE_BYTES: usize = 64;
/// Stands in a message for a part that its worker remembers.
const LEFT_OUT: &str = "null";

/// The parts of one message that its worker is to remember, or to recall.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    generation: u64,
    /// Each part's number in the message, and its id in the generation.
    parts: Vec<(usize, usize)>,
}

/// What the leader has sent to whom.
#[derive(Default)]
pub struct Sent {
    generation: u64,
    ids: HashMap<Arc<str>, usize>,
    workers: HashMap<Token, SentToWorker>,
    bytes: usize,
}

#[derive(Default)]
struct SentToWorker {
    ids: HashSet<usize>,
    /// The epoch and number of its latest assignment.
    latest: (u64, u64),
}

/// What a worker remembers.
#[derive(Default)]
pub struct Received {
    generation: u64,
    texts: HashMap<usize, Box<RawValue>>,
}

impl Sent {
    pub fn new(generation: u64) -> Self {
        Self { generation, ..Self::default() }
    }

    /// Leaves out of `parts` those that the worker has. `serials` are of the message's assignments.
    pub fn leave_out(
        &mut self,
        worker: Token,
        serials: impl Iterator<Item = Serial>,
        parts: &mut [Arc<str>],
    ) -> Option<Remembered> {
        if parts.iter().all(|text| text.len() < PART_BYTES) {
            return None;
        }
        if self.bytes > GENERATION_BYTES {
            *self = Self::new(self.generation.wrapping_add(1));
        }
        let sent = self.workers.entry(worker).or_insert_with(|| {
            self.bytes += NOTE_BYTES;
            SentToWorker::default()
        });
        for serial in serials.map(|serial| (serial.epoch, serial.number)) {
            if serial <= sent.latest {
                sent.ids.clear();
            }
            sent.latest = sent.latest.max(serial);
        }
        let mut numbers = Vec::new();
        for (number, text) in parts.iter_mut().enumerate().filter(|(_, text)| text.len() >= PART_BYTES) {
            let next = self.ids.len();
            let id = *self.ids.entry(text.clone()).or_insert_with(|| {
                self.bytes += text.len();
                next
            });
            if sent.ids.insert(id) {
                self.bytes += NOTE_BYTES;
            } else {
                *text = LEFT_OUT.into();
            }
            numbers.push((number, id));
        }
        Some(Remembered { generation: self.generation, parts: numbers })
    }
}

impl Received {
    /// Remembers the parts that a message brings, and fills in those that it left out. False if one of
    /// those is not known.
    pub fn fill_in(&mut self, remembered: &Remembered, parts: &mut [Box<RawValue>]) -> bool {
        if remembered.generation != self.generation {
            *self = Self { generation: remembered.generation, ..Self::default() };
        }
        let mut is_whole = true;
        for (number, id) in &remembered.parts {
            match (parts.get_mut(*number), self.texts.get(id)) {
                (Some(part), _) if part.get() != LEFT_OUT => drop(self.texts.insert(*id, part.clone())),
                (Some(part), Some(text)) => *part = text.clone(),
                _ => is_whole = false,
            }
        }
        is_whole
    }
}
