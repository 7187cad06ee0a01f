//! Whether a task fits a worker, and on which of its cards.

use std::collections::BTreeMap;

use fairq_common::config::Config;
use fairq_common::protocol::{Booking, Card};
use fairq_common::spec::Demand;

use super::backlog::Shape;
use super::nvlink;
use crate::workers::{Used, Worker};

/// Why a worker can't take a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Misfit {
    Host,
    QueueHost,
    Labels,
    Function,
    Containers,
    Cards,
    Cores,
    Memory,
    /// The place of the resource in the demand.
    Resource(usize),
}

/// Checks what doesn't depend on bookings.
pub(crate) fn check_traits(config: &Config, shape: &Shape, worker: &Worker) -> Result<(), Misfit> {
    let (name, offer) = (&worker.record.name, &worker.record.offer);
    if !config.allows_host(&shape.demand.hosts, name) {
        Err(Misfit::Host)
    } else if config.queues.get(&shape.queue).is_some_and(|queue| !config.allows_host(&queue.hosts.0, name)) {
        Err(Misfit::QueueHost)
    } else if shape.demand.labels.iter().any(|(key, value)| offer.labels.get(key) != Some(value)) {
        Err(Misfit::Labels)
    } else if shape.function.as_ref().is_some_and(|function| !offer.functions.contains(function)) {
        Err(Misfit::Function)
    } else if shape.needs_containers && offer.engine.is_none() {
        Err(Misfit::Containers)
    } else {
        Ok(())
    }
}

/// Checks the amounts against `used`, which need not be what is booked now.
pub(crate) fn check_room(config: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Result<(), Misfit> {
    let offer = &worker.record.offer;
    let lacks = |(name, amount): (&String, &u64)| {
        let used = used.resources.get(name).copied().unwrap_or(0);
        !config.resources.contains_key(name) && worker.total_of(name).is_none_or(|total| used + amount > total)
    };
    if demand.gpus > 0 && usable_cards(demand, worker, used).nth(demand.gpus as usize - 1).is_none() {
        Err(Misfit::Cards)
    } else if used.cpus + demand.cpus() > offer.cpus {
        Err(Misfit::Cores)
    } else if demand.memory.is_some_and(|memory| used.memory + memory > offer.memory) {
        Err(Misfit::Memory)
    } else {
        demand.resources.iter().position(lacks).map_or(Ok(()), |at| Err(Misfit::Resource(at)))
    }
}

pub(crate) fn fits(config: &Config, shape: &Shape, worker: &Worker, used: &Used) -> bool {
    // Cores are the quickest to rule a worker out.
    used.cpus + shape.demand.cpus() <= worker.record.offer.cpus
        && check_room(config, &shape.demand, worker, used).is_ok()
        && check_traits(config, shape, worker).is_ok()
}

/// The cards that could each take the task's part, with their places and their free memory.
pub(crate) fn usable_cards<'a>(
    demand: &'a Demand,
    worker: &'a Worker,
    used: &'a Used,
) -> impl Iterator<Item = (usize, u64)> + 'a {
    let usable = |(at, card): (usize, &Card)| {
        let free = card.memory.saturating_sub(used.card(at));
        // CUDA gives a process at most one MIG instance.
        let has_room =
            free >= demand.gpu_memory.unwrap_or(card.memory) && (demand.gpus == 1 || card.instance.is_none());
        (has_room && demand.gpu_model.as_ref().is_none_or(|model| is_model(model, &card.model))).then_some((at, free))
    };
    worker.record.offer.cards.iter().enumerate().filter_map(usable)
}

/// Every word of `wanted` is a word of `model`, so `A100` matches `NVIDIA A100-SXM4-80GB` and
/// `A10` doesn't. `|` separates alternatives.
pub(crate) fn is_model(wanted: &str, model: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> {
        text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty())
    }
    let has = |word: &str| words(model).any(|own| own.eq_ignore_ascii_case(word));
    wanted.split('|').any(|choice| words(choice).next().is_some() && words(choice).all(has))
}

/// The booking of a task on the cards at these places.
pub(crate) fn booking(config: &Config, demand: &Demand, worker: &Worker, cards: &[usize]) -> Booking {
    let card = |at: &usize| {
        let card = &worker.record.offer.cards[*at];
        (card.uuid.clone(), demand.gpu_memory.unwrap_or(card.memory))
    };
    let own = demand.resources.iter().filter(|(name, _)| !config.resources.contains_key(*name));
    Booking {
        cpus: demand.cpus(),
        memory: demand.memory,
        cards: cards.iter().map(card).collect(),
        resources: own.map(|(name, amount)| (name.clone(), *amount)).collect(),
    }
}

/// The part of a demand that the whole cluster shares.
pub(crate) fn shared(config: &Config, demand: &Demand) -> BTreeMap<String, u64> {
    let shared = demand.resources.iter().filter(|(name, _)| config.resources.contains_key(*name));
    shared.map(|(name, amount)| (name.clone(), *amount)).collect()
}

/// The fullest cards that have room, which keeps whole ones free, unless others are better linked.
pub(crate) fn tightest_cards(demand: &Demand, worker: &Worker, used: &Used) -> Vec<usize> {
    let mut usable: Vec<(usize, u64)> = usable_cards(demand, worker, used).collect();
    usable.sort_by_key(|(at, free)| (*free, *at));
    let usable = usable.into_iter().map(|(at, _)| at).collect();
    let mut cards = nvlink::best_linked(&worker.record.offer.cards, usable, demand.gpus as usize);
    cards.sort_unstable();
    cards
}

#[cfg(test)]
mod tests {
    use super::is_model;

    #[test]
    fn models_match_by_whole_words() {
        let model = "NVIDIA A100-SXM4-80GB";
        assert!(is_model("a100", model) && is_model("A100 80GB", model) && is_model("H100|A100", model));
        assert!(!is_model("A10", model) && !is_model("A100 40GB", model) && !is_model("-", model));
    }
}
