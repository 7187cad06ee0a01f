//! Usage and shares.
//!
//! The ledger holds each user's usage. An [`Account`] follows it with the same arithmetic at the
//! same moments, so planning never has to read it back.

use std::collections::HashMap;
use std::f64::consts::LN_2;
use std::ops::{Index, IndexMut};

use fairq_common::config::Config;
use fairq_common::protocol::{Booking, Offer};
use fairq_common::time::Millis;
use fairq_common::units::{CORE, GIB};

use super::backlog::Shape;
use super::runs::Paces;
use crate::Cluster;
use crate::store::{Entry, Held, StoredAccount};

/// A card, in the unit of [`Held`].
pub(crate) const CARD: u64 = 1_000_000;
/// What costs as much as one card.
const CORES_PER_CARD: u64 = 16;
const MEMORY_PER_CARD: u64 = 128 * GIB;
/// What a user holds counts as if it will be held this long, so that near-equal users split a batch
/// of free cards instead of the first taking all.
const LOOKAHEAD_MS: u64 = 3_600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UserId(usize);

#[derive(Default)]
pub(crate) struct Accounts {
    list: Vec<Account>,
    ids: HashMap<String, UserId>,
    pub groups: Vec<Group>,
}

#[derive(Default)]
pub(crate) struct Account {
    pub name: String,
    /// In card-seconds, as of `at`.
    usage: f64,
    at: Millis,
    pub held: Held,
    /// Jobs that are pending, and that are starting or running.
    pub jobs: [u64; 2],
    pub weight: f64,
    pub max_gpus: Option<u64>,
    /// A place in [`Accounts::groups`].
    pub group: Option<usize>,
    pub paces: Paces,
}

pub(crate) struct Group {
    pub name: String,
    pub weight: f64,
    pub max_gpus: Option<u64>,
    pub members: Vec<UserId>,
}

/// What a booking is charged: for the largest of its cards, cores and memory, so that the cores
/// which feed a card are free.
pub(crate) fn held(booking: &Booking, offer: &Offer) -> Held {
    let part =
        |amount: u64, whole: u64| (u128::from(amount) * u128::from(CARD)).div_ceil(u128::from(whole.max(1))) as u64;
    let memory_of = |uuid: &String| offer.cards.iter().find(|card| card.uuid == *uuid).map_or(0, |card| card.memory);
    let gpus = booking.cards.iter().map(|(uuid, bytes)| part(*bytes, memory_of(uuid))).sum();
    let cost =
        part(booking.cpus, CORES_PER_CARD * CORE).max(part(booking.memory.unwrap_or(0), MEMORY_PER_CARD)).max(gpus);
    Held { cost, cpus: booking.cpus, gpus }
}

/// About what a shape will be charged as, in cards. A share's part of its card is not known yet.
pub(super) fn rough_cards(shape: &Shape) -> f64 {
    if !shape.members.is_empty() {
        return shape.members.iter().map(|(member, replicas)| rough_cards(member) * f64::from(*replicas)).sum();
    }
    let whole_cards = if shape.demand.gpu_memory.is_some() { 0 } else { shape.demand.gpus };
    (shape.demand.cpus() as f64 / (CORES_PER_CARD * CORE) as f64).max(whole_cards.into())
}

impl Account {
    pub fn restore(&mut self, stored: StoredAccount) {
        (self.usage, self.at) = (stored.usage, stored.at);
    }

    /// What was held has been decaying from the moment that it was used, so the result doesn't
    /// depend on how often a user is charged.
    pub fn usage(&self, now: Millis, half_life_ms: u64) -> f64 {
        let decayed = -(-(now.saturating_sub(self.at) as f64) / half_life_ms as f64 * LN_2).exp_m1();
        let limit = self.held.cost as f64 / CARD as f64 * half_life_ms as f64 / 1000.0 / LN_2;
        self.usage + (limit - self.usage) * decayed
    }

    pub fn charge(&mut self, now: Millis, half_life_ms: u64) {
        (self.usage, self.at) = (self.usage(now, half_life_ms), now);
    }

    pub fn hold(&mut self, held: Held, add: bool) {
        let step = |total: &mut u64, amount| *total = if add { *total + amount } else { total.saturating_sub(amount) };
        step(&mut self.held.cost, held.cost);
        step(&mut self.held.cpus, held.cpus);
        step(&mut self.held.gpus, held.gpus);
    }

    /// Usage with the lookahead, before weights. Under a short half-life the lookahead shrinks
    /// with it, or it would drown out the usage.
    pub fn load(&self, now: Millis, half_life_ms: u64) -> f64 {
        let lookahead_ms = LOOKAHEAD_MS.min(half_life_ms / 4);
        self.usage(now, half_life_ms) + self.held.cost as f64 / CARD as f64 * lookahead_ms as f64 / 1000.0
    }
}

impl Accounts {
    pub fn id(&mut self, name: &str, config: &Config) -> UserId {
        if let Some(id) = self.ids.get(name) {
            return *id;
        }
        let id = UserId(self.list.len());
        self.ids.insert(name.into(), id);
        self.list.push(Account { name: name.into(), ..Account::default() });
        self.configure(id, config);
        id
    }

    pub fn find_id(&self, name: &str) -> Option<UserId> {
        self.ids.get(name).copied()
    }

    pub fn find(&self, name: &str) -> Option<&Account> {
        self.find_id(name).map(|id| &self[id])
    }

    /// Whether a user's part of all that is held is above a quarter, and above their weight's part
    /// among the users who have work.
    pub fn holds_much(&self, id: UserId) -> bool {
        let active = self.list.iter().filter(|account| account.jobs != [0; 2]);
        let (cost, weight) =
            active.fold((0, 0.0), |(cost, weight), account| (cost + account.held.cost, weight + account.weight));
        self[id].held.cost as f64 > cost as f64 * (self[id].weight / weight).max(0.25)
    }

    pub fn iter(&self) -> impl Iterator<Item = (UserId, &Account)> {
        self.list.iter().enumerate().map(|(at, account)| (UserId(at), account))
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.groups.clear();
        (0..self.list.len()).for_each(|at| self.configure(UserId(at), config));
    }

    fn configure(&mut self, id: UserId, config: &Config) {
        let account = &mut self.list[id.0];
        let own = config.users.get(&account.name);
        account.weight = own.map_or(1.0, |user| user.weight.0);
        account.max_gpus = own.and_then(|user| user.max_gpus).map(|count| count.0);
        account.group = config.group_of(&account.name).map(|(name, group)| {
            let at = self.groups.iter().position(|known| known.name == *name).unwrap_or_else(|| {
                let max_gpus = group.max_gpus.map(|count| count.0);
                self.groups.push(Group { name: name.clone(), weight: group.weight.0, max_gpus, members: Vec::new() });
                self.groups.len() - 1
            });
            self.groups[at].members.push(id);
            at
        });
    }

    /// The cap that `gpus` more, in millionths, would break: whose it is, and what is held of it.
    pub fn broken_cap(&self, id: UserId, gpus: u64) -> Option<(&str, u64, u64)> {
        let account = &self[id];
        let own = account.max_gpus.map(|cap| (account.name.as_str(), cap, account.held.gpus));
        let shared = account.group.map(|at| &self.groups[at]).and_then(|group| {
            Some((
                group.name.as_str(),
                group.max_gpus?,
                group.members.iter().map(|member| self[*member].held.gpus).sum(),
            ))
        });
        // Shares are rounded up, so three thirds may be a hair above one card.
        own.into_iter().chain(shared).find(|(_, cap, held)| gpus > 0 && held + gpus > cap * CARD + CARD / 1000)
    }
}

impl Index<UserId> for Accounts {
    type Output = Account;

    fn index(&self, id: UserId) -> &Account {
        &self.list[id.0]
    }
}

impl IndexMut<UserId> for Accounts {
    fn index_mut(&mut self, id: UserId) -> &mut Account {
        &mut self.list[id.0]
    }
}

/// Who is next: the least score of the group, then the least of the user. A user outside any group
/// is a group of one.
pub(crate) struct Standings {
    now: Millis,
    half_life_ms: u64,
    groups: Vec<Option<f64>>,
}

impl Standings {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            now: cluster.now,
            half_life_ms: cluster.config.half_life.0,
            groups: vec![None; cluster.accounts.groups.len()],
        }
    }

    pub fn score(&mut self, accounts: &Accounts, id: UserId) -> (f64, f64) {
        let load = |id: &UserId| accounts[*id].load(self.now, self.half_life_ms);
        let own = load(&id) / accounts[id].weight;
        let of_group = accounts[id].group.map(|at| {
            let group = &accounts.groups[at];
            *self.groups[at].get_or_insert_with(|| group.members.iter().map(load).sum::<f64>() / group.weight)
        });
        (of_group.unwrap_or(own), own)
    }

    /// Call when what a user holds has changed.
    pub fn forget(&mut self, account: &Account) {
        account.group.into_iter().for_each(|at| self.groups[at] = None);
    }
}

impl Cluster {
    /// Follows the ledger, which charges a user whenever it books or releases for them.
    pub(crate) fn charge(&mut self, user: &str) {
        let id = self.accounts.id(user, &self.config);
        self.accounts[id].charge(self.now, self.config.half_life.0);
    }

    /// Charges running work as it runs, so that stored usage is never far behind.
    pub fn charge_holders(&mut self) {
        for account in self.accounts.list.iter_mut().filter(|account| account.held.cost > 0) {
            account.charge(self.now, self.config.half_life.0);
            self.changes.commit.ledger.push(Entry::Charge { user: account.name.clone(), jobs: 0 });
        }
    }
}
