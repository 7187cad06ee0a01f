//! The broker between schedulers and workers. It drops, repeats and delays, and so reorders.

use std::collections::BTreeMap;

use fairq_common::protocol::{FromWorker, Orders};
use fairq_common::time::Millis;
use fastrand::Rng;

use crate::world::{NEVER, WORKER_TIMEOUT_MS};

/// Long enough to outlast the loss of a worker and its return.
const LATEST_MS: u64 = 2 * WORKER_TIMEOUT_MS;

/// Each names the machine that it goes to or comes from.
#[derive(Clone)]
pub enum Message {
    Orders(usize, Orders),
    FromWorker(usize, Box<FromWorker>),
}

pub struct Network {
    in_flight: BTreeMap<(Millis, u64), Message>,
    sent: u64,
    /// Each in a hundred messages.
    drops: u32,
    repeats: u32,
    delays: u32,
    calm_at: Millis,
    last_straggler: Millis,
    pub down_until: Millis,
    /// Until when each machine is cut off.
    pub cuts: BTreeMap<usize, Millis>,
}

impl Network {
    pub fn new(calm_at: Millis, random: &mut Rng) -> Self {
        let [drops, repeats, delays] = [(); 3].map(|()| [0, 2, 10, 30][random.usize(..4)]);
        let (in_flight, cuts) = Default::default();
        Self { in_flight, sent: 0, drops, repeats, delays, calm_at, last_straggler: 0, down_until: 0, cuts }
    }

    pub fn send(&mut self, message: Message, now: Millis, random: &mut Rng) {
        let (Message::Orders(machine, _) | Message::FromWorker(machine, _)) = &message;
        let is_cut = now < self.down_until || self.cuts.get(machine).is_some_and(|until| now < *until);
        let mut happens = |percent| now < self.calm_at && random.u32(..100) < percent;
        let (is_dropped, is_repeated, is_delayed) = (happens(self.drops), happens(self.repeats), happens(self.delays));
        if is_cut || is_dropped {
            return;
        }
        let mut late = || {
            let at = now + random.u64(..LATEST_MS) / [1, 10, 100][random.usize(..3)];
            self.last_straggler = self.last_straggler.max(at);
            at
        };
        let (first, second) = (if is_delayed { late() } else { now + 1 }, is_repeated.then(late));
        second.into_iter().for_each(|at| self.queue(at, message.clone()));
        self.queue(first, message);
    }

    fn queue(&mut self, at: Millis, message: Message) {
        self.sent += 1;
        self.in_flight.insert((at, self.sent), message);
    }

    pub fn next_step(&self) -> Millis {
        self.in_flight.first_key_value().map_or(NEVER, |((at, _), _)| *at)
    }

    pub fn deliver(&mut self) -> Message {
        self.in_flight.pop_first().unwrap().1
    }

    pub fn has_stragglers(&self, now: Millis) -> bool {
        now <= self.last_straggler
    }
}
