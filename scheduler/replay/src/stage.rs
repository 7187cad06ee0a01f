//! A real core, with stand-ins for its workers that answer at once and never fail.

use std::collections::{BTreeMap, HashMap};

use fairq_common::api::Operation;
use fairq_common::config::{Config, LONGEST_PERIOD_DAYS};
use fairq_common::json::to_bytes;
use fairq_common::protocol::{
    Assignment, End, FromWorker, Heartbeat, Incarnation, Offer, Order, Outcome, Report, Started, Steer, Token,
};
use fairq_common::request::{self, Request};
use fairq_common::spec::{JobSpec, Reply, Submission};
use fairq_common::time::{DAY_MS, Millis};
use fairq_common::view::Reservation;
use fairq_common::{JobId, Refusal};
use fairq_core::{AdminChange, Cluster, Command, JobChange, Message, Query, Sender};

const LOGIN: &str = "replay";

/// A job of a workload.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Millis,
    pub spec: JobSpec,
    /// How long each of its tasks truly runs, by index. Further tasks take these in turn.
    pub run_ms: Vec<u64>,
}

/// What became of an [`Arrival`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Visit {
    /// `None` if it never started.
    pub started_at: Option<Millis>,
    pub ended_at: Option<Millis>,
    pub preemptions: u32,
    pub refusal: Option<Refusal>,
    /// The start that it was told to expect on arrival, if it had to wait and [estimates](Stage::note_estimates) are on.
    pub expected_at: Option<Millis>,
    /// The workers of its last launch or task.
    pub workers: Vec<String>,
}

pub struct Stage {
    cluster: Cluster,
    workers: Vec<String>,
    run_ms: HashMap<JobId, Vec<u64>>,
    visits: HashMap<JobId, Visit>,
    held: HashMap<Token, Held>,
    /// Allocations, by the time at which their task ends.
    ends: BTreeMap<(Millis, u64), Token>,
    assigned: u64,
    notes_estimates: bool,
}

/// A stand-in executes only the first task of a run, and hands back the rest.
struct Held {
    worker: usize,
    job: JobId,
    run_ms: u64,
    started_at: Option<Millis>,
    revision: u64,
}

impl Stage {
    pub fn new(config: Config, now: Millis) -> Self {
        let mut cluster = Cluster::new(1, 1, now);
        cluster.keep_no_events();
        let config = Config { require_identity: Default::default(), ..config };
        cluster
            .apply(Command::ApplyConfigFile(Box::new(config)))
            .expect("a cluster without jobs takes any configuration");
        let (workers, run_ms, visits, held, ends) = Default::default();
        Self { cluster, workers, run_ms, visits, held, ends, assigned: 0, notes_estimates: false }
    }

    pub fn add_worker(&mut self, name: &str, offer: Offer) -> Result<(), String> {
        if self.workers.iter().any(|known| known == name) {
            return Err(format!("there are two workers named {name:?}"));
        }
        self.workers.push(name.into());
        let heartbeat = Heartbeat { number: 1, offer, ..Heartbeat::default() };
        self.say(self.workers.len() - 1, Vec::new(), Some(heartbeat));
        self.cluster
            .query()
            .contact_of(name)
            .map(drop)
            .ok_or_else(|| format!("worker {name:?} has no cores or memory, or too much"))
    }

    pub fn note_estimates(&mut self) {
        self.notes_estimates = true;
    }

    pub fn query(&self) -> Query<'_> {
        self.cluster.query()
    }

    /// Carries out a request that adds a reservation or drains a worker. A delay in it counts from the stage's time.
    pub fn plan(&mut self, request: &impl Operation) -> Result<(), Refusal> {
        let change = match request::parse(&to_bytes(request))? {
            Request::Reserve { name, wish } => AdminChange::Reserve { name, wish },
            Request::Drain { worker, drain } => AdminChange::Drain { worker, drain },
            _ => return Err(Refusal::new("unknown_op", "a replay takes only reservations and drains")),
        };
        self.cluster.apply(Command::Admin { sender: Sender::default(), change }).map(drop)
    }

    /// Plays a workload until nothing more can run, and gives what became of each job.
    pub fn play(&mut self, arrivals: &[Arrival]) -> Vec<Visit> {
        let mut order: Vec<usize> = (0..arrivals.len()).collect();
        order.sort_by_key(|at| arrivals[*at].at);
        let mut ids = vec![Ok(0); arrivals.len()];
        let mut coming = order.into_iter().peekable();
        let mut last_event = self.cluster.query().now();
        loop {
            let next = [coming.peek().map(|at| arrivals[*at].at), self.ends.keys().next().map(|(at, _)| *at)];
            let next = next.into_iter().flatten().min();
            let Some(now) = next.or_else(|| self.next_hope(last_event)) else { break };
            last_event = next.unwrap_or(last_event);
            // The core's minutely chores decide nothing, and a year has many minutes.
            self.cluster.advance(now.min(self.cluster.next_decision()));
            let now = self.cluster.query().now();
            while let Some(entry) = self.ends.first_entry().filter(|entry| entry.key().0 <= now) {
                let token = entry.remove();
                self.end(token, End::Succeeded);
            }
            let arrived = Vec::from_iter(std::iter::from_fn(|| coming.next_if(|at| arrivals[*at].at <= now)));
            arrived.iter().for_each(|at| ids[*at] = self.submit(&arrivals[*at]));
            self.settle();
            for id in arrived.into_iter().filter_map(|at| ids[at].as_ref().ok()) {
                if self.notes_estimates && !self.visits.contains_key(id) {
                    let expected_at = self.cluster.query().expected_start_anew(*id);
                    self.visits.insert(*id, Visit { expected_at, ..Visit::default() });
                }
            }
        }
        let visit = |id: Result<JobId, Refusal>| match id {
            Ok(id) => self.visits.remove(&id).unwrap_or_default(),
            Err(refusal) => Visit { refusal: Some(refusal), ..Visit::default() },
        };
        ids.into_iter().map(visit).collect()
    }

    /// Offers a job once. It runs for ever if it starts now, and is withdrawn if it doesn't.
    pub fn offer(&mut self, spec: JobSpec) -> Result<bool, Refusal> {
        let id = self.submit(&Arrival { at: self.cluster.query().now(), spec, run_ms: vec![Millis::MAX / 2] })?;
        self.settle();
        let has_started = self.visits.contains_key(&id);
        if !has_started {
            self.cluster.apply(Command::Job { id, sender: Sender::default(), change: JobChange::Cancel(None) })?;
        }
        Ok(has_started)
    }

    /// With nothing running and nothing to come, the next time at which a reservation or a budget may free a job.
    fn next_hope(&self, last_event: Millis) -> Option<Millis> {
        let state = self.cluster.query().state;
        let horizon =
            state.reservations.iter().map(|it| it.until).fold(last_event + LONGEST_PERIOD_DAYS * DAY_MS, Millis::max);
        Some(self.cluster.next_decision()).filter(|at| *at <= horizon && !state.jobs.by_user().is_empty())
    }

    /// A job that names no reservation of the stage takes one that its user has at that time, if it is of use to it.
    fn reservation_for(&self, spec: &JobSpec) -> Option<String> {
        let (cluster, gpus) = (self.cluster.query(), spec.task.demand.gpus as usize);
        let is_of_use = |it: &Reservation| {
            it.is_active
                && cluster.config().lists_user(&it.users, spec.user.as_deref().unwrap_or_default())
                && it.workers.iter().any(|part| (part.is_whole || gpus > 0) && gpus <= part.gpus.len())
        };
        let named = spec.reservation.as_ref().and_then(|name| cluster.reservation(name));
        named.or_else(|| cluster.reservations("").find(is_of_use)).map(|it| it.name)
    }

    fn submit(&mut self, arrival: &Arrival) -> Result<JobId, Refusal> {
        let spec = JobSpec { reservation: self.reservation_for(&arrival.spec), ..arrival.spec.clone() };
        let submission = Submission { jobs: vec![(spec, Reply::Accepted)], is_list: false };
        let id = self
            .cluster
            .apply(Command::Submit { submission, sender: Sender::default(), message: Message::default() })?
            .into_admission()
            .ids[0];
        self.run_ms.insert(id, arrival.run_ms.clone());
        Ok(id)
    }

    /// Takes turns until the workers have nothing more to say at this time.
    fn settle(&mut self) {
        loop {
            let mut needs_turn = false;
            for orders in self.cluster.finish_turn_unstored().expect("the scheduler's core has failed") {
                let Some(worker) = orders.to.map(|to| to.0 as usize) else { continue };
                for order in orders.orders {
                    needs_turn |= match order {
                        Order::Assign(assignment) => self.assign(worker, &assignment),
                        Order::Steer(steer) => self.steer(&steer),
                        _ => false,
                    };
                }
            }
            if !needs_turn && self.cluster.next_decision() > self.cluster.query().now() {
                return;
            }
            self.cluster.advance(self.cluster.query().now());
        }
    }

    /// True if the core must hear of it before time passes.
    fn assign(&mut self, worker: usize, assignment: &Assignment) -> bool {
        let Some((leg, call)) = assignment.tasks().next() else { return false };
        let times = &self.run_ms[&leg.job];
        let run_ms = times
            .get(call.0 as usize % times.len().max(1))
            .copied()
            .unwrap_or(0)
            .min(leg.time_limit_ms.unwrap_or(u64::MAX));
        self.held.insert(assignment.token, Held { worker, job: leg.job, run_ms, started_at: None, revision: 0 });
        let workers = assignment.gang.as_ref().map(|gang| gang.peers.iter().map(|peer| peer.worker.clone()).collect());
        self.visits.entry(leg.job).or_default().workers = workers.unwrap_or_else(|| vec![self.workers[worker].clone()]);
        if assignment.gang.is_some() {
            self.say(worker, vec![Report { token: assignment.token, keep: 1, ..Report::default() }], None);
            return true;
        }
        self.start(assignment.token);
        assignment.tasks().nth(1).is_some()
    }

    fn steer(&mut self, steer: &Steer) -> bool {
        let Some(held) = self.held.get(&steer.token) else { return false };
        if !steer.stop.is_empty() {
            self.visits.entry(held.job).or_default().preemptions += 1;
            self.end(steer.token, End::Stopped);
        } else if steer.start && held.started_at.is_none() {
            self.start(steer.token);
        }
        true
    }

    fn start(&mut self, token: Token) {
        let now = self.cluster.query().now();
        let Some(held) = self.held.get_mut(&token) else { return };
        (held.started_at, held.revision) = (Some(now), 1);
        self.assigned += 1;
        self.ends.insert((now + held.run_ms, self.assigned), token);
        self.visits.entry(held.job).or_default().started_at.get_or_insert(now);
        let (worker, current) = (held.worker, Some(Started { at: now, ..Started::default() }));
        self.say(worker, vec![Report { token, revision: 1, keep: 1, current, ..Report::default() }], None);
    }

    fn end(&mut self, token: Token, end: End) {
        let Some(held) = self.held.remove(&token) else { return };
        let now = self.cluster.query().now();
        if end == End::Succeeded {
            self.visits.entry(held.job).or_default().ended_at = Some(now);
        }
        let outcome = |at| Outcome {
            end,
            started: Some(Started { at, ..Started::default() }),
            micros: (now - at) * 1000,
            ..Outcome::default()
        };
        let outcomes: Vec<Outcome> = held.started_at.map(outcome).into_iter().collect();
        let report =
            Report { token, revision: held.revision + 1, keep: outcomes.len() as u32, outcomes, ..Report::default() };
        self.say(held.worker, vec![report], None);
    }

    fn say(&mut self, worker: usize, reports: Vec<Report>, heartbeat: Option<Heartbeat>) {
        let incarnation = Incarnation { home: Token(worker as u64), count: 1, id: Token(worker as u64) };
        let message = Box::new(FromWorker { worker: self.workers[worker].clone(), incarnation, reports, heartbeat });
        self.cluster.apply(Command::Hear { message, login: LOGIN.into() }).ok();
    }
}
