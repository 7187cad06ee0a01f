//! The schedules, in the order in which they are due, and which of them have changed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fairq_common::ranges::Ranges;
use fairq_common::time::Millis;
use fairq_common::view::{self, Overlap};
use fairq_common::{JobId, Json, State, Timestamp};
use serde::{Deserialize, Serialize};

use crate::stored::key_field;

const FIRINGS_KEPT: usize = 10;

/// A schedule goes by the [`key_field`] of its user and its name.
#[derive(Default)]
pub struct Schedules {
    table: BTreeMap<String, Schedule>,
    due: BTreeSet<(Millis, String)>,
    /// How many each user has, and the bytes of their jobs.
    by_user: BTreeMap<String, (usize, usize)>,
    changed: BTreeSet<String>,
}

pub struct Schedule {
    pub record: ScheduleRecord,
    /// The message that it submits, which is stored apart from the record.
    pub jobs: Json,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScheduleRecord {
    pub user: String,
    pub name: String,
    pub cron: String,
    pub timezone: String,
    pub overlap: Overlap,
    /// It was added under `require_identity`.
    pub is_verified: bool,
    /// A paused one has none.
    pub next_at: Option<Millis>,
    /// The newest is first.
    pub firings: VecDeque<Firing>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Firing {
    pub at: Millis,
    pub jobs: Option<[JobId; 2]>,
    /// The ids of those that have not ended.
    pub open: Ranges,
    /// `Failed` if one has failed, or else `Cancelled` if one was cancelled.
    pub setback: Option<State>,
    pub refused: Option<String>,
    pub skipped: u64,
}

impl Schedules {
    pub fn get(&self, key: &str) -> Option<&Schedule> {
        self.table.get(key)
    }

    /// Those after the key `after`: everyone's, or one user's.
    pub fn list(&self, user: Option<&str>, after: &str) -> impl Iterator<Item = (&String, &Schedule)> {
        let own = user.map(|user| key_field(user, "")).unwrap_or_default();
        let from = (std::ops::Bound::Excluded(after.max(&own).to_owned()), std::ops::Bound::Unbounded);
        self.table.range(from).take_while(move |(key, _)| key.starts_with(&own))
    }

    /// How many a user has, and the bytes of their jobs.
    pub fn tally_of(&self, user: &str) -> (usize, usize) {
        self.by_user.get(user).copied().unwrap_or_default()
    }

    pub fn first_due(&self) -> Option<(Millis, &str)> {
        self.due.first().map(|(at, key)| (*at, key.as_str()))
    }

    /// Takes one that is already stored.
    pub fn restore(&mut self, schedule: Schedule) {
        let (record, key) = (&schedule.record, key_field(&schedule.record.user, &schedule.record.name));
        self.due.extend(record.next_at.map(|at| (at, key.clone())));
        let (count, bytes) = self.by_user.entry(record.user.clone()).or_default();
        (*count, *bytes) = (*count + 1, *bytes + schedule.jobs.text().len());
        self.table.insert(key, schedule);
    }

    pub fn put(&mut self, schedule: Schedule) {
        self.remove(&key_field(&schedule.record.user, &schedule.record.name));
        self.restore(schedule);
    }

    pub fn remove(&mut self, key: &str) {
        self.changed.insert(key.into());
        self.set_next(key, None);
        let Some(Schedule { record, jobs }) = self.table.remove(key) else { return };
        match self.tally_of(&record.user) {
            (1, _) => self.by_user.remove(&record.user),
            (count, bytes) => self.by_user.insert(record.user, (count - 1, bytes - jobs.text().len())),
        };
    }

    pub fn set_next(&mut self, key: &str, at: Option<Millis>) {
        let Some(record) = self.edit(key) else { return };
        if let Some(old) = std::mem::replace(&mut record.next_at, at) {
            self.due.remove(&(old, key.into()));
        }
        self.due.extend(at.map(|at| (at, key.into())));
    }

    pub fn note_firing(&mut self, key: &str, firing: Firing) {
        let Some(record) = self.edit(key) else { return };
        record.firings.push_front(firing);
        record.firings.truncate(FIRINGS_KEPT);
    }

    pub fn note_skip(&mut self, key: &str) {
        let firing = self.edit(key).and_then(|record| record.firings.iter_mut().find(|it| !it.open.is_empty()));
        firing.into_iter().for_each(|firing| firing.skipped += 1);
    }

    /// One of its jobs has ended, in a `setback` or well.
    pub fn note_end(&mut self, key: &str, id: JobId, setback: Option<State>) {
        let firings = self.edit(key).into_iter().flat_map(|record| &mut record.firings);
        for firing in firings.filter(|firing| firing.open.contains(id)) {
            firing.open.remove(id..id + 1);
            firing.setback = firing.setback.into_iter().chain(setback).min();
        }
    }

    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }

    fn edit(&mut self, key: &str) -> Option<&mut ScheduleRecord> {
        let schedule = self.table.get_mut(key)?;
        self.changed.insert(key.into());
        Some(&mut schedule.record)
    }
}

impl ScheduleRecord {
    pub fn view(&self) -> view::Schedule {
        let mut shown = view::Schedule::default();
        (shown.name, shown.user, shown.overlap) = (self.name.clone(), self.user.clone(), self.overlap);
        (shown.cron, shown.timezone) = (self.cron.clone(), self.timezone.clone());
        (shown.paused, shown.next_at) = (self.next_at.is_none(), self.next_at.map(Timestamp));
        shown.firings = self.firings.iter().map(Firing::view).collect();
        shown
    }
}

impl Firing {
    fn view(&self) -> view::Firing {
        let mut shown = view::Firing::default();
        (shown.at, shown.jobs, shown.skipped, shown.refused) =
            (Timestamp(self.at), self.jobs, self.skipped, self.refused.clone());
        shown.state = if self.open.is_empty() { self.setback.unwrap_or(State::Succeeded) } else { State::Running };
        shown
    }
}
