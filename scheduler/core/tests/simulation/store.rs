//! Redis in memory. It takes a commit as `commit.lua` does, and loads as the daemon does.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairq_common::protocol::Token;
use fairq_common::time::{DAY_MS, Millis};
use fairq_common::{JobId, State};
use fairq_core::jobs::Job;
use fairq_core::jobs::task::Shelf;
use fairq_core::store::{Commit, Entry, Set, StoredAccount, Table, index, past};
use fairq_core::{Cluster, Crash, Loader};
use serde::de::DeserializeOwned;

#[derive(Default)]
pub struct Store {
    /// Of the lease.
    pub epoch: u64,
    pub last_commit: u64,
    pub ledger: Ledger,
    tables: BTreeMap<Table, BTreeMap<String, Vec<u8>>>,
    sets: BTreeMap<Set, BTreeSet<Vec<u8>>>,
}

#[derive(Clone, Default)]
pub struct Ledger {
    capacity: BTreeMap<String, u64>,
    booked: BTreeMap<String, u64>,
    pub bookings: BTreeMap<Token, Vec<(String, u64)>>,
    /// Who pays for each booking, and for how many cards.
    payers: BTreeMap<Token, (String, f64)>,
    charged_at: BTreeMap<String, Millis>,
    /// By user and day.
    pub gpu_seconds: BTreeMap<(String, u64), f64>,
}

pub enum Outcome {
    Stored(Removed),
    Fenced,
    Refused(String),
}

/// The members that left [`Set::Tasks`].
#[derive(Default)]
pub struct Removed {
    pub cleared: Vec<Vec<u8>>,
    pub swept: Vec<Vec<u8>>,
}

impl Store {
    /// An empty commit has no number, and only checks the lease.
    pub fn commit(&mut self, epoch: u64, number: Option<u64>, commit: &Commit) -> Outcome {
        if !self.holds_lease(epoch) {
            return Outcome::Fenced;
        }
        match number {
            Some(number) if number == self.last_commit + 1 => {}
            Some(number) if number != self.last_commit => return Outcome::Refused("gap".into()),
            _ => return Outcome::Stored(Removed::default()),
        }
        if !commit.ledger.is_empty() {
            let mut ledger = self.ledger.clone();
            if let Err(refusal) = commit.ledger.iter().try_for_each(|entry| ledger.enter(entry, commit.now)) {
                return Outcome::Refused(refusal);
            }
            self.ledger = ledger;
        }
        self.last_commit += 1;
        Outcome::Stored(self.write(commit))
    }

    fn holds_lease(&self, epoch: u64) -> bool {
        epoch == self.epoch
    }

    fn write(&mut self, commit: &Commit) -> Removed {
        let mut cleared = Vec::new();
        for (table, fields) in &commit.deletions {
            fields.iter().for_each(|field| _ = self.tables.entry(*table).or_default().remove(field));
        }
        for (set, members) in &commit.removals {
            members.iter().for_each(|member| _ = self.sets.entry(*set).or_default().remove(member.as_bytes()));
        }
        for (set, from, to) in &commit.clearings {
            let members = self.clear(*set, from, to);
            cleared.extend(members.into_iter().filter(|_| *set == Set::Tasks));
        }
        for (table, records) in &commit.puts {
            self.tables.entry(*table).or_default().extend(records.iter().cloned());
        }
        for (set, members) in &commit.insertions {
            self.sets.entry(*set).or_default().extend(members.iter().cloned());
        }
        Removed {
            cleared,
            swept: commit.sweeps.iter().flat_map(|(from, to)| self.clear(Set::Tasks, from, to)).collect(),
        }
    }

    fn clear(&mut self, set: Set, from: &str, to: &str) -> Vec<Vec<u8>> {
        self.sets.entry(set).or_default().extract_if(Vec::from(from)..Vec::from(to), |_| true).collect()
    }

    /// Panics if the loader finds damage, since nothing here damages a record.
    pub fn load(&self, epoch: u64, seed: u64, now: Millis) -> Cluster {
        let (cluster, damage) = self.try_load(epoch, seed, now).unwrap();
        assert!(damage.is_empty(), "the stored state does not add up: {damage:?}");
        cluster
    }

    pub fn try_load(&self, epoch: u64, seed: u64, now: Millis) -> Result<(Cluster, Vec<String>), Box<Crash>> {
        let mut loader =
            Loader::new(epoch, seed, now, "", Loader::STATE.map(|name| self.bytes(Table::State, name))).unwrap();
        self.ledger
            .charged_at
            .iter()
            .for_each(|(user, at)| loader.account(user, StoredAccount { usage: 0.0, at: *at }));
        self.ledger.gpu_seconds.iter().for_each(|((user, day), seconds)| loader.gpu_seconds(user, *day, *seconds));
        self.table(Table::Reservations).for_each(|(name, record)| loader.reservation(name, record));
        self.ledger.bookings.keys().for_each(|token| loader.booking(&token.to_string()));
        self.table(Table::Workers).for_each(|(name, record)| loader.worker(name, record));
        self.members(Set::Lists, "").for_each(|member| loader.list_item(member));
        let ids: BTreeSet<JobId> =
            [State::Running, State::Pending].into_iter().flat_map(|state| self.listed(state)).collect();
        for id in ids {
            let [record, spec] = [Table::Jobs, Table::Specs].map(|table| self.bytes(table, &id.to_string()));
            // Every second job comes as from a standby that has read it beforehand.
            let prepare = || Loader::prepare(id, serde_json::from_slice(record?).ok()?, spec?, &mut Default::default());
            let prepared = (id % 2 == 0).then(|| std::panic::catch_unwind(prepare).ok()?).flatten();
            if prepared.is_none_or(|job| loader.prepared_job(job).is_err()) {
                loader.job(id, record, spec);
            }
        }
        self.members(Set::Tasks, Shelf::Tried.prefix()).for_each(|member| loader.tried_task(member));
        self.table(Table::Allocations).for_each(|(token, record)| loader.allocation(token, record));
        self.members(Set::Receipts, "").for_each(|member| loader.receipt(member));
        self.table(Table::Schedules)
            .for_each(|(key, record)| loader.schedule(key, record, self.bytes(Table::ScheduledJobs, key)));
        self.table(Table::Channels).for_each(|(name, line)| loader.channel(name, line));
        for id in loader.finished_dependencies() {
            loader.finished_dependency(id, self.record(Table::Jobs, &id.to_string()).as_ref());
        }
        loader.finish()
    }

    /// Exec tasks have an allocation too, though they book nothing.
    pub fn has_allocation(&self, token: Token) -> bool {
        self.ledger.bookings.contains_key(&token) || self.bytes(Table::Allocations, &token.to_string()).is_some()
    }

    pub fn job(&self, id: JobId) -> Option<Job> {
        let field = id.to_string();
        Some(Job::stored(id, Arc::new(self.record(Table::Specs, &field)?), self.record(Table::Jobs, &field)?))
    }

    pub fn listed(&self, state: State) -> Vec<JobId> {
        self.members(Set::Index, &index::list(state, None)).filter_map(|entry| index::job_of(entry)).collect()
    }

    pub fn record<T: DeserializeOwned>(&self, table: Table, field: &str) -> Option<T> {
        self.bytes(table, field).map(|bytes| serde_json::from_slice(bytes).unwrap())
    }

    fn bytes(&self, table: Table, field: &str) -> Option<&[u8]> {
        self.tables.get(&table)?.get(field).map(Vec::as_slice)
    }

    /// Changes a record behind the scheduler's back.
    pub fn edit(&mut self, table: Table, field: &str, change: impl FnOnce(&mut serde_json::Value)) {
        let mut record = self.record(table, field).unwrap();
        change(&mut record);
        self.tables.entry(table).or_default().insert(field.into(), record.to_string().into_bytes());
    }

    pub fn table(&self, table: Table) -> impl Iterator<Item = (&String, &Vec<u8>)> {
        self.tables.get(&table).into_iter().flatten()
    }

    pub fn members<'a>(&'a self, set: Set, prefix: &str) -> impl Iterator<Item = &'a Vec<u8>> + use<'a> {
        self.range(set, prefix, &past(prefix))
    }

    pub fn range<'a>(&'a self, set: Set, from: &str, to: &str) -> impl Iterator<Item = &'a Vec<u8>> + use<'a> {
        self.sets.get(&set).map(|members| members.range(Vec::from(from)..Vec::from(to))).into_iter().flatten()
    }
}

impl Ledger {
    pub fn has_ports(&self) -> bool {
        self.capacity.iter().any(|(slot, total)| slot.starts_with("port:") && *total > 0)
    }

    fn charge(&mut self, user: &str, now: Millis) {
        let cards: f64 = self.payers.values().filter(|(payer, _)| payer == user).map(|(_, cards)| cards).sum();
        let from = self.charged_at.insert(user.into(), now).unwrap_or(now);
        for day in from / DAY_MS..=now / DAY_MS {
            let ms = now.min((day + 1) * DAY_MS) - from.max(day * DAY_MS);
            *self.gpu_seconds.entry((user.into(), day)).or_default() += cards * ms as f64 / 1000.0;
        }
    }

    fn enter(&mut self, entry: &Entry, now: Millis) -> Result<(), String> {
        match entry {
            Entry::Capacity { slot, total } => _ = self.capacity.insert(slot.clone(), *total),
            Entry::Book { token, amounts, user, held } => {
                self.charge(user, now);
                self.payers.insert(*token, (user.clone(), held.gpus as f64 / 1e6));
                if self.bookings.insert(*token, amounts.clone()).is_some() {
                    return Err(format!("double_booking {token}"));
                }
                for (slot, amount) in amounts {
                    let booked = self.booked.entry(slot.clone()).or_default();
                    *booked += amount;
                    if *amount == 0 || *booked > self.capacity.get(slot).copied().unwrap_or(0) {
                        return Err(format!("overbooked {slot}"));
                    }
                }
            }
            Entry::Release { token } => {
                for (slot, amount) in self.bookings.remove(token).ok_or(format!("stale_token {token}"))? {
                    *self.booked.entry(slot).or_default() -= amount;
                }
                self.charge(&self.payers[token].0.clone(), now);
                self.payers.remove(token);
            }
            Entry::Charge { user, .. } => self.charge(user, now),
            Entry::CardUse { .. } | Entry::Forget { .. } => {}
        }
        Ok(())
    }
}
