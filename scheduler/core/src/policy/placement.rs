//! Finds the workers and cards for a task or a whole gang, and books them.

use std::collections::BTreeMap;

use fairq_common::config::Policy;
use fairq_common::protocol::Booking;
use fairq_common::{JobId, Refusal, text};

use super::backlog::Shape;
use super::fair_share::{self, UserId};
use super::{fit, nvlink, runs};
use crate::workers::allocation::Allocation;
use crate::workers::{Used, Worker, WorkerId};
use crate::{Cluster, Sender};

/// Where one task goes.
#[derive(Clone, Debug)]
pub(crate) struct Place {
    pub worker: WorkerId,
    pub booking: Booking,
    pub shared: BTreeMap<String, u64>,
}

/// What would be booked on some workers, if things went as it is being tried.
#[derive(Clone, Default)]
pub(crate) struct Draft(BTreeMap<WorkerId, Used>);

impl Draft {
    pub fn used<'a>(&'a self, cluster: &'a Cluster, id: WorkerId) -> &'a Used {
        self.0.get(&id).unwrap_or(&cluster.workers[id].used)
    }

    pub fn apply(&mut self, cluster: &Cluster, id: WorkerId, booking: &Booking, add: bool) {
        let worker = &cluster.workers[id];
        self.0.entry(id).or_insert_with(|| worker.used.clone()).apply(&worker.record.offer, booking, add);
    }

    /// The part about one worker.
    pub fn of(&self, id: WorkerId) -> Self {
        Self(self.0.get(&id).map(|used| (id, used.clone())).into_iter().collect())
    }

    /// For these workers alone, the more of this and of what they hold now.
    pub fn with_present(&self, cluster: &Cluster, workers: &[WorkerId]) -> Self {
        Self(workers.iter().map(|id| (*id, self.used(cluster, *id).most_with(&cluster.workers[*id].used))).collect())
    }

    /// Treats these workers as holding `used`.
    pub fn of_all<'a>(workers: &[WorkerId], used: impl Fn(WorkerId) -> &'a Used) -> Self {
        Self(workers.iter().map(|id| (*id, used(*id).clone())).collect())
    }
}

impl Cluster {
    /// A place among `workers` for the task, or for each member of a gang in rank order.
    pub(crate) fn find_places(&self, shape: &Shape, workers: &[WorkerId], draft: &Draft) -> Option<Vec<Place>> {
        if shape.members.is_empty() {
            return Some(vec![self.best_place(shape, workers.iter().copied(), draft)?]);
        }
        let mut members = Vec::new();
        for (at, (member, _)) in shape.members.iter().enumerate() {
            let fits = |id: &WorkerId| fit::fits(&self.config, member, &self.workers[*id], draft.used(self, *id));
            members.push((at, workers.iter().copied().filter(fits).collect::<Vec<_>>()));
        }
        // The members with the least choice go first, and then the largest.
        members.sort_by_key(|(at, choice)| {
            let demand = &shape.members[*at].0.demand;
            (choice.len(), std::cmp::Reverse((demand.gpus, demand.cpus(), demand.memory)))
        });
        let (mut draft, mut places) = (draft.clone(), vec![Vec::new(); members.len()]);
        for (at, mut choice) in members {
            let (member, replicas) = &shape.members[at];
            if shape.is_spread && choice.len() < *replicas as usize {
                return None;
            }
            for _ in 0..*replicas {
                let place = self.best_place(member, choice.iter().copied(), &draft)?;
                draft.apply(self, place.worker, &place.booking, true);
                choice.retain(|id| !shape.is_spread || *id != place.worker);
                places[at].push(place);
            }
        }
        Some(places.concat())
    }

    /// Where its cards are best linked, and then where it strands the least. Between equals, work with
    /// cards takes the fuller worker, and work without the one with the fewest cards free, then the idler.
    fn best_place(&self, shape: &Shape, workers: impl Iterator<Item = WorkerId>, draft: &Draft) -> Option<Place> {
        let demand = &shape.demand;
        let waste = |id: &WorkerId| {
            let (worker, used) = (&self.workers[*id], draft.used(self, *id));
            let offer = &worker.record.offer;
            let free: u64 =
                offer.cards.iter().enumerate().map(|(at, card)| card.memory.saturating_sub(used.card(at))).sum();
            let harm = (self.mix.least_harm(demand, worker, used) * 1e6).round() as i64;
            let cores = if demand.gpus > 0 { offer.cpus - used.cpus } else { used.cpus * 1000 / offer.cpus };
            let links = match demand.gpus > 1 && nvlink::has_links(&offer.cards) {
                true => nvlink::links(&offer.cards, &fit::tightest_cards(demand, worker, used)),
                false => 0,
            };
            (std::cmp::Reverse(links), harm, free, cores, *id)
        };
        let mut fitting =
            workers.filter(|id| fit::fits(&self.config, shape, &self.workers[*id], draft.used(self, *id))).peekable();
        let first = fitting.next()?;
        let id = if fitting.peek().is_some() { fitting.chain([first]).min_by_key(waste)? } else { first };
        let cards = if demand.gpus > 0 {
            self.mix.best_cards(demand, &self.workers[id], draft.used(self, id)).0
        } else {
            Vec::new()
        };
        Some(Place {
            worker: id,
            booking: fit::booking(&self.config, demand, &self.workers[id], &cards),
            shared: fit::shared(&self.config, demand),
        })
    }

    /// Whether the worker could hold a task of the shape if it were idle.
    pub(super) fn could_hold(&self, shape: &Shape, worker: &Worker) -> bool {
        shape.parts().any(|part| fit::fits(&self.config, part, worker, &worker.vacant))
    }

    /// The `max_gpus` that these places would break: whose it is, and the cap.
    pub(super) fn cap_against(&self, user: UserId, places: &[Place]) -> Option<(&str, u64)> {
        let gpus =
            places.iter().map(|place| fair_share::held(&place.booking, &self.workers[place.worker].record.offer).gpus);
        self.accounts.broken_cap(user, gpus.sum()).map(|(owner, cap, _)| (owner, cap))
    }

    /// `place`: starts a job of an external queue on these workers, all or nothing. Each gets one
    /// task, in the order of ranks or indices. False if the job is not unfinished.
    pub fn place(&mut self, id: JobId, workers: &[String], sender: &Sender) -> Result<bool, Refusal> {
        sender.check_admin(&self.config, "place jobs")?;
        self.settle();
        let Some(job) = self.own_job(id, sender)? else { return Ok(false) };
        let (queue, count) = (self.queue(&job.record.queue)?, workers.len() as u64);
        let conflict = |message: String| Refusal::new("conflict", message).at("job");
        if queue.policy != Policy::External {
            return Err(conflict(format!("job {id} is in queue {}, which is not external", job.record.queue)));
        }
        let Some(listing) = job.listing.filter(|_| !queue.paused.0) else {
            let reason = self.own_reasons(job).into_iter().find(|reason| reason.code != "external");
            return Err(conflict(format!(
                "job {id} can't start: {}",
                reason.map_or("no task of it waits".into(), |reason| reason.message)
            )));
        };
        let room =
            job.spec.max_parallel.map_or(u64::MAX, |most| most - job.allocations.len() as u64).min(job.ready_tasks());
        if count > room || (job.spec.is_gang() && count != room) {
            let message = format!(
                "workers has {}, and job {id} has {} to start",
                text::count(count, "name"),
                text::count(room, "task")
            );
            return Err(Refusal::new("invalid_request", message).at("workers"));
        }
        let shape = Shape::of(&job.record.queue, &job.spec);
        let places = self.pinned_places(&shape, workers)?;
        if let Some((owner, cap)) = self.cap_against(listing.user, &places) {
            return Err(Refusal::new("no_room", format!("{owner} may hold {} at once", text::count(cap, "GPU"))));
        }
        if job.spec.is_gang() {
            self.launch(id, places, false);
            return Ok(true);
        }
        for Place { worker, booking, shared } in places {
            let job = self.job_mut(id);
            let (user, kind) = (job.record.user.clone(), runs::kind_of(&job.record.user, &job.spec.task));
            let legs = job.take(1).map(|taken| (id, taken.start, taken.end)).into_iter().collect();
            self.book(worker, Allocation { user, booking, shared, legs, kind, ..Allocation::default() });
        }
        Ok(true)
    }

    fn pinned_places(&self, shape: &Shape, workers: &[String]) -> Result<Vec<Place>, Refusal> {
        let no_room = |message: String| Refusal::new("no_room", message).at("workers");
        let members =
            shape.members.iter().flat_map(|(member, replicas)| std::iter::repeat_n(member, *replicas as usize));
        let (mut draft, mut places, mut shared) = (Draft::default(), Vec::<Place>::new(), BTreeMap::new());
        for (name, task) in workers.iter().zip(members.chain(std::iter::repeat(shape))) {
            let id = self.named_worker(name).map_err(|refusal| refusal.at("workers"))?;
            if shape.is_spread && places.iter().any(|place| place.worker == id) {
                return Err(Refusal::new(
                    "invalid_request",
                    format!("workers has {name} twice, and nodes needs a worker each"),
                )
                .at("workers"));
            }
            if let Some(obstacle) = self.obstacle(task, &self.workers[id], draft.used(self, id)) {
                return Err(no_room(format!("worker {name} {}", super::explain::describe(task, obstacle, 1))));
            }
            places.extend(self.best_place(task, [id].into_iter(), &draft));
            places.last().into_iter().for_each(|place| draft.apply(self, id, &place.booking, true));
            task.demand.resources.iter().for_each(|(name, amount)| *shared.entry(name.clone()).or_default() += amount);
        }
        match self.lacking_resource(&shared) {
            Some((name, free)) => Err(no_room(format!("it needs {} of {name}, and {free} are free", shared[name]))),
            None => Ok(places),
        }
    }
}
