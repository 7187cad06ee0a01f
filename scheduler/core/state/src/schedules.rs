//! The schedules, in the order in which they are due, and which of them have changed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fairq_common::files::Digest;
use fairq_common::ranges::Ranges;
use fairq_common::time::Millis;
use fairq_common::view::{self, Overlap};
use fairq_common::{JobId, Json, State, Timestamp};
use serde::{Deserialize, Serialize};

use crate::jobs::JobRecord;
use crate::stored::key_field;

const FIRINGS_KEPT: usize = 10;

/// A schedule goes by the [`key_field`] of its user and its name.
#[derive(Default)]
pub struct Schedules {
    table: BTreeMap<String, Schedule>,
    due: BTreeSet<(Millis, String)>,
    by_user: BTreeMap<String, Load>,
    changed: BTreeSet<String>,
}

/// What a user's schedules take of the leader.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub count: usize,
    pub bytes: usize,
    pub firings_per_minute: usize,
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
    /// It is rounded down.
    pub firings_per_minute: usize,
    /// A paused one has none.
    pub next_at: Option<Millis>,
    /// The snapshots that its jobs name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub snapshots: Vec<Digest>,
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
    /// Those that have failed, and those that were cancelled though they were needed.
    pub failed: Ranges,
    pub cancelled: Ranges,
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

    pub fn load_of(&self, user: &str) -> Load {
        self.by_user.get(user).copied().unwrap_or_default()
    }

    pub fn first_due(&self) -> Option<(Millis, &str)> {
        self.due.first().map(|(at, key)| (*at, key.as_str()))
    }

    /// Takes one that is already stored.
    pub fn restore(&mut self, schedule: Schedule) {
        let (record, key) = (&schedule.record, key_field(&schedule.record.user, &schedule.record.name));
        self.due.extend(record.next_at.map(|at| (at, key.clone())));
        self.by_user.insert(record.user.clone(), self.load_of(&record.user).with(&schedule, usize::saturating_add));
        self.table.insert(key, schedule);
    }

    pub fn put(&mut self, schedule: Schedule) {
        self.remove(&key_field(&schedule.record.user, &schedule.record.name));
        self.restore(schedule);
    }

    pub fn remove(&mut self, key: &str) {
        self.changed.insert(key.into());
        self.set_next(key, None);
        let Some(schedule) = self.table.remove(key) else { return };
        match self.load_of(&schedule.record.user).with(&schedule, usize::saturating_sub) {
            Load { count: 0, .. } => self.by_user.remove(&schedule.record.user),
            load => self.by_user.insert(schedule.record.user, load),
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

    /// One of its jobs has ended, or is pending again after a retry.
    pub fn note_job(&mut self, id: JobId, job: &JobRecord) {
        let Some(record) = job.schedule.as_ref().and_then(|name| self.edit(&key_field(&job.user, name))) else {
            return;
        };
        let has_job = |firing: &&mut Firing| firing.jobs.is_some_and(|[first, last]| (first..=last).contains(&id));
        let Some(Firing { open, failed, cancelled, .. }) = record.firings.iter_mut().find(has_job) else { return };
        let is_cancelled = job.state == State::Cancelled && !job.fate().was_not_needed;
        for (ids, has_it) in
            [(open, !job.state.is_final()), (failed, job.state == State::Failed), (cancelled, is_cancelled)]
        {
            if has_it { ids.insert(id..id + 1) } else { _ = ids.remove(id..id + 1) }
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

impl Load {
    /// Adds a schedule, or subtracts it.
    pub fn with(self, schedule: &Schedule, operation: fn(usize, usize) -> usize) -> Self {
        Self {
            count: operation(self.count, 1),
            bytes: operation(self.bytes, schedule.jobs.text().len()),
            firings_per_minute: operation(self.firings_per_minute, schedule.record.firings_per_minute),
        }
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
        shown.state = match self {
            _ if !self.open.is_empty() => State::Running,
            _ if !self.failed.is_empty() || self.refused.is_some() => State::Failed,
            _ if !self.cancelled.is_empty() => State::Cancelled,
            _ => State::Succeeded,
        };
        shown
    }
}
