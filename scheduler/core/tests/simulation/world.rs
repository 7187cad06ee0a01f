//! Virtual time. Each party says when it next has something to do, and the earliest goes.

use std::fmt::Arguments;

use fairq_common::config::Config;
use fairq_common::time::{DAY_MS, Millis};
use fastrand::Rng;

use crate::clients::{self, Clients};
use crate::faults::Faults;
use crate::leader::Schedulers;
use crate::machine::Machine;
use crate::network::{Message, Network};
use crate::store::Store;
use crate::witness::Witness;

pub const NEVER: Millis = Millis::MAX;
pub const WORKER_TIMEOUT_MS: u64 = 3000;
/// A day ends halfway through the faults, so that budgets return.
const START: Millis = DAY_MS - STORM_MS / 2;
/// Faults and new work go on for this long.
const STORM_MS: u64 = 20_000;
/// Covers the longest rest of a worker that was taken out.
const PATIENCE_MS: u64 = 3_600_000;
const MOST_STEPS: u64 = 1_000_000;

/// What every party can reach.
pub struct Env {
    pub now: Millis,
    pub random: Rng,
    pub config: Config,
    pub network: Network,
    pub store: Store,
    pub witness: Witness,
    is_traced: bool,
}

impl Env {
    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    pub fn send(&mut self, message: Message) {
        self.network.send(message, self.now, &mut self.random);
    }

    pub fn trace(&self, line: Arguments<'_>) {
        if self.is_traced {
            println!("{:>7} {line}", self.now - START);
        }
    }
}

pub struct World {
    pub env: Env,
    pub schedulers: Schedulers,
    pub machines: Vec<Machine>,
    clients: Clients,
    faults: Faults,
}

enum Party {
    Network,
    Schedulers,
    Machine(usize),
    Clients,
    Faults,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let calm_at = START + STORM_MS;
        let machines: Vec<Machine> = (0..random.usize(1..=4)).map(|at| Machine::new(at, START, &mut random)).collect();
        let network = Network::new(calm_at, &mut random);
        let clients = Clients::new(START, calm_at, machines.iter().map(|machine| machine.name.clone()).collect());
        let faults = Faults::new(START, calm_at, &mut random);
        let is_traced = std::env::var_os("SIMULATION_TRACE").is_some();
        let config = clients::config(&mut random);
        let env = Env {
            now: START,
            random,
            config,
            network,
            store: Store::default(),
            witness: Witness::default(),
            is_traced,
        };
        Self { env, schedulers: Schedulers::new(START), machines, clients, faults }
    }

    /// Panics when a promise is broken.
    pub fn run(mut self) -> Witness {
        let mut steps = 0;
        while let Some(rest) = self.unfinished() {
            steps += 1;
            assert!(self.env.now < START + PATIENCE_MS && steps < MOST_STEPS, "the faults have stopped, but {rest}");
            self.step();
        }
        self.env.witness.check_end(&self.env.store, self.clients.submitted());
        self.env.witness.note("seeds");
        self.env.witness
    }

    fn step(&mut self) {
        let machines = self.machines.iter().enumerate().map(|(at, machine)| (machine.next_step(), Party::Machine(at)));
        let others = [
            (self.env.network.next_step(), Party::Network),
            (self.clients.next_step(), Party::Clients),
            (self.faults.next_step(), Party::Faults),
            (self.schedulers.next_step(), Party::Schedulers),
        ];
        let (at, party) = others.into_iter().chain(machines).min_by_key(|(at, _)| *at).unwrap();
        let env = &mut self.env;
        env.now = env.now.max(at);
        match party {
            Party::Network => match env.network.deliver() {
                Message::Orders(machine, orders) => self.machines[machine].obey(orders, env),
                Message::FromWorker(_, message) => self.schedulers.hear(&message, env),
            },
            Party::Schedulers => self.schedulers.step(&self.machines, env),
            Party::Machine(at) => self.machines[at].step(env),
            Party::Clients => self.clients.step(&mut self.schedulers, env),
            Party::Faults => self.faults.step(&mut self.schedulers, &mut self.machines, env),
        }
    }

    /// What keeps the run from being over.
    fn unfinished(&self) -> Option<&'static str> {
        let Env { now, network, store, witness, .. } = &self.env;
        if *now < self.faults.calm_at || network.has_stragglers(*now) || !self.schedulers.is_idle() {
            Some("the scheduler does not come to rest")
        } else if witness.has_unfinished_jobs() {
            Some("a job never finishes")
        } else if !store.ledger.bookings.is_empty() {
            Some("something stays booked")
        } else if !self.machines.iter().all(Machine::is_idle) {
            Some("a worker still holds or runs something")
        } else if !self.schedulers.has_ready_workers(self.machines.len()) {
            Some("a worker is never ready again")
        } else {
            None
        }
    }
}
