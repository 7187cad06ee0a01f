//! How a worker's cards stand. Outsiders and faults are stored and announced. Readings change with
//! every heartbeat, so they stay in memory.

use std::collections::BTreeMap;

use fairq_common::protocol::{Card, CardState, Condition, Owner, Reading};
use fairq_common::{Reason, view};
use serde_json::json;

use super::{Worker, WorkerId};
use crate::Cluster;

const FAULT_BYTES: usize = 300;

impl Worker {
    /// Why the card is withdrawn.
    pub fn fault(&self, card: &Card) -> Option<&Reason> {
        let reported = self.record.conditions.get(&card.uuid).and_then(|condition| condition.fault.as_ref());
        reported.or(self.record.failing_cards.get(&card.uuid))
    }

    pub fn outside(&self, card: &Card) -> u64 {
        self.record.conditions.get(&card.uuid).map_or(0, |condition| condition.outside)
    }

    /// Call when the offer has been set. It may have other cards.
    pub(super) fn recount_cards(&mut self) {
        let record = &mut self.record;
        let is_offered = |uuid: &String| record.offer.cards.iter().any(|card| card.uuid == *uuid);
        record.conditions.retain(|uuid, _| is_offered(uuid));
        record.failing_cards.retain(|uuid, _| is_offered(uuid));
        self.readings.clear();
        self.card_health.resize_with(record.offer.cards.len(), Default::default);
        self.bar_cards();
    }

    /// False if nothing has changed.
    fn bar_cards(&mut self) -> bool {
        let barred = |(at, card): (usize, &Card)| match self.fault(card).is_some() || self.card_health[at].is_out() {
            true => card.memory,
            false => self.outside(card),
        };
        let mut barred: Vec<u64> = self.record.offer.cards.iter().enumerate().map(barred).collect();
        if barred.iter().all(|bytes| *bytes == 0) {
            barred.clear();
        }
        self.used.barred.clone_from(&barred);
        std::mem::replace(&mut self.vacant.barred, barred) != self.used.barred
    }
}

impl Cluster {
    pub(super) fn take_card_states(&mut self, id: WorkerId, states: Vec<CardState>) {
        let worker = &mut self.workers[id];
        let mut conditions = BTreeMap::new();
        worker.readings.clear();
        for (card, CardState { condition, mut reading }) in worker.record.offer.cards.iter().zip(states) {
            if condition != Condition::default() {
                let bounded = |fault: Reason| fault.shortened(FAULT_BYTES);
                let (outside, fault) = (condition.outside.min(card.memory), condition.fault.map(bounded));
                conditions.insert(card.uuid.clone(), Condition { outside, fault });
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

    /// Applies a change to how a worker's cards stand, and stores and announces what comes of it.
    pub(super) fn change_cards(&mut self, id: WorkerId, change: impl FnOnce(&mut Worker)) {
        let stored = |worker: &Worker| (worker.record.conditions.clone(), worker.record.failing_cards.clone());
        let worker = &mut self.workers[id];
        let before = stored(worker);
        let were_out: Vec<bool> = worker.record.offer.cards.iter().map(|card| worker.fault(card).is_some()).collect();
        change(worker);
        let has_other_room = worker.bar_cards();
        if before != stored(worker) {
            self.worker_changed(id);
        } else if has_other_room {
            self.workers.roster += 1;
            self.backlog.stir();
            self.reconsider(id, true);
        }
        for (at, was_out) in were_out.into_iter().enumerate() {
            let worker = &self.workers[id];
            let card = &worker.record.offer.cards[at];
            let fault = worker.fault(card);
            if fault.is_some() != was_out {
                let body =
                    json!({"worker": worker.record.name, "uuid": card.uuid, "index": card.index, "reason": fault});
                self.announce(if was_out { "gpu.restored" } else { "gpu.withdrawn" }, &body);
            }
        }
    }

    pub(crate) fn with_readings(&self, worker: &Worker) -> view::Worker {
        let mut view = worker.view();
        for (card, reading) in view.gpus.iter_mut().zip(&worker.readings) {
            card.reading = reading.as_ref().map(|reading| self.view_of(reading));
        }
        view
    }

    fn view_of(&self, reading: &Reading) -> view::CardReading {
        let process = |&(pid, memory, owner): &(u32, u64, Owner)| {
            let task = match owner {
                Owner::Allocation(token) => self.allocations.get(&token).and_then(|held| held.open_tasks().next()),
                Owner::Warm | Owner::Outsider => None,
            };
            let index = task.and_then(|task| Some(self.job(task.job)?.spec.index_at(task.position)));
            view::CardProcess {
                pid,
                memory,
                job: task.map(|task| task.job),
                task: index,
                outside: owner == Owner::Outsider,
            }
        };
        view::CardReading {
            memory_used: reading.memory,
            utilization: reading.utilization,
            temperature: reading.celsius,
            power: reading.milliwatts.map(|milliwatts| f64::from(milliwatts) / 1000.0),
            processes: reading.processes.as_ref().map(|processes| processes.iter().map(process).collect()),
        }
    }
}
