//! How a worker's cards stand. Outsiders and faults are stored and announced. Readings change with
//! every heartbeat, so they stay in memory.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::protocol::{Booking, Card, CardState, Condition, Reading};

use super::{Fleet, FleetChange, Worker, WorkerId};

const FAULT_BYTES: usize = 300;

impl Fleet {
    pub fn take_card_states(&mut self, id: WorkerId, states: Vec<CardState>) {
        let worker = self.edit(id);
        let mut conditions = BTreeMap::new();
        worker.readings.clear();
        for (card, CardState { condition, mut reading }) in worker.record.offer.cards.iter().zip(states) {
            if condition != Condition::default() {
                let fault = condition.fault.map(|fault| fault.shortened(FAULT_BYTES));
                conditions.insert(card.uuid.clone(), Condition { outside: condition.outside.min(card.memory), fault });
            }
            if let Some(processes) = reading.as_mut().and_then(|reading| reading.processes.as_mut()) {
                processes.truncate(Reading::PROCESSES);
            }
            worker.readings.push(reading);
        }
        if conditions != worker.record.conditions {
            self.change_cards(id, |worker| worker.record.conditions = conditions);
        }
    }

    /// Applies a change to how a worker's cards stand, and publishes what comes of it.
    pub(super) fn change_cards(&mut self, id: WorkerId, change: impl FnOnce(&mut Worker)) {
        let stored = |worker: &Worker| (worker.record.conditions.clone(), worker.record.failing_cards.clone());
        let worker = self.edit(id);
        let before = stored(worker);
        let were_out: Vec<bool> = worker.record.offer.cards.iter().map(|card| worker.fault(card).is_some()).collect();
        change(worker);
        self.bar_cards(id);
        if before != stored(&self[id]) {
            self.publish(id);
        }
        let worker = &self[id];
        let cards = worker
            .record
            .offer
            .cards
            .iter()
            .zip(were_out)
            .filter(|(card, was_out)| worker.fault(card).is_some() != *was_out);
        let change = |(card, _): (&Card, bool)| FleetChange::Card {
            worker: worker.record.name.clone(),
            uuid: card.uuid.clone(),
            index: card.index,
            fault: worker.fault(card).cloned(),
        };
        let changes: Vec<FleetChange> = cards.map(change).collect();
        self.changes.extend(changes);
    }

    /// Adds a booking's cards to the totals by UUID, or subtracts them.
    pub(super) fn count_cards(&mut self, id: WorkerId, booking: &Booking, operation: impl Fn(u64, u64) -> u64) {
        for (uuid, bytes) in &booking.cards {
            let own = &mut self.edit(id).booked_cards;
            match operation(own.get(uuid).copied().unwrap_or(0), *bytes) {
                0 => own.remove(uuid),
                total => own.insert(uuid.clone(), total),
            };
            match operation(self.booked_cards.get(uuid).copied().unwrap_or(0), *bytes) {
                0 => self.booked_cards.remove(uuid),
                total => self.booked_cards.insert(uuid.clone(), total),
            };
            if let Some(owner) = self.owner_of(uuid).filter(|owner| *owner != id) {
                self.bar_cards(owner);
            }
        }
    }

    /// Works out what can't be booked of a worker's cards.
    pub(super) fn bar_cards(&mut self, id: WorkerId) {
        let worker = &self[id];
        let cards = &worker.record.offer.cards;
        let is_held_elsewhere = |card: &&Card| self.booked_cards.get(&card.uuid) > worker.booked_cards.get(&card.uuid);
        let held_elsewhere: BTreeSet<String> =
            cards.iter().filter(is_held_elsewhere).map(|card| card.uuid.clone()).collect();
        let barred = |(at, card): (usize, &Card)| {
            let is_out =
                worker.fault(card).is_some() || worker.card_health[at].is_out() || held_elsewhere.contains(&card.uuid);
            if is_out { card.memory } else { worker.outside(card) }
        };
        let mut barred: Vec<u64> = cards.iter().enumerate().map(barred).collect();
        if barred.iter().all(|bytes| *bytes == 0) {
            barred.clear();
        }
        let worker = self.edit(id);
        worker.cards_held_elsewhere = held_elsewhere;
        if worker.used.barred != barred {
            (worker.used.barred, worker.vacant.barred) = (barred.clone(), barred);
            self.invalidate();
            self.reindex(id, true);
        }
    }
}
