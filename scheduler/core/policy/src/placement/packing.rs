//! Places a task where it strands the least GPU capacity.
//!
//! Free capacity is *stranded* for a request that can't use it: a sliver of a card, or a card whose
//! worker has no cores or memory left to feed it. A worker's stranded capacity is the mean over the
//! requests that have lately arrived, of two measures: what the next such request could not use,
//! and what would be left after filling the worker with such requests. The first is from Weng et
//! al., "Beware of Fragmentation" (USENIX ATC 2023). A request for one model of card weighs as much
//! more as that model is rare, or other work would fill its few cards first.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use fairq_common::spec::Demand;
use fairq_state::fleet::{Fleet, Used, Worker};
use fairq_state::hashing::scramble;
use fairq_state::learned::{Class, Mix};

use super::{filters, nvlink};

/// Tells how many cards there are for each one of a model, or 1 for a model that no worker has.
pub fn rarity(fleet: &Fleet) -> impl Fn(&str) -> f64 {
    let census = LazyCell::new(|| {
        let mut census: BTreeMap<&str, u64> = BTreeMap::new();
        for card in fleet.iter().flat_map(|(_, worker)| &worker.record.offer.cards) {
            *census.entry(&card.model).or_default() += 1;
        }
        census
    });
    move |wanted| {
        let own: u64 =
            census.iter().filter(|(model, _)| filters::is_model(wanted, model)).map(|(_, count)| count).sum();
        if own == 0 { 1.0 } else { census.values().sum::<u64>() as f64 / own as f64 }
    }
}

/// The cards of this worker that suit the task best, and how much more it would then strand, in cards.
/// The task must fit.
pub(super) fn best_cards(mix: &Mix, demand: &Demand, worker: &Worker, used: &Used) -> (Vec<usize>, f64) {
    let tightest = tightest_cards(demand, worker, used);
    let harm_of = |cards: &[usize]| harm(mix, demand, worker, used, cards);
    let Some(first) = tightest.first().filter(|_| demand.gpus == 1 && demand.gpu_memory.is_some()).copied() else {
        let harm = harm_of(&tightest);
        return (tightest, harm);
    };
    let mut best = (first, harm_of(&[first]));
    let mut tried = vec![used.card(first)];
    for (at, _) in filters::usable_cards(demand, worker, used) {
        if !tried.contains(&used.card(at)) {
            tried.push(used.card(at));
            let harm = harm_of(&[at]);
            best = if harm < best.1 - 1e-9 { (at, harm) } else { best };
        }
    }
    (vec![best.0], best.1)
}

/// The harm of the [`best_cards`]. It is remembered, since many workers are in the same state and most stay
/// in theirs from one placement to the next.
pub(super) fn least_harm(mix: &Mix, demand: &Demand, worker: &Worker, used: &Used) -> f64 {
    let offer = &worker.record.offer;
    if offer.cards.is_empty() || mix.classes().is_empty() {
        return 0.0;
    }
    let model = demand.gpu_model.iter().flat_map(|model| model.bytes()).fold(0, |key, byte| scramble(key, byte.into()));
    let cards =
        (0..offer.cards.len()).fold(0u64, |sum, at| sum.wrapping_add(scramble(offer.cards[at].memory, used.card(at))));
    let request =
        [demand.cpus(), demand.memory.unwrap_or(0), demand.gpus.into(), demand.gpu_memory.unwrap_or(0), model];
    let state = [worker.models, cards, offer.cpus.saturating_sub(used.cpus), offer.memory.saturating_sub(used.memory)];
    mix.remembered(request.into_iter().chain(state).fold(0, scramble), || best_cards(mix, demand, worker, used).1)
}

/// The fullest cards that have room, which keeps whole ones free, unless others are better linked.
pub(super) fn tightest_cards(demand: &Demand, worker: &Worker, used: &Used) -> Vec<usize> {
    let mut usable: Vec<(usize, u64)> = filters::usable_cards(demand, worker, used).collect();
    usable.sort_by_key(|(at, free)| (*free, *at));
    let usable = usable.into_iter().map(|(at, _)| at).collect();
    let mut cards = nvlink::best_linked(&worker.record.offer.cards, usable, demand.gpus as usize);
    cards.sort_unstable();
    cards
}

fn harm(mix: &Mix, demand: &Demand, worker: &Worker, used: &Used, cards: &[usize]) -> f64 {
    let offer = &worker.record.offer;
    let mut free: Vec<u64> =
        offer.cards.iter().enumerate().map(|(at, card)| card.memory.saturating_sub(used.card(at))).collect();
    let (cpus, memory) = (offer.cpus.saturating_sub(used.cpus), offer.memory.saturating_sub(used.memory));
    let before = stranded(mix, worker, cpus, memory, &free);
    cards.iter().for_each(|at| free[*at] -= offer.cards[*at].taken_by(demand.gpu_memory));
    stranded(mix, worker, cpus - demand.cpus(), memory - demand.memory.unwrap_or(0), &free) - before
}

fn stranded(mix: &Mix, worker: &Worker, cpus: u64, memory: u64, free: &[u64]) -> f64 {
    let cards = || worker.record.offer.cards.iter().zip(free).filter(|(_, free)| **free > 0);
    let all: f64 = cards().map(|(card, free)| *free as f64 / card.memory as f64).sum();
    let mut stranded = 0.0;
    for Class { cards: (gpus, part, model), sizes } in mix.classes() {
        // Of the cards that could take a part: how many, their free capacity, the parts that
        // they have room for, and the capacity of those parts.
        let (mut count, mut usable, mut parts, mut filled) = (0, 0.0, 0.0, 0.0);
        for (card, free) in cards() {
            let part = part.unwrap_or(card.memory);
            if *free >= part && model.as_ref().is_none_or(|model| filters::is_model(model, &card.model)) {
                let room = (*free as f64 / part as f64).floor();
                (count, usable) = (count + 1, usable + *free as f64 / card.memory as f64);
                (parts, filled) = (parts + room, filled + room * part as f64 / card.memory as f64);
            }
        }
        let by_cards = if count < *gpus { 0.0 } else { (parts / f64::from(*gpus)).floor() };
        for (own_cpus, own_memory, weight) in sizes {
            let copies = by_cards.min(cpus as f64 / own_cpus).min((memory + 1) as f64 / own_memory).floor();
            let taken = if copies < 1.0 { 0.0 } else { (usable + filled * copies * f64::from(*gpus) / parts) / 2.0 };
            stranded += weight * (all - taken);
        }
    }
    stranded
}
