//! Estimates when each waiting job starts, by playing the backlog forward with forecast run times.
//!
//! It is a sketch of the planner, and decides nothing: jobs start by rank and fair share until one is blocked, that
//! one earmarks its room, and the rest fill in. It knows of no job that has yet to arrive, and its work is bounded.

mod allowances;
mod lines;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use fairq_common::JobId;
use fairq_common::protocol::Booking;
use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::allocations::Allocation;
use fairq_state::backlog::Shape;
use fairq_state::estimates::Estimates;
use fairq_state::fleet::WorkerId;

use self::allowances::Allowances;
use self::lines::Line;
use crate::placement::{Draft, Place, filters, find_places};
use crate::{calendar, fair_share, forecast};

/// What one projection may cost, in tries of a task on a worker. Jobs that it doesn't reach have no estimate.
const STEPS: usize = 200_000;
const STEPS_PER_PLACE: usize = 8;
/// A try looks at each reservation on its worker, and this many cost as much as the rest of it.
const RESERVATIONS_PER_STEP: usize = 8;
/// What a task with neither a limit nor a history is taken to run. What follows it on its worker has no estimate.
const BLIND_MS: u64 = 3_600_000;

struct Projection<'a> {
    state: &'a ClusterState,
    now: Millis,
    draft: Draft,
    /// By their ends, and then by number.
    running: BTreeMap<(Millis, usize), Running>,
    started: usize,
    lines: Vec<Line<'a>>,
    allowances: Allowances,
    earmark: Option<Earmark>,
    /// The workers on which an end has been taken that nothing foretold.
    doubtful: BTreeSet<WorkerId>,
    starts: HashMap<JobId, Millis>,
    /// How many jobs have yet to start their first task.
    unreached: usize,
    steps: usize,
    most_steps: usize,
}

struct Running {
    user: Option<UserId>,
    place: Place,
    gpus: u64,
    is_blind: bool,
}

struct Earmark {
    job: JobId,
    at: Millis,
    /// What its workers will hold once it has started.
    then: Draft,
}

/// When each waiting job should start its next task.
pub fn project(state: &ClusterState) -> Estimates {
    let lines = Line::all(state);
    let most_reserved = state.fleet.iter().map(|(_, worker)| state.reservations.on(&worker.record.name).count()).max();
    let weight = 1 + most_reserved.unwrap_or(0) / RESERVATIONS_PER_STEP;
    let mut projection = Projection {
        state,
        now: state.now,
        draft: Draft::default(),
        running: BTreeMap::new(),
        started: 0,
        unreached: lines.iter().map(Line::jobs).sum(),
        allowances: Allowances::new(state, lines.iter().map(|line| line.user)),
        steps: lines.len() * STEPS_PER_PLACE,
        most_steps: STEPS / weight,
        lines,
        earmark: None,
        doubtful: BTreeSet::new(),
        starts: HashMap::new(),
    };
    if projection.unreached > 0 {
        projection.play();
    }
    Estimates { starts: projection.starts, steps: projection.steps * weight }
}

/// When an allocation should end, unless nothing foretells that.
pub fn end_of(state: &ClusterState, allocation: &Allocation) -> Option<Millis> {
    let (job, began) = (state.job_of(allocation)?, allocation.began_at());
    let (limit, ran) = (job.record.time_limit_ms, state.now.saturating_sub(began));
    if !allocation.stops.is_empty() {
        return Some(state.now + job.grace_ms().min(ran));
    }
    // One that has outrun its like is taken to be halfway.
    let usual = forecast::usual(state, job).or(allocation.forecast_ms).map(|ms| if ms > ran { ms } else { 2 * ran });
    Some(began + usual.into_iter().chain(limit).min()?.max(ran))
}

impl Projection<'_> {
    fn play(&mut self) {
        let state = self.state;
        for (id, worker) in state.fleet.iter() {
            for allocation in worker.allocations.iter().map(|token| &state.allocations[*token]) {
                let (booking, shared) = (allocation.booking.clone(), allocation.shared.clone());
                let (end, user) = (end_of(state, allocation), state.accounts.id(&allocation.user));
                let guess = 2 * state.now - allocation.began_at().min(state.now);
                let place = Place { worker: id, booking, shared };
                self.run(
                    end.unwrap_or(guess),
                    Running { user, place, gpus: allocation.held.gpus, is_blind: end.is_none() },
                );
            }
        }
        // What could start now has started, unless a plan is still due.
        if state.needs_plan() {
            self.start_what_fits();
        }
        while self.has_work() && self.pass_time() {
            self.start_what_fits();
        }
    }

    fn has_work(&self) -> bool {
        self.unreached > 0 && self.steps < self.most_steps
    }

    /// Goes on to the next time at which a task ends or a rule changes. False if there is none.
    fn pass_time(&mut self) -> bool {
        let state = self.state;
        let change = state.reservations.iter().flat_map(|it| [it.from, it.until]).filter(|at| *at > self.now).min();
        let end = self.running.keys().next().map(|(at, _)| *at);
        let Some(next) = [end, change, self.allowances.next_return()].into_iter().flatten().min() else { return false };
        self.steps += self.lines.len() + state.reservations.count();
        self.allowances.pass(self.now, next);
        self.now = self.now.max(next);
        let mut roomier = if change == Some(next) { state.fleet.ids_where(|_| true) } else { Vec::new() };
        while let Some(ended) = self.running.first_entry().filter(|first| first.key().0 <= next) {
            let Running { user, place, gpus, is_blind } = ended.remove();
            self.draft.subtract(state, place.worker, &place.booking);
            self.allowances.release(state, user, gpus, &place.shared);
            self.doubtful.extend(is_blind.then_some(place.worker));
            roomier.push(place.worker);
        }
        roomier.retain(|id| state.fleet[*id].takes_work());
        for line in &mut self.lines {
            line.move_to(self.now);
            line.room.extend(&roomier);
            self.steps += roomier.len();
        }
        true
    }

    fn start_what_fits(&mut self) {
        let mut waiting = Vec::from_iter((0..self.lines.len()).filter(|at| self.may_start(*at)));
        while self.has_work()
            && let Some(first) = (0..waiting.len())
                .min_by(|a, b| self.lines[waiting[*a]].compare(&self.lines[waiting[*b]], &self.allowances, self.now))
        {
            self.steps += waiting.len();
            let at = waiting[first];
            if self.may_start(at) && self.try_start(at, true) {
                continue;
            }
            waiting.swap_remove(first);
            if self.may_start(at) && self.earmark_for(at) {
                waiting.sort_by_key(|at| self.lines[*at].run_ms());
                for at in waiting {
                    while self.has_work() && self.may_start(at) && self.try_start(at, false) {}
                }
                break;
            }
        }
        self.lines.retain(|line| line.head.is_some());
    }

    fn may_start(&self, at: usize) -> bool {
        let line = &self.lines[at];
        line.head.is_some() && self.allowances.allow(self.state, line.user, line.shape())
    }

    /// Unless it `is_first`, the line's next task must leave the earmarked job its room.
    fn try_start(&mut self, at: usize, is_first: bool) -> bool {
        let (state, line, draft) = (self.state, &mut self.lines[at], &self.draft);
        let mut room = std::mem::take(&mut line.room);
        self.steps += room.len();
        let shape = line.shape();
        room.retain(|id| {
            shape.parts().any(|part| filters::fits(state, part, &state.fleet[*id], draft.used(state, *id)))
        });
        let run_ms = line.run_ms();
        let earmark = self.earmark.as_mut().filter(|earmark| !is_first && self.now + run_ms > earmark.at);
        let (marked, others): (Vec<_>, Vec<_>) =
            room.iter().partition(|id| earmark.as_ref().is_some_and(|it| it.then.has(**id)));
        let sure = Vec::from_iter(others.iter().copied().filter(|id| !self.doubtful.contains(id)));
        let surely = Some(sure)
            .filter(|sure| sure.len() < others.len())
            .and_then(|sure| find_places(state, shape, &sure, draft));
        let places = surely.or_else(|| find_places(state, shape, &others, draft)).or_else(|| {
            let earmark = earmark.filter(|_| !marked.is_empty())?;
            let places = find_places(state, shape, &marked, &earmark.then.most_with(state, draft, &marked))?;
            places.iter().for_each(|place| earmark.then.add(state, place.worker, &place.booking));
            Some(places)
        });
        self.steps +=
            room.len() * STEPS_PER_PLACE * shape.members.iter().map(|(_, count)| *count as usize).sum::<usize>().max(1);
        line.room = room;
        places.map(|places| self.start(at, places)).is_some()
    }

    fn start(&mut self, at: usize, places: Vec<Place>) {
        let (state, line) = (self.state, &mut self.lines[at]);
        let (user, run_ms) = (line.user, line.run_ms());
        // Whatever has run there is gone when the reservation begins.
        let is_cleared = calendar::own(state, &line.shape().stay).is_some_and(|own| own.from == self.now);
        let Some(taken) = line.take(state, self.now) else { return };
        self.earmark.take_if(|earmark| earmark.job == taken.job);
        if taken.is_first {
            self.unreached -= 1;
            if is_cleared || places.iter().all(|place| !self.doubtful.contains(&place.worker)) {
                self.starts.insert(taken.job, self.now);
            }
        }
        for place in places {
            let held = fair_share::held(&place.booking, &state.fleet[place.worker].record.offer);
            self.draft.add(state, place.worker, &place.booking);
            self.allowances.hold(state, user, held, run_ms, &place.shared);
            let running = Running { user: Some(user), place, gpus: held.gpus, is_blind: taken.is_blind };
            self.run(self.now + run_ms, running);
        }
    }

    /// What holds the cards of a reservation to come is gone when that begins, one way or another.
    fn run(&mut self, end: Millis, mut running: Running) {
        let (Place { worker, booking: Booking { cards, .. }, .. }, now) = (&running.place, self.now);
        let kept = self.state.reservations.on(&self.state.fleet[*worker].record.name);
        let kept = kept.filter(|(_, part)| part.cards().is_none() || cards.iter().any(|(uuid, _)| part.has(uuid)));
        let cleared_at = kept.map(|(it, _)| it.from).filter(|from| (now + 1..end).contains(from)).min();
        running.is_blind &= cleared_at.is_none();
        (self.started, self.steps) = (self.started + 1, self.steps + 1);
        self.running.insert((cleared_at.unwrap_or(end), self.started), running);
    }

    /// Finds when and where a blocked line's next task first fits. False if it never does as things stand.
    fn earmark_for(&mut self, at: usize) -> bool {
        let (state, line) = (self.state, &self.lines[at]);
        let Some(job) = line.head.as_ref().map(|head| head.ticket.job) else { return false };
        if self.earmark.as_ref().is_none_or(|earmark| earmark.job != job || earmark.at < self.now) {
            let (opening, steps) = self.opening(line.shape(), &line.room);
            self.steps += steps;
            let Some((at, places, mut then)) = opening else { return false };
            places.iter().for_each(|place| then.add(state, place.worker, &place.booking));
            let workers = Vec::from_iter(places.iter().map(|place| place.worker));
            self.earmark = Some(Earmark { job, at, then: then.of_all(state, &workers) });
        }
        true
    }

    fn opening(&self, shape: &Shape, room: &BTreeSet<WorkerId>) -> (Option<(Millis, Vec<Place>, Draft)>, usize) {
        let (state, mut among, mut steps) = (self.state, Vec::from_iter(room.iter().copied()), 0);
        let mut then = self.draft.of_all(state, &among);
        for ((end, _), Running { place: Place { worker, booking, .. }, .. }) in &self.running {
            steps += 1;
            if !state.fleet[*worker].takes_work() || !filters::could_hold(state, shape, &state.fleet[*worker]) {
                continue;
            }
            then.inherit(state, &self.draft, *worker);
            then.subtract(state, *worker, booking);
            among.retain(|other| shape.is_gang() && other != worker);
            among.push(*worker);
            steps += among.len();
            if let Some(places) = find_places(state, shape, &among, &then) {
                return (Some((*end, places, then)), steps);
            } else if self.steps + steps > self.most_steps {
                break;
            }
        }
        (None, steps)
    }
}
