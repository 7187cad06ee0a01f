//! Reservations and timed drains: what may start on a worker, given what is planned for it.
//!
//! Only a time limit says that a task ends in time. A forecast doesn't, since these are promises. A task may still
//! take the usual `grace` to stop, so the room can come free that much late.

pub mod clearing;
pub mod reserving;

use std::borrow::Cow;

use fairq_common::config::Config;
use fairq_common::protocol::Offer;
use fairq_common::time::{DAY_MS, Millis};
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::{Shape, Start, Stay};
use fairq_state::fleet::{Used, Worker};
use fairq_state::reservations::{Part, Reservation};

/// Cores in thousandths, and bytes of memory.
type Amounts = [u64; 2];

/// The reservation that a task runs in. One whose reservation is gone is like any other.
pub fn own<'a>(state: &'a ClusterState, stay: &Stay) -> Option<&'a Reservation> {
    let (name, user) = stay.reservation.as_ref()?;
    let is_live = |it: &&Reservation| start_of(state, stay).is_none_or(|start| start < it.until);
    state.reservations.get(name).filter(|it| state.config.lists_user(&it.users, user)).filter(is_live)
}

/// The reservation that an allocation runs in.
pub fn of_allocation<'a>(state: &'a ClusterState, allocation: &Allocation) -> Option<&'a Reservation> {
    own(state, &Stay::of(state.job_of(allocation).filter(|job| job.spec.reservation.is_some())?))
}

/// Whether the task belongs to a reservation that has not begun, or has no part in this worker.
pub(crate) fn is_outside_its_own(state: &ClusterState, stay: &Stay, worker: &Worker) -> bool {
    own(state, stay).is_some_and(|own| {
        !own.parts.contains_key(&worker.record.name) || start_of(state, stay).is_some_and(|start| start < own.from)
    })
}

/// Whether the task could still run when the worker's timed drain begins. A reservation that ends before that
/// vouches for its tasks, or they might have nowhere to go.
pub fn outlasts_drain(state: &ClusterState, stay: &Stay, worker: &Worker) -> bool {
    worker
        .drains_at()
        .zip(start_of(state, stay))
        .is_some_and(|(at, start)| latest_end(stay, start) > at && own(state, stay).is_none_or(|own| own.until > at))
}

/// The reservations on a worker whose room the task may not take.
pub fn in_the_way<'a>(
    state: &'a ClusterState,
    shape: &'a Shape,
    worker: &'a Worker,
) -> impl Iterator<Item = (&'a Reservation, &'a Part)> + Clone {
    let (stay, own) = (&shape.stay, own(state, &shape.stay));
    state.reservations.on(&worker.record.name).filter(move |(other, _)| {
        let Some(start) = start_of(state, stay).filter(|start| *start < other.until) else { return false };
        let is_worth_starting = || {
            let least_ms = state.config.queues.get(&*shape.queue).map_or(0, |queue| queue.min_run_time_ms());
            start + least_ms + stay.extra_grace_ms < other.from
        };
        own.is_none_or(|own| own.name != other.name)
            && latest_end(stay, start) > other.from
            && !(may_give_way(state, &shape.queue, stay, other.from) && is_worth_starting())
    })
}

/// `used`, with all that reservations keep from the task counted as taken.
pub(crate) fn room_for<'a>(state: &ClusterState, shape: &Shape, worker: &Worker, used: &'a Used) -> Cow<'a, Used> {
    if state.reservations.is_empty() {
        return Cow::Borrowed(used);
    }
    let (offer, others) = (&worker.record.offer, in_the_way(state, shape, worker));
    let own = own(state, &shape.stay).and_then(|own| own.parts.get(&worker.record.name));
    if own.is_none() && others.clone().next().is_none() {
        return Cow::Borrowed(used);
    }
    let (mut room, mut kept_cards) = (used.clone(), 0);
    room.barred.resize(offer.cards.len(), 0);
    for (barred, card) in room.barred.iter_mut().zip(&offer.cards) {
        let is_kept = others.clone().any(|(_, part)| part.has(&card.uuid));
        kept_cards += usize::from(is_kept);
        if is_kept || own.is_some_and(|own| !own.has(&card.uuid)) {
            *barred = card.memory;
        }
    }
    let is_whole = others.clone().any(|(_, part)| *part == Part::Whole);
    let kept = if is_whole { [offer.cpus, offer.memory] } else { share_of(offer, kept_cards) };
    // What the tasks of those reservations hold is in `used` already.
    let is_inside = |held: &&Allocation| {
        of_allocation(state, held).is_some_and(|its| others.clone().any(|(other, _)| other.name == its.name))
    };
    let inside = amounts_of(state.held_on(worker).filter(|_| shape.stay.start == Start::Now).filter(is_inside));
    for ((amount, kept), inside) in [&mut room.cpus, &mut room.memory].into_iter().zip(kept).zip(inside) {
        *amount = inside.max(*amount) + kept.saturating_sub(inside);
    }
    Cow::Owned(room)
}

/// Whether anything is planned, so that what fits depends on the time.
pub fn has_entries(state: &ClusterState) -> bool {
    !state.reservations.is_empty() || state.fleet.iter().any(|(_, worker)| worker.drains_at().is_some())
}

/// The next time after now at which a reservation, a drain or the period of a budget begins or ends.
pub fn next_change(state: &ClusterState) -> Option<Millis> {
    let reservations = state.reservations.iter().flat_map(|it| [it.from, it.until]);
    let drains = state.fleet.iter().filter_map(|(_, worker)| worker.drains_at());
    let midnight = state.config.has_budgets().then_some((state.now / DAY_MS + 1) * DAY_MS);
    reservations.chain(drains).chain(midnight).filter(|at| *at > state.now).min()
}

/// Whether a task may be stopped for a reservation that begins at `from`: some queue may preempt it, or it runs in a
/// reservation that has ended by then.
fn may_give_way(state: &ClusterState, queue: &str, stay: &Stay, from: Millis) -> bool {
    stay.may_rerun
        && match own(state, stay) {
            Some(own) => own.until <= from,
            None => stay.reservation.is_some() || is_preemptible(&state.config, queue),
        }
}

fn is_preemptible(config: &Config, queue: &str) -> bool {
    config.queues.values().any(|other| other.preempts.contains(queue))
}

fn start_of(state: &ClusterState, stay: &Stay) -> Option<Millis> {
    match stay.start {
        Start::Now => Some(state.now),
        Start::At(at) => Some(at),
        Start::Whenever => None,
    }
}

fn latest_end(stay: &Stay, start: Millis) -> Millis {
    stay.time_limit_ms.map_or(Millis::MAX, |limit| start + limit + stay.extra_grace_ms)
}

/// The cores and the memory that go with this many of a worker's cards, since cards are of no use without.
fn share_of(offer: &Offer, cards: usize) -> Amounts {
    [offer.cpus, offer.memory].map(|all| all * cards as u64 / offer.cards.len().max(1) as u64)
}

fn amounts_of<'a>(allocations: impl Iterator<Item = &'a Allocation>) -> Amounts {
    allocations
        .fold([0; 2], |[cpus, memory], held| [cpus + held.booking.cpus, memory + held.booking.memory.unwrap_or(0)])
}
