//! Cards and hosts that are kept for someone, indexed by worker, and which of them have changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fairq_common::json::is_default;
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct Reservations {
    table: BTreeMap<String, Reservation>,
    /// By worker, the names of those that keep something of it.
    by_worker: HashMap<String, BTreeSet<String>>,
    changed: BTreeSet<String>,
    /// How things stood when their cards were last looked at.
    review: Option<Review>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub name: String,
    /// Users and user groups.
    pub users: Vec<String>,
    pub from: Millis,
    pub until: Millis,
    /// By worker. A card that fails stays here until another takes its place.
    pub parts: BTreeMap<String, Part>,
    /// What a replacement must be, and where.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gpu_model: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hosts: Vec<String>,
}

/// What a reservation keeps of one worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Whole,
    /// These cards, by UUID, and their share of the cores and the memory.
    Cards(BTreeSet<String>),
}

#[derive(Clone, Copy, Debug)]
pub struct Review {
    pub fleet_version: u64,
    /// Some card had failed, and had no replacement.
    pub is_short: bool,
}

impl Part {
    pub fn has(&self, uuid: &str) -> bool {
        self.cards().is_none_or(|cards| cards.contains(uuid))
    }

    pub fn cards(&self) -> Option<&BTreeSet<String>> {
        if let Self::Cards(cards) = self { Some(cards) } else { None }
    }
}

impl Reservations {
    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    pub fn get(&self, name: &str) -> Option<&Reservation> {
        self.table.get(name)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = &Reservation> {
        self.table.values()
    }

    /// Those that keep something of a worker, with what they keep.
    pub fn on<'a>(&'a self, worker: &'a str) -> impl Iterator<Item = (&'a Reservation, &'a Part)> + Clone {
        let names = self.by_worker.get(worker).into_iter().flatten();
        names.map(move |name| (&self.table[name], &self.table[name].parts[worker]))
    }

    /// Takes one that is already stored.
    pub fn restore(&mut self, reservation: Reservation) {
        for worker in reservation.parts.keys() {
            self.by_worker.entry(worker.clone()).or_default().insert(reservation.name.clone());
        }
        self.table.insert(reservation.name.clone(), reservation);
    }

    /// It replaces one of the same name.
    pub fn put(&mut self, reservation: Reservation) {
        self.remove(&reservation.name);
        self.restore(reservation);
    }

    pub fn remove(&mut self, name: &str) {
        self.changed.insert(name.into());
        for worker in self.table.remove(name).into_iter().flat_map(|old| old.parts.into_keys()) {
            if self.by_worker.get_mut(&worker).is_some_and(|names| names.remove(name) && names.is_empty()) {
                self.by_worker.remove(&worker);
            }
        }
    }

    pub fn last_review(&self) -> Option<Review> {
        self.review
    }

    pub fn note_review(&mut self, review: Review) {
        self.review = Some(review);
    }

    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }
}
