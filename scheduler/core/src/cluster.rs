//! The state of a cluster. The other modules each add the methods of one concern.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use fairq_common::JobId;
use fairq_common::config::Config;
use fairq_common::protocol::Token;
use fairq_common::time::Millis;

use crate::jobs::Job;
use crate::jobs::dependencies::Dependencies;
use crate::jobs::receipts::Receipts;
use crate::policy::backlog::Backlog;
use crate::policy::fair_share::Accounts;
use crate::policy::forecast::History;
use crate::policy::packing::{Mix, Unhashed};
use crate::policy::reservation::Reservation;
use crate::store::Meta;
use crate::turn::Changes;
use crate::workers::allocation::Allocation;
use crate::workers::{WorkerId, Workers};

pub struct Cluster {
    pub(crate) now: Millis,
    pub(crate) epoch: u64,
    pub(crate) random: fastrand::Rng,
    /// See [`Cluster::key_tokens`].
    token_key: Option<RandomState>,
    pub(crate) config: Config,
    pub(crate) meta: Meta,
    /// Unfinished jobs, and those that finished in this turn.
    pub(crate) jobs: BTreeMap<JobId, Box<Job>>,
    pub(crate) dependencies: Dependencies,
    pub(crate) receipts: Receipts,
    pub(crate) allocations: HashMap<Token, Allocation, Unhashed>,
    pub(crate) workers: Workers,
    /// What is booked of each cluster-wide resource.
    pub(crate) shared: BTreeMap<String, u64>,
    pub(crate) accounts: Accounts,
    pub(crate) backlog: Backlog,
    pub(crate) mix: Mix,
    pub(crate) history: History,
    pub(crate) reservation: Option<Reservation>,
    /// When victims for preemption were last looked for.
    pub(crate) searched_at: Millis,
    /// Allocations whose cards have been idle for their queue's `max_gpu_idle`.
    pub(crate) idlers: BTreeSet<Token>,
    /// By user, the card time that was measured and used, and is not in the ledger yet.
    pub(crate) card_use: BTreeMap<String, (u64, u64)>,
    /// Unfinished jobs by queue, then by state: pending, starting, running.
    pub(crate) tallies: BTreeMap<String, [u64; 3]>,
    pub(crate) timers: BTreeSet<(Millis, Timer)>,
    pub(crate) ignored_reports: u64,
    /// False in a replay, which has no reader for them.
    pub keeps_events: bool,
    pub(crate) changes: Changes,
}

/// A timer only prompts a look at the state, so one that is out of date is harmless.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Job(JobId),
    BackedOff(JobId, u64),
    Worker(WorkerId),
    Plan,
    Minute,
}

/// So that one commit stays small, whatever falls due at once.
pub(crate) const STEPS_PER_TURN: usize = 2000;

impl Cluster {
    /// An empty cluster. `seed` makes the tokens, so it must differ between leaders.
    pub fn new(epoch: u64, seed: u64, now: Millis) -> Self {
        Self {
            now,
            epoch,
            random: fastrand::Rng::with_seed(seed),
            token_key: None,
            config: Config::default(),
            meta: Meta::default(),
            jobs: BTreeMap::new(),
            dependencies: Dependencies::default(),
            receipts: Receipts::default(),
            allocations: HashMap::default(),
            workers: Workers::default(),
            shared: BTreeMap::new(),
            accounts: Accounts::default(),
            backlog: Backlog::default(),
            mix: Mix::default(),
            history: History::default(),
            reservation: None,
            searched_at: 0,
            idlers: BTreeSet::new(),
            card_use: BTreeMap::new(),
            tallies: BTreeMap::new(),
            timers: BTreeSet::from([(now + 60_000, Timer::Minute)]),
            ignored_reports: 0,
            keeps_events: true,
            changes: Changes::default(),
        }
    }

    /// Starts a turn.
    pub fn advance(&mut self, now: Millis) {
        self.now = self.now.max(now);
        for _ in 0..STEPS_PER_TURN {
            let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= self.now) else { break };
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Job(job) => self.touch(job),
                Timer::BackedOff(job, position) => self.end_back_off(job, position),
                Timer::Worker(worker) => {
                    self.review_health(worker);
                    self.review_cards(worker);
                }
                Timer::Plan => self.backlog.stir(),
                Timer::Minute => {
                    self.charge_holders();
                    self.enter_card_use();
                    self.forget_long_lost_workers();
                    // The longer ago the last commit, the further a new generation's ids must skip.
                    self.changes.notes_time = !self.meta.lineage.is_empty();
                    self.timers.insert((self.now + 60_000, Timer::Minute));
                }
            }
        }
    }

    /// When the next turn is due if nothing arrives.
    pub fn next_turn(&self) -> Millis {
        self.next_decision().min(self.timers.first().map_or(Millis::MAX, |(at, _)| *at))
    }

    /// Like [`Cluster::next_turn`], less the turns that only keep the books.
    pub fn next_decision(&self) -> Millis {
        let has_chores = self.backlog.is_stirred() || self.dependencies.has_news() || !self.changes.touched.is_empty();
        if has_chores {
            self.now
        } else {
            self.timers.iter().find(|(_, timer)| *timer != Timer::Minute).map_or(Millis::MAX, |(at, _)| *at)
        }
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The last event's number.
    pub fn seq(&self) -> u64 {
        self.meta.seq
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(Box::as_ref)
    }

    /// Passes further tokens through SipHash with this secret key, so that a worker can't work out
    /// others from those that it has seen. Simulations leave it out, and repeat by their seed.
    pub fn key_tokens(&mut self, key: RandomState) {
        self.token_key = Some(key);
    }

    pub(crate) fn new_token(&mut self) -> Token {
        let drawn = self.random.u64(..);
        Token(self.token_key.as_ref().map_or(drawn, |key| key.hash_one(drawn)))
    }
}

#[test]
fn keyed_tokens_do_not_follow_from_the_seed() {
    let token = |key: Option<RandomState>| {
        let mut cluster = Cluster::new(1, 7, 0);
        key.into_iter().for_each(|key| cluster.key_tokens(key));
        cluster.new_token()
    };
    assert_eq!(token(None), token(None));
    assert_ne!(token(Some(RandomState::new())), token(Some(RandomState::new())));
}
