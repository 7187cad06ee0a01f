//! The order in which waiting jobs are served: queue by rank, then long waits, then user by fair
//! share, then job by priority and arrival.

use std::cell::OnceCell;
use std::cmp::{Ordering, Reverse};
use std::collections::BTreeSet;
use std::ops::Bound;

use fairq_common::JobId;
use fairq_common::config::{Config, Policy};
use fairq_common::time::{DAY_MS, Millis};
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Lane, LanePlace, Shape, ShapeId, Ticket};
use fairq_state::jobs::Job;

use super::earmark;
use super::ranking::{Floor, Walk};
use crate::fair_share::{self, Score, Standings};
use crate::forecast;

/// A job that has waited this long goes to the front, whatever its user's past usage.
pub(crate) const LONG_WAIT_MS: u64 = 2 * DAY_MS;
/// A job is brief beside one that should run this many times as long as it can.
const BRIEF: u64 = 5;
/// The users of so few lines are not searched for in the ranking, which has those of all tiers.
const FEW_LINES: usize = 16;

/// Queues are served by rank. At one rank, those that preempt come first, and `priority` ones
/// before `fair` ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tier {
    rank: Reverse<i32>,
    never_preempts: bool,
    pub is_fair: bool,
}

/// A job that may be started.
#[derive(Clone, Copy)]
pub(super) struct Pick {
    pub user: UserId,
    pub shape: ShapeId,
    pub ticket: Ticket,
}

/// The users who wait in one tier, for one round.
///
/// They are called from the [ranking](super::ranking), until nobody who is left there could be first. Reading a user's
/// first job costs far more than their score. It can only move them back, unless it is old, so it is read only when
/// they come near the front.
pub struct Lineup {
    is_fair: bool,
    standings: Standings,
    contenders: Vec<Contender>,
    called: BTreeSet<UserId>,
    /// The rest of the ranking. The old, and those who have changed since they were ranked, are called at once.
    rest: Walk,
    scope: Scope,
}

struct Scope {
    /// The shapes that have not been passed over.
    shapes: BTreeSet<ShapeId>,
    /// No job from this id on can have waited long.
    young_from: JobId,
    /// The size of the cluster, in cards. Few rounds need it.
    cluster: OnceCell<f64>,
}

#[derive(Clone, Copy)]
struct Contender {
    user: UserId,
    /// The first of the user's lines that has not been passed over.
    line: LanePlace,
    score: Score,
    /// `None` until its first job has been read.
    reading: Option<Reading>,
}

/// What a user's first job adds to their place.
#[derive(Clone, Copy, Default)]
struct Reading {
    /// What is added to the score for its own size.
    stride: Score,
    /// Since when it has waited, if that counts as long.
    aged: Option<Millis>,
    /// It has waited long, whether or not that counts.
    is_old: bool,
    /// Workers are being drained for it, for its long wait.
    has_earmarked: bool,
}

impl Tier {
    /// `None` for a queue that plans don't serve.
    pub fn of(config: &Config, queue: &str) -> Option<Self> {
        let queue = config.queues.get(queue).filter(|queue| !queue.paused.0 && queue.policy != Policy::External)?;
        Some(Self {
            rank: Reverse(queue.rank.0),
            never_preempts: queue.preempts.0.is_empty(),
            is_fair: queue.policy == Policy::Fair,
        })
    }
}

impl Lineup {
    pub fn new(state: &ClusterState, tier: Tier, shapes: &[ShapeId]) -> Self {
        let young_from = state.jobs.first_id_after(state.now.saturating_sub(LONG_WAIT_MS / 2));
        let scope = Scope { shapes: shapes.iter().copied().collect(), young_from, cluster: OnceCell::new() };
        let (standings, rest) = (Standings::new(state), Walk::default());
        let mut lineup =
            Self { is_fair: tier.is_fair, standings, contenders: Vec::new(), called: BTreeSet::new(), rest, scope };
        let lines = || shapes.iter().flat_map(|shape| state.backlog.awake_lines(*shape));
        if tier.is_fair && lines().nth(FEW_LINES).is_some() {
            lineup.rest = Walk::new(state);
            state.accounts.changed().union(state.backlog.changed()).for_each(|user| lineup.call(state, *user));
            lineup.call_while(state, |_, next| !next.is_young);
        } else {
            lines().for_each(|(user, _)| lineup.call(state, user));
        }
        lineup
    }

    /// The users who would be served before this one, who may have no job or account yet.
    pub fn users_before(mut self, state: &ClusterState, user: Option<UserId>) -> BTreeSet<UserId> {
        self.call_while(state, |_, _| true);
        let score = user.map(|user| self.standings.score(state, user)).unwrap_or_default();
        let own = self.contenders.iter().position(|contender| Some(contender.user) == user);
        if let Some(own) = own {
            self.read_up_to(state, own);
        }
        let order = self.order();
        let is_before = |other: &&Contender| match own {
            Some(own) => order.compare(other, &self.contenders[own]).is_lt(),
            None => (order.goes_by_age && other.reading().aged.is_some()) || other.score <= score,
        };
        self.contenders.iter().filter(is_before).map(|contender| contender.user).collect()
    }

    /// The job that is next, and whether it is so for its long wait.
    pub(super) fn first(&mut self, state: &ClusterState) -> Option<(Pick, bool)> {
        // Whether age counts depends on there being one young contender.
        self.call_while(state, |contenders, _| contenders.last().is_none_or(|last| last.reading().is_old));
        loop {
            let (order, count) = (self.order(), self.contenders.len());
            let (at, &first) = self.contenders.iter().enumerate().min_by(|a, b| order.compare(a.1, b.1))?;
            let Some(reading) = first.reading else {
                self.read_up_to(state, at);
                continue;
            };
            let own = first.score + reading.stride;
            let is_rival = |next: Floor| (next.score.0, 0.0, next.job) <= (own.group, own.user, first.line.head.job);
            // Those who are called first may well put the rest out of the running.
            self.call_while(state, |so_far, next| so_far.len() < 2 * count && reading.aged.is_none() && is_rival(next));
            if self.contenders.len() == count {
                state.examine(Some(first.line.head.job));
                debug_assert!(self.is_ahead_of_the_uncalled(state, &first), "a user's rank is too high");
                return Some((first.pick(), reading.aged.is_some()));
            }
        }
    }

    /// The first jobs that only the long wait of `aged` has put behind it, and that would hold it up little:
    /// their limits are brief beside it, and keep what it was promised. The shortest is first.
    pub(super) fn brief_before(&mut self, state: &ClusterState, aged: Pick) -> Vec<Pick> {
        self.call_while(state, |_, _| true);
        let own = self.contenders.iter().find(|own| self.is_fair && own.user == aged.user);
        let Some((own, run_ms)) = own.zip(forecast::run_time(state, &state.jobs[aged.ticket.job])) else {
            return Vec::new();
        };
        let held = state.backlog.earmark().filter(|held| held.job == aged.ticket.job);
        let promised = held.and_then(|held| held.promised);
        let promised = promised.unwrap_or_else(|| earmark::promise(&state.jobs[aged.ticket.job], state.now));
        let most_ms = (run_ms / BRIEF).min(promised.saturating_sub(state.now));
        let is_brief = |pick: &Pick| state.jobs[pick.ticket.job].record.time_limit_ms.is_some_and(|ms| ms < most_ms);
        let ahead = self.contenders.iter().filter(|other| other.score < own.score);
        let mut brief: Vec<Pick> = ahead.map(Contender::pick).filter(is_brief).collect();
        brief.sort_by_cached_key(|pick| (forecast::run_time(state, &state.jobs[pick.ticket.job]), pick.ticket));
        brief
    }

    /// A task of this user has started since the lineup was last asked.
    pub(super) fn started(&mut self, state: &ClusterState, user: UserId) {
        let group = state.accounts[user].group;
        self.standings.forget(&state.accounts[user]);
        self.contenders.retain_mut(|other| {
            if other.user == user || (group.is_some() && state.accounts[other.user].group == group) {
                other.score = self.standings.score(state, other.user);
            }
            other.user != user || other.move_on(state, &self.scope, Bound::Included)
        });
    }

    /// Passes over the line of this user's first job.
    pub(super) fn drop_line(&mut self, state: &ClusterState, user: UserId) {
        self.contenders.retain_mut(|other| other.user != user || other.move_on(state, &self.scope, Bound::Excluded));
    }

    pub(super) fn drop_user(&mut self, user: UserId) {
        self.contenders.retain(|other| other.user != user);
    }

    /// Passes over lines for as long as the first job is one of these.
    pub(super) fn drop_while(&mut self, state: &ClusterState, mut is_chosen: impl FnMut(&Job, &Shape) -> bool) {
        while let Some((pick, _)) = self.first(state)
            && is_chosen(&state.jobs[pick.ticket.job], &state.backlog[pick.shape].shape)
        {
            self.drop_line(state, pick.user);
        }
    }

    /// Passes over everyone's jobs of one shape.
    pub(super) fn drop_shape(&mut self, state: &ClusterState, shape: ShapeId) {
        self.scope.shapes.remove(&shape);
        self.contenders
            .retain_mut(|other| other.line.shape != shape || other.move_on(state, &self.scope, Bound::Excluded));
    }

    /// Calls the next user of the ranking for as long as `is_due` says so of them, given the contenders so far.
    fn call_while(&mut self, state: &ClusterState, is_due: impl Fn(&[Contender], Floor) -> bool) {
        while !self.scope.shapes.is_empty()
            && let Some(user) = self.rest.next_if(state, |next| is_due(&self.contenders, next))
        {
            self.call(state, user);
        }
    }

    fn call(&mut self, state: &ClusterState, user: UserId) {
        if self.called.insert(user)
            && let Some(line) = self.scope.first_of(state, user, Bound::Unbounded)
        {
            let mut contender = Contender { user, line, score: self.standings.score(state, user), reading: None };
            contender.read_if_old(state, &self.scope);
            self.contenders.push(contender);
        }
    }

    /// Asks the backlog itself, and so checks the ranking.
    fn is_ahead_of_the_uncalled(&self, state: &ClusterState, first: &Contender) -> bool {
        let (order, mut standings) = (self.order(), Standings::new(state));
        state.backlog.lanes().filter(|(user, _)| !self.called.contains(user)).all(|(user, _)| {
            let Some(line) = self.scope.first_of(state, user, Bound::Unbounded) else { return true };
            let mut other = Contender { user, line, score: standings.score(state, user), reading: None };
            other.read(state, &self.scope);
            order.compare(first, &other).is_lt()
        })
    }

    /// Reads the first job of one contender, and then of all who may come before it.
    fn read_up_to(&mut self, state: &ClusterState, last: usize) {
        let order = self.order();
        self.contenders[last].read(state, &self.scope);
        for at in 0..self.contenders.len() {
            if order.compare(&self.contenders[at], &self.contenders[last]).is_le() {
                self.contenders[at].read(state, &self.scope);
            }
        }
    }

    fn order(&self) -> Order {
        Order {
            is_fair: self.is_fair,
            goes_by_age: !self.contenders.iter().all(|contender| contender.reading().is_old),
        }
    }
}

#[derive(Clone, Copy)]
struct Order {
    is_fair: bool,
    /// Age lets a job pass younger ones. When everyone's backlog is old, the shares stand.
    goes_by_age: bool,
}

impl Order {
    fn compare(self, a: &Contender, b: &Contender) -> Ordering {
        if !self.is_fair {
            return a.line.head.cmp(&b.line.head);
        }
        let age = |it: Reading| it.aged.filter(|_| self.goes_by_age || it.has_earmarked).unwrap_or(Millis::MAX);
        let (own, other) = (a.score + a.reading().stride, b.score + b.reading().stride);
        age(a.reading())
            .cmp(&age(b.reading()))
            .then(own.group.total_cmp(&other.group))
            .then(own.user.total_cmp(&other.user))
            .then(a.line.head.job.cmp(&b.line.head.job))
    }
}

impl Scope {
    fn first_of(&self, state: &ClusterState, user: UserId, from: Bound<LanePlace>) -> Option<LanePlace> {
        let first_in = |lane: &Lane| lane.awake_from(from).find(|place| self.shapes.contains(&place.shape));
        state.backlog.lanes_of(user).filter_map(first_in).min()
    }
}

impl Contender {
    fn pick(&self) -> Pick {
        Pick { user: self.user, shape: self.line.shape, ticket: self.line.head }
    }

    fn reading(&self) -> Reading {
        self.reading.unwrap_or_default()
    }

    /// Finds the next line, since during a round a line only moves back. False if there is none.
    fn move_on(&mut self, state: &ClusterState, scope: &Scope, from: fn(LanePlace) -> Bound<LanePlace>) -> bool {
        let Some(line) = scope.first_of(state, self.user, from(self.line)) else { return false };
        (self.line, self.reading) = (line, None);
        self.read_if_old(state, scope);
        true
    }

    fn read_if_old(&mut self, state: &ClusterState, scope: &Scope) {
        if self.line.head.job < scope.young_from {
            self.read(state, scope);
        }
    }

    fn read(&mut self, state: &ClusterState, scope: &Scope) {
        self.reading.get_or_insert_with(|| {
            let (job, shape) = (&state.jobs[self.line.head.job], &state.backlog[self.line.shape].shape);
            // Once workers are being drained for it, it keeps its place, or that would be for nothing.
            let has_earmarked = state.backlog.earmark().is_some_and(|held| held.is_aged && held.job == job.id);
            let is_old = has_waited_long(state, job, shape, &scope.cluster);
            // A week-old backlog must not shut newcomers out, so age counts only while one holds little.
            let is_aged = is_old && (has_earmarked || !fair_share::holds_much(state, self.user));
            let stride = fair_share::stride(state, self.user, job, shape);
            Reading { stride, aged: is_aged.then_some(job.waiting_since), is_old, has_earmarked }
        });
    }
}

/// The more of the cluster a job needs, the longer it takes to make room for it. So its turn comes sooner, by up to half.
fn has_waited_long(state: &ClusterState, job: &Job, shape: &Shape, cluster: &OnceCell<f64>) -> bool {
    let waited = state.now.saturating_sub(job.waiting_since) as f64 / LONG_WAIT_MS as f64;
    let part = || fair_share::rough_cards(shape) / cluster.get_or_init(|| fair_share::rough_cluster(state));
    waited >= 1.0 || (waited >= 0.5 && waited + part() / 2.0 >= 1.0)
}
