//! One worker: what it offers, what is booked on it, and whether it takes work.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::json::is_default;
use fairq_common::protocol::{Booking, Card, Condition, Incarnation, Offer, Phase, Reading, Token};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::view::{self, PlannedDrain, WorkerState};
use fairq_common::{Reason, units};
use serde::{Deserialize, Serialize};

use super::health::{CardHealth, Health};
use super::warmth::Warm;
use crate::stored::slot;

#[derive(Default)]
pub struct Worker {
    pub record: WorkerRecord,
    pub used: Used,
    /// What `used` would be without any allocation.
    pub vacant: Used,
    pub allocations: BTreeSet<Token>,
    /// In the order of the offer's cards.
    pub readings: Vec<Option<Reading>>,
    /// In the order of the offer's cards.
    pub card_health: Vec<CardHealth>,
    pub health: Health,
    /// A digest of its cards' models.
    pub models: u64,
    /// It spares most workers the search for work that is being preempted.
    pub has_been_preempted: bool,
    /// The UUIDs of its cards that a task still holds on the worker that had them before.
    pub cards_held_elsewhere: BTreeSet<String>,
    pub last_heartbeat: u64,
    /// By UUID, what its allocations book, also of cards that it no longer offers.
    pub(super) booked_cards: BTreeMap<String, u64>,
    /// The oldest first.
    pub(super) warm: Vec<Warm>,
    /// The number of its last assignment.
    pub(super) serial: u64,
    /// When it was last heard, in the fleet's listening time.
    pub(super) heard_at: u64,
    /// This leader has heard it lately, and it is not suspect.
    pub(super) is_in_step: bool,
    /// It may be running something that the scheduler has let go of.
    pub(super) is_suspect: bool,
    /// Whether events have last given it as lost.
    pub(super) was_lost: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerRecord {
    pub name: String,
    pub incarnation: Incarnation,
    /// The broker account that it joined with. Its messages count only from that.
    pub login: String,
    pub offer: Offer,
    pub phase: Phase,
    /// It takes no work until `resume`.
    #[serde(default)]
    pub drained: bool,
    /// Why it is drained, if the scheduler did that unasked or an admin gave a reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drained_for: Option<Reason>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub planned_drain: Option<PlannedDrain>,
    #[serde(default)]
    pub lost: Option<(Millis, Reason)>,
    /// Why it is taken out for a rest.
    #[serde(default)]
    pub failing: Option<Reason>,
    /// Why its host can't start tasks, as the worker itself says.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sickness: Option<Reason>,
    /// Totals from `set_resource`. They override the offer's until the worker offers others.
    #[serde(default)]
    pub totals: BTreeMap<String, u64>,
    /// By UUID, how the cards stand that are not simply available.
    #[serde(default, skip_serializing_if = "is_default")]
    pub conditions: BTreeMap<String, Condition>,
    /// By UUID, why a card is taken out for a rest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing_cards: BTreeMap<String, Reason>,
}

/// What is booked on a worker. It can exceed the offer, if that has shrunk.
#[derive(Clone, Debug, Default)]
pub struct Used {
    pub cpus: u64,
    pub memory: u64,
    /// In the order of the offer's cards.
    pub cards: Vec<u64>,
    /// Likewise, what can't be booked: outsiders' memory, and all of a card that is withdrawn.
    /// It is empty if there is none.
    pub barred: Vec<u64>,
    pub resources: BTreeMap<String, u64>,
}

impl Used {
    pub fn add(&mut self, offer: &Offer, booking: &Booking) {
        self.apply(offer, booking, u64::saturating_add);
    }

    pub fn subtract(&mut self, offer: &Offer, booking: &Booking) {
        self.apply(offer, booking, u64::saturating_sub);
    }

    fn apply(&mut self, offer: &Offer, booking: &Booking, operation: impl Fn(u64, u64) -> u64) {
        let step = |used: &mut u64, amount: u64| *used = operation(*used, amount);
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
    pub fn is(&self, incarnation: Incarnation, login: &str) -> bool {
        self.record.incarnation == incarnation && self.record.login == login
    }

    pub fn state(&self) -> (WorkerState, Option<Reason>) {
        let record = &self.record;
        let reason = match &record.lost {
            Some((_, reason)) => return (WorkerState::Lost, Some(reason.clone())),
            None if record.phase != Phase::Serving => Some(Reason::new(Code::Stopping, "it is shutting down")),
            None if record.drained => {
                record.drained_for.clone().or_else(|| Some(Reason::new(Code::Drained, "drained on request")))
            }
            None => record.sickness.clone().or_else(|| record.failing.clone()),
        };
        (if reason.is_some() { WorkerState::Draining } else { WorkerState::Ready }, reason)
    }

    pub fn is_lost(&self) -> bool {
        self.record.lost.is_some()
    }

    /// It was drained and then stopped. Nobody is shown it, and it is kept only so that the drain outlasts the
    /// maintenance that it was for.
    pub fn has_left(&self) -> bool {
        self.record.lost.as_ref().is_some_and(|(_, reason)| reason.is(Code::Stopped))
    }

    /// It is drained, or will be. That outlasts the maintenance that it is for.
    pub fn has_drain(&self) -> bool {
        self.record.drained || self.record.planned_drain.is_some()
    }

    pub fn drains_at(&self) -> Option<Millis> {
        self.record.planned_drain.as_ref().map(|drain| drain.at.0)
    }

    pub fn is_ready(&self) -> bool {
        let record = &self.record;
        record.lost.is_none()
            && record.phase == Phase::Serving
            && !record.drained
            && record.failing.is_none()
            && record.sickness.is_none()
    }

    pub fn takes_work(&self) -> bool {
        self.is_ready() && self.is_in_step && !self.health.is_paused()
    }

    /// It answers, and is not shutting down. It may be drained.
    pub fn is_reachable(&self) -> bool {
        !self.is_lost() && self.is_in_step && self.record.phase == Phase::Serving
    }

    /// Why a card is withdrawn.
    pub fn fault(&self, card: &Card) -> Option<&Reason> {
        let reported = self.record.conditions.get(&card.uuid).and_then(|condition| condition.fault.as_ref());
        reported.or(self.record.failing_cards.get(&card.uuid))
    }

    /// The memory of a card that processes outside fairq hold.
    pub fn outside(&self, card: &Card) -> u64 {
        self.record.conditions.get(&card.uuid).map_or(0, |condition| condition.outside)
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

    /// Its slots in the ledger, with their totals.
    pub(super) fn capacities(&self) -> BTreeMap<String, u64> {
        let (name, offer) = (&self.record.name, &self.record.offer);
        let mut totals = BTreeMap::from([(slot::cpus(name), offer.cpus), (slot::memory(name), offer.memory)]);
        totals.extend(offer.cards.iter().map(|card| (slot::card(&card.uuid), card.memory)));
        totals.extend(
            self.resources().into_iter().map(|(resource, amounts)| (slot::local(name, &resource), amounts.total)),
        );
        totals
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
            drain: self.record.planned_drain.clone(),
        }
    }
}
