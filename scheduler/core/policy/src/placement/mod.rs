//! Finds the workers and cards for a task or a whole gang: [`filters`] rule workers out, and scores choose
//! among the rest.

pub mod filters;
mod gangs;
pub(crate) mod nvlink;
pub mod obstacles;
pub mod packing;
pub mod pinned;
mod scores;
pub mod warmth;

use std::collections::BTreeMap;

use fairq_common::protocol::Booking;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Shape, Start};
use fairq_state::fleet::{Used, Worker, WorkerId};

pub(crate) use self::gangs::widen;
use self::scores::Choice;
use crate::calendar;
use crate::fair_share::{self, Cap};

/// Where one task goes.
#[derive(Clone, Debug)]
pub struct Place {
    pub worker: WorkerId,
    pub booking: Booking,
    /// What it takes of cluster-wide resources.
    pub shared: BTreeMap<String, u64>,
}

/// What would be booked on some workers, if things went as it is being tried.
#[derive(Clone, Default)]
pub struct Draft(BTreeMap<WorkerId, Used>);

impl Draft {
    pub(crate) fn used<'a>(&'a self, state: &'a ClusterState, id: WorkerId) -> &'a Used {
        self.0.get(&id).unwrap_or(&state.fleet[id].used)
    }

    pub(crate) fn add(&mut self, state: &ClusterState, id: WorkerId, booking: &Booking) {
        self.edit(state, id).add(&state.fleet[id].record.offer, booking);
    }

    pub(crate) fn subtract(&mut self, state: &ClusterState, id: WorkerId, booking: &Booking) {
        self.edit(state, id).subtract(&state.fleet[id].record.offer, booking);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The part about one worker.
    pub(crate) fn of(&self, id: WorkerId) -> Self {
        Self(self.0.get(&id).map(|used| (id, used.clone())).into_iter().collect())
    }

    /// For these workers alone, the more of this and of what they hold now.
    pub(crate) fn with_present(&self, state: &ClusterState, workers: &[WorkerId]) -> Self {
        self.most_with(state, &Self::default(), workers)
    }

    /// For these workers alone, the more of this and of `other`.
    pub(crate) fn most_with(&self, state: &ClusterState, other: &Self, workers: &[WorkerId]) -> Self {
        Self(workers.iter().map(|id| (*id, self.used(state, *id).most_with(other.used(state, *id)))).collect())
    }

    pub(crate) fn has(&self, id: WorkerId) -> bool {
        self.0.contains_key(&id)
    }

    /// The part about these workers, each of which it then [`has`](Self::has).
    pub(crate) fn of_all(&self, state: &ClusterState, workers: &[WorkerId]) -> Self {
        Self(workers.iter().map(|id| (*id, self.used(state, *id).clone())).collect())
    }

    /// Takes what `other` has of a worker, unless this has the worker already.
    pub(crate) fn inherit(&mut self, state: &ClusterState, other: &Self, id: WorkerId) {
        self.0.entry(id).or_insert_with(|| other.used(state, id).clone());
    }

    fn edit(&mut self, state: &ClusterState, id: WorkerId) -> &mut Used {
        self.0.entry(id).or_insert_with(|| state.fleet[id].used.clone())
    }
}

/// A place among `workers` for the task, or for each member of a gang in rank order.
pub fn find_places(state: &ClusterState, shape: &Shape, workers: &[WorkerId], draft: &Draft) -> Option<Vec<Place>> {
    if !shape.is_gang() {
        return Some(vec![best_place(state, shape, workers, draft)?]);
    }
    gangs::places(state, shape, workers, draft)
}

/// Whether the workers that are ready could hold the shape if they were idle.
pub(crate) fn is_servable(state: &ClusterState, shape: &Shape) -> bool {
    would_fit(state, shape, Worker::is_ready, |id| &state.fleet[id].vacant)
}

/// Whether the shape would fit if the present workers were idle, had the use of all their cards, and had nothing
/// planned.
pub fn could_ever_fit(state: &ClusterState, shape: &Shape) -> bool {
    let nothing = Used::default();
    would_fit(state, &shape.starting(Start::Whenever), |worker| !worker.is_lost(), |_| &nothing)
}

/// The `max_gpus` that these places would break.
pub(crate) fn cap_against<'a>(state: &'a ClusterState, user: UserId, places: &[Place]) -> Option<Cap<'a>> {
    let gpus =
        places.iter().map(|place| fair_share::held(&place.booking, &state.fleet[place.worker].record.offer).gpus);
    fair_share::broken_cap(&state.accounts, user, gpus.sum())
}

/// What these places take of each cluster-wide resource.
pub(crate) fn shared_by(places: &[Place]) -> BTreeMap<String, u64> {
    let mut wanted = BTreeMap::new();
    for (name, amount) in places.iter().flat_map(|place| &place.shared) {
        *wanted.entry(name.clone()).or_default() += amount;
    }
    wanted
}

fn would_fit<'a>(
    state: &ClusterState,
    shape: &Shape,
    is_chosen: impl Fn(&Worker) -> bool,
    used: impl Fn(WorkerId) -> &'a Used,
) -> bool {
    let holds = |id, worker| shape.parts().any(|part| filters::fits(state, part, worker, used(id)));
    let mut able = state.fleet.iter().filter(|(id, worker)| is_chosen(worker) && holds(*id, worker)).map(|(id, _)| id);
    if !shape.is_gang() {
        return able.next().is_some();
    }
    let workers: Vec<WorkerId> = able.collect();
    find_places(state, shape, &workers, &Draft(workers.iter().map(|id| (*id, used(*id).clone())).collect())).is_some()
}

fn best_place(state: &ClusterState, shape: &Shape, workers: &[WorkerId], draft: &Draft) -> Option<Place> {
    let demand = &shape.demand;
    let choice =
        |id: WorkerId| Choice { mix: &state.mix, demand, worker: &state.fleet[id], used: draft.used(state, id) };
    let mut fitting = workers
        .iter()
        .copied()
        .filter(|id| filters::fits(state, shape, &state.fleet[*id], draft.used(state, *id)))
        .peekable();
    let first = fitting.next()?;
    let id = if fitting.peek().is_some() {
        fitting.chain([first]).min_by_key(|id| (scores::of(&choice(*id)), *id))?
    } else {
        first
    };

    let Choice { mix, worker, used, .. } = choice(id);
    let room = || calendar::room_for(state, shape, worker, used);
    let cards = if demand.gpus > 0 { packing::best_cards(mix, demand, worker, &room()).0 } else { Vec::new() };
    let cards = cards
        .into_iter()
        .map(|at| &worker.record.offer.cards[at])
        .map(|card| (card.uuid.clone(), card.taken_by(demand.gpu_memory)))
        .collect();
    Some(place_on(state, shape, id, cards))
}

fn place_on(state: &ClusterState, Shape { demand, .. }: &Shape, id: WorkerId, cards: Vec<(String, u64)>) -> Place {
    let amounts = demand.resources.iter().map(|(name, amount)| (name.clone(), *amount));
    let (shared, resources) = amounts.partition(|(name, _)| state.config.resources.contains_key(name));
    Place { worker: id, booking: Booking { cpus: demand.cpus(), memory: demand.memory, cards, resources }, shared }
}
