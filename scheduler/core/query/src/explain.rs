//! Why a job waits, from the same checks that planning makes.

use std::collections::{BTreeMap, HashMap, HashSet};

use fairq_common::reason::Code;
use fairq_common::{Reason, State, Timestamp, text, units, view};
use fairq_policy::placement::obstacles::{Obstacle, describe, obstacles};
use fairq_policy::placement::{self, Draft, filters};
use fairq_policy::{calendar, eligibility, fair_share};
use fairq_state::accounts::CARD;
use fairq_state::backlog::{Shape, Start};
use fairq_state::fleet::{Used, Worker, WorkerId, WorkerRecord};
use fairq_state::jobs::Job;

use crate::Query;

/// What the workers make of each shape. A page of jobs has few shapes.
pub(crate) type Surveys = HashMap<Shape, Vec<Reason>>;

const CARDS_NAMED: usize = 4;
const MEMBERS_NAMED: usize = 5;

impl Query<'_> {
    /// Fills in why the pending ones among these jobs wait.
    pub fn explain(&self, jobs: &mut [view::Job]) {
        let mut surveys = Surveys::default();
        for view in jobs {
            match self.job(view.id) {
                Some(job) if [view.state, job.record.state] == [State::Pending; 2] => {
                    *view = self.explained(job, &mut surveys)
                }
                // A stored record may lack its long lists.
                Some(job) if view.after.len() < job.record.sources.len() => view.after = job.record.view(job.id).after,
                _ => {}
            }
        }
    }

    /// What to tell the submitter of a job that the present cluster could never start, or whose budget is low or
    /// spent. Each shape is judged once, and is then in `seen`.
    pub fn warning(&self, job: &Job, seen: &mut HashSet<Shape>) -> Option<String> {
        let shape = Shape::of(job);
        if !seen.insert(shape.clone()) {
            return None;
        }
        let beyond = |(name, amount): (&String, &u64)| {
            let total = self.state.resource(name).map(|resource| resource.total).filter(|total| total < amount)?;
            Some(format!("it needs {amount} of {name}, and the cluster has {total}"))
        };
        let mut causes = Vec::from_iter(self.lasting_cap(job, &shape).map(|reason| reason.message));
        causes.extend(shape.demand.resources.iter().find_map(beyond));
        if !placement::could_ever_fit(self.state, &shape) {
            causes.extend(self.survey(&shape).map(|reason| reason.message));
        }
        causes.extend(self.budget_reasons(job, &shape, false).into_iter().map(|reason| reason.message));
        match causes.is_empty() {
            true => self.budget_reasons(job, &shape, true).pop().map(|low| low.message).or_else(|| {
                let is_known =
                    |label: &&String| self.present_workers().any(|it| it.record.offer.labels.contains_key(*label));
                let label = shape.near.as_ref().filter(|label| !is_known(label))?;
                Some(format!("job {}: no worker has the label {label}, so near changes nothing", job.id))
            }),
            false => Some(format!("job {} will wait: {}", job.id, causes.join("; "))),
        }
    }

    /// The job as lists show it: with the main reason for which it waits.
    pub(crate) fn explained(&self, job: &Job, surveys: &mut Surveys) -> view::Job {
        let mut view = job.record.view(job.id);
        if view.state == State::Pending && view.reason.is_none() {
            let mut reasons = self.reasons(job, surveys).into_iter();
            view.reason = reasons.next();
            let is_only_early = reasons.len() == 0 && view.reason.as_ref().is_some_and(|it| it.is(Code::NotBefore));
            view.expected_start =
                self.expected_start(job.id).or(job.record.not_before.filter(|_| is_only_early).map(Timestamp));
        }
        view
    }

    /// Every reason that keeps the job's next task from starting, the main one first.
    pub(crate) fn reasons(&self, job: &Job, surveys: &mut Surveys) -> Vec<Reason> {
        let state = self.state;
        let mut reasons = eligibility::own_reasons(state, job);
        // Looking for the place of a job that was set aside may be just what fails.
        if job.ready_tasks() == 0 || job.record.held_for.is_some() {
            return reasons;
        }
        let shape = Shape::of(job);
        reasons.extend(self.lasting_cap(job, &shape).or_else(|| self.cap_reason(job, &shape)));
        reasons.extend(self.budget_reasons(job, &shape, false));
        if let Some((name, free)) = eligibility::lacking_resource(state, &shape.demand.resources) {
            let (wanted, total) = (
                shape.demand.resources.get(name).unwrap_or(&0),
                state.resource(name).map_or(0, |resource| resource.total),
            );
            reasons.push(Reason::new(
                Code::Resource,
                format!("it needs {wanted} of {name}, and {free} of {total} are free"),
            ));
        }
        if shape.is_gang() && !state.allocations.has_free_port() {
            reasons.push(Reason::new(Code::Resource, "it needs a port, and other gangs have them all"));
        }
        let survey = |shape: &Shape| match self.survey(shape) {
            Some(_) if self.awaits_reservation(shape) => self.calendar_reasons(shape),
            Some(reason) => {
                let mut reasons = if calendar::has_entries(state) { self.calendar_reasons(shape) } else { Vec::new() };
                // What is planned is the main reason if there would be room without it.
                let is_main = || self.has_room(&shape.starting(Start::Whenever));
                reasons.insert(if !reasons.is_empty() && is_main() { reasons.len() } else { 0 }, reason);
                [reasons, self.card_reasons(shape)].concat()
            }
            None => Vec::new(),
        };
        reasons.extend(surveys.entry(shape).or_insert_with_key(survey).clone());
        if reasons.is_empty() {
            reasons.extend(self.earmark_reason(job));
        } else if reasons.iter().any(|reason| reason.is(Code::Reservation)) {
            reasons.extend(self.unnamed_reservation(job));
        }
        reasons
    }

    /// The reason of a job that fits now, and is kept out of the room.
    fn earmark_reason(&self, job: &Job) -> Option<Reason> {
        let held = self.state.backlog.earmark().filter(|held| held.job != job.id)?;
        let user = &self.state.accounts[self.state.backlog.listing(held.job)?.user].name;
        Some(Reason::new(
            Code::Reserved,
            format!("the free room is reserved for job {} of {user}, which this one could delay", held.job),
        ))
    }

    /// A cap that the job would pass all by itself.
    fn lasting_cap(&self, job: &Job, shape: &Shape) -> Option<Reason> {
        let (config, user) = (self.config(), &job.record.user);
        let own = config.settings_of(user).max_gpus.map(|most| (user, most));
        let shared = config.group_of(user).and_then(|(name, group)| Some((name, group.max_gpus?.0)));
        let needed = fair_share::least_gpus(self.state, shape);
        let (owner, most) = own.into_iter().chain(shared).find(|(_, most)| needed > most.saturating_mul(CARD))?;
        let (most, needed) = (text::count(most, "GPU"), needed.div_ceil(CARD));
        Some(Reason::new(Code::MaxGpus, format!("{owner} may hold {most} at once (max_gpus), and it needs {needed}")))
    }

    fn cap_reason(&self, job: &Job, shape: &Shape) -> Option<Reason> {
        let state = self.state;
        let cap = fair_share::broken_cap(
            &state.accounts,
            state.accounts.id(&job.record.user)?,
            fair_share::least_gpus(state, shape),
        )?;
        let held = (cap.held as f64 / CARD as f64 * 100.0).round() / 100.0;
        Some(Reason::new(
            Code::MaxGpus,
            format!("{} may hold {} at once, and holds {held}", cap.owner, text::count(cap.gpus, "GPU")),
        ))
    }

    fn present_workers(&self) -> impl Iterator<Item = &Worker> {
        self.state.fleet.iter().map(|(_, worker)| worker).filter(|worker| !worker.is_lost())
    }

    /// The outsiders and the faults without which more workers would have room for the shape, now or
    /// once they are idle.
    fn card_reasons(&self, shape: &Shape) -> Vec<Reason> {
        let (mut outsiders, mut faults) = (Vec::new(), Vec::new());
        for worker in self.present_workers().filter(|worker| worker.is_ready() && !worker.used.barred.is_empty()) {
            let (unbarred, nothing) = (Used { barred: Vec::new(), ..worker.used.clone() }, Used::default());
            let is_kept_out = |part: &&Shape| {
                let fits = |used| filters::fits(self.state, part, worker, used);
                (fits(&unbarred) && !fits(&worker.used)) || (fits(&nothing) && !fits(&worker.vacant))
            };
            let Some(part) = shape.parts().find(is_kept_out) else { continue };
            for (at, _) in filters::usable_cards(&part.demand, worker, &nothing) {
                let card = &worker.record.offer.cards[at];
                let place = format!("GPU {} of {}", card.label(), worker.record.name);
                match (worker.fault(card), worker.outside(card)) {
                    (Some(fault), _) => faults.push(format!("{place} ({})", fault.public())),
                    _ if worker.cards_held_elsewhere.contains(&card.uuid) => {
                        faults.push(format!("{place} (a task still holds it on the worker that had it before)"));
                    }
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

    fn has_room(&self, shape: &Shape) -> bool {
        let open: Vec<WorkerId> = self.state.fleet.open().iter().copied().collect();
        placement::find_places(self.state, shape, &open, &Draft::default()).is_some()
    }

    fn awaits_reservation(&self, shape: &Shape) -> bool {
        calendar::own(self.state, &shape.stay).is_some_and(|own| own.from > self.now())
    }

    /// How many workers are ruled out by what. `None` if there is room.
    fn survey(&self, shape: &Shape) -> Option<Reason> {
        if self.has_room(shape) {
            return None;
        }
        if self.present_workers().next().is_none() {
            return Some(Reason::new(Code::NoWorkers, "no worker is connected"));
        }
        let mut parts = Vec::new();
        if shape.is_gang() {
            let (word, noun) = if shape.is_spread { ("on", "worker") } else { ("for", "task") };
            let tasks = text::count(shape.members.iter().map(|(_, replicas)| u64::from(*replicas)).sum(), noun);
            let same = shape.same.as_ref().map(|label| format!(", all with the same {label}")).unwrap_or_default();
            parts.push(format!("it needs room {word} {tasks} at once{same}"));
        }
        for task in shape.parts().take(MEMBERS_NAMED) {
            let mut counts: BTreeMap<Vec<Obstacle>, u64> = BTreeMap::new();
            for worker in self.present_workers() {
                *counts.entry(obstacles(self.state, task, worker)).or_default() += 1;
            }
            for (obstacles, count) in counts {
                let causes = Vec::from_iter(obstacles.into_iter().map(|obstacle| describe(task, obstacle, count)));
                let cause = if causes.is_empty() { "could take one task".into() } else { causes.join(", and ") };
                parts.push(format!("{} {cause}", text::count(count, "worker")));
            }
        }
        let able = || self.present_workers().filter(|worker| filters::could_hold(self.state, shape, worker));
        let out =
            able().map(|worker| &worker.record).filter_map(|WorkerRecord { name, sickness, drained_for, .. }| {
                let drained = drained_for.as_ref().map(|reason| format!("{name} is drained: {}", reason.public()));
                drained.or_else(|| Some(format!("{name} is out, since {}", sickness.as_ref()?)))
            });
        parts.extend(out.take(MEMBERS_NAMED));
        if shape.is_gang() && HashSet::<_>::from_iter(able().map(|worker| &worker.record.offer.network)).len() > 1 {
            parts.push(
                "workers on a container's bridge can be in a gang only with each other, unless they have an --address"
                    .into(),
            );
        }
        Some(match placement::could_ever_fit(self.state, shape) {
            true => Reason::new(Code::Resources, format!("waiting for room: {}", parts.join("; "))),
            false => Reason::new(Code::NoFit, format!("no present worker could hold it: {}", parts.join("; "))),
        })
    }
}
