//! Takes out a worker or a card on which everything fails at once, before it burns through the queue.
//!
//! A broken job fails at once too, and must not take workers away from everyone. So unless the worker
//! itself owns up to the fault, it takes a witness: another worker, or another card of this one, on which
//! the same kind of task does well. What is taken out is tried again after a rest, which doubles.

use fairq_common::protocol::{Card, End};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{Reason, text};
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, Ending};
use fairq_state::fleet::{CardHealth, QUICK_MS, Rest, Worker, WorkerId};

/// After this many quick failures in a row it pauses, while the others show what they can do.
pub const SUSPICIOUS: u32 = 5;
const FAILING: u32 = 8;
const FAULTS: u32 = 3;
pub const FIRST_REST_MS: u64 = 30_000;
const LONGEST_REST_MS: u64 = 15 * 60_000;
/// A card is a witness again this long after a quick failure.
const LATELY_MS: u64 = 60_000;

/// What a failure says about one card of its allocation.
pub struct CardFinding {
    /// The card's place in the offer.
    pub at: usize,
    /// Another card speaks against it, so the failure is no sign that the whole worker is broken.
    pub is_accused: bool,
    pub rest: Option<Rest>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Witness {
    None,
    /// It runs the same kind of task, which may yet fail quickly.
    Young,
    Sure,
}

/// Judges an allocation's cards, once their streaks include `endings`.
pub fn judge_cards(
    state: &ClusterState,
    id: WorkerId,
    allocation: &Allocation,
    endings: &[Ending],
) -> Vec<CardFinding> {
    let last = endings.iter().rfind(|ending| ending.stop.is_none()).map(|ending| &ending.outcome.end);
    let (Some(End::Failed(last)), worker) = (last, &state.fleet[id]) else { return Vec::new() };
    let judge = |(at, _): (usize, &Card)| {
        let health = &worker.card_health[at];
        let witness = if health.streak == 0 { Witness::None } else { witness(state, worker, allocation, health) };
        let rest = match witness {
            _ if health.is_out() => None,
            Witness::Sure if health.streak >= FAILING => {
                let (tasks, code) = (text::count(health.streak.into(), "task"), text::excerpt(&last.code));
                let message = format!(
                    "{tasks} in a row failed at once on it ({code}), while their like did well on another card"
                );
                Some(Rest {
                    until: state.now + rest_ms(health.rests),
                    reason: Some(Reason::new(Code::GpuFailing, message)),
                })
            }
            Witness::Young if health.streak >= SUSPICIOUS && !health.has_paused => {
                Some(Rest { until: state.now + QUICK_MS, reason: None })
            }
            _ => None,
        };
        CardFinding { at, is_accused: witness != Witness::None, rest }
    };
    worker
        .record
        .offer
        .cards
        .iter()
        .enumerate()
        .filter(|(_, card)| allocation.has_card(&card.uuid))
        .map(judge)
        .collect()
}

/// Judges a worker whose streak has just grown by a failure for the reason `last`.
pub fn judge_worker(state: &ClusterState, id: WorkerId, allocation: &Allocation, last: &Reason) -> Option<Rest> {
    let health = &state.fleet[id].health;
    if health.is_paused() || (health.unusual_streak() < SUSPICIOUS && health.faults < FAULTS) {
        return None;
    }
    let tasks = text::count(health.streak.into(), "task");
    let take_out = |cause: String| {
        let reason = Reason::new(Code::Failing, format!("{cause}. It is tried again later, or on `fairq resume`"));
        Some(Rest { until: state.now + rest_ms(health.rests), reason: Some(reason) })
    };
    // A worker's reason is public, so it names the failure only by its code.
    let code = text::excerpt(&last.code);
    match health.paused_at {
        _ if health.faults >= FAULTS => take_out(format!("{tasks} in a row could not be run here ({code})")),
        None if runs_elsewhere(state, id, allocation, state.now + QUICK_MS) => {
            Some(Rest { until: state.now + QUICK_MS, reason: None })
        }
        Some(since) if health.unusual_streak() >= FAILING && does_well_elsewhere(state, id, allocation, since) => {
            take_out(format!("{tasks} in a row failed at once here ({code}), while their like did well elsewhere"))
        }
        _ => None,
    }
}

fn rest_ms(earlier_rests: u32) -> u64 {
    (FIRST_REST_MS << earlier_rests.min(10)).min(LONGEST_REST_MS)
}

fn witness(state: &ClusterState, worker: &Worker, like: &Allocation, suspect: &CardHealth) -> Witness {
    let witness = |(card, health): (&Card, &CardHealth)| {
        if health.failed_at.is_some_and(|at| state.now < at + LATELY_MS) {
            return Witness::None;
        }
        let others =
            worker.allocations.iter().filter(|token| **token != like.token).map(|token| &state.allocations[*token]);
        let alike = others.filter(|held| held.kind == like.kind && held.has_card(&card.uuid));
        match alike.map(|held| held.assigned_at).min() {
            _ if health.success.is_some_and(|(kind, at)| kind == like.kind && at >= suspect.streak_began_at) => {
                Witness::Sure
            }
            Some(since) if since + QUICK_MS <= state.now => Witness::Sure,
            Some(_) => Witness::Young,
            None => Witness::None,
        }
    };
    worker.record.offer.cards.iter().zip(&worker.card_health).map(witness).max().unwrap_or(Witness::None)
}

/// Whether a worker that has not been failing holds this kind of task, and will have held it for longer
/// than a quick failure takes by `at`.
fn runs_elsewhere(state: &ClusterState, id: WorkerId, like: &Allocation, at: Millis) -> bool {
    let others = state.fleet.iter().filter(|(other, worker)| *other != id && worker.health.streak == 0);
    let mut held = others.flat_map(|(_, worker)| &worker.allocations).map(|token| &state.allocations[*token]);
    held.any(|allocation| allocation.kind == like.kind && allocation.assigned_at + QUICK_MS <= at)
}

fn does_well_elsewhere(state: &ClusterState, id: WorkerId, like: &Allocation, since: Millis) -> bool {
    let is_sound = |name: &str| {
        state.fleet.id(name).is_some_and(|other| other != id && state.fleet[other].health.failed_at < since)
    };
    let success = state.accounts.find(&like.user).and_then(|account| account.paces.last_success(like.kind));
    success.is_some_and(|(worker, at)| at > since && is_sound(worker)) || runs_elsewhere(state, id, like, state.now)
}
