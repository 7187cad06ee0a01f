//! A worker's machine: its state directory, its keepers, and a daemon around the real `Reconciler`.

use std::collections::BTreeMap;

use fairq_common::Reason;
use fairq_common::protocol::{Card, End, Incarnation, Offer, Order, Orders, Phase, Token, Trouble};
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::units::{CORE, GIB};
use fairq_worker::reconciler::{Action, Reconciler};
use fastrand::Rng;

use crate::keeper::Keeper;
use crate::network::Message;
use crate::world::{Env, NEVER, WORKER_TIMEOUT_MS};

/// How long a drained daemon waits for the scheduler to confirm its last results.
const CONFIRMATION_MS: u64 = 3000;

pub struct Machine {
    pub at: usize,
    pub name: String,
    offer: Offer,
    incarnation: Incarnation,
    /// By allocation. One that has ended stands for its record in the state directory.
    keepers: BTreeMap<Token, Keeper>,
    daemon: Option<Daemon>,
    starts_at: Millis,
    /// When keepers that no daemon has adopted stop their tasks.
    orphaned_at: Millis,
}

struct Daemon {
    reconciler: Reconciler,
    heartbeat_ms: u64,
    beat_at: Millis,
    gives_up_at: Millis,
    newest_epoch: u64,
}

impl Machine {
    pub fn new(at: usize, now: Millis, random: &mut Rng) -> Self {
        let name = format!("w{at}");
        let card = |index| Card { uuid: format!("{name}-card{index}"), index, memory: 16 * GIB, ..Card::default() };
        let offer = Offer {
            cpus: random.u64(2..5) * CORE,
            memory: 8 * GIB,
            cards: (0..if at == 0 { 2 } else { random.u32(..3) }).map(card).collect(),
            resources: [("disk".into(), 1)].into(),
            labels: [("rack".into(), (at % 2).to_string())].into(),
            ..Offer::default()
        };
        let incarnation = Incarnation { home: Token(random.u64(..)), ..Incarnation::default() };
        Self {
            at,
            name,
            offer,
            incarnation,
            keepers: BTreeMap::new(),
            daemon: None,
            starts_at: now,
            orphaned_at: NEVER,
        }
    }

    /// Whether the broker routes orders with this address here.
    pub fn is_bound_to(&self, to: Option<Token>) -> bool {
        self.daemon.is_some() && to.is_none_or(|to| to == self.incarnation.id)
    }

    pub fn is_idle(&self) -> bool {
        let is_serving = |daemon: &Daemon| daemon.reconciler.is_empty() && daemon.reconciler.phase() == Phase::Serving;
        self.keepers.is_empty() && self.daemon.as_ref().is_some_and(is_serving)
    }

    pub fn next_step(&self) -> Millis {
        let own = self.daemon.as_ref().map_or(self.starts_at, |daemon| daemon.beat_at.min(daemon.gives_up_at));
        self.keepers.values().map(Keeper::next_step).fold(own.min(self.orphaned_at), Millis::min)
    }

    pub fn step(&mut self, env: &mut Env) {
        if self.orphaned_at <= env.now {
            self.orphaned_at = NEVER;
            let end = End::Interrupted(Reason::new(Code::WorkerLost, "no daemon adopted it"));
            self.keepers.values_mut().for_each(|keeper| keeper.stop(&end, env));
        }
        if self.daemon.is_none() && self.starts_at <= env.now {
            self.start_daemon(env);
        }
        let reports: Vec<_> = self.keepers.values_mut().filter_map(|keeper| keeper.step(&self.offer, env)).collect();
        let Some(daemon) = &mut self.daemon else { return };
        if daemon.beat_at <= env.now {
            daemon.beat_at = env.now + daemon.heartbeat_ms;
            daemon.reconciler.beat();
        }
        let actions = reports.into_iter().filter_map(|report| daemon.reconciler.update(report)).collect();
        self.act(actions, env.now, env);
    }

    pub fn obey(&mut self, orders: Orders, env: &mut Env) {
        let Some(daemon) = &mut self.daemon else { return };
        env.trace(format_args!("{} gets {orders:?}", self.name));
        let (epoch, sent_at) = (orders.epoch, orders.sent_at);
        let is_addressed = orders.to.is_none_or(|to| to == self.incarnation.id);
        for order in &orders.orders {
            if let Order::Assign(assignment) = order {
                env.witness.receive(assignment);
            }
        }
        let actions = daemon.reconciler.obey(orders);
        if epoch < daemon.newest_epoch {
            env.witness.note("an older epoch reached a worker");
            let is_ignored = actions.is_empty() && daemon.reconciler.next_message().is_none();
            assert!(is_ignored, "{} obeyed a leader that it knows to be deposed", self.name);
        } else if is_addressed {
            daemon.newest_epoch = epoch;
        }
        self.act(actions, sent_at, env);
    }

    fn start_daemon(&mut self, env: &mut Env) {
        (self.incarnation.count, self.incarnation.id) = (self.incarnation.count + 1, Token(env.random.u64(..)));
        env.trace(format_args!("{} starts as {:?}", self.name, self.incarnation));
        let mut reconciler = Reconciler::new(self.name.clone(), self.incarnation, self.offer.clone());
        self.keepers.retain(|_, keeper| keeper.is_alive || keeper.stored.revision > 0);
        for (token, keeper) in &self.keepers {
            reconciler.adopt(keeper.assignment.serial, keeper.assignment.own_booking(), keeper.stored.clone());
            if !keeper.is_alive {
                reconciler.lose(*token, keeper_lost());
            } else if keeper.stored.current.is_some() {
                env.witness.note("a running task was adopted");
            }
        }
        self.orphaned_at = NEVER;
        self.daemon = Some(Daemon { reconciler, heartbeat_ms: 1000, beat_at: 0, gives_up_at: NEVER, newest_epoch: 0 });
    }

    /// Does what `Reconciler` asked for in orders of `sent_at`, and sends what it has to say.
    fn act(&mut self, actions: Vec<Action>, sent_at: Millis, env: &mut Env) {
        for action in actions {
            match action {
                Action::Start { assignment, .. } => {
                    let old = self.keepers.insert(assignment.token, Keeper::new(&self.name, *assignment, env));
                    assert!(old.is_none(), "{} started an allocation twice", self.name);
                }
                Action::Steer(steer) => self.keepers.get_mut(&steer.token).unwrap().steer(steer, sent_at, env),
                Action::Abort(token) => {
                    env.witness.abort(token, &env.store);
                    self.keepers.get_mut(&token).unwrap().stop(&End::Stopped, env);
                }
                Action::Forget(token) => {
                    assert!(!env.store.has_allocation(token), "a result was dropped before it was stored");
                    assert!(
                        self.keepers.remove(&token).is_none_or(|keeper| !keeper.is_alive),
                        "a live run was forgotten"
                    );
                }
                Action::NewTerms(terms) => {
                    self.daemon.iter_mut().for_each(|daemon| daemon.heartbeat_ms = terms.heartbeat_ms)
                }
                Action::ReadLog(_) | Action::ExpectStreams => unreachable!("nobody asks for logs or streams"),
                Action::Exit(_) => return self.kill_daemon(env.now + 1000, env),
            }
        }
        let Some(daemon) = &mut self.daemon else { return };
        let reconciler = &mut daemon.reconciler;
        if reconciler.phase() == Phase::Draining && reconciler.running().next().is_none() {
            daemon.gives_up_at = daemon.gives_up_at.min(env.now + CONFIRMATION_MS);
            if reconciler.is_empty() {
                reconciler.set_phase(Phase::Leaving);
            }
        }
        while let Some(message) = reconciler.next_message() {
            env.trace(format_args!("{} sends {message:?}", self.name));
            if message.reports.iter().any(|report| matches!(report.trouble, Some(Trouble::Refused(_)))) {
                env.witness.note("a worker refused a run");
            }
            env.send(Message::FromWorker(self.at, Box::new(message)));
        }
        if reconciler.phase() == Phase::Leaving || daemon.gives_up_at <= env.now {
            self.kill_daemon(env.now + env.random.u64(..2000), env);
        }
    }

    /// SIGTERM.
    pub fn terminate(&mut self, env: &mut Env) {
        self.daemon.iter_mut().for_each(|daemon| daemon.reconciler.set_phase(Phase::Draining));
        self.act(Vec::new(), env.now, env);
    }

    pub fn kill_daemon(&mut self, until: Millis, env: &Env) {
        if self.daemon.take().is_some() {
            self.orphaned_at = env.now + WORKER_TIMEOUT_MS;
        }
        self.starts_at = until;
    }

    pub fn kill_keeper(&mut self, env: &mut Env) {
        let Some((token, keeper)) = self.keepers.iter_mut().find(|(_, keeper)| keeper.is_alive) else { return };
        keeper.kill(env);
        let actions = self.daemon.as_mut().and_then(|daemon| daemon.reconciler.lose(*token, keeper_lost()));
        self.act(actions.into_iter().collect(), env.now, env);
    }

    pub fn reboot(&mut self, until: Millis, env: &mut Env) {
        self.keepers.values_mut().for_each(|keeper| keeper.kill(env));
        self.kill_daemon(until, env);
    }

    /// Restarts the daemon without a card on which something runs. The first machine keeps two, since every job must
    /// fit somewhere.
    pub fn give_up_card(&mut self, env: &mut Env) -> Option<Card> {
        let running = self.keepers.values().filter(|keeper| keeper.is_alive);
        let held: Vec<&String> =
            running.flat_map(|keeper| &keeper.assignment.booking.cards).map(|(uuid, _)| uuid).collect();
        let at = self
            .offer
            .cards
            .iter()
            .position(|card| held.contains(&&card.uuid))
            .filter(|_| self.at > 0 || self.offer.cards.len() > 2)?;
        env.witness.note("a card moved under a running task");
        self.kill_daemon(env.now + env.random.u64(..500), env);
        Some(self.offer.cards.remove(at))
    }

    pub fn add_card(&mut self, card: Card, env: &mut Env) {
        let index = self.offer.cards.iter().map(|own| own.index + 1).max().unwrap_or(0);
        self.offer.cards.push(Card { index, ..card });
        self.kill_daemon(env.now + env.random.u64(..500), env);
    }

    /// A reboot that also loses the state directory.
    pub fn wipe(&mut self, until: Millis, env: &mut Env) {
        self.reboot(until, env);
        self.keepers.clear();
        self.incarnation = Incarnation { home: Token(env.random.u64(..)), ..Incarnation::default() };
    }
}

fn keeper_lost() -> Reason {
    Reason::new(Code::KeeperLost, "its keeper was killed")
}
