//! Places a task where it strands the least GPU capacity.
//!
//! Free capacity is *stranded* for a request that can't use it: a sliver of a card, or a card whose
//! worker has no cores or memory left to feed it. A worker's stranded capacity is the mean over the
//! requests that have lately arrived, of two measures: what the next such request could not use,
//! and what would be left after filling the worker with such requests. The first is from Weng et
//! al., "Beware of Fragmentation" (USENIX ATC 2023).

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, Hasher};

use std::sync::{Mutex, PoisonError};

use fairq_common::spec::Demand;

use super::fit;
use crate::workers::{Used, Worker};

/// The commonest kinds of request that are weighed.
const CLASSES: usize = 96;
/// When the counts add up to this they are halved, so the mix follows the workload.
const REMEMBERED: f64 = 20_000.0;
/// One large array must not drown out everything else.
const MOST_FROM_ONE_JOB: u64 = 100;
const MEMO_ENTRIES: usize = 400_000;

/// Cards, memory of each, and model.
type Cards = (u32, Option<u64>, Option<String>);

#[derive(Default)]
pub(crate) struct Mix {
    /// By cards, then by cores and memory.
    counts: BTreeMap<(Cards, u64, u64), f64>,
    total: f64,
    /// `classes` is made anew when this much more has arrived, since that empties the memo.
    until_refresh: f64,
    classes: Vec<Class>,
    /// Many workers are in the same state, and most stay in theirs from one placement to the next.
    memo: Mutex<HashMap<u64, f64, Unhashed>>,
}

struct Class {
    cards: Cards,
    /// Cores, memory and weight.
    sizes: Vec<(f64, f64, f64)>,
}

impl Mix {
    pub fn learn(&mut self, demand: &Demand, tasks: u64) {
        if demand.gpus == 0 {
            return;
        }
        let weight = tasks.min(MOST_FROM_ONE_JOB) as f64;
        let cards = (demand.gpus, demand.gpu_memory, demand.gpu_model.clone());
        *self.counts.entry((cards, demand.cpus(), demand.memory.unwrap_or(0))).or_default() += weight;
        self.total += weight;
        self.until_refresh -= weight;
        if self.until_refresh <= 0.0 {
            self.refresh();
        }
    }

    fn refresh(&mut self) {
        if self.total > REMEMBERED {
            self.counts.values_mut().for_each(|count| *count /= 2.0);
            self.counts.retain(|_, count| *count > 0.2);
            self.total = self.counts.values().sum();
        }
        self.until_refresh = self.total / 4.0;
        let mut common: Vec<_> = self.counts.iter().collect();
        common.sort_by(|a, b| b.1.total_cmp(a.1));
        let mut classes: BTreeMap<&Cards, Vec<_>> = BTreeMap::new();
        for ((cards, cpus, memory), count) in common.into_iter().take(CLASSES) {
            classes.entry(cards).or_default().push((*cpus as f64, *memory as f64, count / self.total));
        }
        self.classes = classes.into_iter().map(|(cards, sizes)| Class { cards: cards.clone(), sizes }).collect();
        self.memo = Mutex::default();
    }

    /// The cards of this worker that suit the task best, and how much more it would then strand,
    /// in cards. The task must fit.
    pub fn best_cards(&self, demand: &Demand, worker: &Worker, used: &Used) -> (Vec<usize>, f64) {
        let tightest = fit::tightest_cards(demand, worker, used);
        let Some(first) = tightest.first().filter(|_| demand.gpus == 1 && demand.gpu_memory.is_some()).copied() else {
            let harm = self.harm(demand, worker, used, &tightest);
            return (tightest, harm);
        };
        let mut best = (first, self.harm(demand, worker, used, &[first]));
        let mut tried = vec![used.card(first)];
        for (at, _) in fit::usable_cards(demand, worker, used) {
            if !tried.contains(&used.card(at)) {
                tried.push(used.card(at));
                let harm = self.harm(demand, worker, used, &[at]);
                best = if harm < best.1 - 1e-9 { (at, harm) } else { best };
            }
        }
        (vec![best.0], best.1)
    }

    /// The second of [`Mix::best_cards`], remembered.
    pub fn least_harm(&self, demand: &Demand, worker: &Worker, used: &Used) -> f64 {
        let offer = &worker.record.offer;
        if offer.cards.is_empty() || self.classes.is_empty() {
            return 0.0;
        }
        let model = |model: Option<&String>| {
            model.into_iter().flat_map(|model| model.bytes()).fold(0, |key, byte| scramble(key, byte.into()))
        };
        let cards = (0..offer.cards.len())
            .fold(0u64, |sum, at| sum.wrapping_add(scramble(offer.cards[at].memory, used.card(at))));
        let request = [
            demand.cpus(),
            demand.memory.unwrap_or(0),
            demand.gpus.into(),
            demand.gpu_memory.unwrap_or(0),
            model(demand.gpu_model.as_ref()),
        ];
        let state =
            [worker.models, cards, offer.cpus.saturating_sub(used.cpus), offer.memory.saturating_sub(used.memory)];
        let key = request.into_iter().chain(state).fold(0, scramble);
        let mut memo = self.memo.lock().unwrap_or_else(PoisonError::into_inner);
        if memo.len() >= MEMO_ENTRIES {
            memo.clear();
        }
        *memo.entry(key).or_insert_with(|| self.best_cards(demand, worker, used).1)
    }

    fn harm(&self, demand: &Demand, worker: &Worker, used: &Used, cards: &[usize]) -> f64 {
        let offer = &worker.record.offer;
        let mut free: Vec<u64> =
            offer.cards.iter().enumerate().map(|(at, card)| card.memory.saturating_sub(used.card(at))).collect();
        let (cpus, memory) = (offer.cpus.saturating_sub(used.cpus), offer.memory.saturating_sub(used.memory));
        let before = self.stranded(worker, cpus, memory, &free);
        cards.iter().for_each(|at| free[*at] -= demand.gpu_memory.unwrap_or(free[*at]));
        self.stranded(worker, cpus - demand.cpus(), memory - demand.memory.unwrap_or(0), &free) - before
    }

    fn stranded(&self, worker: &Worker, cpus: u64, memory: u64, free: &[u64]) -> f64 {
        let cards = || worker.record.offer.cards.iter().zip(free).filter(|(_, free)| **free > 0);
        let all: f64 = cards().map(|(card, free)| *free as f64 / card.memory as f64).sum();
        let mut stranded = 0.0;
        for Class { cards: (gpus, part, model), sizes } in &self.classes {
            // Of the cards that could take a part: how many, their free capacity, the parts that
            // they have room for, and the capacity of those parts.
            let (mut count, mut usable, mut parts, mut filled) = (0, 0.0, 0.0, 0.0);
            for (card, free) in cards() {
                let part = part.unwrap_or(card.memory);
                if *free >= part && model.as_ref().is_none_or(|model| fit::is_model(model, &card.model)) {
                    let room = (*free as f64 / part as f64).floor();
                    (count, usable) = (count + 1, usable + *free as f64 / card.memory as f64);
                    (parts, filled) = (parts + room, filled + room * part as f64 / card.memory as f64);
                }
            }
            let by_cards = if count < *gpus { 0.0 } else { (parts / f64::from(*gpus)).floor() };
            for (own_cpus, own_memory, weight) in sizes {
                let copies = by_cards.min(cpus as f64 / own_cpus).min((memory + 1) as f64 / own_memory).floor();
                let taken =
                    if copies < 1.0 { 0.0 } else { (usable + filled * copies * f64::from(*gpus) / parts) / 2.0 };
                stranded += weight * (all - taken);
            }
        }
        stranded
    }
}

/// One round of SplitMix64.
pub(crate) fn scramble(key: u64, value: u64) -> u64 {
    let mut x = (key.rotate_left(23) ^ value).wrapping_add(0x9E37_79B9_7F4A_7C15);
    x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ (x >> 31)
}

/// For keys that are random or already scrambled.
pub(crate) type Unhashed = BuildHasherDefault<Identity>;

#[derive(Default)]
pub(crate) struct Identity(u64);

impl Hasher for Identity {
    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |key, byte| scramble(key, (*byte).into()));
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
