//! What each channel has yet to be told. It is bounded, whatever happens in the cluster.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::JobId;
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

/// A message spells out this many notes of one user, and this many in all. The rest are counted by user.
const NOTES_OF_ONE: usize = 5;
const NOTES: usize = 20;
const USERS_COUNTED: usize = 20;

#[derive(Default)]
pub struct Channels {
    table: BTreeMap<String, Line>,
    changed: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub waiting: Digest,
    /// The message that is being sent, or is to be tried again.
    pub sending: Option<Digest>,
    /// No message is sent before this.
    pub next_at: Millis,
    /// The failed tries of `sending`.
    pub failures: u32,
    pub error: Option<String>,
    pub sent: u64,
    pub dropped: u64,
    /// This leader is waiting for the endpoint's answer.
    #[serde(skip)]
    pub is_in_flight: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Digest {
    pub notes: Vec<Note>,
    /// How many more each user has.
    pub unlisted: BTreeMap<String, u64>,
    pub count: u64,
}

/// One thing that has happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Note {
    /// It is empty for the cluster itself.
    pub user: String,
    pub job: Option<JobId>,
    pub what: String,
    pub why: Option<String>,
    /// The command that tells more.
    pub command: String,
}

impl Line {
    pub fn has_work(&self) -> bool {
        self.sending.is_some() || self.waiting.count > 0
    }
}

impl Channels {
    pub fn get(&self, name: &str) -> Option<&Line> {
        self.table.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Line)> {
        self.table.iter()
    }

    pub fn restore(&mut self, name: &str, line: Line) {
        self.table.insert(name.into(), line);
    }

    /// It gives the time of the next message, which for a quiet channel is no sooner than `earliest`.
    pub fn add(&mut self, name: &str, note: Note, earliest: Millis) -> Millis {
        let line = self.edit(name);
        line.next_at = if line.has_work() { line.next_at } else { line.next_at.max(earliest) };
        let Digest { notes, unlisted, count } = &mut line.waiting;
        *count += 1;
        if notes.len() < NOTES && notes.iter().filter(|other| other.user == note.user).count() < NOTES_OF_ONE {
            notes.push(note);
        } else if unlisted.len() < USERS_COUNTED || unlisted.contains_key(&note.user) {
            *unlisted.entry(note.user).or_default() += 1;
        }
        line.next_at
    }

    /// Gives what to send now.
    pub fn begin_sending(&mut self, name: &str) -> &Digest {
        let line = self.edit(name);
        line.is_in_flight = true;
        line.sending.get_or_insert_with(|| std::mem::take(&mut line.waiting))
    }

    /// After an `error` the message is kept for another try, unless the sender `gives_up`.
    pub fn end_sending(&mut self, name: &str, error: Option<String>, gives_up: bool, next_at: Millis) {
        let line = self.edit(name);
        if error.is_none() || gives_up {
            *if error.is_none() { &mut line.sent } else { &mut line.dropped } += 1;
            (line.sending, line.failures) = (None, 0);
        } else {
            line.failures += 1;
        }
        (line.error, line.next_at, line.is_in_flight) = (error, next_at, false);
    }

    /// A mended channel need not sit out its pause.
    pub fn hasten(&mut self, name: &str) {
        let line = self.edit(name);
        (line.next_at, line.failures) = (0, 0);
    }

    pub fn remove(&mut self, name: &str) {
        self.changed.extend(self.table.remove_entry(name).map(|(name, _)| name));
    }

    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }

    fn edit(&mut self, name: &str) -> &mut Line {
        self.changed.insert(name.into());
        self.table.entry(name.into()).or_default()
    }
}
