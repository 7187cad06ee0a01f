//! When a job leaves room idle that it fits, and that the earmark would let it have.
//!
//! On a full cluster, room comes free in pieces that only the smallest jobs fit. If each is refilled at once,
//! their user holds more than a share for good. That harms users who are behind and have larger jobs. It also
//! harms a gang of the same user, who then never has the least usage, so that the gang never gets the earmark.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Listing, Shape, ShapeId, Ticket};
use fairq_state::fleet::Worker;
use fairq_state::jobs::Job;

use super::earmark::Outlook;
use super::order::Tier;
use crate::fair_share::{self, Standings};
use crate::placement::filters::{could_hold, has_room};
use crate::{calendar, eligibility, forecast, placement};

/// With fewer tasks waiting, the earmark serves the user who is behind well enough.
const BACKLOG: u128 = 8;
/// How far a user's usage may be ahead before their jobs give way. Shares hold to about twice this.
const LEAD: f64 = 1.015;
/// The part of the cards, or of the cores, that may stand idle for a user who is behind.
const MOST_IDLE: f64 = 0.2;
/// How long a gang may be passed by its user's later jobs.
const GANG_PATIENCE_MS: u64 = 10 * 60_000;
/// After that they start only if they are gone this long before the earmarked job starts, so that a long wait
/// doesn't leave the cluster idle, and yet their user's usage can fall.
const GANG_MARGIN_MS: u64 = 3_600_000;

/// What a job gives way to.
pub(super) enum Way {
    /// The user of the earmarked job, who is behind.
    Share,
    /// An earlier gang of its own user.
    Gang(JobId),
}

/// Each user's first gang among those that have waited too long to be passed, and could start if they had room.
#[derive(Default)]
pub(super) struct PassedGangs(BTreeMap<UserId, Ticket>);

/// Tells which jobs give way as things stand now.
pub(super) struct Judge<'a> {
    state: &'a ClusterState,
    gangs: &'a PassedGangs,
    likely_start: Option<Millis>,
    /// The earmarked job, if its user has a backlog of such tasks, and has run some.
    claim: Option<Listing>,
    is_tight: OnceCell<bool>,
    is_overtaken: OnceCell<bool>,
    standings: Standings,
}

/// Why a job gives way, if it does. One that `passes` would take the earmarked room itself.
pub fn reason(
    state: &ClusterState,
    job: &Job,
    shape: &Shape,
    outlook: Option<&Outlook>,
    passes: bool,
) -> Option<Reason> {
    let is_own = |id| state.accounts.id(&job.record.user).is_some_and(|user| state.backlog.line(id, user).is_some());
    let gangs = PassedGangs::find(state, |id| is_own(id) && placement::is_servable(state, &state.backlog[id].shape));
    Some(match Judge::new(state, &gangs, outlook.map(|outlook| outlook.likely)).gives_way(job, shape, passes)? {
        Way::Share => Reason::new(
            Code::OverShare,
            "it leaves the last free room to the larger jobs of a user who has had less than their share",
        ),
        Way::Gang(id) => {
            Reason::new(Code::Ahead, format!("it waits behind job {id}, an earlier gang of the same user"))
        }
    })
}

impl PassedGangs {
    pub(super) fn find(state: &ClusterState, mut is_servable: impl FnMut(ShapeId) -> bool) -> Self {
        let mut gangs: BTreeMap<UserId, Ticket> = BTreeMap::new();
        for (id, waiting) in state.backlog.awake_shapes().filter(|(_, waiting)| waiting.shape.is_gang()) {
            for (user, line) in state.backlog.awake_lines(id) {
                if let Some(&ticket) = line.tickets.first()
                    && gangs.get(&user).is_none_or(|first| ticket < *first)
                    && state.jobs[ticket.job].waiting_since + GANG_PATIENCE_MS <= state.now
                    && Tier::of(&state.config, &waiting.shape.queue).is_some()
                    && !eligibility::is_barred(state, &waiting.shape, user)
                    && is_servable(id)
                {
                    gangs.insert(user, ticket);
                }
            }
        }
        Self(gangs)
    }
}

impl<'a> Judge<'a> {
    /// `likely_start` is when the earmarked job should have its room.
    pub(super) fn new(state: &'a ClusterState, gangs: &'a PassedGangs, likely_start: Option<Millis>) -> Self {
        let backlog = &state.backlog;
        let claim = backlog.earmark().and_then(|held| {
            let listing = backlog.listing(held.job)?;
            let is_due = Tier::of(&state.config, &backlog[listing.shape].shape.queue)?.is_fair
                && backlog.line(listing.shape, listing.user)?.tasks >= BACKLOG;
            (is_due && forecast::usual(state, &state.jobs[held.job]).is_some()).then_some(listing)
        });
        Self {
            state,
            gangs,
            likely_start,
            claim,
            is_tight: OnceCell::new(),
            is_overtaken: OnceCell::new(),
            standings: Standings::new(state),
        }
    }

    /// A job that `passes` would take the earmarked room itself.
    pub(super) fn gives_way(&mut self, job: &Job, shape: &Shape, passes: bool) -> Option<Way> {
        // Nobody else could use the room of its reservation.
        if (self.claim.is_none() && self.gangs.0.is_empty()) || calendar::own(self.state, &shape.stay).is_some() {
            return None;
        }
        let user = self.state.accounts.id(&job.record.user)?;
        let gang = self.gang_before(job, user, shape, passes).map(Way::Gang);
        gang.or_else(|| self.is_over_share(job, user, shape, passes).then_some(Way::Share))
    }

    fn gang_before(&self, job: &Job, user: UserId, shape: &Shape, passes: bool) -> Option<JobId> {
        let state = self.state;
        let gang = self.gangs.0.get(&user).filter(|gang| **gang < Ticket::of(job))?.job;
        let (wanted, earmarked) =
            (&state.backlog[state.backlog.listing(gang)?.shape].shape, state.backlog.earmark()?.job);
        let is_undisturbed = || !*self.is_overtaken.get_or_init(|| is_overtaken(state, &state.jobs[gang]));
        let is_harmless = self.is_gone_in(forecast::longest(state, job).map(|ms| ms.saturating_add(GANG_MARGIN_MS)))
            || (!passes && earmarked == gang && is_undisturbed());
        (!is_harmless && competes(state, shape, wanted)).then_some(gang)
    }

    fn is_over_share(&mut self, job: &Job, user: UserId, shape: &Shape, passes: bool) -> bool {
        let state = self.state;
        let Some(claim) = self.claim.filter(|claim| claim.user != user) else { return false };
        let Some(run_ms) = forecast::usual(state, job) else { return false };
        let wanted = &state.backlog[claim.shape].shape;
        let (own, other) = (self.standings.score(state, user), self.standings.score(state, claim.user));
        let is_one_group = own.group == other.group;
        let own = own + fair_share::stride(state, user, job, shape);
        (if is_one_group { own.user > other.user * LEAD } else { own.group > other.group * LEAD })
            && match passes {
                // The room up to the latest start is only for those who are not ahead.
                true => !self.is_gone_in(Some(run_ms)),
                false => *self.is_tight.get_or_init(|| is_tight_for(state, wanted)),
            }
            && competes(state, shape, wanted)
    }

    /// Whether a task this long would be gone before the earmarked job should start.
    fn is_gone_in(&self, ms: Option<u64>) -> bool {
        ms.zip(self.likely_start).is_some_and(|(ms, at)| self.state.now.saturating_add(ms) < at)
    }
}

/// Whether users who come first have started work in the earmarked job's room. They do when the rest is full.
fn is_overtaken(state: &ClusterState, job: &Job) -> bool {
    let workers = state.backlog.earmark().into_iter().flat_map(|held| &held.workers);
    let mut running = workers
        .filter_map(|id| state.fleet.get(*id))
        .flat_map(|worker| &worker.allocations)
        .map(|token| &state.allocations[*token]);
    running.any(|other| !other.has_passed && other.assigned_at > job.waiting_since && other.user != job.record.user)
}

/// Whether a shape could start only in room that the wanted one, of the same queue, could use.
fn competes(state: &ClusterState, shape: &Shape, wanted: &Shape) -> bool {
    let is_contested = |worker: &Worker| could_hold(state, wanted, worker) || !has_room(state, shape, worker);
    shape.queue == wanted.queue
        && shape.wants_cards() == wanted.wants_cards()
        && state.fleet.open().iter().all(|id| is_contested(&state.fleet[*id]))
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
