//! The allocations, with what they book across the cluster and which of them have changed.

mod allocation;
mod progress;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Index, Range};

use fairq_common::JobId;
use fairq_common::protocol::Token;
use fairq_common::time::Millis;

pub use self::allocation::{Allocation, Ending, Role, RunTask, Stop};
pub use self::progress::Returned;
use crate::hashing::Unhashed;

/// The ports of gangs, below those that Linux hands out by itself.
pub const PORTS: Range<u16> = 20_000..30_000;

#[derive(Default)]
pub struct Allocations {
    table: HashMap<Token, Allocation, Unhashed>,
    /// What is booked of each cluster-wide resource.
    shared: BTreeMap<String, u64>,
    ports: BTreeSet<u16>,
    /// Those whose cards have been idle for their queue's `max_gpu_idle`.
    idlers: BTreeSet<Token>,
    changed: BTreeSet<Token>,
    has_news: bool,
}

impl Allocations {
    pub fn get(&self, token: Token) -> Option<&Allocation> {
        self.table.get(&token)
    }

    /// Every token, in order.
    pub fn tokens(&self) -> Vec<Token> {
        let mut tokens: Vec<Token> = self.table.keys().copied().collect();
        tokens.sort();
        tokens
    }

    pub fn booked_of(&self, resource: &str) -> u64 {
        self.shared.get(resource).copied().unwrap_or(0)
    }

    pub fn has_free_port(&self) -> bool {
        self.ports.len() < PORTS.len()
    }

    /// The first port from `first` on that no gang has, going round.
    pub fn free_port(&self, first: u16) -> Option<u16> {
        (first..PORTS.end).chain(PORTS).find(|port| !self.ports.contains(port))
    }

    pub fn idlers(&self) -> &BTreeSet<Token> {
        &self.idlers
    }

    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }

    pub(crate) fn clear_news(&mut self) {
        self.has_news = false;
    }

    /// Hands over the tokens whose records must be written or deleted.
    pub fn take_changed(&mut self) -> BTreeSet<Token> {
        std::mem::take(&mut self.changed)
    }

    pub fn insert(&mut self, allocation: Allocation) {
        self.restore(allocation, true);
    }

    /// Takes an allocation that is already stored, perhaps in an older form that `needs_writing`.
    pub fn restore(&mut self, mut allocation: Allocation, needs_writing: bool) {
        self.changed.extend(needs_writing.then_some(allocation.token));
        allocation.is_partly_counted = allocation.current.is_some();
        for (name, amount) in &allocation.shared {
            *self.shared.entry(name.clone()).or_default() += amount;
        }
        self.ports.extend(allocation.port());
        self.table.insert(allocation.token, allocation);
    }

    pub fn remove(&mut self, token: Token) -> Option<Allocation> {
        let allocation = self.table.remove(&token)?;
        for (name, amount) in &allocation.shared {
            self.shared.entry(name.clone()).and_modify(|used| *used = used.saturating_sub(*amount));
        }
        if let Some(port) = allocation.port() {
            self.ports.remove(&port);
        }
        self.idlers.remove(&token);
        self.changed.insert(token);
        Some(allocation)
    }

    /// Marks the chosen tasks as stopping. A cancel overrides any other cause. False if nothing is new.
    pub fn stop(&mut self, token: Token, stop: &Stop, now: Millis, is_chosen: impl Fn(&RunTask) -> bool) -> bool {
        let Some(allocation) = self.get(token) else { return false };
        let is_cancel = *stop == Stop::Cancel;
        let is_new =
            |task: &RunTask| allocation.stops.get(&task.place).is_none_or(|old| is_cancel && *old != Stop::Cancel);
        let places: Vec<u32> =
            allocation.open_tasks().filter(|task| is_chosen(task) && is_new(task)).map(|task| task.place).collect();
        if places.is_empty() {
            return false;
        }
        let allocation = self.edit(token);
        allocation.stops.extend(places.into_iter().map(|place| (place, stop.clone())));
        allocation.cancelled_at = if is_cancel { Some(now) } else { allocation.cancelled_at };
        true
    }

    pub fn retime(&mut self, token: Token) {
        self.edit(token).retimed = true;
    }

    /// Keeps a run booked for the exec tasks of one of its jobs.
    pub fn keep_for(&mut self, token: Token, job: JobId) {
        if self[token].role == Role::Run {
            self.edit(token).role = Role::Host { job };
        }
    }

    /// Undoes [`Allocations::keep_for`].
    pub fn stop_keeping(&mut self, token: Token) {
        if matches!(self[token].role, Role::Host { .. }) {
            self.edit(token).role = Role::Run;
        }
    }

    /// Its worker holds it. False if that was known.
    pub fn acknowledge(&mut self, token: Token) -> bool {
        self.table.get_mut(&token).is_some_and(|allocation| !std::mem::replace(&mut allocation.is_acknowledged, true))
    }

    pub fn note_sent(&mut self, token: Token, now: Millis) {
        self.edit_unstored(token).sent_at = now;
    }

    /// A new incarnation of its worker counts its reports anew.
    pub fn forget_revision(&mut self, token: Token) {
        self.edit_unstored(token).revision = 0;
    }

    pub fn mark_unbooked(&mut self, token: Token) {
        self.edit_unstored(token).is_unbooked = true;
    }

    pub fn set_idle(&mut self, token: Token, is_idle: bool) {
        if is_idle {
            self.has_news |= self.idlers.insert(token);
        } else {
            self.idlers.remove(&token);
        }
    }

    fn edit(&mut self, token: Token) -> &mut Allocation {
        self.changed.insert(token);
        self.edit_unstored(token)
    }

    /// Lends an allocation for a change that is not worth a write.
    fn edit_unstored(&mut self, token: Token) -> &mut Allocation {
        self.table.get_mut(&token).expect("a token is dropped with its allocation")
    }
}

impl Index<Token> for Allocations {
    type Output = Allocation;

    fn index(&self, token: Token) -> &Allocation {
        &self.table[&token]
    }
}
