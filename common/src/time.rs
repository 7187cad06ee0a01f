use std::fmt;
use std::str::FromStr;

use jiff::fmt::temporal::DateTimePrinter;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Milliseconds since 1970 on the cluster's clock, which never runs backwards.
pub type Millis = u64;

pub const DAY_MS: u64 = 86_400_000;

/// A moment, written as RFC 3339 in UTC with milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(
    /// Milliseconds since 1970.
    pub u64,
);

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = i64::try_from(self.0).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
        DateTimePrinter::new()
            .precision(Some(3))
            .print_timestamp(&time.unwrap_or(jiff::Timestamp::MAX), jiff::fmt::StdFmtWrite(f))
            .map_err(|_| fmt::Error)
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse::<jiff::Timestamp>() {
            Ok(time) => Ok(Self(time.as_millisecond().max(0).unsigned_abs())),
            Err(_) => Err("is not a time with a zone, such as 2026-12-25T10:00:00Z".into()),
        }
    }
}

/// A time, or a delay from when the scheduler hears of it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum When {
    At(Millis),
    DelayMs(u64),
}

impl When {
    pub fn after(self, now: Millis) -> Millis {
        match self {
            Self::At(at) => at,
            Self::DelayMs(delay) => now + delay,
        }
    }
}

impl fmt::Display for When {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::At(at) => Timestamp(at).fmt(f),
            Self::DelayMs(ms) => f.write_str(&crate::units::exact_duration(ms)),
        }
    }
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().split_once('-').is_some_and(|(year, rest)| year.len() == 4 && rest.contains('-')) {
            true => text.parse().map(|Timestamp(at)| Self::At(at)),
            false => crate::units::parse_duration(text).map(Self::DelayMs),
        }
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
