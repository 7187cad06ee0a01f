//! Stops the least work that lets the jobs of a queue with `preempts` start, or any job have the
//! cards of an idle task.
//!
//! Work is what would be thrown away: what an allocation costs, times how long it has run. Room
//! that is already being freed is counted first, and nothing else starts in it, so no task is
//! stopped twice for one job.

use std::collections::BTreeSet;

use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{JobId, Reason};

use super::backlog::{Shape, ShapeId};
use super::order::Lineup;
use super::placement::{Draft, Place};
use crate::Cluster;
use crate::cluster::Timer;
use crate::workers::WorkerId;
use crate::workers::allocation::{Allocation, Stop};

/// A search looks at every allocation, so it is made at most this often, and for this many tasks.
const SEARCH_EVERY_MS: u64 = 250;
const TASKS_PER_SEARCH: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Victim {
    pub work: u128,
    pub worker: WorkerId,
    pub token: Token,
    /// See [`reclaim`](super::reclaim).
    pub is_idle: bool,
}

impl Cluster {
    pub(super) fn preempt(&mut self) {
        if self.idlers.is_empty() && self.config.queues.values().all(|queue| queue.preempts.0.is_empty()) {
            return;
        }
        let may_displace = |shape: &Shape| self.preempts(shape) || self.may_reclaim(shape);
        let waiting = self.backlog.shapes.iter().filter(|(_, waiting)| may_displace(&waiting.shape));
        let mut shapes: Vec<_> =
            waiting.filter_map(|(id, waiting)| Some((self.tier_of(&waiting.shape.queue)?, *id))).collect();
        if shapes.is_empty() {
            return;
        }
        if self.now < self.searched_at + SEARCH_EVERY_MS {
            self.timers.insert((self.searched_at + SEARCH_EVERY_MS, Timer::Plan));
            return;
        }
        self.searched_at = self.now;
        let mut draft = Draft::default();
        for (id, worker) in self.workers.iter() {
            let stopping = worker
                .allocations
                .iter()
                .map(|token| &self.allocations[token])
                .filter(|allocation| self.is_stopping(allocation));
            stopping.for_each(|allocation| draft.apply(self, id, &allocation.booking, false));
        }
        shapes.sort();
        let mut budget = TASKS_PER_SEARCH;
        for tier in shapes.chunk_by(|a, b| a.0 == b.0) {
            let ids: Vec<ShapeId> = tier.iter().map(|(_, id)| *id).collect();
            let mut lineup = Lineup::new(self, tier[0].0, &ids);
            while budget > 0
                && let Some((pick, _)) = lineup.first()
            {
                let waiting = &self.backlog.shapes[&pick.shape];
                let (shape, line) = (waiting.shape.clone(), &waiting.lines[&pick.user]);
                let tasks = line
                    .tickets
                    .iter()
                    .flat_map(|(_, id)| std::iter::repeat_n(*id, self.startable_tasks(*id).min(budget)));
                let mut promised = Vec::new();
                for id in tasks.take(budget).collect::<Vec<_>>() {
                    budget -= 1;
                    let Some((places, victims)) = self.make_room(id, &shape, &draft) else { break };
                    promised.extend(places.iter().cloned());
                    if self.cap_against(pick.user, &promised).is_some() || self.lacks_shared(&promised) {
                        break;
                    }
                    victims.iter().for_each(|victim| self.displace(*victim, id, &mut draft));
                    places.iter().for_each(|place| draft.apply(self, place.worker, &place.booking, true));
                }
                lineup.drop_line(self, pick);
            }
        }
    }

    fn preempts(&self, shape: &Shape) -> bool {
        self.config.queues.get(&shape.queue).is_some_and(|queue| !queue.preempts.0.is_empty())
    }

    /// How many placements the job waits for. A gang is one.
    fn startable_tasks(&self, id: JobId) -> usize {
        let job = &self.jobs[&id];
        let room = job.spec.max_parallel.map_or(u64::MAX, |most| most - job.allocations.len() as u64);
        if job.spec.is_gang() { 1 } else { job.ready_tasks().min(room) as usize }
    }

    fn lacks_shared(&self, places: &[Place]) -> bool {
        let mut wanted = std::collections::BTreeMap::new();
        places
            .iter()
            .flat_map(|place| &place.shared)
            .for_each(|(name, amount)| *wanted.entry(name.clone()).or_default() += amount);
        self.lacking_resource(&wanted).is_some()
    }

    pub(super) fn is_stopping(&self, allocation: &Allocation) -> bool {
        !allocation.stops.is_empty() || self.launch_of(allocation).is_some_and(|launch| launch.setback.is_some())
    }

    /// Whether a worker's room is promised to queues that preempt, and this is not one.
    pub(super) fn is_being_cleared(&self, id: WorkerId, queue: &str) -> bool {
        let worker = &self.workers[id];
        let is_displaced = |token| self.allocations[token].stops.values().any(|stop| matches!(stop, Stop::Preempt(_)));
        worker.has_been_preempted
            && self.config.queues.get(queue).is_some_and(|queue| queue.preempts.0.is_empty())
            && worker.allocations.iter().any(is_displaced)
    }

    /// Where the shape could go, and who would have to stop for it.
    fn make_room(&mut self, job: JobId, shape: &Shape, draft: &Draft) -> Option<(Vec<Place>, Vec<Victim>)> {
        let able = self.workers.iter().filter(|(_, worker)| worker.takes_work() && self.could_hold(shape, worker));
        let workers: Vec<WorkerId> = able.map(|(id, _)| id).collect();
        if let Some(places) = self.find_places(shape, &workers, draft) {
            return Some((places, Vec::new()));
        }
        let (mut victims, ripe_at) =
            if self.preempts(shape) { self.possible_victims(&shape.queue, &workers) } else { Default::default() };
        if self.may_reclaim(shape) {
            let idle = self.idle_victims(job, &workers);
            victims.retain(|victim| idle.binary_search_by_key(&victim.token, |idle| idle.token).is_err());
            victims.extend(idle);
        }
        self.timers.extend(ripe_at.map(|at| (at, Timer::Plan)));
        if !shape.members.is_empty() {
            victims.sort_by_key(|victim| victim.work);
            return self.fewest(shape, &workers, draft, &victims);
        }
        victims.sort_by_key(|victim| (victim.worker, victim.work));
        let mut choices = Vec::new();
        for own in victims.chunk_by(|a, b| a.worker == b.worker) {
            let (worker, draft) = ([own[0].worker], draft.of(own[0].worker));
            choices.extend(self.fewest(shape, &worker, &draft, own));
            choices.extend(own.chunks(1).find_map(|alone| self.fewest(shape, &worker, &draft, alone)));
        }
        choices
            .into_iter()
            .min_by_key(|(_, victims)| (victims.iter().map(|victim| victim.work).sum::<u128>(), victims.len()))
    }

    /// Takes victims in order until the shape fits, and then spares those that it doesn't need.
    fn fewest(
        &self,
        shape: &Shape,
        workers: &[WorkerId],
        draft: &Draft,
        victims: &[Victim],
    ) -> Option<(Vec<Place>, Vec<Victim>)> {
        let set = |draft: &mut Draft, victim: &Victim, stays| {
            draft.apply(self, victim.worker, &self.allocations[&victim.token].booking, stays)
        };
        let without = |victims: &[Victim]| {
            let mut draft = draft.clone();
            victims.iter().for_each(|victim| set(&mut draft, victim, false));
            self.find_places(shape, workers, &draft).map(|places| (places, draft))
        };
        without(victims)?;
        let counts: Vec<usize> = (1..=victims.len()).collect();
        let taken = &victims[..counts
            [counts.partition_point(|count| without(&victims[..*count]).is_none()).min(counts.len().checked_sub(1)?)]];
        let (mut places, mut draft) = without(taken)?;
        let used: BTreeSet<WorkerId> = places.iter().map(|place| place.worker).collect();
        let among: Vec<WorkerId> = used.iter().copied().collect();
        let mut needed = Vec::new();
        for victim in taken.iter().rev().filter(|victim| used.contains(&victim.worker)) {
            set(&mut draft, victim, true);
            match self.find_places(shape, &among, &draft) {
                Some(others) => places = others,
                None => {
                    set(&mut draft, victim, false);
                    needed.push(*victim);
                }
            }
        }
        Some((places, needed))
    }

    /// The allocations that a queue may stop now, and when it may stop the next one.
    fn possible_victims(&self, queue: &str, workers: &[WorkerId]) -> (Vec<Victim>, Option<Millis>) {
        let (preempts, mut victims, mut ripe_at) = (&self.config.queues[queue].preempts, Vec::new(), None::<Millis>);
        for (worker, token) in
            workers.iter().flat_map(|id| self.workers[*id].allocations.iter().map(|token| (*id, *token)))
        {
            let allocation = &self.allocations[&token];
            let Some(job) = allocation.job().and_then(|id| self.job(id)) else { continue };
            // `max_lost: 0` promises that a task never runs twice.
            if !preempts.contains(&job.record.queue)
                || job.max_lost() == 0
                || allocation.exec.is_some()
                || self.is_stopping(allocation)
            {
                continue;
            }
            let began = allocation.current.as_ref().map_or(allocation.assigned_at, |current| current.at);
            let ripe = began + self.config.queues[&job.record.queue].min_run_time_ms();
            if ripe > self.now {
                ripe_at = Some(ripe_at.map_or(ripe, |at| at.min(ripe)));
                continue;
            }
            let members = if job.spec.is_gang() { job.spec.task_count() } else { 1 };
            victims.push(Victim {
                work: u128::from(allocation.held.cost * members) * u128::from(self.now - began + 1),
                worker,
                token,
                is_idle: false,
            });
        }
        (victims, ripe_at)
    }

    /// Stops a victim, with the rest of its gang.
    fn displace(&mut self, victim: Victim, by: JobId, draft: &mut Draft) {
        let record = &self.jobs[&by].record;
        let stop = match victim.is_idle {
            true => Stop::Idle(self.reclaimed(victim.token, by)),
            false => Stop::Preempt(Reason::new(
                Code::Preempted,
                format!("preempted by job {by} of {}, in queue {}", record.user, record.queue),
            )),
        };
        let gang =
            self.allocations[&victim.token].kept_for.and_then(|id| self.job(id)).map(|job| job.allocations.clone());
        for token in gang.unwrap_or_else(|| [victim.token].into()) {
            let allocation = &self.allocations[&token];
            let Some(worker) = self.workers.id(&allocation.worker).filter(|_| allocation.stops.is_empty()) else {
                continue;
            };
            draft.apply(self, worker, &allocation.booking, false);
            self.workers[worker].has_been_preempted = true;
            self.stop_tasks(token, &stop, |_| true);
        }
    }
}
