//! What budgets need beside the configuration: recent card time, and who has been warned.

use std::collections::BTreeMap;
use std::ops::Range;

use fairq_common::config::LONGEST_PERIOD_DAYS;
use fairq_common::time::{DAY_MS, Millis};
use serde::{Deserialize, Serialize};

/// A user's card time in hours, by UTC day since 1970, for as far back as a budget can reach. It follows the ledger's
/// daily totals.
#[derive(Default)]
pub struct DailyHours(BTreeMap<u64, f64>);

/// How far along a budget its owner has been told that it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Alert {
    Low,
    Spent,
}

/// By `user NAME` or `group NAME`, the last warning and the end of the period that it was about.
pub type Alerts = BTreeMap<String, (Alert, Millis)>;

impl DailyHours {
    pub(crate) fn since(&self, start: Millis) -> f64 {
        self.0.range(start / DAY_MS..).map(|(_, hours)| hours).sum()
    }

    pub(crate) fn restore(&mut self, day: u64, hours: f64) {
        self.0.insert(day, hours);
    }

    /// Enters that this many cards were held for this time, and forgets the days that no longer count.
    pub(crate) fn add(&mut self, cards: f64, time: Range<Millis>) {
        let (today, first) = (time.end / DAY_MS, (time.end / DAY_MS).saturating_sub(LONGEST_PERIOD_DAYS));
        for day in (first.max(time.start / DAY_MS)..=today).filter(|_| cards > 0.0) {
            let ms = time.end.min((day + 1) * DAY_MS).saturating_sub(time.start.max(day * DAY_MS));
            *self.0.entry(day).or_default() += cards * ms as f64 / 3_600_000.0;
        }
        while let Some(old) = self.0.first_entry().filter(|oldest| *oldest.key() < first) {
            old.remove();
        }
    }
}
