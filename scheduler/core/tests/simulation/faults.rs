//! Strikes a party at random, until the calm.

use fairq_common::time::Millis;
use fastrand::Rng;

use crate::leader::{Death, Schedulers};
use crate::machine::Machine;
use crate::world::{Env, NEVER, WORKER_TIMEOUT_MS};

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillLeader(Death),
    PauseLeader,
    StopBroker,
    CutOff,
    KillDaemon,
    Terminate,
    KillKeeper,
    Reboot,
    Wipe,
    MoveCard,
}

const FAULTS: [Fault; 14] = [
    Fault::KillLeader(Death::BeforeCommit),
    Fault::KillLeader(Death::AfterCommit),
    Fault::PauseLeader,
    Fault::StopBroker,
    Fault::CutOff,
    Fault::CutOff,
    Fault::KillDaemon,
    Fault::Terminate,
    Fault::KillKeeper,
    Fault::Reboot,
    Fault::Wipe,
    Fault::MoveCard,
    Fault::MoveCard,
    Fault::MoveCard,
];

pub struct Faults {
    /// Each seed has only some kinds, which then meet each other more often.
    kinds: Vec<Fault>,
    longest_gap_ms: u64,
    next: Millis,
    pub calm_at: Millis,
}

impl Faults {
    pub fn new(now: Millis, calm_at: Millis, random: &mut Rng) -> Self {
        let kinds = FAULTS.into_iter().filter(|_| random.bool()).collect();
        Self { kinds, longest_gap_ms: random.u64(800..5000), next: now + 500, calm_at }
    }

    pub fn next_step(&self) -> Millis {
        if self.next < self.calm_at { self.next } else { NEVER }
    }

    pub fn step(&mut self, schedulers: &mut Schedulers, machines: &mut [Machine], env: &mut Env) {
        self.next = env.now + env.random.u64(..self.longest_gap_ms);
        let Some(fault) = env.random.choice(&self.kinds) else { return };
        let at = env.random.usize(..machines.len());
        let lasts = env.random.u64(..2 * WORKER_TIMEOUT_MS) / [1, 1, 20][env.random.usize(..3)];
        let (machine, until) = (&mut machines[at], env.now + lasts);
        env.trace(format_args!("fault: {fault:?} for {lasts} ms ({}, if it takes a worker)", machine.name));
        env.witness.note("faults");
        match fault {
            Fault::KillLeader(death) => schedulers.doom(*death),
            Fault::PauseLeader => schedulers.pause(until, env),
            Fault::StopBroker => env.network.down_until = until,
            Fault::CutOff => _ = env.network.cuts.insert(at, until),
            Fault::KillDaemon => machine.kill_daemon(until, env),
            Fault::Terminate => machine.terminate(env),
            Fault::KillKeeper => machine.kill_keeper(env),
            Fault::Reboot => machine.reboot(until, env),
            Fault::Wipe => machine.wipe(until, env),
            Fault::MoveCard => {
                if let Some(card) = machines.iter_mut().find_map(|machine| machine.give_up_card(env)) {
                    machines[env.random.usize(..machines.len())].add_card(card, env);
                }
            }
        }
    }
}
