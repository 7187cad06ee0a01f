//! Decides what starts, one decision at a time, since each start changes the shares.
//!
//! Jobs start in order until one is blocked. That one gets the earmark, and the rest start only
//! where they won't delay it: first those that will be gone in time, the most delayed first, and then, in
//! order again, those that leave it its room. Last, room is made for the queues that preempt.

pub mod earmark;
pub mod giving_way;
pub mod idleness;
pub mod order;
pub mod preemption;
pub mod ranking;
pub mod runs;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::rc::Rc;

use fairq_common::JobId;
use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Earmark, Shape, ShapeId};
use fairq_state::fleet::WorkerId;

use self::earmark::Outlook;
use self::giving_way::{Judge, PassedGangs};
use self::order::{Lineup, Pick, Tier};
pub use self::preemption::Preemption;
use self::runs::Run;
pub use self::windows::Review;
use self::windows::Servable;
use crate::eligibility;
use crate::placement::{self, Draft, Place, filters, warmth};

/// How far into one user's jobs of one shape backfill looks for a short one.
const BACKFILL_DEPTH: usize = 16;
/// Beyond this many workers, scoring all of them for each start would make a turn last seconds. A task then goes to
/// the best of the first that have room.
const LARGE_FLEET: usize = 1500;
const COMPARED_IN_LARGE_FLEET: usize = 64;

/// Each must be carried out before the next is asked for.
pub enum Decision {
    Review(Review),
    /// `has_passed` if it takes earmarked room, since it should be gone in time.
    Start {
        run: Run,
        place: Place,
        has_passed: bool,
    },
    /// The places are in rank order.
    Launch {
        job: JobId,
        places: Vec<Place>,
        has_passed: bool,
    },
    Earmark(Earmark),
    /// Nothing more starts in this round.
    Conclude(Findings),
    Preempt(Preemption),
}

/// What a round has learned, for the next to start from.
pub struct Findings {
    /// Whether each of these shapes fits nowhere.
    pub blocked: Vec<(ShapeId, bool)>,
    /// Whether idle workers could hold each of these shapes.
    pub servable: BTreeMap<ShapeId, bool>,
    /// The round ended because nothing more could start, and not for its budget.
    pub is_complete: bool,
}

/// One plan.
pub struct Round {
    step: Step,
    /// How much more may start, by the weight of each shape. A plain task weighs 1.
    budget: usize,
    /// The tiers that are still to be served, the present one first, with their shapes.
    tiers: BTreeMap<Tier, Vec<ShapeId>>,
    /// The shapes that fitted somewhere when the round began.
    tried: Vec<ShapeId>,
    /// Those that still do, as far as is known.
    open: BTreeSet<ShapeId>,
    blocked: Vec<(ShapeId, bool)>,
    servable: Servable,
    has_earmarked: bool,
    /// When the earmarked job should have its room.
    likely_start: Option<Millis>,
    gangs: Rc<PassedGangs>,
}

enum Step {
    Review,
    Survey,
    BeginTier,
    /// The user is the one whose task has just started.
    InOrder(Lineup, Option<UserId>),
    BeginBackfill,
    FindShort(Outlook),
    /// The picks are in reverse. `guarded` is out of date once something has started.
    StartShort {
        picks: Vec<Pick>,
        guarded: Option<Draft>,
    },
    /// Works out anew what the earmarked job needs.
    Guard(Option<(Lineup, UserId)>),
    FillBeside {
        lineup: Option<Lineup>,
        guarded: Draft,
    },
    EndTier,
    Conclude,
    Preempt,
    Over,
}

enum Try {
    Starts(Decision),
    /// It can't for this user in this round.
    Barred,
    NoRoom,
}

type Next = (Step, Option<Decision>);

impl Round {
    pub fn new(budget: usize) -> Self {
        let (tiers, tried, open, blocked, servable, gangs) = Default::default();
        Self {
            step: Step::Review,
            budget,
            tiers,
            tried,
            open,
            blocked,
            servable,
            has_earmarked: false,
            likely_start: None,
            gangs,
        }
    }

    pub fn decide(&mut self, state: &ClusterState) -> Option<Decision> {
        loop {
            let (step, decision) = match mem::replace(&mut self.step, Step::Over) {
                Step::Review => (Step::Survey, windows::review(state, &mut self.servable).map(Decision::Review)),
                Step::Survey => self.survey(state),
                Step::BeginTier => (self.begin_tier(state), None),
                Step::InOrder(lineup, started) => self.serve_in_order(state, lineup, started),
                Step::BeginBackfill => self.begin_backfill(state),
                Step::FindShort(outlook) => {
                    (Step::StartShort { picks: self.short_jobs(state, &outlook), guarded: Some(outlook.guarded) }, None)
                }
                Step::StartShort { picks, guarded } => self.start_short(state, picks, guarded),
                Step::Guard(started) => guard(state, started),
                Step::FillBeside { lineup, guarded } => self.fill_beside(state, lineup, &guarded),
                Step::EndTier => {
                    self.tiers.pop_first();
                    (Step::BeginTier, None)
                }
                Step::Conclude => (Step::Preempt, Some(Decision::Conclude(self.findings(state)))),
                Step::Preempt => (Step::Over, preemption::search(state).map(Decision::Preempt)),
                Step::Over => return None,
            };
            self.step = step;
            if decision.is_some() {
                return decision;
            }
        }
    }

    /// Sorts the shapes into tiers, and finds those that fit somewhere.
    fn survey(&mut self, state: &ClusterState) -> Next {
        for (id, waiting) in state.backlog.awake_shapes() {
            state.examine(state.backlog.awake_lines(id).find_map(|(_, line)| Some(line.tickets.first()?.job)));
            let shape = &waiting.shape;
            let Some(tier) = Tier::of(&state.config, &shape.queue)
                .filter(|_| eligibility::lacking_resource(state, &shape.demand.resources).is_none())
            else {
                // It misses the news of free room, so it must look everywhere next time.
                self.blocked.extend(waiting.is_blocked.then_some((id, false)));
                continue;
            };
            self.tiers.entry(tier).or_default().push(id);
            if candidates(state, shape, waiting.is_blocked).next().is_some() {
                self.tried.push(id);
            } else {
                self.blocked.extend((!waiting.is_blocked).then_some((id, true)));
            }
        }
        self.open = self.tried.iter().copied().collect();
        (Step::BeginTier, None)
    }

    fn begin_tier(&self, state: &ClusterState) -> Step {
        match self.tiers.first_key_value() {
            Some(_) if self.has_earmarked => Step::BeginBackfill,
            Some((tier, shapes)) if !self.is_spent(state) => Step::InOrder(Lineup::new(state, *tier, shapes), None),
            _ => Step::Conclude,
        }
    }

    /// Starts jobs up to the first that is blocked, but could fit one day.
    fn serve_in_order(&mut self, state: &ClusterState, mut lineup: Lineup, started: Option<UserId>) -> Next {
        if let Some(user) = started {
            lineup.started(state, user);
        }
        while !self.is_spent(state)
            && let Some((pick, is_aged)) = lineup.first(state)
        {
            match self.try_start(state, pick, &Draft::default(), false) {
                Try::Starts(decision) => {
                    let brief = if is_aged { self.start_brief(state, &mut lineup, pick) } else { None };
                    let (user, decision) = brief.unwrap_or((pick.user, decision));
                    return (Step::InOrder(lineup, Some(user)), Some(decision));
                }
                Try::Barred => lineup.drop_line(state, pick.user),
                Try::NoRoom if self.servable.contains(state, pick.shape) => {
                    self.has_earmarked = true;
                    return (
                        Step::BeginBackfill,
                        Some(Decision::Earmark(earmark::for_job(state, pick.ticket.job, is_aged))),
                    );
                }
                Try::NoRoom => lineup.drop_shape(state, pick.shape),
            }
        }
        (Step::EndTier, None)
    }

    /// An old job that starts may fill the cluster for hours, and the next old one after it. Brief work goes first.
    fn start_brief(&mut self, state: &ClusterState, lineup: &mut Lineup, aged: Pick) -> Option<(UserId, Decision)> {
        lineup.brief_before(state, aged).into_iter().find_map(|pick| {
            match self.try_start(state, pick, &Draft::default(), false) {
                Try::Starts(decision) => Some((pick.user, decision)),
                Try::Barred | Try::NoRoom => None,
            }
        })
    }

    fn begin_backfill(&mut self, state: &ClusterState) -> Next {
        // What has started in this round may have taken the room that a shape had.
        self.open.retain(|id| {
            state
                .backlog
                .get(*id)
                .is_some_and(|waiting| candidates(state, &waiting.shape, waiting.is_blocked).next().is_some())
        });
        if let Some(mut tier) = self.tiers.first_entry() {
            tier.get_mut().retain(|id| self.open.contains(id));
        }
        if self.is_spent(state) || self.shapes().is_empty() {
            return (Step::EndTier, None);
        }
        self.gangs = Rc::new(PassedGangs::find(state, |shape| self.servable.contains(state, shape)));
        match earmark::outlook(state) {
            Some(outlook) => {
                let earmark = outlook.earmark.clone();
                self.likely_start = Some(outlook.likely);
                (Step::FindShort(outlook), Some(Decision::Earmark(earmark)))
            }
            None => (Step::FillBeside { lineup: None, guarded: Draft::default() }, None),
        }
    }

    /// The jobs that fit the earmarked workers and should be gone in time. The last has waited longest for its
    /// length, which favours short jobs and yet lets a longer one have its turn.
    fn short_jobs(&self, state: &ClusterState, outlook: &Outlook) -> Vec<Pick> {
        let earmarked = state.backlog.earmark().map_or(&[][..], |held| &held.workers);
        let fits_there = |shape: &Shape| {
            shape.is_gang() || earmarked.iter().any(|id| filters::has_room(state, shape, &state.fleet[*id]))
        };
        let (mut short, mut judge) = (Vec::new(), Judge::new(state, &self.gangs, self.likely_start));
        for &shape in self.shapes().iter().filter(|id| fits_there(&state.backlog[**id].shape)) {
            for (user, line) in state.backlog.awake_lines(shape) {
                for &ticket in line.tickets.iter().take(BACKFILL_DEPTH) {
                    let job = &state.jobs[ticket.job];
                    if let Some(ms) = outlook.lets_pass(state, job)
                        && judge.gives_way(job, &state.backlog[shape].shape, true).is_none()
                    {
                        let waited = state.now.saturating_sub(job.waiting_since);
                        short.push((waited as f64 / ms.max(1) as f64, ms, Pick { user, shape, ticket }));
                    }
                }
            }
        }
        short.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2.ticket).cmp(&(b.1, b.2.ticket))));
        short.into_iter().rev().map(|(.., pick)| pick).collect()
    }

    fn start_short(&mut self, state: &ClusterState, mut picks: Vec<Pick>, guarded: Option<Draft>) -> Next {
        while !self.is_spent(state)
            && let Some(&pick) = picks.last()
        {
            state.examine(Some(pick.ticket.job));
            if state.backlog.listing(pick.ticket.job).is_some()
                && let Try::Starts(decision) = self.try_start(state, pick, &Draft::default(), true)
            {
                return (Step::StartShort { picks, guarded: None }, Some(decision));
            }
            picks.pop();
        }
        (guarded.map_or(Step::Guard(None), |guarded| Step::FillBeside { lineup: None, guarded }), None)
    }

    /// Starts a job that leaves the earmarked one its room.
    fn fill_beside(&mut self, state: &ClusterState, lineup: Option<Lineup>, guarded: &Draft) -> Next {
        let Some(mut lineup) = lineup.or_else(|| self.lineup_beside(state, guarded)) else {
            return (Step::EndTier, None);
        };
        let gangs = Rc::clone(&self.gangs);
        let mut judge = Judge::new(state, &gangs, self.likely_start);
        while !self.is_spent(state) {
            lineup.drop_while(state, |job, shape| judge.gives_way(job, shape, false).is_some());
            let Some((pick, _)) = lineup.first(state) else { break };
            match self.try_start(state, pick, guarded, false) {
                Try::Starts(decision) => return (Step::Guard(Some((lineup, pick.user))), Some(decision)),
                Try::Barred => lineup.drop_line(state, pick.user),
                Try::NoRoom => lineup.drop_shape(state, pick.shape),
            }
        }
        (Step::EndTier, None)
    }

    /// Most rounds find no shape with room here, and so rank nobody.
    fn lineup_beside(&self, state: &ClusterState, guarded: &Draft) -> Option<Lineup> {
        let has_room = |id: &ShapeId| {
            let Some(waiting) = state.backlog.get(*id) else { return false };
            let fits = |worker| filters::fits(state, &waiting.shape, &state.fleet[worker], guarded.used(state, worker));
            waiting.shape.is_gang() || candidates(state, &waiting.shape, waiting.is_blocked).any(fits)
        };
        let (tier, shapes) = self.tiers.first_key_value()?;
        let shapes: Vec<ShapeId> = shapes.iter().copied().filter(has_room).collect();
        (!shapes.is_empty()).then(|| Lineup::new(state, *tier, &shapes))
    }

    /// `guarded` stands in for what some workers hold. A job that `passes` goes only on the earmarked ones.
    fn try_start(&mut self, state: &ClusterState, pick: Pick, guarded: &Draft, passes: bool) -> Try {
        let waiting = &state.backlog[pick.shape];
        let shape = &*waiting.shape;
        if eligibility::is_barred(state, shape, pick.user) {
            return Try::Barred;
        }
        let is_blocked = waiting.is_blocked && !shape.is_gang();
        if !self.open.contains(&pick.shape) || candidates(state, shape, is_blocked).next().is_none() {
            self.open.remove(&pick.shape);
            return Try::NoRoom;
        }
        let earmarked = state.backlog.earmark().filter(|_| passes && !shape.is_gang()).map(|held| &held.workers);
        let is_allowed = |id: &WorkerId| {
            earmarked.is_none_or(|earmarked| earmarked.contains(id))
                && !preemption::is_being_cleared(state, *id, &shape.queue)
        };
        let (allowed, job) = (worth_a_look(state, is_blocked).filter(is_allowed), &state.jobs[pick.ticket.job]);
        let fits = |id: &WorkerId| filters::fits(state, shape, &state.fleet[*id], guarded.used(state, *id));
        let workers = match state.fleet.count() > LARGE_FLEET && !shape.is_gang() && !job.spec.is_served() {
            true => Vec::from_iter(allowed.filter(fits).take(COMPARED_IN_LARGE_FLEET)),
            false => Vec::from_iter(allowed),
        };
        let kind = job.spec.is_served().then(|| runs::kind_of(&job.record.user, &job.spec.task));
        let find = |workers: &[WorkerId]| warmth::find_places_for(state, shape, kind, workers, guarded);
        // A job that comes before the earmarked one may take its room, but not while there is other room.
        let spared = state.backlog.earmark().filter(|held| !passes && guarded.is_empty() && held.job != job.id);
        let elsewhere = spared.and_then(|held| {
            let others = Vec::from_iter(workers.iter().copied().filter(|id| held.workers.binary_search(id).is_err()));
            (others.len() < workers.len()).then(|| find(&others))?
        });
        let Some(mut places) = elsewhere.or_else(|| find(&workers)) else {
            return Try::NoRoom;
        };
        if placement::cap_against(state, pick.user, &places).is_some() {
            return Try::Barred;
        }
        places = placement::widen(state, shape, pick.user, &workers, guarded, places);
        self.budget = self.budget.saturating_sub(waiting.weight);
        Try::Starts(match places.pop_if(|_| !shape.is_gang()) {
            Some(place) => Decision::Start { run: runs::next(state, pick, place.worker), place, has_passed: passes },
            None => Decision::Launch { job: pick.ticket.job, places, has_passed: passes },
        })
    }

    fn findings(&mut self, state: &ClusterState) -> Findings {
        state.examine(None);
        // What still fits was held back by something else, and must look everywhere next time.
        let is_blocked = |id: &ShapeId| !self.open.contains(id) || state.fleet.open().is_empty();
        let mut blocked = mem::take(&mut self.blocked);
        blocked.extend(self.tried.iter().map(|id| (*id, is_blocked(id))));
        Findings { blocked, servable: mem::take(&mut self.servable.0), is_complete: self.budget > 0 }
    }

    /// The shapes of the present tier.
    fn shapes(&self) -> &[ShapeId] {
        self.tiers.values().next().map_or(&[], Vec::as_slice)
    }

    fn is_spent(&self, state: &ClusterState) -> bool {
        self.budget == 0 || self.open.is_empty() || state.fleet.open().is_empty()
    }
}

fn guard(state: &ClusterState, started: Option<(Lineup, UserId)>) -> Next {
    let lineup = started.map(|(mut lineup, user)| {
        lineup.started(state, user);
        lineup
    });
    let (guarded, earmark) = earmark::outlook(state).map(|outlook| (outlook.guarded, outlook.earmark)).unzip();
    (Step::FillBeside { lineup, guarded: guarded.unwrap_or_default() }, earmark.map(Decision::Earmark))
}

/// The workers that could take a task of the shape, among those that are worth a look.
fn candidates<'a>(state: &'a ClusterState, shape: &'a Shape, is_blocked: bool) -> impl Iterator<Item = WorkerId> {
    worth_a_look(state, is_blocked).filter(move |id| filters::has_room(state, shape, &state.fleet[*id]))
}

fn worth_a_look(state: &ClusterState, is_blocked: bool) -> impl Iterator<Item = WorkerId> {
    let (open, roomier) = (state.fleet.open(), state.fleet.roomier());
    (if is_blocked { roomier } else { open }).iter().copied().filter(move |id| !is_blocked || open.contains(id))
}
