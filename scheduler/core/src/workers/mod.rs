//! Workers, and the allocations on them.

pub(crate) mod allocation;
mod card_health;
mod card_use;
mod cards;
mod health;
mod membership;
mod reports;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Index, IndexMut};

use fairq_common::protocol::{Booking, Card, Condition, Incarnation, Offer, Phase, Reading, Token};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::view::{self, WorkerState};
use fairq_common::{Reason, json, units};
use serde::{Deserialize, Serialize};

use self::card_health::CardHealth;
use self::health::Health;
use crate::Cluster;
use crate::store::Table;

/// A place in [`Workers`]. It means nothing outside one leader's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerId(usize);

#[derive(Default)]
pub(crate) struct Workers {
    slots: Vec<Option<Worker>>,
    names: BTreeMap<String, WorkerId>,
    /// The owner of each card's UUID.
    owners: HashMap<String, WorkerId>,
    /// Those that take work and have a core free.
    pub open: BTreeSet<WorkerId>,
    /// Changes whenever a worker's state or offer does, or the configuration.
    pub roster: u64,
    /// How long the scheduler is known to have been able to hear workers. Silence is measured in
    /// this time, so an outage of the broker is nobody's death.
    listened_ms: u64,
    /// Outlives a worker's removal, so that no incarnation sees a number twice.
    serials: HashMap<String, u64>,
    /// Newcomers whose name or card another worker has, with that worker's heartbeat count when
    /// they first came, and the listening time then.
    contenders: HashMap<Token, (u64, u64)>,
}

pub(crate) struct Worker {
    pub record: WorkerRecord,
    pub used: Used,
    /// What `used` would be without any allocation.
    pub vacant: Used,
    /// This and the next are in the order of the offer's cards.
    pub readings: Vec<Option<Reading>>,
    card_health: Vec<CardHealth>,
    pub allocations: BTreeSet<Token>,
    pub health: Health,
    /// A digest of its cards' models.
    pub models: u64,
    /// Spares most workers the search for work that is being preempted.
    pub has_been_preempted: bool,
    /// In listening time.
    heard_at: u64,
    last_heartbeat: u64,
    /// This leader has heard it lately, and it is not suspect.
    is_in_step: bool,
    /// It may be running something that the scheduler has let go of.
    is_suspect: bool,
    /// Whether events have last given it as lost.
    was_lost: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkerRecord {
    pub name: String,
    pub incarnation: Incarnation,
    /// The broker account that it joined with. Its messages count only from that.
    pub login: String,
    pub offer: Offer,
    pub phase: Phase,
    /// By `drain`.
    #[serde(default)]
    pub drained: bool,
    #[serde(default)]
    pub lost: Option<(Millis, Reason)>,
    /// Why it is taken out. See [`health`].
    #[serde(default)]
    pub failing: Option<Reason>,
    /// From `set_resource`. They override the offer's until the worker offers others.
    #[serde(default)]
    pub totals: BTreeMap<String, u64>,
    /// By UUID, for the cards that are not simply available.
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub conditions: BTreeMap<String, Condition>,
    /// By UUID, why a card is taken out. See [`card_health`].
    #[serde(default, skip_serializing_if = "json::is_default")]
    pub failing_cards: BTreeMap<String, Reason>,
}

/// What is booked on a worker. It can exceed the offer, if that has shrunk.
#[derive(Clone, Debug, Default)]
pub(crate) struct Used {
    pub cpus: u64,
    pub memory: u64,
    /// In the order of the offer's cards.
    pub cards: Vec<u64>,
    /// Likewise, what can't be booked: outsiders' memory, and all of a card that is withdrawn.
    /// Empty if there is none.
    pub barred: Vec<u64>,
    pub resources: BTreeMap<String, u64>,
}

impl Used {
    /// Adds a booking, or takes it away.
    pub fn apply(&mut self, offer: &Offer, booking: &Booking, add: bool) {
        let step = |used: &mut u64, amount: u64| *used = if add { *used + amount } else { used.saturating_sub(amount) };
        step(&mut self.cpus, booking.cpus);
        step(&mut self.memory, booking.memory.unwrap_or(0));
        self.cards.resize(offer.cards.len(), 0);
        for (uuid, bytes) in &booking.cards {
            if let Some(at) = offer.cards.iter().position(|card| card.uuid == *uuid) {
                step(&mut self.cards[at], *bytes);
            }
        }
        for (name, amount) in &booking.resources {
            step(self.resources.entry(name.clone()).or_default(), *amount);
        }
    }

    /// The larger of each booked amount, with what `other` bars.
    pub fn most_with(&self, other: &Self) -> Self {
        let mut resources = self.resources.clone();
        for (name, amount) in &other.resources {
            resources.entry(name.clone()).and_modify(|own| *own = *amount.max(own)).or_insert(*amount);
        }
        let places = 0..self.cards.len().max(other.cards.len());
        Self {
            cpus: self.cpus.max(other.cpus),
            memory: self.memory.max(other.memory),
            cards: places.map(|at| self.booked(at).max(other.booked(at))).collect(),
            barred: other.barred.clone(),
            resources,
        }
    }

    pub fn booked(&self, at: usize) -> u64 {
        self.cards.get(at).copied().unwrap_or(0)
    }

    /// The memory of a card that a new task can't have.
    pub fn card(&self, at: usize) -> u64 {
        self.booked(at) + self.barred.get(at).copied().unwrap_or(0)
    }
}

impl Worker {
    pub fn state(&self) -> (WorkerState, Option<Reason>) {
        let record = &self.record;
        match &record.lost {
            Some((_, reason)) => (WorkerState::Lost, Some(reason.clone())),
            None if record.phase != Phase::Serving => {
                (WorkerState::Draining, Some(Reason::new(Code::Stopping, "it is shutting down")))
            }
            None if record.drained => (WorkerState::Draining, Some(Reason::new(Code::Drained, "drained on request"))),
            None if record.failing.is_some() => (WorkerState::Draining, record.failing.clone()),
            None => (WorkerState::Ready, None),
        }
    }

    pub fn is_lost(&self) -> bool {
        self.record.lost.is_some()
    }

    pub fn is_ready(&self) -> bool {
        let record = &self.record;
        record.lost.is_none() && record.phase == Phase::Serving && !record.drained && record.failing.is_none()
    }

    pub fn takes_work(&self) -> bool {
        self.is_ready() && self.is_in_step && !self.health.is_paused()
    }

    /// It answers, and is not shutting down. It may be drained.
    pub fn is_reachable(&self) -> bool {
        !self.is_lost() && self.is_in_step && self.record.phase == Phase::Serving
    }

    /// The total of one of its own resources.
    pub fn total_of(&self, resource: &str) -> Option<u64> {
        self.record.totals.get(resource).or_else(|| self.record.offer.resources.get(resource)).copied()
    }

    pub fn resources(&self) -> BTreeMap<String, view::Resource> {
        let totals = self.record.offer.resources.iter().chain(&self.record.totals);
        let allocated = |name| self.used.resources.get(name).copied().unwrap_or(0);
        totals
            .map(|(name, total)| (name.clone(), view::Resource { total: *total, allocated: allocated(name) }))
            .collect()
    }

    pub fn view(&self) -> view::Worker {
        let (offer, (state, reason)) = (&self.record.offer, self.state());
        let card = |(at, card): (usize, &Card)| view::Card {
            uuid: card.uuid.clone(),
            index: card.index,
            model: card.model.clone(),
            memory: card.memory,
            memory_allocated: self.used.booked(at),
            fake: card.fake,
            instance: card.instance,
            nvlink: card.nvlink.clone(),
            memory_outside: self.outside(card),
            fault: self.fault(card).cloned(),
            reading: None,
        };
        view::Worker {
            name: self.record.name.clone(),
            state,
            reason,
            address: offer.address.clone(),
            version: offer.version.clone(),
            cpus: units::cores(offer.cpus),
            cpus_allocated: units::cores(self.used.cpus),
            memory: offer.memory,
            memory_allocated: self.used.memory,
            gpus: offer.cards.iter().enumerate().map(card).collect(),
            labels: offer.labels.clone(),
            functions: offer.functions.clone(),
            resources: self.resources(),
            containers: offer.engine.is_some(),
            allocations: self.allocations.len() as u64,
        }
    }
}

impl Workers {
    pub fn id(&self, name: &str) -> Option<WorkerId> {
        self.names.get(name).copied()
    }

    pub fn get(&self, id: WorkerId) -> Option<&Worker> {
        self.slots.get(id.0)?.as_ref()
    }

    pub fn find(&self, name: &str) -> Option<&Worker> {
        self.get(self.id(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.slots.iter().enumerate().filter_map(|(at, worker)| Some((WorkerId(at), worker.as_ref()?)))
    }

    pub fn by_name(&self) -> impl Iterator<Item = &Worker> {
        self.names.values().map(|id| &self[*id])
    }

    fn insert(&mut self, record: WorkerRecord) -> WorkerId {
        let id = WorkerId(self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len()));
        self.slots.resize_with(self.slots.len().max(id.0 + 1), || None);
        self.names.insert(record.name.clone(), id);
        self.slots[id.0] = Some(Worker {
            record,
            used: Used::default(),
            vacant: Used::default(),
            readings: Vec::new(),
            card_health: Vec::new(),
            allocations: BTreeSet::new(),
            health: Health::default(),
            models: 0,
            has_been_preempted: false,
            heard_at: self.listened_ms,
            last_heartbeat: 0,
            is_in_step: false,
            is_suspect: true,
            was_lost: true,
        });
        id
    }

    fn next_serial(&mut self, name: &str) -> u64 {
        let number = self.serials.entry(name.into()).or_default();
        *number += 1;
        *number
    }
}

impl Index<WorkerId> for Workers {
    type Output = Worker;

    fn index(&self, id: WorkerId) -> &Worker {
        self.get(id).expect("ids of removed workers are dropped with them")
    }
}

impl IndexMut<WorkerId> for Workers {
    fn index_mut(&mut self, id: WorkerId) -> &mut Worker {
        self.slots[id.0].as_mut().expect("ids of removed workers are dropped with them")
    }
}

impl Cluster {
    /// Call after anything that may change what a worker can take.
    pub(crate) fn reconsider(&mut self, id: WorkerId, has_more_room: bool) {
        let worker = &self.workers[id];
        if !worker.takes_work() || worker.used.cpus >= worker.record.offer.cpus {
            self.workers.open.remove(&id);
        } else if self.workers.open.insert(id) || has_more_room {
            self.backlog.note_room(id);
        }
    }

    /// Call after changing a worker's record.
    pub(crate) fn worker_changed(&mut self, id: WorkerId) {
        self.changes.workers.insert(id);
        self.workers.roster += 1;
        // A reservation may have lost its worker.
        self.backlog.stir();
        self.reconsider(id, true);
        let worker = &mut self.workers[id];
        let is_lost = worker.is_lost();
        let kind = match (std::mem::replace(&mut worker.was_lost, is_lost), is_lost) {
            (true, false) => "worker.joined",
            (false, true) => "worker.lost",
            _ => "worker.updated",
        };
        self.announce_worker(kind, id);
    }

    pub(crate) fn write_workers(&mut self) {
        for id in std::mem::take(&mut self.changes.workers) {
            if let Some(worker) = self.workers.get(id) {
                self.changes.commit.put(Table::Workers, worker.record.name.clone(), json::to_bytes(&worker.record));
            }
        }
    }

    /// The incarnation that orders for this worker go to, unless it is lost.
    pub fn incarnation_of(&self, worker: &str) -> Option<Token> {
        self.contact_of(worker).map(|(incarnation, _)| incarnation)
    }

    /// Like [`Cluster::incarnation_of`], with the broker account that its answers must come from.
    pub fn contact_of(&self, worker: &str) -> Option<(Token, &str)> {
        let record = &self.workers.find(worker).filter(|worker| !worker.is_lost())?.record;
        Some((record.incarnation.id, &record.login))
    }
}
