//! The running work that stands in the way of a reservation or a timed drain.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::spec::DEFAULT_GRACE_MS;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason, Refusal, Timestamp};
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, Stop};
use fairq_state::backlog::Stay;
use fairq_state::fleet::Worker;
use fairq_state::jobs::Job;
use fairq_state::reservations::{Part, Reservation};

use super::{Amounts, amounts_of, latest_end, may_give_way, own, share_of};

/// An allocation that may still run at some time.
pub(super) struct Stayer<'a> {
    pub allocation: &'a Allocation,
    pub job: &'a Job,
    stay: Stay,
}

/// A job's time limit, as an `update` would have it.
pub(super) type NewLimit = Option<(JobId, Option<u64>)>;

/// What must be stopped now for reservations, and when that must next be asked.
pub fn due(state: &ClusterState) -> (Vec<(Token, Stop)>, Option<Millis>) {
    let (mut stops, mut again_at) = (Vec::new(), None::<Millis>);
    for reservation in state.reservations.iter() {
        let reason = Reason::new(Code::Preempted, format!("preempted for the reservation {}", reservation.name));
        for worker in reservation.parts.keys().filter_map(|name| state.fleet.find(name)) {
            for victim in victims(state, reservation, worker) {
                match reservation.from.saturating_sub(victim.stay.extra_grace_ms) {
                    at if at > state.now => again_at = again_at.into_iter().chain([at]).min(),
                    _ => {
                        // A gang is stopped as one.
                        let gang = victim.job.allocations.iter().filter(|_| victim.job.spec.is_gang());
                        let tokens = gang.copied().chain([victim.allocation.token]);
                        stops.extend(tokens.map(|token| (token, Stop::Preempt(reason.clone()))));
                    }
                }
            }
        }
    }
    (stops, again_at)
}

/// When a task that has just started would have to be stopped before a reservation's own beginning, for its long grace.
pub fn early_stop(state: &ClusterState, allocation: &Allocation) -> Option<Millis> {
    let next =
        state.reservations.on(&allocation.worker).map(|(it, _)| it.from).filter(|from| *from > state.now).min()?;
    Some(Stay::of(state.job_of(allocation)?).extra_grace_ms).filter(|ms| *ms > 0).map(|ms| next.saturating_sub(ms))
}

/// The jobs that may still run when a worker's timed drain begins.
pub fn outlasting_drain(state: &ClusterState, worker: &Worker) -> BTreeSet<JobId> {
    let stayers = worker.drains_at().into_iter().flat_map(|at| stayers(state, worker, at, None));
    stayers.map(|stayer| stayer.job.id).collect()
}

/// Refuses a time limit by which a running task would come to stand in the way.
pub fn check_limit(state: &ClusterState, job: &Job, limit_ms: Option<u64>) -> Result<(), Refusal> {
    let new = Some((job.id, limit_ms));
    let names = BTreeSet::from_iter(job.allocations.iter().map(|token| &state.allocations[*token].worker));
    for worker in names.into_iter().filter_map(|name| state.fleet.find(name)) {
        let name = &worker.record.name;
        let refuse = |what: String| {
            let message = format!("with that time_limit, job {} could still run on {name} when {what}", job.id);
            Err(Refusal::new("conflict", message).at("time_limit"))
        };
        let outlasts = |at, limit| stayers(state, worker, at, limit).any(|stayer| stayer.job.id == job.id);
        if let Some(at) = worker.drains_at().filter(|at| outlasts(*at, new) && !outlasts(*at, None)) {
            return refuse(format!("that is drained, at {}", Timestamp(at)));
        }
        for (reservation, part) in state.reservations.on(name) {
            let blocks = |limit| blockers(state, reservation, worker, part, limit).iter().any(|it| it.job.id == job.id);
            if blocks(new) && !blocks(None) {
                return refuse(format!(
                    "the reservation {} begins, at {}",
                    reservation.name,
                    Timestamp(reservation.from)
                ));
            }
        }
    }
    Ok(())
}

/// The allocations on a worker that may still run at `from`, apart from those that are being stopped.
fn stayers<'a>(
    state: &'a ClusterState,
    worker: &'a Worker,
    from: Millis,
    new: NewLimit,
) -> impl Iterator<Item = Stayer<'a>> {
    state.held_on(worker).filter(|held| held.host().is_none() && held.stops.is_empty()).filter_map(move |allocation| {
        let (job, began) = (state.job_of(allocation)?, allocation.began_at());
        let mut stay = Stay::of(job);
        stay.time_limit_ms = new.filter(|(id, _)| *id == job.id).map_or(stay.time_limit_ms, |(_, limit)| limit);
        // A task that was placed to end in time may have begun a little later.
        let lag = (began - allocation.assigned_at.min(began)).min(DEFAULT_GRACE_MS);
        (latest_end(&stay, began - lag) > from).then_some(Stayer { allocation, job, stay })
    })
}

/// The stayers that run in neither this reservation nor another of the same time, which has room of its own.
pub(super) fn strangers<'a>(
    state: &'a ClusterState,
    reservation: &'a Reservation,
    worker: &'a Worker,
    new: NewLimit,
) -> impl Iterator<Item = Stayer<'a>> {
    stayers(state, worker, reservation.from.max(state.now), new).filter(|stayer| {
        // Its reservation may have been made, or moved, since it started.
        let is_inside = |part: &Part| stayer.allocation.booking.cards.iter().all(|(uuid, _)| part.has(uuid));
        let has_room = |its: &Reservation| {
            its.until > reservation.from && its.parts.get(&worker.record.name).is_some_and(is_inside)
        };
        own(state, &stayer.stay).is_none_or(|its| its.name != reservation.name && !has_room(its))
    })
}

impl Stayer<'_> {
    /// Whether it can be stopped, and be gone, for a reservation that begins at `from`.
    pub fn can_leave(&self, state: &ClusterState, from: Millis) -> bool {
        may_give_way(state, &self.job.record.queue, &self.stay, from)
            && state.now + self.stay.extra_grace_ms <= from.max(state.now)
    }

    pub fn holds(&self, part: &Part) -> bool {
        *part == Part::Whole || self.allocation.booking.cards.iter().any(|(uuid, _)| part.has(uuid))
    }
}

/// The other reservations on a worker that share some time with this one.
pub(super) fn overlapping<'a>(
    state: &'a ClusterState,
    reservation: &'a Reservation,
    worker: &'a Worker,
) -> impl Iterator<Item = (&'a Reservation, &'a Part)> {
    state.reservations.on(&worker.record.name).filter(|(other, _)| {
        other.name != reservation.name && other.from < reservation.until && reservation.from < other.until
    })
}

/// The cores and the memory that are left to other work, beside `part` and the reservations of the same time.
fn left_over(state: &ClusterState, reservation: &Reservation, worker: &Worker, part: &Part) -> Amounts {
    let offer = &worker.record.offer;
    let is_kept = |uuid: &str| part.has(uuid) || overlapping(state, reservation, worker).any(|(_, it)| it.has(uuid));
    let [cpus, memory] = share_of(offer, offer.cards.iter().filter(|card| is_kept(&card.uuid)).count());
    [offer.cpus - cpus, offer.memory - memory]
}

/// Of `stayers`, those that must go for `part`: all that hold its cards, and then the youngest until enough of the
/// cores and the memory is free.
fn surplus<'a>(stayers: impl Iterator<Item = Stayer<'a>>, part: &Part, left_over: Amounts) -> Vec<Stayer<'a>> {
    let (mut surplus, mut rest): (Vec<_>, Vec<_>) = stayers.partition(|stayer| stayer.holds(part));
    let mut held = amounts_of(rest.iter().map(|stayer| stayer.allocation));
    rest.sort_by_key(|stayer| Reverse(stayer.allocation.began_at()));
    for stayer in rest {
        let own = amounts_of([stayer.allocation].into_iter());
        if (0..2).any(|at| held[at] > left_over[at] && own[at] > 0) {
            held = [held[0] - own[0], held[1] - own[1]];
            surplus.push(stayer);
        }
    }
    surplus
}

/// The work that can't be stopped, and for which a reservation could not have `part`.
pub(super) fn blockers<'a>(
    state: &'a ClusterState,
    reservation: &'a Reservation,
    worker: &'a Worker,
    part: &Part,
    new: NewLimit,
) -> Vec<Stayer<'a>> {
    let fixed = strangers(state, reservation, worker, new).filter(|it| !it.can_leave(state, reservation.from));
    surplus(fixed, part, left_over(state, reservation, worker, part))
}

/// The work that is stopped for a reservation. What has come to stand on its cards goes even if its queue may no
/// longer be preempted, unless it must never run twice.
fn victims<'a>(state: &'a ClusterState, reservation: &'a Reservation, worker: &'a Worker) -> Vec<Stayer<'a>> {
    let part = &reservation.parts[&worker.record.name];
    let (movable, fixed): (Vec<_>, Vec<_>) = strangers(state, reservation, worker, None).partition(|it| {
        may_give_way(state, &it.job.record.queue, &it.stay, reservation.from) || (it.stay.may_rerun && it.holds(part))
    });
    let (left, taken) = (left_over(state, reservation, worker, part), amounts_of(fixed.iter().map(|it| it.allocation)));
    surplus(movable.into_iter(), part, [0, 1].map(|at| left[at].saturating_sub(taken[at])))
}
