//! What tasks make of their cards: shown from memory, and added to each user's totals.
//!
//! Workers report each attempt's running totals, so a lost heartbeat loses nothing. The differences
//! go to the ledger once a minute, and when a task ends. A new leader can't know how much of a
//! running task's use was entered, so it counts from the first that it hears.

use fairq_common::protocol::{CardUse, Token};

use super::WorkerId;
use super::allocation::Allocation;
use crate::Cluster;
use crate::jobs::outcome::Ending;
use crate::store::Entry;

impl Allocation {
    pub fn has_card(&self, uuid: &str) -> bool {
        self.booking.cards.iter().any(|(own, _)| own == uuid)
    }

    /// The time that was measured and used since the last news.
    fn advance_card_use(&mut self, new: CardUse) -> (u64, u64) {
        let old = self.card_use.replace(Box::new(new)).map(|old| *old).unwrap_or_default();
        if std::mem::take(&mut self.is_partly_counted) {
            return (0, 0);
        }
        let measured = new.measured_ms.saturating_sub(old.measured_ms);
        (measured, new.used_ms.saturating_sub(old.used_ms).min(measured))
    }
}

impl Cluster {
    pub(super) fn take_card_uses(&mut self, id: WorkerId, uses: Vec<(Token, u32, CardUse)>) {
        for (token, place, new) in uses {
            let is_current = |held: &&mut Allocation| held.current.is_some() && held.done == place;
            let held = self.allocations.get_mut(&token).filter(|_| self.workers[id].allocations.contains(&token));
            let Some(allocation) = held.filter(is_current) else { continue };
            let (added, user) = (allocation.advance_card_use(new), allocation.user.clone());
            self.add_card_use(user, added);
            self.review_idleness(token);
        }
    }

    pub(super) fn count_ended_card_use(&mut self, allocation: &mut Allocation, endings: &[Ending]) {
        if allocation.booking.cards.is_empty() || endings.is_empty() {
            return;
        }
        for ending in endings {
            if let Some(cards) = &ending.outcome.cards {
                let added = allocation.advance_card_use(**cards);
                self.add_card_use(allocation.user.clone(), added);
            }
            (allocation.card_use, allocation.is_partly_counted) = (None, false);
        }
        self.idlers.remove(&allocation.token);
        let unentered = self.card_use.remove_entry(&allocation.user);
        self.changes.commit.ledger.extend(unentered.map(entry));
    }

    fn add_card_use(&mut self, user: String, (measured, used): (u64, u64)) {
        if measured > 0 {
            let total = self.card_use.entry(user).or_default();
            *total = (total.0.saturating_add(measured), total.1.saturating_add(used));
        }
    }

    pub(crate) fn enter_card_use(&mut self) {
        self.changes.commit.ledger.extend(std::mem::take(&mut self.card_use).into_iter().map(entry));
    }
}

fn entry((user, (measured_ms, used_ms)): (String, (u64, u64))) -> Entry {
    Entry::CardUse { user, measured_ms, used_ms }
}
