//! Keeps small, long jobs from holding more than their user's share for good.
//!
//! On a full cluster, room comes free in pieces that only the smallest jobs fit. If each is refilled
//! at once, the pieces never join into room for the larger jobs of users who are behind.

use std::cell::LazyCell;

use fairq_state::ClusterState;
use fairq_state::backlog::Shape;
use fairq_state::fleet::Worker;
use fairq_state::jobs::Job;

use super::order::Tier;
use crate::fair_share::Standings;
use crate::forecast;
use crate::placement::filters::{could_hold, has_room};

/// With fewer tasks waiting, the earmark serves the user who is behind well enough.
const BACKLOG: u128 = 8;
/// How far a user's usage may be ahead before their jobs give way.
const LEAD: f64 = 1.05;
/// The part of the cards, or of the cores, that may stand idle for this.
const MOST_IDLE: f64 = 0.2;

/// Tells whether a waiting job should leave the room that it fits to the earmarked job's user.
pub fn judge(state: &ClusterState) -> impl FnMut(&Job) -> bool {
    let (config, backlog) = (&state.config, &state.backlog);
    let claim = backlog.earmark().and_then(|held| {
        let listing = backlog.listing(held.job)?;
        let shape = &*backlog[listing.shape].shape;
        let is_due =
            Tier::of(config, &shape.queue)?.is_fair && backlog.line(listing.shape, listing.user)?.tasks >= BACKLOG;
        Some((listing.user, shape, forecast::usual(state, &state.jobs[held.job]).filter(|_| is_due)?))
    });
    let is_tight = LazyCell::new(move || claim.is_some_and(|(_, shape, _)| is_tight_for(state, shape)));
    let mut standings = Standings::new(state);
    move |job| {
        let Some((user, wanted, run_ms)) = claim else { return false };
        let Some(listing) = backlog.listing(job.id) else { return false };
        let shape = &backlog[listing.shape].shape;
        let is_contested = |worker: &Worker| could_hold(state, wanted, worker) || !has_room(state, shape, worker);
        let (own, other) = (standings.score(state, listing.user), standings.score(state, user));
        (if own.group == other.group { own.user > other.user * LEAD } else { own.group > other.group * LEAD })
            && shape.queue == wanted.queue
            && shape.wants_cards() == wanted.wants_cards()
            && forecast::usual(state, job).is_some_and(|ms| ms > run_ms)
            && *is_tight
            && state.fleet.open().iter().all(|id| is_contested(&state.fleet[*id]))
    }
}

/// Whether little is idle on the workers that could hold the shape.
fn is_tight_for(state: &ClusterState, shape: &Shape) -> bool {
    let (mut idle, mut all) = (0, 0);
    for (_, worker) in state.fleet.iter().filter(|(_, worker)| worker.takes_work() && could_hold(state, shape, worker))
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
