//! Scripted scenes: the real core and the model of the store, with workers that do only what a test tells them to.

mod bounds;
mod cards;
mod crowds;
mod suspects;
mod upgrades;

use fairq_common::config::Config;
use fairq_common::protocol::{
    Assignment, Card, CardUse, End, FromWorker, Heartbeat, Incarnation, Offer, Order, Outcome, Report, Started, Steer,
    Token,
};
use fairq_common::spec::Submission;
use fairq_common::units::{CORE, GIB};
use fairq_common::{JobId, Refusal, spec};
use fairq_core::jobs::JobRecord;
use fairq_core::store::{Commit, Entry, Table};
use fairq_core::{Applied, Cluster, Command, JobChange, Message, Notice, Sender};

use crate::store::{self, Store};

/// Its workers are `w0`, `w1` and so on.
struct Lab {
    cluster: Cluster,
    store: Store,
    offers: Vec<Offer>,
    heartbeats: u64,
    /// What has not ended, with its worker.
    held: Vec<(usize, Assignment)>,
    stopped: Vec<Token>,
    /// The milliseconds that the ledger was told were used.
    used_ms: u64,
    steers: Vec<Steer>,
    notices: Vec<Notice>,
    /// What the last turn stored.
    commit: Commit,
    /// How many leaders have failed.
    crashes: u32,
}

impl Lab {
    /// For each worker: its cores, and for each of its cards those that NVLink joins it to.
    fn new(config: &str, workers: &[(u64, &[&[u32]])]) -> Self {
        let offer = |(at, (cores, cards)): (usize, &(u64, &[&[u32]]))| {
            let card = |(index, links): (u32, &&[u32])| Card {
                uuid: format!("{at}/{index}"),
                index,
                memory: 16 * GIB,
                nvlink: links.to_vec(),
                ..Card::default()
            };
            Offer { cpus: cores * CORE, memory: GIB, cards: (0..).zip(*cards).map(card).collect(), ..Offer::default() }
        };
        let offers = workers.iter().enumerate().map(offer).collect();
        let (mut store, (heartbeats, held, stopped, used_ms, steers, notices, commit, crashes)) =
            (Store::default(), Default::default());
        store.epoch = 1;
        let cluster = store.load(1, 1, 0);
        let mut lab =
            Self { cluster, store, offers, heartbeats, held, stopped, used_ms, steers, notices, commit, crashes };
        lab.configure(config);
        (0..workers.len()).for_each(|worker| lab.beat(worker, Heartbeat::default()));
        lab
    }

    fn configure(&mut self, config: &str) {
        self.cluster.apply(Command::ApplyConfigFile(Box::new(Config::parse(config.as_bytes()).unwrap()))).unwrap();
    }

    /// A new leader loads the store, and hears from every worker.
    fn take_over(&mut self) {
        self.store.epoch += 1;
        match self.store.try_load(self.store.epoch, self.store.epoch, self.cluster.query().now()) {
            Ok((cluster, _)) => self.cluster = cluster,
            Err(crash) => return self.fail_over(&crash.commit),
        }
        (0..self.offers.len()).for_each(|worker| self.beat(worker, Heartbeat::default()));
    }

    fn fail_over(&mut self, strikes: &Commit) {
        self.crashes += 1;
        assert!(self.crashes < 20, "leaders fail without end");
        self.store_commit(strikes);
        self.take_over();
    }

    fn store_commit(&mut self, commit: &Commit) {
        let outcome = self.store.commit(self.store.epoch, Some(self.store.last_commit + 1), commit);
        assert!(matches!(outcome, store::Outcome::Stored(_)), "the store refused a commit");
    }

    fn record(&self, id: JobId) -> JobRecord {
        self.store.record(Table::Jobs, &id.to_string()).unwrap()
    }

    fn change(&mut self, id: JobId, change: JobChange) -> Result<Applied, Refusal> {
        self.cluster.apply(Command::Job { id, sender: Sender::default(), change })
    }

    fn send(&mut self, submission: Submission, message: Message) -> Result<Vec<JobId>, Refusal> {
        Ok(self.cluster.apply(Command::Submit { submission, sender: Sender::default(), message })?.into_admission().ids)
    }

    /// Submits a list, and gives its ids.
    fn submit_all(&mut self, fields: impl Iterator<Item = String>) -> Vec<JobId> {
        let jobs: Vec<String> = fields.map(|fields| format!(r#"{{"command": "x", {fields}}}"#)).collect();
        let ids =
            self.send(spec::parse(format!("[{}]", jobs.join(",")).as_bytes()).unwrap(), Message::default()).unwrap();
        self.pass(300);
        ids
    }

    /// The job of each allocation that a worker holds.
    fn running(&self) -> Vec<JobId> {
        self.held.iter().map(|(_, held)| held.legs[0].job).collect()
    }

    fn say(&mut self, worker: usize, reports: Vec<Report>, heartbeat: Option<Heartbeat>) {
        let incarnation = Incarnation { home: Token(worker as u64), count: 1, id: Token(worker as u64) };
        let message = Box::new(FromWorker { worker: format!("w{worker}"), incarnation, reports, heartbeat });
        self.cluster.apply(Command::Hear { message, login: "login".into() }).ok();
    }

    fn beat(&mut self, worker: usize, heartbeat: Heartbeat) {
        self.heartbeats += 1;
        let held = self.held.iter().filter(|(own, _)| *own == worker).map(|(_, held)| (held.token, 1)).collect();
        self.say(
            worker,
            Vec::new(),
            Some(Heartbeat { number: self.heartbeats, offer: self.offers[worker].clone(), held, ..heartbeat }),
        );
    }

    fn submit(&mut self, fields: &str) -> JobId {
        self.submit_all([fields.into()].into_iter())[0]
    }

    /// Takes a turn after this long. Whatever is assigned starts.
    fn pass(&mut self, ms: u64) {
        self.cluster.advance(self.cluster.query().now() + ms);
        let turn = match self.cluster.finish_turn() {
            Ok(turn) => turn,
            Err(crash) => return self.fail_over(&crash.commit),
        };
        self.store_commit(&turn.commit);
        for entry in &turn.commit.ledger {
            self.used_ms += if let Entry::CardUse { used_ms, .. } = entry { *used_ms } else { 0 };
        }
        self.commit = turn.commit;
        self.notices.extend(turn.notices);
        for orders in turn.orders {
            let worker = orders.to.map_or(0, |to| to.0 as usize);
            for order in orders.orders {
                match order {
                    Order::Assign(assignment) => {
                        let (token, keep) = (assignment.token, assignment.tasks().count() as u32);
                        let current = Some(Started { at: self.cluster.query().now(), ..Started::default() });
                        self.say(worker, vec![Report { token, revision: 1, keep, current, ..Report::default() }], None);
                        self.held.push((worker, *assignment));
                    }
                    Order::Steer(steer) if !steer.stop.is_empty() => self.stopped.push(steer.token),
                    Order::Steer(steer) => self.steers.push(steer),
                    _ => {}
                }
            }
        }
    }

    fn end(&mut self, at: usize, mut outcome: impl FnMut() -> Outcome) {
        let (worker, held) = self.held.remove(at);
        let started = Some(Started { at: self.cluster.query().now(), ..Started::default() });
        let outcomes: Vec<_> = held.tasks().map(|_| Outcome { started: started.clone(), ..outcome() }).collect();
        let report =
            Report { token: held.token, revision: 2, keep: outcomes.len() as u32, outcomes, ..Report::default() };
        self.say(worker, vec![report], None);
    }

    fn measure(&mut self, at: usize, card_use: CardUse) {
        let (worker, held) = &self.held[at];
        self.beat(*worker, Heartbeat { uses: vec![(held.token, 0, card_use)], ..Heartbeat::default() });
        self.pass(300);
    }
}

fn ending(end: End) -> Outcome {
    Outcome { end, micros: 100, ..Outcome::default() }
}
