//! The signals that a task can be sent, and the warning that `signal` asks for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{text, units};

/// Slurm has the same default.
const USUAL_NOTICE_MS: u64 = 60_000;
/// Others wait for the room of a task that is being stopped.
const LONGEST_NOTICE_OF_A_STOP_MS: u64 = 5 * 60_000;

/// Linux has these numbers on x86, ARM, POWER and RISC-V.
const SIGNALS: [(&str, i32); 15] = [
    ("HUP", 1),
    ("INT", 2),
    ("QUIT", 3),
    ("ABRT", 6),
    ("KILL", 9),
    ("USR1", 10),
    ("USR2", 12),
    ("ALRM", 14),
    ("TERM", 15),
    ("CONT", 18),
    ("STOP", 19),
    ("TSTP", 20),
    ("URG", 23),
    ("XCPU", 24),
    ("WINCH", 28),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: Signal,
    pub before_ms: u64,
}

impl Signal {
    /// It means the same to every process, so all of a task's get it.
    pub fn is_for_all(self) -> bool {
        ["KILL", "STOP", "CONT"].contains(&self.to_string().as_str())
    }
}

impl Warning {
    /// How long after its start an attempt is warned of this limit. It always gets half of its time first.
    pub fn due_after(self, time_limit_ms: u64) -> u64 {
        time_limit_ms.saturating_sub(self.before_ms).max(time_limit_ms / 2)
    }

    /// The time between the warning and the TERM of a preemption, a requeue or a drain.
    pub fn notice_ms(self) -> u64 {
        self.before_ms.min(LONGEST_NOTICE_OF_A_STOP_MS)
    }
}

impl FromStr for Signal {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let upper = given.trim().to_ascii_uppercase();
        let word = upper.strip_prefix("SIG").unwrap_or(&upper);
        let found = SIGNALS.iter().find(|(name, number)| *name == word || word.parse() == Ok(*number));
        found.map(|(_, number)| Self(*number)).ok_or_else(|| {
            let names = SIGNALS.map(|(name, _)| name);
            format!("names no signal{}", text::suggestion(word, names).unwrap_or(format!("; use {}", names.join(", "))))
        })
    }
}

impl FromStr for Warning {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (name, time) = given.split_once('@').map_or((given, None), |(name, time)| (name, Some(time)));
        let signal: Signal = name.parse()?;
        if signal.is_for_all() {
            return Err(format!("names {signal}, which can't warn a program; use one such as USR1"));
        }
        let before_ms = time.map_or(Ok(USUAL_NOTICE_MS), units::parse_positive_duration);
        Ok(Self { signal, before_ms: before_ms.map_err(|cause| format!("has a time that {cause}"))? })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SIGNALS.iter().find(|(_, number)| *number == self.0) {
            Some((name, _)) => f.write_str(name),
            None => self.0.fmt(f),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.signal, units::exact_duration(self.before_ms))
    }
}
