//! Why a job waits, from the same checks that planning makes.

use std::collections::{BTreeMap, HashMap, HashSet};

use fairq_common::config::Policy;
use fairq_common::reason::Code;
use fairq_common::{Reason, State, Timestamp, text, units, view};

use super::backlog::Shape;
use super::fair_share::CARD;
use super::fit::{self, Misfit};
use super::placement::Draft;
use crate::Cluster;
use crate::jobs::Job;
use crate::workers::{Used, Worker, WorkerId};

/// What the workers make of each shape. A page of jobs has few shapes.
pub(crate) type Surveys = HashMap<Shape, Vec<Reason>>;

const CARDS_NAMED: usize = 4;

/// What rules a worker out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Obstacle {
    Busy(Misfit),
    /// Outsiders or faults keep it from the cards that it needs.
    Barred,
    Unavailable,
    Never(Misfit),
}

impl Cluster {
    /// The job as lists show it: with the main reason for which it waits.
    pub(crate) fn explained(&self, job: &Job, surveys: &mut Surveys) -> view::Job {
        let mut view = job.record.view(job.id);
        if view.state == State::Pending && view.reason.is_none() {
            view.reason = self.reasons(job, surveys).into_iter().next();
        }
        view
    }

    /// Every reason that keeps the job's next task from starting, the main one first.
    pub(crate) fn reasons(&self, job: &Job, surveys: &mut Surveys) -> Vec<Reason> {
        let mut reasons = self.own_reasons(job);
        if job.ready_tasks() == 0 {
            return reasons;
        }
        let shape = Shape::of(&job.record.queue, &job.spec);
        reasons.extend(self.cap_reason(job, &shape));
        if let Some((name, free)) = self.lacking_resource(&shape.demand.resources) {
            let total = self.resource(name).map_or(0, |resource| resource.total);
            reasons.push(Reason::new(
                Code::Resource,
                format!(
                    "it needs {} of {name}, and {free} of {total} are free",
                    shape.demand.resources.get(name).unwrap_or(&0)
                ),
            ));
        }
        let survey = |shape: &Shape| match self.survey(shape) {
            Some(reason) => [vec![reason], self.card_reasons(shape)].concat(),
            None => Vec::new(),
        };
        reasons.extend(surveys.entry(shape).or_insert_with_key(survey).clone());
        if reasons.is_empty() {
            reasons.extend(self.reservation_reason(job));
        }
        reasons
    }

    pub(super) fn own_reasons(&self, job: &Job) -> Vec<Reason> {
        let (record, mut reasons) = (&job.record, Vec::new());
        let mut add = |code, message: String| reasons.push(Reason::new(code, message));
        if record.hold {
            add(Code::Held, "it is on hold".into());
        }
        if !record.after.is_empty() {
            let ids: Vec<String> = record.after.iter().take(10).map(u64::to_string).collect();
            let rest = record.after.len() - ids.len();
            let more = if rest > 0 { format!(" and {rest} more") } else { String::new() };
            add(
                Code::Dependency,
                format!("waiting for job{} {}{more} to succeed", if ids.len() > 1 { "s" } else { "" }, ids.join(", ")),
            );
        }
        if let Some(at) = record.not_before.filter(|at| *at > self.now) {
            add(Code::NotBefore, format!("it may not start before {}", Timestamp(at)));
        }
        if let Some(task) =
            job.backing_off.first().map(|position| &job.tried[position]).filter(|_| job.ready_tasks() == 0)
        {
            let cause = task.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
            let wait = units::duration(task.not_before.unwrap_or(0).saturating_sub(self.now));
            add(Code::BackOff, format!("it is tried again in {wait}; attempt {} failed{cause}", task.attempts_made()));
        }
        if let Some(most) =
            job.spec.max_parallel.filter(|most| job.allocations.len() as u64 >= *most && job.ready_tasks() > 0)
        {
            add(Code::MaxParallel, format!("it already runs {}, which is its max_parallel", text::count(most, "task")));
        }
        if let Some(queue) = self.config.queues.get(&record.queue) {
            if queue.paused.0 {
                add(Code::QueuePaused, format!("queue {} is paused", record.queue));
            }
            if queue.policy == Policy::External {
                add(Code::External, format!("queue {} is external, and no program has placed the job", record.queue));
            }
        }
        reasons
    }

    fn cap_reason(&self, job: &Job, shape: &Shape) -> Option<Reason> {
        let (user, demand) = (self.accounts.find_id(&job.record.user)?, &shape.demand);
        let largest =
            || self.workers.iter().flat_map(|(_, worker)| &worker.record.offer.cards).map(|card| card.memory).max();
        let each = demand
            .gpu_memory
            .map_or(CARD, |part| (part as f64 / largest().unwrap_or(part) as f64 * CARD as f64) as u64);
        let (owner, cap, held) = self.accounts.broken_cap(user, u64::from(demand.gpus) * each)?;
        let held = (held as f64 / CARD as f64 * 100.0).round() / 100.0;
        Some(Reason::new(
            Code::MaxGpus,
            format!("{owner} may hold {} at once, and holds {held}", text::count(cap, "GPU")),
        ))
    }

    pub(super) fn obstacle(&self, shape: &Shape, worker: &Worker, used: &Used) -> Option<Obstacle> {
        let room = |used: &Used| fit::check_room(&self.config, &shape.demand, worker, used);
        fit::check_traits(&self.config, shape, worker)
            .and_then(|()| room(&Used::default()))
            .map_err(Obstacle::Never)
            .and_then(|()| if worker.takes_work() { Ok(()) } else { Err(Obstacle::Unavailable) })
            .and_then(|()| room(&worker.vacant).map_err(|_| Obstacle::Barred))
            .and_then(|()| room(used).map_err(Obstacle::Busy))
            .err()
    }

    fn present_workers(&self) -> impl Iterator<Item = (WorkerId, &Worker)> {
        self.workers.iter().filter(|(_, worker)| !worker.is_lost())
    }

    /// Whether it would fit if the chosen workers were idle.
    pub(super) fn could_fit(&self, shape: &Shape, is_chosen: impl Fn(&Worker) -> bool) -> bool {
        self.would_fit(shape, is_chosen, |id| &self.workers[id].vacant)
    }

    /// Whether it would fit if the present workers were idle, and had the use of all their cards.
    fn could_ever_fit(&self, shape: &Shape) -> bool {
        let nothing = Used::default();
        self.would_fit(shape, |worker| !worker.is_lost(), |_| &nothing)
    }

    fn would_fit<'a>(
        &self,
        shape: &Shape,
        is_chosen: impl Fn(&Worker) -> bool,
        used: impl Fn(WorkerId) -> &'a Used,
    ) -> bool {
        let holds = |id, worker| shape.parts().any(|part| fit::fits(&self.config, part, worker, used(id)));
        let mut able = self.workers.iter().filter(|(id, worker)| is_chosen(worker) && holds(*id, worker));
        if shape.members.is_empty() {
            return able.next().is_some();
        }
        let workers: Vec<WorkerId> = able.map(|(id, _)| id).collect();
        self.find_places(shape, &workers, &Draft::of_all(&workers, &used)).is_some()
    }

    /// The outsiders and the faults without which more workers would have room for the shape, now or
    /// once they are idle.
    fn card_reasons(&self, shape: &Shape) -> Vec<Reason> {
        let (mut outsiders, mut faults) = (Vec::new(), Vec::new());
        for (_, worker) in self.workers.iter().filter(|(_, worker)| worker.is_ready() && !worker.used.barred.is_empty())
        {
            let (unbarred, nothing) = (Used { barred: Vec::new(), ..worker.used.clone() }, Used::default());
            let is_kept_out = |part: &&Shape| {
                let fits = |used| fit::fits(&self.config, part, worker, used);
                (fits(&unbarred) && !fits(&worker.used)) || (fits(&nothing) && !fits(&worker.vacant))
            };
            let Some(part) = shape.parts().find(is_kept_out) else { continue };
            for (at, _) in fit::usable_cards(&part.demand, worker, &nothing) {
                let card = &worker.record.offer.cards[at];
                let place = format!("GPU {} of {}", card.label(), worker.record.name);
                match (worker.fault(card), worker.outside(card)) {
                    (Some(fault), _) => faults.push(format!("{place} ({fault})")),
                    (None, 0) => {}
                    (None, bytes) => outsiders.push(format!("{} on {place}", units::size(bytes))),
                }
            }
        }
        let reason = |code, start: &str, items: Vec<String>| {
            let more = items.len().checked_sub(CARDS_NAMED).filter(|more| *more > 0);
            let more = more.map(|more| format!(", and {more} more")).unwrap_or_default();
            let named = items[..items.len().min(CARDS_NAMED)].join(", ");
            (!items.is_empty()).then(|| Reason::new(code, format!("{start} {named}{more}")))
        };
        let outsiders = reason(Code::Outsider, "processes outside fairq hold, or lately held,", outsiders);
        outsiders.into_iter().chain(reason(Code::GpuWithdrawn, "it can't have the withdrawn", faults)).collect()
    }

    /// How many workers are ruled out by what. `None` if there is room.
    fn survey(&self, shape: &Shape) -> Option<Reason> {
        let open: Vec<WorkerId> = self.workers.open.iter().copied().collect();
        if self.find_places(shape, &open, &Draft::default()).is_some() {
            return None;
        }
        if self.present_workers().next().is_none() {
            return Some(Reason::new(Code::NoWorkers, "no worker is connected"));
        }
        let mut parts = Vec::new();
        if !shape.members.is_empty() {
            let tasks = text::count(
                shape.members.iter().map(|(_, replicas)| u64::from(*replicas)).sum(),
                if shape.is_spread { "worker" } else { "task" },
            );
            parts.push(format!("it needs room {} {tasks} at once", if shape.is_spread { "on" } else { "for" }));
        }
        for task in shape.parts().take(5) {
            let mut obstacles: BTreeMap<Option<Obstacle>, u64> = BTreeMap::new();
            self.present_workers()
                .for_each(|(_, worker)| *obstacles.entry(self.obstacle(task, worker, &worker.used)).or_default() += 1);
            for (obstacle, count) in obstacles {
                let cause = obstacle.map_or("could take one task".into(), |obstacle| describe(task, obstacle, count));
                parts.push(format!("{} {cause}", text::count(count, "worker")));
            }
        }
        Some(match self.could_ever_fit(shape) {
            true => Reason::new(Code::Resources, format!("waiting for room: {}", parts.join("; "))),
            false => Reason::new(Code::NoFit, format!("no present worker could hold it: {}", parts.join("; "))),
        })
    }

    /// What to tell the submitter of a job that the present cluster could never start.
    pub(crate) fn warning(&self, job: &Job, seen: &mut HashSet<Shape>) -> Option<String> {
        let shape = Shape::of(&job.record.queue, &job.spec);
        if !seen.insert(shape.clone()) {
            return None;
        }
        let beyond = |(name, amount): (&String, &u64)| {
            let total = self.resource(name).map(|resource| resource.total).filter(|total| total < amount)?;
            Some(format!("it needs {amount} of {name}, and the cluster has {total}"))
        };
        let message = match shape.demand.resources.iter().find_map(beyond) {
            None if self.could_ever_fit(&shape) => return None,
            None => self.survey(&shape)?.message,
            Some(message) => message,
        };
        Some(format!("job {} will wait: {message}", job.id))
    }
}

/// Continues a sentence that starts with `count` workers.
pub(super) fn describe(shape: &Shape, obstacle: Obstacle, count: u64) -> String {
    let demand = &shape.demand;
    let (is, has, lacks) = if count == 1 { ("is", "has", "lacks") } else { ("are", "have", "lack") };
    let (misfit, free) = match obstacle {
        Obstacle::Unavailable => return format!("{is} draining or not answering"),
        Obstacle::Barred => {
            return format!(
                "{} beside outsiders and withdrawn cards",
                describe(shape, Obstacle::Busy(Misfit::Cards), count)
            );
        }
        Obstacle::Busy(misfit) => (misfit, " free"),
        Obstacle::Never(misfit) => (misfit, ""),
    };
    match misfit {
        Misfit::Host => format!("{is} not among its hosts ({})", text::excerpt(&demand.hosts.join(", "))),
        Misfit::QueueHost => format!("{is} not among the hosts of queue {}", shape.queue),
        Misfit::Labels => {
            let labels: Vec<String> = demand.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            format!("{lacks} the labels {}", text::excerpt(&labels.join(", ")))
        }
        Misfit::Function => format!("{lacks} the function {}", shape.function.as_deref().unwrap_or_default()),
        Misfit::Containers => format!("{has} containers turned off"),
        Misfit::Cards => {
            let model = demand.gpu_model.as_ref().map(|model| format!("{model} ")).unwrap_or_default();
            let cards = match demand.gpus {
                1 => format!("no {model}GPU"),
                gpus => format!("fewer than {gpus} {model}GPUs"),
            };
            let memory = demand.gpu_memory.map(|bytes| format!(" with {}", units::size(bytes))).unwrap_or_default();
            format!("{has} {cards}{memory}{free}")
        }
        Misfit::Cores if demand.cpus() == units::CORE => format!("{has} no core{free}"),
        Misfit::Cores => format!("{has} fewer than {} cores{free}", units::cores(demand.cpus())),
        Misfit::Memory => format!("{has} less than {} of memory{free}", units::size(demand.memory.unwrap_or(0))),
        Misfit::Resource(at) => {
            let wanted = demand.resources.iter().nth(at).map(|(name, amount)| format!("{amount} of {name}"));
            format!("{has} less than {}{free}", wanted.unwrap_or_default())
        }
    }
}
