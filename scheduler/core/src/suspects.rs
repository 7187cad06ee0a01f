//! What leaders were working on when they failed.
//!
//! After a panic or a refused commit, a leader's memory can't be trusted. It stores only a *strike* against each
//! suspect, and the next leader loads the cluster anew. What has too many strikes is set aside, so no input can
//! keep leaders failing for long.

use std::collections::BTreeMap;
use std::fmt;

use fairq_common::JobId;
use fairq_common::json::to_bytes;
use fairq_common::time::Millis;
use fairq_journal::store::{Commit, Table, names};
use serde::{Deserialize, Serialize};

/// A suspect is forgiven this long after its last strike.
const REMEMBERED_MS: u64 = 3_600_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Suspect {
    /// A client's message, or a chore. It is refused.
    Command(String),
    /// It is failed.
    Job(JobId),
    /// Planning failed at this job. It is put on hold.
    Placement(JobId),
    /// The ledger refused what this job booked. It is put on hold.
    Booking(JobId),
    /// The ledger refused what was booked on this worker. It is drained.
    Host(String),
    /// A message of this worker. The worker is refused.
    Worker(String),
    /// A stored record. It counts as damaged.
    Record(String),
}

/// Why a leader can't go on.
#[derive(Debug)]
pub struct Crash {
    /// For the log.
    pub cause: String,
    /// It holds only the strikes, and should be stored before the leader resigns.
    pub commit: Commit,
}

#[derive(Default)]
pub(crate) struct Suspects(BTreeMap<Suspect, Strikes>);

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Strikes {
    count: u32,
    last_at: Millis,
}

impl Suspect {
    /// Where two suspects are struck together, the one with more tries is the less likely cause.
    fn tries(&self) -> u32 {
        match self {
            Self::Booking(_) => 5,
            Self::Worker(_) => 6,
            _ => 3,
        }
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Command(name) | Self::Record(name) => out.write_str(name),
            Self::Job(id) => write!(out, "job {id}"),
            Self::Placement(id) => write!(out, "the placement of job {id}"),
            Self::Booking(id) => write!(out, "a booking for job {id}"),
            Self::Host(name) => write!(out, "a booking on worker {name}"),
            Self::Worker(name) => write!(out, "a message of worker {name}"),
        }
    }
}

impl Suspects {
    /// A record that can't be read only costs its suspects their strikes.
    pub fn read(bytes: Option<&[u8]>) -> Self {
        let stored: Option<Vec<(Suspect, Strikes)>> = bytes.and_then(|bytes| serde_json::from_slice(bytes).ok());
        Self(stored.into_iter().flatten().collect())
    }

    pub fn has_strikes(&self, suspect: &Suspect) -> bool {
        self.0.contains_key(suspect)
    }

    pub fn is_out(&self, suspect: &Suspect) -> bool {
        self.0.get(suspect).is_some_and(|strikes| strikes.count >= suspect.tries())
    }

    pub fn all_out(&self) -> Vec<Suspect> {
        self.0.keys().filter(|suspect| self.is_out(suspect)).cloned().collect()
    }

    /// Something that has been set aside may be let back in by a person, and then has one try.
    pub fn grant_one_try(&mut self, suspect: &Suspect, commit: &mut Commit) {
        if let Some(strikes) = self.0.get_mut(suspect) {
            strikes.count = suspect.tries() - 1;
        }
        self.write(commit);
    }

    pub fn forgive_old(&mut self, now: Millis, commit: &mut Commit) {
        if self.0.extract_if(.., |_, strikes| strikes.last_at + REMEMBERED_MS < now).count() > 0 {
            self.write(commit);
        }
    }

    pub fn strike(&mut self, mut suspects: Vec<Suspect>, cause: &str, now: Millis) -> Crash {
        suspects.dedup();
        let mut cause = cause.to_owned();
        for suspect in suspects {
            let strikes = self.0.entry(suspect.clone()).or_default();
            *strikes = Strikes { count: strikes.count + 1, last_at: now };
            cause += &format!("; {suspect} may be the cause (try {} of {})", strikes.count, suspect.tries());
        }
        let mut commit = Commit { now, ..Commit::default() };
        self.write(&mut commit);
        Crash { cause, commit }
    }

    fn write(&self, commit: &mut Commit) {
        commit.put(Table::State, names::SUSPECTS.into(), to_bytes(&Vec::from_iter(&self.0)));
    }
}
