//! Which of the workers that fit a task gets it. A new preference is one more entry in [`SCORES`].

use fairq_common::spec::Demand;
use fairq_state::fleet::{Used, Worker};
use fairq_state::learned::Mix;

use super::{nvlink, packing};

/// A task on a worker that it fits.
pub(super) struct Choice<'a> {
    pub mix: &'a Mix,
    pub demand: &'a Demand,
    pub worker: &'a Worker,
    pub used: &'a Used,
}

/// The lowest score wins, and each only breaks the ties of those before it.
const SCORES: [fn(&Choice<'_>) -> i64; 4] = [missing_links, stranded_cards, free_card_memory, cores];

pub(super) fn of(choice: &Choice<'_>) -> [i64; SCORES.len()] {
    SCORES.map(|score| score(choice))
}

fn missing_links(Choice { demand, worker, used, .. }: &Choice<'_>) -> i64 {
    let cards = &worker.record.offer.cards;
    match demand.gpus > 1 && nvlink::has_links(cards) {
        true => -(nvlink::links(cards, &packing::tightest_cards(demand, worker, used)) as i64),
        false => 0,
    }
}

fn stranded_cards(Choice { mix, demand, worker, used }: &Choice<'_>) -> i64 {
    (packing::least_harm(mix, demand, worker, used) * 1e6).round() as i64
}

fn free_card_memory(Choice { worker, used, .. }: &Choice<'_>) -> i64 {
    worker
        .record
        .offer
        .cards
        .iter()
        .enumerate()
        .map(|(at, card)| card.memory.saturating_sub(used.card(at)) as i64)
        .sum()
}

/// Work with cards takes the fuller worker, and work without them the idler one.
fn cores(Choice { demand, worker, used, .. }: &Choice<'_>) -> i64 {
    let total = worker.record.offer.cpus;
    (if demand.gpus > 0 { total - used.cpus } else { used.cpus * 1000 / total }) as i64
}
