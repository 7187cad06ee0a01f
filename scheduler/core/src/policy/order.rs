//! The order in which waiting jobs are served: queue by rank, then long waits, then user by fair
//! share, then job by priority and arrival.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeSet;

use fairq_common::config::Policy;
use fairq_common::time::{DAY_MS, Millis};

use super::backlog::{ShapeId, Ticket};
use super::fair_share::{Standings, UserId, rough_cards};

use super::plan::Pick;
use crate::Cluster;
use crate::jobs::Job;

/// A job that has waited this long goes to the front, whatever its user's past usage.
const LONG_WAIT_MS: u64 = 2 * DAY_MS;

/// As a part of the user's score, so that one who has used much less is always first.
const LONGEST_STRIDE: f64 = 0.25;

/// Queues are served by rank. At one rank, those that preempt come first, and `priority` ones
/// before `fair` ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tier {
    rank: Reverse<i32>,
    is_meek: bool,
    pub is_fair: bool,
}

/// The users who wait in one tier, for one round.
pub(super) struct Lineup {
    is_fair: bool,
    standings: Standings,
    contenders: Vec<Contender>,
}

struct Contender {
    user: UserId,
    shapes: Vec<ShapeId>,
    score: (f64, f64),
    /// What is added to the score for the head's own size.
    stride: (f64, f64),
    head: (Ticket, ShapeId),
    /// Since when the head has waited, if that counts as long.
    aged: Option<Millis>,
    /// The head has waited long, whether or not that counts.
    is_old: bool,
    /// Workers are being drained for the head, for its long wait.
    has_reserved: bool,
}

impl Cluster {
    /// `None` for a queue that the planner doesn't serve.
    pub(super) fn tier_of(&self, queue: &str) -> Option<Tier> {
        let queue =
            self.config.queues.get(queue).filter(|queue| !queue.paused.0 && queue.policy != Policy::External)?;
        Some(Tier {
            rank: Reverse(queue.rank.0),
            is_meek: queue.preempts.0.is_empty(),
            is_fair: queue.policy == Policy::Fair,
        })
    }
}

impl Lineup {
    pub fn new(cluster: &Cluster, tier: Tier, shapes: &[ShapeId]) -> Self {
        let mut lines: Vec<(UserId, ShapeId)> = Vec::new();
        for (id, waiting) in shapes.iter().filter_map(|id| cluster.backlog.shapes.get_key_value(id)) {
            lines.extend(waiting.lines.keys().map(|user| (*user, *id)));
        }
        lines.sort_by_key(|(user, _)| *user);
        let mut lineup = Self { is_fair: tier.is_fair, standings: Standings::new(cluster), contenders: Vec::new() };
        for own in lines.chunk_by(|a, b| a.0 == b.0) {
            let (user, shapes) = (own[0].0, own.iter().map(|line| line.1).collect());
            let score = lineup.standings.score(&cluster.accounts, user);
            let mut contender = Contender {
                user,
                shapes,
                score,
                stride: (0.0, 0.0),
                head: (Ticket::default(), own[0].1),
                aged: None,
                is_old: false,
                has_reserved: false,
            };
            if contender.find_head(cluster) {
                lineup.contenders.push(contender);
            }
        }
        lineup
    }

    /// The job that is next, and whether it is so for its long wait.
    pub fn first(&self) -> Option<(Pick, bool)> {
        let goes_by_age = self.goes_by_age();
        let first = self.contenders.iter().min_by(|a, b| self.compare(a, b, goes_by_age))?;
        Some((Pick { user: first.user, shape: first.head.1, ticket: first.head.0 }, first.aged.is_some()))
    }

    /// The users who would be served before this one, who may have no job or account yet.
    pub fn users_before(mut self, cluster: &Cluster, user: Option<UserId>) -> BTreeSet<UserId> {
        let score = user.map_or((0.0, 0.0), |user| self.standings.score(&cluster.accounts, user));
        let own = self.contenders.iter().find(|contender| Some(contender.user) == user);
        let goes_by_age = self.goes_by_age();
        let is_before = |other: &&Contender| {
            own.map_or((goes_by_age && other.aged.is_some()) || other.score <= score, |own| {
                self.compare(other, own, goes_by_age).is_lt()
            })
        };
        self.contenders.iter().filter(is_before).map(|contender| contender.user).collect()
    }

    /// Age lets a job pass younger ones. When everyone's backlog is old, the shares stand.
    fn goes_by_age(&self) -> bool {
        !self.contenders.iter().all(|contender| contender.is_old)
    }

    fn compare(&self, a: &Contender, b: &Contender, goes_by_age: bool) -> Ordering {
        if !self.is_fair {
            return a.head.cmp(&b.head);
        }
        let age = |contender: &Contender| {
            contender.aged.filter(|_| goes_by_age || contender.has_reserved).unwrap_or(Millis::MAX)
        };
        let by_age = age(a).cmp(&age(b));
        by_age
            .then((a.score.0 + a.stride.0).total_cmp(&(b.score.0 + b.stride.0)))
            .then((a.score.1 + a.stride.1).total_cmp(&(b.score.1 + b.stride.1)))
            .then(a.head.0.1.cmp(&b.head.0.1))
    }

    pub fn started(&mut self, cluster: &Cluster, user: UserId) {
        let (accounts, standings) = (&cluster.accounts, &mut self.standings);
        let group = accounts[user].group;
        standings.forget(&accounts[user]);
        self.contenders.retain_mut(|other| {
            if other.user == user || (group.is_some() && accounts[other.user].group == group) {
                other.score = standings.score(accounts, other.user);
            }
            other.user != user || other.find_head(cluster)
        });
    }

    /// Passes over one user's jobs of one shape.
    pub fn drop_line(&mut self, cluster: &Cluster, pick: Pick) {
        self.drop_where(cluster, pick.shape, |user| user == pick.user);
    }

    /// Passes over lines for as long as the first job is one of these.
    pub fn drop_while(&mut self, cluster: &Cluster, mut is_chosen: impl FnMut(&Job) -> bool) {
        while let Some((pick, _)) = self.first().filter(|(pick, _)| is_chosen(&cluster.jobs[&pick.ticket.1])) {
            self.drop_line(cluster, pick);
        }
    }

    pub fn drop_shape(&mut self, cluster: &Cluster, shape: ShapeId) {
        self.drop_where(cluster, shape, |_| true);
    }

    fn drop_where(&mut self, cluster: &Cluster, shape: ShapeId, is_chosen: impl Fn(UserId) -> bool) {
        self.contenders.retain_mut(|contender| {
            if !is_chosen(contender.user) {
                return true;
            }
            contender.shapes.retain(|own| *own != shape);
            contender.head.1 != shape || contender.find_head(cluster)
        });
    }
}

impl Contender {
    /// False if it has nothing left to try.
    fn find_head(&mut self, cluster: &Cluster) -> bool {
        let first = |shape: &ShapeId| Some((*cluster.backlog.line(*shape, self.user)?.tickets.first()?, *shape));
        let Some(head) = self.shapes.iter().filter_map(first).min() else { return false };
        // A week-old backlog must not shut newcomers out, so age counts only while one holds little.
        let job = &cluster.jobs[&head.0.1];
        let since = job.waiting_since;
        // Once workers are being drained for it, it keeps its place, or that would be for nothing.
        self.has_reserved = cluster.reservation.as_ref().is_some_and(|held| held.is_aged && held.job == head.0.1);
        self.is_old = since + LONG_WAIT_MS <= cluster.now;
        let is_aged = self.is_old && (self.has_reserved || !cluster.accounts.holds_much(self.user));
        (self.head, self.aged) = (head, is_aged.then_some(since));
        // A user's usage swings between where they start a task and a whole task above that. Ranked
        // by the low end, those with large tasks would stay above their share.
        let account = &cluster.accounts[self.user];
        let seconds = cluster.history.usual(job).unwrap_or(0) as f64 / 1000.0;
        let half = rough_cards(&cluster.backlog.shapes[&head.1].shape) * seconds / 2.0 / account.weight;
        let own = half.min(self.score.1 * LONGEST_STRIDE);
        self.stride = (if account.group.is_none() { own } else { 0.0 }, own);
        true
    }
}
