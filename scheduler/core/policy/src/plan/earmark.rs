//! The first blocked job's claim on the workers that will serve it soonest.
//!
//! There is one earmark. Other work may use the earmarked workers if it leaves the job its room, or is
//! expected to be gone by the time that the room is sure to be there.
//!
//! That time goes by the limits of the work in the way. Its forecasts would give an earlier one, but a large job
//! waits for the last of many tasks, and one of them nearly always overruns. Room would then stand idle for
//! a start that doesn't come, and on a busy cluster everyone waits for that lost time.

use fairq_common::JobId;
use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::{Earmark, Shape};
use fairq_state::fleet::WorkerId;
use fairq_state::jobs::Job;

use super::order::LONG_WAIT_MS;
use crate::forecast::{self, Expected};
use crate::placement::{Draft, Place, filters, find_places};

/// A move gives up the room that has been drained, and the search looks at every allocation. So
/// other workers are considered this seldom, and taken only if they halve a wait this long.
const CHOICE_LASTS_MS: u64 = 10_000;
const WORTH_A_MOVE_MS: u64 = 10 * 60_000;
/// A gang is costly to try, so it is tried about this many times at most.
const GANG_TRIES: usize = 32;
/// A task that has run this many times its forecast is of another kind than was thought.
const OVERRUN: u64 = 4;
/// The longest that work which passes by its forecast may count by its limit, and so open the gap for more.
const PATIENCE_MS: u64 = 4 * 3_600_000;

/// How things stand for the earmark now.
pub struct Outlook {
    /// When the job should have its room, by the forecasts of the work in its way.
    pub likely: Millis,
    /// The same by that work's time limits, where it has them.
    pub latest: Millis,
    /// What work that may outlast the wait must fit beside.
    pub guarded: Draft,
    /// The earmark, with the workers that it should now have.
    pub earmark: Earmark,
}

/// How the ends of running work are judged.
#[derive(Clone, Copy)]
enum Basis<'a> {
    /// For a job that has no earmark.
    Expected,
    Likely(&'a Earmark),
    Latest(&'a Earmark),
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
        None => Earmark { job, since: state.now, is_aged, promised: None, workers: Vec::new(), chosen_at: None },
    }
}

/// `None` if there is no earmark, or no worker that could serve it.
pub fn outlook(state: &ClusterState) -> Option<Outlook> {
    let mut earmark = state.backlog.earmark()?.clone();
    let shape = &state.backlog[state.backlog.listing(earmark.job)?.shape].shape;
    let mut best = soonest(state, shape, &earmark.workers, Basis::Likely(&earmark));
    let wait = |opening: &Opening| opening.start.at.saturating_sub(state.now);
    let is_due = earmark.chosen_at.is_none_or(|at| state.now >= at + CHOICE_LASTS_MS);
    let has_choice = state.fleet.count() > earmark.workers.len();
    if best.as_ref().is_none_or(|best| is_due && has_choice && wait(best) > WORTH_A_MOVE_MS) {
        earmark.chosen_at = Some(state.now);
        let other = soonest(state, shape, &state.fleet.ids_where(|_| true), Basis::Likely(&earmark));
        best = other.filter(|other| best.as_ref().is_none_or(|best| wait(other) < wait(best) / 2)).or(best);
    }
    let best = best?;
    let likely = best.start.at;
    let Opening { start: Expected { at: latest, .. }, places, mut then } =
        soonest(state, shape, &workers_of(&best.places), Basis::Latest(&earmark)).unwrap_or(best);
    places.iter().for_each(|place| then.add(state, place.worker, &place.booking));
    earmark.workers = workers_of(&places);
    if earmark.is_aged {
        earmark.promised.get_or_insert_with(|| promise(&state.jobs[earmark.job], latest));
    }
    Some(Outlook { likely, latest, guarded: then.with_present(state, &earmark.workers), earmark })
}

impl Outlook {
    /// How long the job's task should run, if that is short enough for it to take the earmarked room.
    pub fn lets_pass(&self, state: &ClusterState, job: &Job) -> Option<u64> {
        let ends_by = |ms: u64, at: Millis| state.now.saturating_add(ms) < at;
        let keeps =
            |promised: Millis| forecast::longest(state, job).is_some_and(|ms| ends_by(ms, promised.max(self.latest)));
        let promised = self.earmark.promised.filter(|_| self.earmark.is_aged);
        forecast::run_time(state, job).filter(|ms| ends_by(*ms, self.latest) && promised.is_none_or(keeps))
    }
}

/// Until when an old job that could start at `start` may be put off. Without any slack, the last hours of each wait
/// would be idle, and a run of old jobs would leave no gap for short ones. But slack adds up over such a run, so it
/// is a quarter of what is left until the job has waited long twice over.
pub(super) fn promise(job: &Job, start: Millis) -> Millis {
    start + (job.waiting_since + 2 * LONG_WAIT_MS).saturating_sub(start) / 4
}

/// When the shape should first fit anywhere, if nothing else starts.
pub fn earliest_start(state: &ClusterState, shape: &Shape) -> Option<Expected> {
    soonest(state, shape, &state.fleet.ids_where(|_| true), Basis::Expected).map(|opening| opening.start)
}

fn workers_of(places: &[Place]) -> Vec<WorkerId> {
    let mut workers: Vec<WorkerId> = places.iter().map(|place| place.worker).collect();
    workers.sort();
    workers.dedup();
    workers
}

fn soonest(state: &ClusterState, shape: &Shape, workers: &[WorkerId], basis: Basis<'_>) -> Option<Opening> {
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
            releases.push(Release { end: end_of(state, allocation, basis), worker, allocation });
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

fn end_of(state: &ClusterState, allocation: &Allocation, basis: Basis<'_>) -> Expected {
    let end = forecast::expected_end(state, allocation, matches!(basis, Basis::Latest(_)));
    let (Basis::Likely(held) | Basis::Latest(held)) = basis else { return end };
    if !allocation.stops.is_empty() {
        return end;
    }
    let has_passed = allocation.has_passed && allocation.assigned_at >= held.since;
    let ran = state.now.saturating_sub(allocation.began_at());
    let forecast_ms = allocation.forecast_ms.unwrap_or(0);
    // Work that has passed must not put the start off without end, or the next could pass too, and so on for ever.
    let at = match basis {
        _ if has_passed && end.is_guess => state.now,
        // A jump to the limit at the first overrun would send the earmark from worker to worker.
        Basis::Likely(_) if ran >= forecast_ms => state.now + (ran - forecast_ms),
        Basis::Latest(_) if has_passed && !is_patient(state, held) && ran / OVERRUN <= forecast_ms => {
            allocation.began_at() + forecast_ms.max(ran)
        }
        _ => end.at,
    };
    Expected { at: at.min(end.at), ..end }
}

/// Whether work that has passed counts by its limit. It does for as long as the earmarked job itself should run, so
/// that the delay is in proportion, and for an old job, whose promise bounds it.
fn is_patient(state: &ClusterState, held: &Earmark) -> bool {
    held.is_aged || state.now < held.since + forecast::usual(state, &state.jobs[held.job]).unwrap_or(0).min(PATIENCE_MS)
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
