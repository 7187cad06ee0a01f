//! `gpu_hours`: how much card time a user or a group may have in a day, a week or a month.

use std::fmt;
use std::ops::Range;

use jiff::civil::Date;

use crate::time::{DAY_MS, Millis};

/// No period is longer.
pub const LONGEST_PERIOD_DAYS: u64 = 31;
const MOST_HOURS: f64 = 1e9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub hours: f64,
    pub period: Period,
}

/// Periods follow the calendar in UTC, since usage is entered by such days.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Day,
    Week,
    Month,
}

impl Period {
    const NAMED: [(&str, Self); 3] = [("day", Self::Day), ("week", Self::Week), ("month", Self::Month)];

    /// The period that this time is in. A week begins on Monday.
    pub fn around(self, now: Millis) -> Range<Millis> {
        let today = now / DAY_MS;
        let (past, length) = match self {
            Self::Day => (0, 1),
            // 1970 began on a Thursday.
            Self::Week => ((today + 3) % 7, 7),
            Self::Month => {
                let date = Date::constant(1970, 1, 1).saturating_add(std::time::Duration::from_millis(now));
                (date.day() as u64 - 1, date.days_in_month() as u64)
            }
        };
        today.saturating_sub(past) * DAY_MS..(today + length - past) * DAY_MS
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMED[*self as usize].0)
    }
}

pub(super) fn parse(text: &str) -> Result<Allowance, String> {
    let read = |(hours, period): (&str, &str)| {
        let hours = hours.trim().parse().ok().filter(|hours| (0.0..=MOST_HOURS).contains(hours))?;
        let (_, period) = Period::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(period.trim()))?;
        Some(Allowance { hours, period })
    };
    text.split_once('/')
        .and_then(read)
        .ok_or_else(|| "is not hours by the day, week or month, as in \"200/week\"".into())
}

pub(super) fn write(Allowance { hours, period }: Allowance) -> String {
    format!("{hours}/{period}")
}

#[test]
fn periods_follow_the_calendar() {
    let around = |period: Period, time: &str| {
        let Range { start, end } = period.around(time.parse::<crate::Timestamp>().unwrap().0);
        [start, end].map(|at| crate::Timestamp(at).to_string()[..13].to_owned())
    };
    assert_eq!(around(Period::Day, "2026-12-31T23:59:59Z"), ["2026-12-31T00", "2027-01-01T00"]);
    assert_eq!(around(Period::Week, "2027-01-03T23:00:00Z"), ["2026-12-28T00", "2027-01-04T00"]);
    assert_eq!(around(Period::Week, "2027-01-04T00:00:00Z"), ["2027-01-04T00", "2027-01-11T00"]);
    assert_eq!(around(Period::Month, "2028-02-29T12:00:00Z"), ["2028-02-01T00", "2028-03-01T00"]);
    assert_eq!(around(Period::Week, "1970-01-02T00:00:00Z"), ["1970-01-01T00", "1970-01-05T00"]);
}
