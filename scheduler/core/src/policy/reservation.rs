//! The first blocked job's claim on the workers that will serve it soonest.
//!
//! There is one reservation, and it lives in memory only. Other work may use the reserved workers
//! if it leaves the job its room, or is expected to be gone by the time that the room is there.

use fairq_common::JobId;
use fairq_common::time::Millis;

use super::backlog::Shape;
use super::forecast::Expected;
use super::placement::{Draft, Place};
use crate::Cluster;
use crate::workers::WorkerId;
use crate::workers::allocation::Allocation;

/// A move gives up the room that has been drained, and the search looks at every allocation. So
/// other workers are considered this seldom, and taken only if they halve a wait this long.
const CHOICE_LASTS_MS: u64 = 10_000;
const WORTH_A_MOVE_MS: u64 = 10 * 60_000;

#[derive(Clone)]
pub(crate) struct Reservation {
    pub job: JobId,
    /// Since when the job has held it.
    pub since: Millis,
    /// It has waited so long that forecasts are not trusted to pass it.
    pub is_aged: bool,
    pub workers: Vec<WorkerId>,
    pub chosen_at: Option<Millis>,
}

/// How things stand for a reservation now.
pub(crate) struct Outlook {
    pub start: Expected,
    /// What work that may outlast the wait must fit beside.
    pub guarded: Draft,
}

impl Cluster {
    /// Notes which job is the first that is blocked. Nothing is worked out until it matters.
    pub(super) fn reserve_for(&mut self, job: JobId, is_aged: bool) {
        let held = self.reservation.take().filter(|reservation| reservation.job == job);
        let fresh = Reservation { job, since: self.now, is_aged, workers: Vec::new(), chosen_at: None };
        self.reservation = Some(Reservation { is_aged, ..held.unwrap_or(fresh) });
    }

    /// `None` if there is no reservation, or no worker that could serve it.
    pub(super) fn outlook(&mut self) -> Option<Outlook> {
        let mut reservation = self.reservation.clone()?;
        let shape = self.backlog.shapes.get(&self.job(reservation.job)?.listing?.shape)?.shape.clone();
        let mut best = self.soonest(&shape, &reservation.workers, Some(&reservation));
        let wait = |(start, ..): &(Expected, _, _)| start.at.saturating_sub(self.now);
        let is_due = reservation.chosen_at.is_none_or(|at| self.now >= at + CHOICE_LASTS_MS);
        let has_choice = self.workers.iter().nth(reservation.workers.len()).is_some();
        if best.as_ref().is_none_or(|best| is_due && has_choice && wait(best) > WORTH_A_MOVE_MS) {
            reservation.chosen_at = Some(self.now);
            let other = self.soonest_anywhere(&shape, Some(&reservation));
            best = other.filter(|other| best.as_ref().is_none_or(|best| wait(other) < wait(best) / 2)).or(best);
        }
        let (start, places, mut then) = best?;
        places.iter().for_each(|place| then.apply(self, place.worker, &place.booking, true));
        reservation.workers = places.iter().map(|place| place.worker).collect();
        reservation.workers.sort();
        reservation.workers.dedup();
        let guarded = then.with_present(self, &reservation.workers);
        self.reservation = Some(reservation);
        Some(Outlook { start, guarded })
    }

    pub(super) fn soonest_anywhere(
        &self,
        shape: &Shape,
        held: Option<&Reservation>,
    ) -> Option<(Expected, Vec<Place>, Draft)> {
        let workers: Vec<WorkerId> = self.workers.iter().map(|(id, _)| id).collect();
        self.soonest(shape, &workers, held)
    }

    /// When and where among `workers` the shape should first fit, and what they will hold then.
    fn soonest(
        &self,
        shape: &Shape,
        workers: &[WorkerId],
        held: Option<&Reservation>,
    ) -> Option<(Expected, Vec<Place>, Draft)> {
        let is_able = |id: &WorkerId| {
            self.workers.get(*id).is_some_and(|worker| worker.takes_work() && self.could_hold(shape, worker))
        };
        let workers: Vec<WorkerId> = workers.iter().copied().filter(is_able).collect();
        let mut ends: Vec<Ending<'_>> = Vec::new();
        for id in &workers {
            for allocation in self.workers[*id].allocations.iter().map(|token| &self.allocations[token]) {
                let end = self.expected_end(allocation, held.is_some_and(|held| held.is_aged));
                // Work that passed the job must not put its start off by guesswork, or the next
                // could pass too. A time limit bounds it.
                let has_passed = allocation.has_passed && held.is_some_and(|held| allocation.assigned_at >= held.since);
                let end = if has_passed && end.is_guess { Expected { at: self.now, ..end } } else { end };
                ends.push((end, *id, allocation));
            }
        }
        ends.sort_by_key(|(end, ..)| end.at);
        let mut draft = Draft::default();
        if let Some(places) = self.find_places(shape, &workers, &draft) {
            return Some((Expected { at: self.now, is_guess: false }, places, draft));
        }
        // A gang is costly to try, so it is tried some dozens of times at most.
        let stride = if shape.members.is_empty() { 1 } else { ends.len().div_ceil(32) };
        for (freed, (start, id, allocation)) in (1..).zip(&ends) {
            draft.apply(self, *id, &allocation.booking, false);

            let among = if shape.members.is_empty() { std::slice::from_ref(id) } else { &workers };
            if (freed % stride == 0 || freed == ends.len())
                && let Some(places) = self.find_places(shape, among, &draft)
            {
                // What else is known to end by then leaves room for others.
                for (end, id, allocation) in ends[freed..].iter().take_while(|(end, ..)| end.at <= start.at) {
                    if !end.is_guess {
                        draft.apply(self, *id, &allocation.booking, false);
                    }
                }
                return Some(self.without_guesses(shape, &ends[..freed], places, draft));
            }
        }
        None
    }

    /// Of the `freed` allocations whose end is a guess, counts on only those that must end.
    fn without_guesses(
        &self,
        shape: &Shape,
        freed: &[Ending<'_>],
        mut places: Vec<Place>,
        mut draft: Draft,
    ) -> (Expected, Vec<Place>, Draft) {
        let mut workers: Vec<WorkerId> = places.iter().map(|place| place.worker).collect();
        workers.sort();
        workers.dedup();
        let mut start = Expected { at: self.now, is_guess: false };
        let mut tries = if shape.members.is_empty() { usize::MAX } else { 64 };
        for (end, id, allocation) in freed.iter().rev().filter(|(_, id, _)| workers.binary_search(id).is_ok()) {
            if end.is_guess && tries > 0 {
                tries -= 1;
                draft.apply(self, *id, &allocation.booking, true);
                if let Some(others) = self.find_places(shape, &workers, &draft) {
                    places = others;
                    continue;
                }
                draft.apply(self, *id, &allocation.booking, false);
            }
            start = Expected { at: start.at.max(end.at), is_guess: start.is_guess || end.is_guess };
        }
        (start, places, draft)
    }
}

type Ending<'a> = (Expected, WorkerId, &'a Allocation);
