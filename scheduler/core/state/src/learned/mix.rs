//! The kinds of GPU request that have lately arrived, by which placement judges what it strands.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, PoisonError};

use fairq_common::spec::Demand;

use crate::hashing::Unhashed;

/// The commonest kinds of request that are weighed.
const CLASSES: usize = 96;
/// When the counts add up to this they are halved, so the mix follows the workload.
const REMEMBERED: f64 = 20_000.0;
/// One large array must not drown out everything else.
const MOST_FROM_ONE_JOB: u64 = 100;
const MEMO_ENTRIES: usize = 400_000;

/// The number of cards, the memory of each, and their model.
type Cards = (u32, Option<u64>, Option<String>);

#[derive(Default)]
pub struct Mix {
    /// How often each request has come, by its cards, cores and memory.
    counts: BTreeMap<(Cards, u64, u64), f64>,
    total: f64,
    /// `classes` is made anew when this much more has arrived, since that empties the memo.
    until_refresh: f64,
    classes: Vec<Class>,
    memo: Mutex<HashMap<u64, f64, Unhashed>>,
}

/// The requests that ask for the same cards.
pub struct Class {
    pub cards: Cards,
    /// The cores, memory and weight of each.
    pub sizes: Vec<(f64, f64, f64)>,
}

impl Mix {
    pub fn classes(&self) -> &[Class] {
        &self.classes
    }

    /// Remembers a figure that follows from `key` and the classes, for as long as those stay the same.
    pub fn remembered(&self, key: u64, work_out: impl FnOnce() -> f64) -> f64 {
        let mut memo = self.memo.lock().unwrap_or_else(PoisonError::into_inner);
        if memo.len() >= MEMO_ENTRIES {
            memo.clear();
        }
        *memo.entry(key).or_insert_with(work_out)
    }

    /// `rarity` tells how many cards there are for each one of a model.
    pub fn learn(&mut self, demand: &Demand, tasks: u64, rarity: impl Fn(&str) -> f64) {
        if demand.gpus == 0 {
            return;
        }
        let weight = tasks.min(MOST_FROM_ONE_JOB) as f64;
        let cards = (demand.gpus, demand.gpu_memory, demand.gpu_model.clone());
        *self.counts.entry((cards, demand.cpus(), demand.memory.unwrap_or(0))).or_default() += weight;
        self.total += weight;
        self.until_refresh -= weight;
        if self.until_refresh <= 0.0 {
            self.refresh(rarity);
        }
    }

    fn refresh(&mut self, rarity: impl Fn(&str) -> f64) {
        if self.total > REMEMBERED {
            self.counts.values_mut().for_each(|count| *count /= 2.0);
            self.counts.retain(|_, count| *count > 0.2);
            self.total = self.counts.values().sum();
        }
        self.until_refresh = self.total / 4.0;
        // Requests that crowd onto a rare model need each of its cards that much more.
        let mut rarities: HashMap<&str, f64> = HashMap::new();
        let mut common = Vec::new();
        for (request @ ((.., model), ..), count) in &self.counts {
            let rarity = model.as_ref().map_or(1.0, |model| *rarities.entry(model).or_insert_with(|| rarity(model)));
            common.push((request, count * rarity / self.total));
        }
        common.sort_by(|a, b| b.1.total_cmp(&a.1));
        let mut classes: BTreeMap<&Cards, Vec<_>> = BTreeMap::new();
        for ((cards, cpus, memory), weight) in common.into_iter().take(CLASSES) {
            classes.entry(cards).or_default().push((*cpus as f64, *memory as f64, weight));
        }
        self.classes = classes.into_iter().map(|(cards, sizes)| Class { cards: cards.clone(), sizes }).collect();
        self.memo = Mutex::default();
    }
}
