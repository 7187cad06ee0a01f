//! Finds the least work to stop so that the jobs of a queue with `preempts` can start, or any job can have
//! the cards of an idle task.
//!
//! Work is what would be thrown away: what an allocation costs, times how long it has run. Room
//! that is already being freed is counted first, and nothing else starts in it, so no task is
//! stopped twice for one job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::allocations::{Allocation, Stop};
use fairq_state::backlog::{Shape, ShapeId};
use fairq_state::fleet::WorkerId;
use fairq_state::jobs::Job;

use super::idleness;
use super::order::{Lineup, Pick, Tier};
use crate::placement::{self, Draft, Place, filters, find_places};
use crate::{calendar, eligibility};

/// A search looks at every allocation, so it is made at most this often, and makes room for this many tasks.
const SEARCH_EVERY_MS: u64 = 250;
const TASKS_PER_SEARCH: usize = 64;
/// Tries that make no room cost only their own user, who gets this many in a search.
const FRUITLESS_TRIES: usize = 64;

#[derive(Default)]
pub struct Preemption {
    /// False if it was too soon for a search.
    pub has_searched: bool,
    pub stops: Vec<(WorkerId, Token, Stop)>,
    /// When a further search may find more.
    pub again_at: Option<Millis>,
}

#[derive(Clone, Copy)]
struct Victim {
    work: u128,
    worker: WorkerId,
    token: Token,
    is_idle: bool,
}

/// What the jobs of one queue could stop.
struct Prey {
    victims: Vec<Victim>,
    /// What the workers would hold without all of them. What doesn't fit there is hopeless.
    best_case: Draft,
    /// When the next allocation will have had its `min_run_time`.
    ripe_at: Option<Millis>,
}

struct Search<'a> {
    state: &'a ClusterState,
    /// What the workers will hold once all that is stopping has gone, and the jobs so far have started.
    draft: Draft,
    /// What this search has chosen to stop.
    chosen: BTreeSet<Token>,
    prey: BTreeMap<Arc<str>, Prey>,
    budget: usize,
    found: Preemption,
}

/// `None` if no waiting job may displace anything.
pub(super) fn search(state: &ClusterState) -> Option<Preemption> {
    let has_idlers = !state.allocations.idlers().is_empty();
    if !has_idlers && state.config.queues.values().all(|queue| queue.preempts.0.is_empty()) {
        return None;
    }
    let mut tiers: BTreeMap<Tier, Vec<ShapeId>> = BTreeMap::new();
    for (id, waiting) in state.backlog.awake_shapes() {
        let may_displace = preempts(state, &waiting.shape.queue) || (has_idlers && waiting.shape.wants_cards());
        if let Some(tier) = Tier::of(&state.config, &waiting.shape.queue).filter(|_| may_displace) {
            tiers.entry(tier).or_default().push(id);
        }
    }
    let due_at = Some(state.backlog.searched_at() + SEARCH_EVERY_MS).filter(|_| !tiers.is_empty())?;
    if state.now < due_at {
        return Some(Preemption { again_at: Some(due_at), ..Preemption::default() });
    }

    let mut search = Search::new(state);
    for (tier, shapes) in tiers {
        let (mut lineup, mut fruitless) = (Lineup::new(state, tier, &shapes), BTreeMap::<UserId, usize>::new());
        while search.budget > 0
            && let Some((pick, _)) = lineup.first(state)
        {
            let tries = fruitless.entry(pick.user).or_default();
            *tries += usize::from(search.has_hope(pick) && !search.serve(pick));
            if *tries < FRUITLESS_TRIES { lineup.drop_line(state, pick.user) } else { lineup.drop_user(pick.user) }
        }
    }
    Some(search.found)
}

/// The jobs that would be stopped for one that is not waiting yet. There is none if that would not make room.
pub fn displaced_by<'a>(state: &'a ClusterState, job: &Job, shape: &Shape) -> Vec<&'a Job> {
    let mut search = Search::new(state);
    search.prey.insert(shape.queue.clone(), search.find_prey(&shape.queue));
    let victims = search.make_room(job.id, shape).map(|(_, victims)| victims).unwrap_or_default();
    let ids: BTreeSet<JobId> = victims.iter().filter_map(|victim| state.allocations[victim.token].job()).collect();
    ids.into_iter().filter_map(|id| state.jobs.get(id)).collect()
}

/// Whether a worker's room is promised to queues that preempt, and this is not one.
pub(super) fn is_being_cleared(state: &ClusterState, id: WorkerId, queue: &str) -> bool {
    let worker = &state.fleet[id];
    let is_displaced =
        |token: &Token| state.allocations[*token].stops.values().any(|stop| matches!(stop, Stop::Preempt(_)));
    worker.has_been_preempted && !preempts(state, queue) && worker.allocations.iter().any(is_displaced)
}

fn preempts(state: &ClusterState, queue: &str) -> bool {
    state.config.queues.get(queue).is_some_and(|queue| !queue.preempts.0.is_empty())
}

fn is_stopping(state: &ClusterState, allocation: &Allocation) -> bool {
    !allocation.stops.is_empty() || state.launch_of(allocation).is_some_and(|launch| launch.setback.is_some())
}

impl<'a> Search<'a> {
    fn new(state: &'a ClusterState) -> Self {
        let mut draft = Draft::default();
        for (id, worker) in state.fleet.iter() {
            for allocation in state.held_on(worker).filter(|allocation| is_stopping(state, allocation)) {
                draft.subtract(state, id, &allocation.booking);
            }
        }
        let found = Preemption { has_searched: true, ..Preemption::default() };
        Self { state, draft, chosen: BTreeSet::new(), prey: BTreeMap::new(), budget: TASKS_PER_SEARCH, found }
    }

    /// A quick test that spares most hopeless lines a try.
    fn has_hope(&mut self, pick: Pick) -> bool {
        let (state, shape) = (self.state, &self.state.backlog[pick.shape].shape);
        if eligibility::is_barred(state, shape, pick.user) {
            return false;
        }
        if !self.prey.contains_key(&shape.queue) {
            self.prey.insert(shape.queue.clone(), self.find_prey(&shape.queue));
        }
        let (prey, workers) = (&self.prey[&shape.queue], self.able_workers(shape));
        let has_hope = find_places(state, shape, &workers, &prey.best_case).is_some();
        self.found.again_at = self.found.again_at.into_iter().chain(prey.ripe_at.filter(|_| !workers.is_empty())).min();
        has_hope
    }

    /// Makes room for the tasks of one line. False if it could for none.
    fn serve(&mut self, pick: Pick) -> bool {
        let (state, before) = (self.state, self.budget);
        let shape = &state.backlog[pick.shape].shape;
        let jobs = state
            .backlog
            .line(pick.shape, pick.user)
            .into_iter()
            .flat_map(|line| &line.tickets)
            .map(|ticket| &state.jobs[ticket.job]);
        // A gang is one placement.
        let placements = |job: &Job| {
            if job.spec.is_gang() { 1 } else { job.ready_tasks().min(job.parallel_room()).min(before as u64) as usize }
        };
        let mut promised = Vec::new();
        for job in jobs.flat_map(|job| std::iter::repeat_n(job, placements(job))).take(before) {
            let Some((places, victims)) = self.make_room(job.id, shape) else { break };
            promised.extend(places.iter().cloned());
            let lacks_shared = eligibility::lacking_resource(state, &placement::shared_by(&promised)).is_some();
            if lacks_shared || placement::cap_against(state, pick.user, &promised).is_some() {
                break;
            }
            victims.into_iter().for_each(|victim| self.displace(victim, job));
            places.iter().for_each(|place| self.draft.add(state, place.worker, &place.booking));
            self.budget -= 1;
        }
        self.budget < before
    }

    fn able_workers(&self, shape: &Shape) -> Vec<WorkerId> {
        self.state.fleet.ids_where(|worker| worker.takes_work() && filters::could_hold(self.state, shape, worker))
    }

    fn find_prey(&self, queue: &str) -> Prey {
        let state = self.state;
        // The room of a task in a reservation would be of no use to others.
        let is_free_game = |held: &&Allocation| {
            !is_stopping(state, held)
                && !self.chosen.contains(&held.token)
                && calendar::of_allocation(state, held).is_none()
        };
        let mut prey = Prey { victims: Vec::new(), best_case: self.draft.clone(), ripe_at: None };
        let lower = &state.config.queues[queue].preempts;
        for (worker, allocation) in state
            .fleet
            .iter()
            .flat_map(|(id, worker)| state.held_on(worker).filter(is_free_game).map(move |held| (id, held)))
        {
            // `max_lost: 0` promises that a task never runs twice.
            let Some(job) = state
                .job_of(allocation)
                .filter(|job| lower.contains(&job.record.queue) && job.max_lost() > 0 && allocation.host().is_none())
            else {
                continue;
            };
            let began = allocation.began_at();
            let ripe_at = began + state.config.queues[&job.record.queue].min_run_time_ms();
            if ripe_at > state.now {
                prey.ripe_at = prey.ripe_at.into_iter().chain([ripe_at]).min();
                continue;
            }
            let members = if job.spec.is_gang() { job.spec.task_count() } else { 1 };
            let work = u128::from(allocation.held.cost * members) * u128::from(state.now - began + 1);
            prey.victims.push(Victim { work, worker, token: allocation.token, is_idle: false });
        }
        let idle = idleness::idle_allocations(state).filter(is_free_game);
        prey.victims.extend(idle.filter_map(|held| {
            Some(Victim { work: 0, worker: state.fleet.id(&held.worker)?, token: held.token, is_idle: true })
        }));
        let all: BTreeSet<(WorkerId, Token)> =
            prey.victims.iter().map(|victim| (victim.worker, victim.token)).collect();
        for (worker, token) in all {
            prey.best_case.subtract(state, worker, &state.allocations[token].booking);
        }
        prey
    }

    /// Where the shape could go, and who would have to stop for it.
    fn make_room(&self, job: JobId, shape: &Shape) -> Option<(Vec<Place>, Vec<Victim>)> {
        let (state, workers) = (self.state, self.able_workers(shape));
        if let Some(places) = find_places(state, shape, &workers, &self.draft) {
            return Some((places, Vec::new()));
        }
        let is_usable = |victim: &Victim| {
            let may_reclaim = || shape.wants_cards() && state.allocations[victim.token].job() != Some(job);
            !self.chosen.contains(&victim.token)
                && workers.binary_search(&victim.worker).is_ok()
                && (!victim.is_idle || may_reclaim())
        };
        let mut victims: Vec<Victim> = self.prey[&shape.queue].victims.iter().copied().filter(is_usable).collect();
        let idle: BTreeSet<Token> = victims.iter().filter(|victim| victim.is_idle).map(|victim| victim.token).collect();
        victims.retain(|victim| victim.is_idle || !idle.contains(&victim.token));
        if shape.is_gang() {
            victims.sort_by_key(|victim| victim.work);
            return fewest(state, shape, &workers, &self.draft, &victims);
        }
        victims.sort_by_key(|victim| (victim.worker, victim.work));
        let mut choices = Vec::new();
        for own in victims.chunk_by(|a, b| a.worker == b.worker) {
            let (worker, draft) = ([own[0].worker], self.draft.of(own[0].worker));
            choices.extend(fewest(state, shape, &worker, &draft, own));
            choices.extend(own.chunks(1).find_map(|alone| fewest(state, shape, &worker, &draft, alone)));
        }
        choices
            .into_iter()
            .min_by_key(|(_, victims)| (victims.iter().map(|victim| victim.work).sum::<u128>(), victims.len()))
    }

    /// Stops a victim, with the rest of its gang.
    fn displace(&mut self, victim: Victim, by: &Job) {
        let (state, record) = (self.state, &by.record);
        let allocation = &state.allocations[victim.token];
        let stop = match victim.is_idle {
            true => Stop::Idle(idleness::reason(allocation, by)),
            false => Stop::Preempt(Reason::new(
                Code::Preempted,
                format!("preempted by job {} of {}, in queue {}", by.id, record.user, record.queue),
            )),
        };
        let gang = allocation.kept_for().and_then(|id| state.jobs.get(id)).map(|job| job.allocations.clone());
        for allocation in
            gang.unwrap_or_else(|| [victim.token].into()).into_iter().map(|token| &state.allocations[token])
        {
            if let Some(worker) = state.fleet.id(&allocation.worker)
                && allocation.stops.is_empty()
                && self.chosen.insert(allocation.token)
            {
                self.draft.subtract(state, worker, &allocation.booking);
                self.found.stops.push((worker, allocation.token, stop.clone()));
            }
        }
    }
}

/// Takes victims in order until the shape fits, and then spares those that it doesn't need.
fn fewest(
    state: &ClusterState,
    shape: &Shape,
    workers: &[WorkerId],
    draft: &Draft,
    victims: &[Victim],
) -> Option<(Vec<Place>, Vec<Victim>)> {
    let booking = |victim: &Victim| &state.allocations[victim.token].booking;
    let without = |victims: &[Victim]| {
        let mut draft = draft.clone();
        victims.iter().for_each(|victim| draft.subtract(state, victim.worker, booking(victim)));
        find_places(state, shape, workers, &draft).map(|places| (places, draft))
    };
    without(victims)?;
    let counts: Vec<usize> = (1..=victims.len()).collect();
    let too_few = counts.partition_point(|count| without(&victims[..*count]).is_none());
    let taken = &victims[..victims.len().min(too_few + 1)];
    let (mut places, mut draft) = without(taken)?;
    let used: BTreeSet<WorkerId> = places.iter().map(|place| place.worker).collect();
    let among: Vec<WorkerId> = used.iter().copied().collect();
    let mut needed = Vec::new();
    for victim in taken.iter().rev().filter(|victim| used.contains(&victim.worker)) {
        draft.add(state, victim.worker, booking(victim));
        match find_places(state, shape, &among, &draft) {
            Some(others) => places = others,
            None => {
                draft.subtract(state, victim.worker, booking(victim));
                needed.push(*victim);
            }
        }
    }
    Some((places, needed))
}
