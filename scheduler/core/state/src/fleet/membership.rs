//! Workers joining, leaving, falling silent and coming back.

use fairq_common::Reason;
use fairq_common::protocol::{Heartbeat, Incarnation, Offer, Phase, Terms, Token};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::view::PlannedDrain;

use super::{Fleet, FleetChange, Worker, WorkerId, WorkerRecord};
use crate::hashing::scramble;
use crate::stored::slot;

/// A worker that has missed this many heartbeats gets no new work, long before it is lost.
const MISSED_HEARTBEATS: u64 = 3;
const SICKNESS_BYTES: usize = 300;

/// How things stood when a newcomer first claimed another worker's name or card.
pub(super) struct Contest {
    /// The number of that worker's last heartbeat.
    heartbeat: u64,
    listened_ms: u64,
}

impl Fleet {
    /// Takes a worker that is new, has returned, or offers something else.
    pub fn join(&mut self, name: &str, incarnation: Incarnation, login: &str, heartbeat: &Heartbeat) -> WorkerId {
        self.contenders.remove(&incarnation.id);
        let id =
            self.id(name).unwrap_or_else(|| self.insert(WorkerRecord { name: name.into(), ..WorkerRecord::default() }));
        let worker = self.edit(id);
        (worker.is_suspect, worker.is_in_step) = (worker.is_suspect || worker.is_lost(), false);
        if !worker.is(incarnation, login) {
            worker.forgive();
            worker.forgive_cards();
            (worker.record.incarnation, worker.record.login, worker.last_heartbeat) = (incarnation, login.into(), 0);
        }
        (worker.record.lost, worker.record.phase) = (None, heartbeat.phase);
        self.set_offer(id, heartbeat.offer.clone());
        self.publish(id);
        id
    }

    /// Takes a worker that is already stored.
    pub fn restore(&mut self, mut record: WorkerRecord) -> WorkerId {
        // The offer comes in as any other does. Its resources stay, or the totals would be taken as outdated.
        let offer = record.offer.clone();
        record.offer.cards.clear();
        let id = self.insert(record);
        let worker = self.edit(id);
        worker.was_lost = worker.is_lost();
        self.set_offer(id, offer);
        id
    }

    /// Notes that a newcomer claims what `owner` has. True once the owner has proved to be alive.
    pub fn contest(&mut self, owner: WorkerId, newcomer: Token) -> bool {
        let (heartbeat, listened_ms) = (self[owner].last_heartbeat, self.listened_ms);
        // One more heartbeat could have been on its way when the owner died.
        heartbeat > 0
            && heartbeat >= self.contenders.entry(newcomer).or_insert(Contest { heartbeat, listened_ms }).heartbeat + 2
    }

    /// False if a later heartbeat has already been heard.
    pub fn note_heartbeat(&mut self, id: WorkerId, number: u64) -> bool {
        let listened_ms = self.listened_ms;
        let worker = self.edit(id);
        let is_new = number > worker.last_heartbeat;
        if is_new {
            (worker.last_heartbeat, worker.heard_at) = (number, listened_ms);
        }
        is_new
    }

    pub fn set_phase(&mut self, id: WorkerId, phase: Phase) {
        if std::mem::replace(&mut self.edit(id).record.phase, phase) != phase {
            self.publish(id);
        }
    }

    /// A worker that has recovered is also forgiven the tasks that it could not start.
    pub fn set_sickness(&mut self, id: WorkerId, sickness: Option<&Reason>) {
        let sickness =
            sickness.map(|reason| Reason::new(Code::Sick, reason.public().shortened(SICKNESS_BYTES).message));
        let worker = self.edit(id);
        if worker.record.sickness != sickness {
            if sickness.is_none() {
                worker.forgive();
            }
            worker.record.sickness = sickness;
            self.publish(id);
        }
    }

    /// A heartbeat has shown whether the worker holds only what it should.
    pub fn note_reconciled(&mut self, id: WorkerId, is_clean: bool) {
        let worker = self.edit(id);
        worker.is_suspect &= !is_clean;
        worker.is_in_step = !worker.is_suspect;
        self.reindex(id, false);
    }

    /// Gives a worker no work until a heartbeat shows that it holds only what it should.
    pub fn doubt(&mut self, id: WorkerId) {
        let worker = self.edit(id);
        (worker.is_suspect, worker.is_in_step) = (true, false);
        self.reindex(id, false);
    }

    /// The scheduler has been able to hear for `ms` more. It gives the workers whose time is up.
    pub fn listen(&mut self, ms: u64, terms: Terms) -> Vec<WorkerId> {
        self.listened_ms += ms;
        let listened_ms = self.listened_ms;
        self.contenders.retain(|_, contest| listened_ms - contest.listened_ms <= 2 * terms.timeout_ms);
        let silence = |worker: &Worker| listened_ms - worker.heard_at;
        let mut quiet =
            self.ids_where(|worker| !worker.is_lost() && silence(worker) > MISSED_HEARTBEATS * terms.heartbeat_ms);
        for id in &quiet {
            self.edit(*id).is_in_step = false;
            self.reindex(*id, false);
        }
        quiet.retain(|id| silence(&self[*id]) > terms.timeout_ms);
        quiet
    }

    /// Every worker's silence counts from now.
    pub fn restart_silence(&mut self) {
        for worker in self.slots.iter_mut().flatten() {
            worker.heard_at = self.listened_ms;
        }
    }

    pub fn lose(&mut self, id: WorkerId, cause: Reason, now: Millis) {
        let worker = self.edit(id);
        worker.record.lost = Some((now, cause));
        worker.readings.clear();
        self.publish(id);
    }

    /// The worker must have no allocation.
    pub fn remove(&mut self, id: WorkerId) {
        self.edit(id).record.totals.values_mut().for_each(|total| *total = 0);
        self.set_offer(id, Offer::default());
        self.open.remove(&id);
        self.changed.remove(&id);
        self.invalidate();
        let Some(worker) = self.slots[id.0].take() else { return };
        self.retired_serial = self.retired_serial.max(worker.serial);
        self.names.remove(&worker.record.name);
        self.changes.push(FleetChange::Removed(worker.record.name));
    }

    /// Without a reason, it takes that of the drain that was planned.
    pub fn drain(&mut self, id: WorkerId, reason: Option<Reason>) {
        let record = &mut self.edit(id).record;
        let planned = record.planned_drain.take().and_then(|drain| Some(Reason::new(Code::Drained, drain.reason?)));
        (record.drained, record.drained_for) = (true, reason.or(planned));
        self.publish(id);
    }

    pub fn plan_drain(&mut self, id: WorkerId, drain: PlannedDrain) {
        self.edit(id).record.planned_drain = Some(drain);
        self.publish(id);
    }

    /// Ends a drain or calls off a planned one, and gives a failing worker or card a new chance.
    pub fn resume(&mut self, id: WorkerId) {
        if self[id].has_left() {
            return self.remove(id);
        }
        let worker = self.edit(id);
        (worker.record.drained, worker.record.drained_for, worker.record.planned_drain) = (false, None, None);
        worker.forgive();
        self.change_cards(id, Worker::forgive_cards);
        self.publish(id);
    }

    pub fn set_total(&mut self, id: WorkerId, resource: &str, total: u64) {
        self.edit(id).record.totals.insert(resource.into(), total);
        self.changes.push(FleetChange::Capacity { slot: slot::local(&self[id].record.name, resource), total });
        self.publish(id);
    }

    fn insert(&mut self, record: WorkerRecord) -> WorkerId {
        let id = WorkerId(self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len()));
        self.slots.resize_with(self.slots.len().max(id.0 + 1), || None);
        self.names.insert(record.name.clone(), id);
        let (serial, heard_at) = (self.retired_serial, self.listened_ms);
        self.slots[id.0] =
            Some(Worker { record, serial, heard_at, is_suspect: true, was_lost: true, ..Worker::default() });
        id
    }

    /// Changes what a worker has, here and in the ledger.
    fn set_offer(&mut self, id: WorkerId, offer: Offer) {
        let old = self[id].capacities();
        for card in std::mem::take(&mut self.edit(id).record.offer.cards) {
            self.owners.remove(&card.uuid);
            self.card_sizes.entry(card.memory).and_modify(|count| *count -= 1);
        }
        for card in &offer.cards {
            *self.card_sizes.entry(card.memory).or_default() += 1;
        }
        self.card_sizes.retain(|_, count| *count > 0);
        self.owners.extend(offer.cards.iter().map(|card| (card.uuid.clone(), id)));

        let worker = self.edit(id);
        let record = &mut worker.record;
        if record.offer.resources != offer.resources {
            record.totals.clear();
        }
        let is_offered = |uuid: &String| offer.cards.iter().any(|card| card.uuid == *uuid);
        record.conditions.retain(|uuid, _| is_offered(uuid));
        record.failing_cards.retain(|uuid, _| is_offered(uuid));
        worker.used.cards =
            offer.cards.iter().map(|card| worker.booked_cards.get(&card.uuid).copied().unwrap_or(0)).collect();
        worker.models = offer
            .cards
            .iter()
            .flat_map(|card| card.model.bytes())
            .fold(0, |digest, byte| scramble(digest, byte.into()));
        worker.readings.clear();
        worker.card_health.resize_with(offer.cards.len(), Default::default);
        record.offer = offer;
        self.bar_cards(id);

        let new = self[id].capacities();
        let gone: Vec<_> = old.into_keys().filter(|slot| !new.contains_key(slot)).map(|slot| (slot, 0)).collect();
        self.changes.extend(gone.into_iter().chain(new).map(|(slot, total)| FleetChange::Capacity { slot, total }));
    }
}
