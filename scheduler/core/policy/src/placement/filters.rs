//! Whether a task fits a worker. A new rule of placement is one more entry in [`TRAITS`], [`ROOM`] or
//! [`PLANS`].

use std::borrow::Cow;

use fairq_common::config::Config;
use fairq_common::protocol::Card;
use fairq_common::spec::Demand;
use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::fleet::{Used, Worker};

use crate::calendar;

/// Why a worker can't take a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    Host,
    QueueHost,
    Labels,
    /// It lacks the label of a gang's `same`.
    Same,
    Function,
    Containers,
    Capabilities,
    Cards,
    Cores,
    Memory,
    /// The place of the resource in the demand.
    Resource(usize),
    /// The task has a reservation, which keeps nothing here now.
    OwnReservation,
    Drain,
    /// The room that it needs is kept by another reservation, or lies outside its own.
    Reserved,
}

type TraitFilter = fn(&Config, &Shape, &Worker) -> Option<Misfit>;
type RoomFilter = fn(&Config, &Demand, &Worker, &Used) -> Option<Misfit>;
type PlanFilter = fn(&ClusterState, &Shape, &Worker, &Used) -> Option<Misfit>;

/// The filters that don't depend on bookings.
const TRAITS: [TraitFilter; 7] = [hosts, queue_hosts, labels, same, function, containers, capabilities];
/// The filters on amounts.
const ROOM: [RoomFilter; 4] = [cards, cores, memory, resources];
/// The filters on what is planned for the worker.
const PLANS: [PlanFilter; 3] = [own_reservation, drain, reservations];

/// `used` need not be what is booked now.
pub fn fits(state: &ClusterState, shape: &Shape, worker: &Worker, used: &Used) -> bool {
    let config = &state.config;
    // Cores are the quickest to rule a worker out.
    cores(config, &shape.demand, worker, used).is_none()
        && lack_of_room(config, &shape.demand, worker, used).is_none()
        && wrong_trait(config, shape, worker).is_none()
        && clash_with_plans(state, shape, worker, used).is_none()
}

/// Whether the worker could hold one of the shape's tasks if it were idle.
pub fn could_hold(state: &ClusterState, shape: &Shape, worker: &Worker) -> bool {
    shape.parts().any(|part| fits(state, part, worker, &worker.vacant))
}

/// Whether the worker has room for one of the shape's tasks now.
pub(crate) fn has_room(state: &ClusterState, shape: &Shape, worker: &Worker) -> bool {
    shape.parts().any(|part| fits(state, part, worker, &worker.used))
}

pub(super) fn wrong_trait(config: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    TRAITS.into_iter().find_map(|filter| filter(config, shape, worker))
}

pub(super) fn lack_of_room(config: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Option<Misfit> {
    ROOM.into_iter().find_map(|filter| filter(config, demand, worker, used))
}

pub(super) fn clash_with_plans(state: &ClusterState, shape: &Shape, worker: &Worker, used: &Used) -> Option<Misfit> {
    PLANS.into_iter().find_map(|filter| filter(state, shape, worker, used))
}

/// All that would rule the worker out even if it were idle.
pub(super) fn lasting_misfits(state: &ClusterState, shape: &Shape, worker: &Worker) -> Vec<Misfit> {
    let config = &state.config;
    let (traits, nothing) = (TRAITS.into_iter().filter_map(|filter| filter(config, shape, worker)), Used::default());
    traits.chain(ROOM.into_iter().filter_map(|filter| filter(config, &shape.demand, worker, &nothing))).collect()
}

fn hosts(config: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (!config.allows_host(&shape.demand.hosts, &worker.record.name)).then_some(Misfit::Host)
}

fn queue_hosts(config: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (!config.allows_host(&config.queues.get(&*shape.queue)?.hosts.0, &worker.record.name)).then_some(Misfit::QueueHost)
}

fn labels(_: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    shape
        .demand
        .labels
        .iter()
        .any(|(key, value)| worker.record.offer.labels.get(key) != Some(value))
        .then_some(Misfit::Labels)
}

fn same(_: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (!worker.record.offer.labels.contains_key(shape.same.as_ref()?)).then_some(Misfit::Same)
}

fn function(_: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (!worker.record.offer.functions.contains(shape.function.as_ref()?)).then_some(Misfit::Function)
}

fn containers(_: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (shape.needs_containers && worker.record.offer.engine.is_none()).then_some(Misfit::Containers)
}

fn capabilities(_: &Config, shape: &Shape, worker: &Worker) -> Option<Misfit> {
    (!shape.needs.is_subset(&worker.record.offer.capabilities)).then_some(Misfit::Capabilities)
}

fn cards(_: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Option<Misfit> {
    let last = (demand.gpus as usize).checked_sub(1)?;
    usable_cards(demand, worker, used).nth(last).is_none().then_some(Misfit::Cards)
}

fn cores(_: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Option<Misfit> {
    (used.cpus + demand.cpus() > worker.record.offer.cpus).then_some(Misfit::Cores)
}

fn memory(_: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Option<Misfit> {
    (used.memory + demand.memory? > worker.record.offer.memory).then_some(Misfit::Memory)
}

fn resources(config: &Config, demand: &Demand, worker: &Worker, used: &Used) -> Option<Misfit> {
    let lacks = |(name, amount): (&String, &u64)| {
        let used = used.resources.get(name).copied().unwrap_or(0);
        !config.resources.contains_key(name) && worker.total_of(name).is_none_or(|total| used + amount > total)
    };
    demand.resources.iter().position(lacks).map(Misfit::Resource)
}

fn own_reservation(state: &ClusterState, shape: &Shape, worker: &Worker, _: &Used) -> Option<Misfit> {
    calendar::is_outside_its_own(state, &shape.stay, worker).then_some(Misfit::OwnReservation)
}

fn drain(state: &ClusterState, shape: &Shape, worker: &Worker, _: &Used) -> Option<Misfit> {
    calendar::outlasts_drain(state, &shape.stay, worker).then_some(Misfit::Drain)
}

fn reservations(state: &ClusterState, shape: &Shape, worker: &Worker, used: &Used) -> Option<Misfit> {
    let Cow::Owned(room) = calendar::room_for(state, shape, worker, used) else { return None };
    lack_of_room(&state.config, &shape.demand, worker, &room).map(|_| Misfit::Reserved)
}

/// The cards that could each take the task's part, with their places and their free memory.
pub fn usable_cards<'a>(
    demand: &'a Demand,
    worker: &'a Worker,
    used: &'a Used,
) -> impl Iterator<Item = (usize, u64)> + 'a {
    let usable = |(at, card): (usize, &Card)| {
        let free = card.memory.saturating_sub(used.card(at));
        // CUDA gives a process at most one MIG instance.
        let has_room = free >= card.taken_by(demand.gpu_memory) && (demand.gpus == 1 || card.instance.is_none());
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
