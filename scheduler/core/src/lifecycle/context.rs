//! What the lifecycle works on.

use std::hash::{BuildHasher, RandomState};

use fairq_common::protocol::Token;
use fairq_common::shared::SharedMap;
use fairq_common::time::Millis;
use fairq_journal::Journal;
use fairq_journal::store::Meta;
use fairq_query::{Counters, Query};
use fairq_state::ClusterState;
use fairq_state::fleet::Fleet;
use fairq_state::jobs::{Jobs, Recalled};
use fairq_state::timers::Timer;

use crate::receipts::Receipts;
use crate::suspects::Suspects;

/// This bound keeps one commit small, whatever falls due at once.
pub(super) const STEPS_PER_TURN: usize = 2000;
pub(super) const MINUTE_MS: u64 = 60_000;

pub(crate) struct Context {
    pub state: ClusterState,
    pub journal: Journal,
    pub receipts: Receipts,
    pub suspects: Suspects,
    /// What was fetched for this turn, and the keys that were added in it.
    pub recalled: Recalled,
    /// The configuration's variables, which all assignments share.
    pub vars: SharedMap<String>,
    pub ignored_reports: u64,
    pub random: fastrand::Rng,
    pub token_key: Option<RandomState>,
}

impl Context {
    pub fn new(epoch: u64, seed: u64, now: Millis, meta: Meta) -> Self {
        let mut state = ClusterState::default();
        (state.now, state.jobs) = (now, Jobs::with_totals(meta.totals()));
        state.timers.set(now + MINUTE_MS, Timer::Minute);
        Self {
            state,
            journal: Journal::new(epoch, now, meta),
            receipts: Receipts::new(now),
            suspects: Suspects::default(),
            recalled: Recalled::default(),
            vars: SharedMap::default(),
            ignored_reports: 0,
            random: fastrand::Rng::with_seed(seed),
            token_key: None,
        }
    }

    pub fn query(&self) -> Query<'_> {
        let meta = self.journal.meta();
        Query {
            state: &self.state,
            counters: Counters { seq: meta.seq, rejected: meta.rejected, ignored_reports: self.ignored_reports },
        }
    }

    pub fn new_token(&mut self) -> Token {
        let drawn = self.random.u64(..);
        Token(self.token_key.as_ref().map_or(drawn, |key| key.hash_one(drawn)))
    }

    /// Changes the fleet, and passes on what it has to tell at once, so that events and ledger entries stay in order.
    pub fn change_fleet<T>(&mut self, change: impl FnOnce(&mut Fleet) -> T) -> T {
        let result = change(&mut self.state.fleet);
        super::notify::of_fleet(&mut self.state);
        self.journal.take_fleet_changes(&mut self.state.fleet);
        result
    }
}

#[test]
fn keyed_tokens_do_not_follow_from_the_seed() {
    let token = |token_key| Context { token_key, ..Context::new(1, 7, 0, Meta::default()) }.new_token();
    assert_eq!(token(None), token(None));
    assert_ne!(token(Some(RandomState::new())), token(Some(RandomState::new())));
}
