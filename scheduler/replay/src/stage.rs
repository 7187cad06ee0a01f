//! A real core, with stand-ins for its workers that answer at once and never fail.

use std::collections::{BTreeMap, HashMap};

use fairq_common::config::Config;
use fairq_common::protocol::{
    Assignment, End, FromWorker, Heartbeat, Incarnation, Offer, Order, Outcome, Report, Started, Steer, Token,
};
use fairq_common::spec::{JobSpec, Reply, Submission};
use fairq_common::time::Millis;
use fairq_common::{JobId, Refusal};
use fairq_core::{Cluster, Command, JobChange, Message, Sender};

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
        Self { cluster, workers, run_ms, visits, held, ends, assigned: 0 }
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

    /// Plays a workload until nothing more can run, and gives what became of each job.
    pub fn play(&mut self, arrivals: &[Arrival]) -> Vec<Visit> {
        let mut order: Vec<usize> = (0..arrivals.len()).collect();
        order.sort_by_key(|at| arrivals[*at].at);
        let mut ids = vec![Ok(0); arrivals.len()];
        let mut coming = order.into_iter().peekable();
        loop {
            let next = [coming.peek().map(|at| arrivals[*at].at), self.ends.keys().next().map(|(at, _)| *at)];
            let Some(now) = next.into_iter().flatten().min() else { break };
            // The core's minutely chores decide nothing, and a year has many minutes.
            self.cluster.advance(now.min(self.cluster.next_decision()));
            let now = self.cluster.query().now();
            while let Some(entry) = self.ends.first_entry().filter(|entry| entry.key().0 <= now) {
                let token = entry.remove();
                self.end(token, End::Succeeded);
            }
            while let Some(at) = coming.next_if(|at| arrivals[*at].at <= now) {
                ids[at] = self.submit(&arrivals[at]);
            }
            self.settle();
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

    fn submit(&mut self, arrival: &Arrival) -> Result<JobId, Refusal> {
        let submission = Submission { jobs: vec![(arrival.spec.clone(), Reply::Accepted)], is_list: false };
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
