//! Each user's usage, and what they hold.
//!
//! The ledger stores the usage. An [`Account`] follows it with the same arithmetic at the same
//! moments, so planning never has to read it back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::f64::consts::LN_2;
use std::ops::Index;

use fairq_common::config::{Allowance, Config, EVERY_USER};
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

use crate::budgets::{Alerts, DailyHours};
use crate::learned::Paces;

/// A card, in the unit of [`Held`].
pub const CARD: u64 = 1_000_000;

/// What a booking is charged for each second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Held {
    /// For fair share, in millionths of a card.
    pub cost: u64,
    /// In thousandths of a core.
    pub cpus: u64,
    /// In millionths of a card.
    pub gpus: u64,
}

/// A user's usage, as the ledger holds it.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct StoredAccount {
    pub usage: f64,
    pub at: Millis,
}

/// Card time whose use was measured, and the part of it that was used.
#[derive(Clone, Copy, Debug, Default)]
pub struct CardTime {
    pub measured_ms: u64,
    pub used_ms: u64,
}

/// A place in [`Accounts`]. It means nothing outside one leader's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserId(usize);

#[derive(Default)]
pub struct Accounts {
    slots: Vec<Option<Account>>,
    vacant: Vec<UserId>,
    ids: HashMap<String, UserId>,
    groups: Vec<Group>,
    /// By user, the card time that is not in the ledger yet.
    unentered: BTreeMap<String, CardTime>,
    alerts: Alerts,
    /// The cost of what all users hold.
    held_cost: u64,
    /// The users whose score may have left its course since they were ranked.
    changed: BTreeSet<UserId>,
}

#[derive(Default)]
pub struct Account {
    pub name: String,
    /// In card-seconds, as of `charged_at`.
    usage: f64,
    pub charged_at: Millis,
    pub held: Held,
    pub weight: f64,
    pub max_gpus: Option<u64>,
    pub gpu_hours: Option<Allowance>,
    /// As of `charged_at`.
    daily: DailyHours,
    /// A place in [`Accounts::groups`].
    pub group: Option<usize>,
    pub paces: Paces,
}

pub struct Group {
    pub name: String,
    pub weight: f64,
    pub max_gpus: Option<u64>,
    pub gpu_hours: Option<Allowance>,
    pub members: Vec<UserId>,
}

impl Account {
    /// What was held has been decaying from the moment that it was used, so the result doesn't
    /// depend on how often a user is charged.
    pub fn usage(&self, now: Millis, half_life_ms: u64) -> f64 {
        let decayed = -(-(now.saturating_sub(self.charged_at) as f64) / half_life_ms as f64 * LN_2).exp_m1();
        let limit = self.held.cost as f64 / CARD as f64 * half_life_ms as f64 / 1000.0 / LN_2;
        self.usage + (limit - self.usage) * decayed
    }

    /// The hours of cards that the user has held since `start`, which is the beginning of a day.
    pub fn gpu_hours_since(&self, start: Millis, now: Millis) -> f64 {
        let uncharged_ms = now.saturating_sub(self.charged_at.max(start));
        self.daily.since(start) + self.held.gpus as f64 / CARD as f64 * uncharged_ms as f64 / 3_600_000.0
    }

    fn charge(&mut self, now: Millis, config: &Config) {
        self.daily.add(self.held.gpus as f64 / CARD as f64, self.charged_at..now);
        (self.usage, self.charged_at) = (self.usage(now, config.half_life.0), now);
    }
}

impl Accounts {
    pub fn id(&self, name: &str) -> Option<UserId> {
        self.ids.get(name).copied()
    }

    pub fn get(&self, id: UserId) -> Option<&Account> {
        self.slots[id.0].as_ref()
    }

    pub fn find(&self, name: &str) -> Option<&Account> {
        self.id(name).map(|id| &self[id])
    }

    pub fn iter(&self) -> impl Iterator<Item = (UserId, &Account)> {
        self.slots.iter().enumerate().filter_map(|(at, account)| Some((UserId(at), account.as_ref()?)))
    }

    pub fn held_cost(&self) -> u64 {
        self.held_cost
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// Gives a user's account, which is opened if it is new.
    pub fn open(&mut self, name: &str, config: &Config) -> UserId {
        if let Some(id) = self.id(name) {
            return id;
        }
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            UserId(self.slots.len() - 1)
        });
        self.ids.insert(name.into(), id);
        self.slots[id.0] = Some(Account { name: name.into(), ..Account::default() });
        self.configure(id, config);
        id
    }

    pub fn restore(&mut self, name: &str, stored: StoredAccount, config: &Config) {
        let account = self.named(name, config);
        (account.usage, account.charged_at) = (stored.usage, stored.at);
    }

    /// Takes the ledger's total of one day.
    pub fn restore_gpu_hours(&mut self, name: &str, day: u64, hours: f64, config: &Config) {
        self.named(name, config).daily.restore(day, hours);
    }

    pub fn alerts(&self) -> &Alerts {
        &self.alerts
    }

    pub fn set_alerts(&mut self, alerts: Alerts) {
        self.alerts = alerts;
    }

    /// Forgets a user who has no work and is in no group.
    pub fn close(&mut self, name: &str) {
        if let Some(id) = self.ids.remove(name) {
            self.slots[id.0] = None;
            self.vacant.push(id);
        }
    }

    /// Takes weights, caps and groups from a new configuration. Everyone whom it names gets an account.
    pub fn reconfigure(&mut self, config: &Config) {
        self.groups.clear();
        for id in self.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            self.configure(id, config);
        }
        let users = config.users.keys().filter(|name| *name != EVERY_USER);
        for name in users.chain(config.user_groups.values().flat_map(|group| &group.members.0)) {
            self.open(name, config);
        }
    }

    /// Brings a user's usage up to date, as the ledger does whenever it books or releases for them.
    pub fn charge(&mut self, name: &str, now: Millis, config: &Config) {
        self.named(name, config).charge(now, config);
    }

    /// Charges everyone who holds something, and gives their names.
    pub fn charge_holders(&mut self, now: Millis, config: &Config) -> Vec<String> {
        let holders = self.slots.iter_mut().flatten().filter(|account| account.held.cost > 0);
        holders
            .map(|account| {
                account.charge(now, config);
                account.name.clone()
            })
            .collect()
    }

    pub fn hold(&mut self, name: &str, held: Held, config: &Config) {
        self.held_cost += held.cost;
        let own = &mut self.named(name, config).held;
        *own = Held { cost: own.cost + held.cost, cpus: own.cpus + held.cpus, gpus: own.gpus + held.gpus };
    }

    pub fn release(&mut self, name: &str, held: Held, config: &Config) {
        self.held_cost = self.held_cost.saturating_sub(held.cost);
        let own = &mut self.named(name, config).held;
        *own = Held {
            cost: own.cost.saturating_sub(held.cost),
            cpus: own.cpus.saturating_sub(held.cpus),
            gpus: own.gpus.saturating_sub(held.gpus),
        };
    }

    /// Notes how long the next run of a user's kind of task should be, and where one has just succeeded.
    pub fn set_pace(&mut self, id: UserId, kind: u64, length: u64, succeeded_on: Option<&str>, now: Millis) {
        self.edit(id).paces.set(kind, length, succeeded_on, now);
    }

    pub fn add_card_time(&mut self, name: &str, time: CardTime) {
        if time.measured_ms > 0 {
            let total = self.unentered.entry(name.into()).or_default();
            total.measured_ms = total.measured_ms.saturating_add(time.measured_ms);
            total.used_ms = total.used_ms.saturating_add(time.used_ms);
        }
    }

    /// Hands over the card time that the ledger lacks: one user's, or everyone's.
    pub fn take_card_time(&mut self, name: Option<&str>) -> Vec<(String, CardTime)> {
        match name {
            Some(name) => self.unentered.remove_entry(name).into_iter().collect(),
            None => std::mem::take(&mut self.unentered).into_iter().collect(),
        }
    }

    pub fn changed(&self) -> &BTreeSet<UserId> {
        &self.changed
    }

    pub fn take_changed(&mut self) -> BTreeSet<UserId> {
        std::mem::take(&mut self.changed)
    }

    /// Something outside the account has changed that a user's rank depends on.
    pub fn note_change(&mut self, name: &str) {
        self.changed.extend(self.ids.get(name));
    }

    fn named(&mut self, name: &str, config: &Config) -> &mut Account {
        let id = self.open(name, config);
        self.edit(id)
    }

    fn edit(&mut self, id: UserId) -> &mut Account {
        self.changed.insert(id);
        self.slots[id.0].as_mut().expect("an account is closed only when nothing refers to it")
    }

    fn configure(&mut self, id: UserId, config: &Config) {
        let name = self[id].name.clone();
        let group = config.group_of(&name).map(|(name, group)| {
            let at = self.groups.iter().position(|known| known.name == *name).unwrap_or_else(|| {
                let (max_gpus, gpu_hours) = (group.max_gpus.map(|count| count.0), group.gpu_hours.map(|hours| hours.0));
                self.groups.push(Group {
                    name: name.clone(),
                    weight: group.weight.0,
                    max_gpus,
                    gpu_hours,
                    members: Vec::new(),
                });
                self.groups.len() - 1
            });
            self.groups[at].members.push(id);
            at
        });
        let (own, account) = (config.settings_of(&name), self.edit(id));
        (account.weight, account.max_gpus, account.gpu_hours) = (own.weight, own.max_gpus, own.gpu_hours);
        account.group = group;
    }
}

impl Index<UserId> for Accounts {
    type Output = Account;

    fn index(&self, id: UserId) -> &Account {
        self.get(id).expect("an account is closed only when nothing refers to it")
    }
}
