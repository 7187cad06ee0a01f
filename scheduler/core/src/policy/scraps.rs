//! Keeps small, long jobs from holding more than their user's share for good.
//!
//! On a full cluster, room comes free in scraps that only the smallest jobs fit. If each is refilled
//! at once, the scraps never join into room for the larger jobs of users who are behind.

use std::cell::LazyCell;

use super::backlog::Shape;
use super::fair_share::Standings;
use super::fit;
use crate::Cluster;
use crate::jobs::Job;
use crate::workers::Worker;

/// With fewer tasks waiting, the reservation serves the user who is behind well enough.
const BACKLOG: u128 = 8;
/// How far a user's usage may be ahead before their jobs give way.
const LEAD: f64 = 1.05;
/// The part of the cards, or of the cores, that may stand idle for this.
const MOST_IDLE: f64 = 0.2;

impl Cluster {
    /// Tells whether a waiting job should leave the room that it fits to the reserved job's user.
    pub(super) fn gives_way(&self) -> impl FnMut(&Job) -> bool {
        let reserved = self.reservation.as_ref().and_then(|held| self.job(held.job));
        let claim = reserved.and_then(|job| {
            let listing = job.listing?;
            let shape = &self.backlog.shapes[&listing.shape].shape;
            let is_due =
                self.tier_of(&shape.queue)?.is_fair && self.backlog.line(listing.shape, listing.user)?.tasks >= BACKLOG;
            Some((listing.user, shape, self.history.usual(job).filter(|_| is_due)?))
        });
        let is_tight = LazyCell::new(move || claim.is_some_and(|(_, shape, _)| self.is_tight_for(shape)));
        let mut standings = Standings::new(self);
        move |job| {
            let Some(((user, wanted, run_ms), own)) = claim.zip(job.listing) else { return false };
            let shape = &self.backlog.shapes[&own.shape].shape;
            let is_contested = |worker: &Worker| {
                self.could_hold(wanted, worker)
                    || !shape.parts().any(|part| fit::fits(&self.config, part, worker, &worker.used))
            };
            let (own, other) = (standings.score(&self.accounts, own.user), standings.score(&self.accounts, user));
            (if own.0 == other.0 { own.1 > other.1 * LEAD } else { own.0 > other.0 * LEAD })
                && shape.queue == wanted.queue
                && shape.wants_cards() == wanted.wants_cards()
                && self.history.usual(job).is_some_and(|ms| ms > run_ms)
                && *is_tight
                && self.workers.open.iter().all(|id| is_contested(&self.workers[*id]))
        }
    }

    /// Whether little is idle on the workers that could hold the shape.
    fn is_tight_for(&self, shape: &Shape) -> bool {
        let (mut idle, mut all) = (0, 0);
        for (_, worker) in
            self.workers.iter().filter(|(_, worker)| worker.takes_work() && self.could_hold(shape, worker))
        {
            let (offer, used) = (&worker.record.offer, &worker.used);
            let cards = offer.cards.len();
            let (free, total) = if shape.wants_cards() {
                ((0..cards).filter(|at| used.card(*at) == 0).count() as u64, cards as u64)
            } else {
                (offer.cpus.saturating_sub(used.cpus), offer.cpus)
            };
            (idle, all) = (idle + free, all + total);
        }
        (idle as f64) < all as f64 * MOST_IDLE
    }
}
