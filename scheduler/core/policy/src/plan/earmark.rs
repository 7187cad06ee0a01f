//! The first blocked job's claim on the workers that will serve it soonest.
//!
//! There is one earmark. Other work may use the earmarked workers if it leaves the job its room, or is
//! expected to be gone by the time that the room is there.

use fairq_common::JobId;
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::{Earmark, Shape};
use fairq_state::fleet::WorkerId;

use crate::forecast::{self, Expected};
use crate::placement::{Draft, Place, filters, find_places};

/// A move gives up the room that has been drained, and the search looks at every allocation. So
/// other workers are considered this seldom, and taken only if they halve a wait this long.
const CHOICE_LASTS_MS: u64 = 10_000;
const WORTH_A_MOVE_MS: u64 = 10 * 60_000;
/// A gang is costly to try, so it is tried about this many times at most.
const GANG_TRIES: usize = 32;

/// How things stand for the earmark now.
pub struct Outlook {
    pub start: Expected,
    /// What work that may outlast the wait must fit beside.
    pub guarded: Draft,
    /// The earmark, with the workers that it should now have.
    pub earmark: Earmark,
}

/// When and where a shape should first fit.
struct Opening {
    start: Expected,
    places: Vec<Place>,
    /// What the workers will hold then.
    then: Draft,
}

/// An allocation's expected end.
struct Release<'a> {
    end: Expected,
    worker: WorkerId,
    allocation: &'a Allocation,
}

/// The earmark of the first job that is blocked. Its workers are not worked out until they matter.
pub(super) fn for_job(state: &ClusterState, job: JobId, is_aged: bool) -> Earmark {
    match state.backlog.earmark().filter(|held| held.job == job) {
        Some(held) => Earmark { is_aged, ..held.clone() },
        None => Earmark { job, since: state.now, is_aged, workers: Vec::new(), chosen_at: None },
    }
}

/// `None` if there is no earmark, or no worker that could serve it.
pub fn outlook(state: &ClusterState) -> Option<Outlook> {
    let mut earmark = state.backlog.earmark()?.clone();
    let shape = &state.backlog[state.backlog.listing(earmark.job)?.shape].shape;
    let mut best = soonest(state, shape, &earmark.workers, Some(&earmark));
    let wait = |opening: &Opening| opening.start.at.saturating_sub(state.now);
    let is_due = earmark.chosen_at.is_none_or(|at| state.now >= at + CHOICE_LASTS_MS);
    let has_choice = state.fleet.count() > earmark.workers.len();
    if best.as_ref().is_none_or(|best| is_due && has_choice && wait(best) > WORTH_A_MOVE_MS) {
        earmark.chosen_at = Some(state.now);
        let other = soonest(state, shape, &state.fleet.ids_where(|_| true), Some(&earmark));
        best = other.filter(|other| best.as_ref().is_none_or(|best| wait(other) < wait(best) / 2)).or(best);
    }
    let Opening { start, places, mut then } = best?;
    places.iter().for_each(|place| then.add(state, place.worker, &place.booking));
    earmark.workers = workers_of(&places);
    Some(Outlook { start, guarded: then.with_present(state, &earmark.workers), earmark })
}

/// When the shape should first fit anywhere, if nothing else starts.
pub fn earliest_start(state: &ClusterState, shape: &Shape) -> Option<Expected> {
    soonest(state, shape, &state.fleet.ids_where(|_| true), None).map(|opening| opening.start)
}

fn workers_of(places: &[Place]) -> Vec<WorkerId> {
    let mut workers: Vec<WorkerId> = places.iter().map(|place| place.worker).collect();
    workers.sort();
    workers.dedup();
    workers
}

fn soonest(state: &ClusterState, shape: &Shape, workers: &[WorkerId], held: Option<&Earmark>) -> Option<Opening> {
    let is_able = |id: &WorkerId| {
        state.fleet.get(*id).is_some_and(|worker| worker.takes_work() && filters::could_hold(state, shape, worker))
    };
    let workers: Vec<WorkerId> = workers.iter().copied().filter(is_able).collect();
    let mut draft = Draft::default();
    if let Some(places) = find_places(state, shape, &workers, &draft) {
        return Some(Opening { start: Expected { at: state.now, is_guess: false }, places, then: draft });
    }
    let mut releases = Vec::new();
    for &worker in &workers {
        for allocation in state.fleet[worker].allocations.iter().map(|token| &state.allocations[*token]) {
            let end = forecast::expected_end(state, allocation, held.is_some_and(|held| held.is_aged));
            // Work that passed the job must not put its start off by guesswork, or the next
            // could pass too. A time limit bounds it.
            let has_passed = allocation.has_passed && held.is_some_and(|held| allocation.assigned_at >= held.since);
            let end = if has_passed && end.is_guess { Expected { at: state.now, ..end } } else { end };
            releases.push(Release { end, worker, allocation });
        }
    }
    releases.sort_by_key(|release| release.end.at);
    let stride = if shape.is_gang() { releases.len().div_ceil(GANG_TRIES) } else { 1 };
    for (freed, release) in (1..).zip(&releases) {
        draft.subtract(state, release.worker, &release.allocation.booking);
        let among = if shape.is_gang() { &workers } else { std::slice::from_ref(&release.worker) };
        if (freed % stride == 0 || freed == releases.len())
            && let Some(places) = find_places(state, shape, among, &draft)
        {
            // What else is known to end by then leaves room for others.
            for other in releases[freed..]
                .iter()
                .take_while(|other| other.end.at <= release.end.at)
                .filter(|other| !other.end.is_guess)
            {
                draft.subtract(state, other.worker, &other.allocation.booking);
            }
            return Some(without_guesses(state, shape, &releases[..freed], places, draft));
        }
    }
    None
}

/// Of the `freed` allocations whose end is a guess, counts on only those that must end.
fn without_guesses(
    state: &ClusterState,
    shape: &Shape,
    freed: &[Release<'_>],
    mut places: Vec<Place>,
    mut then: Draft,
) -> Opening {
    let workers = workers_of(&places);
    let mut start = Expected { at: state.now, is_guess: false };
    let mut tries = if shape.is_gang() { 2 * GANG_TRIES } else { usize::MAX };
    for Release { end, worker, allocation } in
        freed.iter().rev().filter(|release| workers.binary_search(&release.worker).is_ok())
    {
        if end.is_guess && tries > 0 {
            tries -= 1;
            then.add(state, *worker, &allocation.booking);
            if let Some(others) = find_places(state, shape, &workers, &then) {
                places = others;
                continue;
            }
            then.subtract(state, *worker, &allocation.booking);
        }
        start = Expected { at: start.at.max(end.at), is_guess: start.is_guess || end.is_guess };
    }
    Opening { start, places, then }
}
