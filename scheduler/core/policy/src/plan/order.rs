//! The order in which waiting jobs are served: queue by rank, then long waits, then user by fair
//! share, then job by priority and arrival.

use std::cell::OnceCell;
use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use fairq_common::config::{Config, Policy};
use fairq_common::time::{DAY_MS, Millis};
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{Shape, ShapeId, Ticket};
use fairq_state::jobs::Job;

use super::earmark;
use crate::fair_share::{self, Score, Standings};
use crate::forecast;

/// A job that has waited this long goes to the front, whatever its user's past usage.
pub(crate) const LONG_WAIT_MS: u64 = 2 * DAY_MS;
/// A job is brief beside one that should run this many times as long as it can.
const BRIEF: u64 = 5;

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
pub struct Lineup {
    is_fair: bool,
    standings: Standings,
    contenders: Vec<Contender>,
    /// The shapes that are passed over for everyone.
    dropped: BTreeSet<ShapeId>,
    /// The size of the cluster, in cards. Few rounds need it.
    cluster: OnceCell<f64>,
}

struct Contender {
    /// The user's first job.
    head: Pick,
    /// The first job of each of the user's lines, as it was when the line was last looked at.
    lines: BinaryHeap<Reverse<(Ticket, ShapeId)>>,
    score: Score,
    /// What is added to the score for the head's own size.
    stride: Score,
    /// Since when the head has waited, if that counts as long.
    aged: Option<Millis>,
    /// The head has waited long, whether or not that counts.
    is_old: bool,
    /// Workers are being drained for the head, for its long wait.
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
        let mut by_user: BTreeMap<UserId, BinaryHeap<_>> = BTreeMap::new();
        for shape in shapes {
            for (user, line) in state.backlog.awake_lines(*shape) {
                by_user.entry(user).or_default().extend(line.tickets.first().map(|head| Reverse((*head, *shape))));
            }
        }
        let (mut standings, dropped, cluster) = (Standings::new(state), BTreeSet::new(), OnceCell::new());
        let contender = |(user, lines): (UserId, BinaryHeap<_>)| {
            let Reverse((ticket, shape)) = *lines.peek()?;
            let (head, score) = (Pick { user, shape, ticket }, standings.score(state, user));
            let mut contender = Contender {
                head,
                lines,
                score,
                stride: Score::default(),
                aged: None,
                is_old: false,
                has_earmarked: false,
            };
            contender.find_head(state, &dropped, &cluster).then_some(contender)
        };
        let contenders = by_user.into_iter().filter_map(contender).collect();
        Self { is_fair: tier.is_fair, standings, contenders, dropped, cluster }
    }

    /// The users who would be served before this one, who may have no job or account yet.
    pub fn users_before(mut self, state: &ClusterState, user: Option<UserId>) -> BTreeSet<UserId> {
        let score = user.map(|user| self.standings.score(state, user)).unwrap_or_default();
        let own = self.contenders.iter().find(|contender| Some(contender.head.user) == user);
        let goes_by_age = self.goes_by_age();
        let is_before = |other: &&Contender| match own {
            Some(own) => self.compare(other, own, goes_by_age).is_lt(),
            None => (goes_by_age && other.aged.is_some()) || other.score <= score,
        };
        self.contenders.iter().filter(is_before).map(|contender| contender.head.user).collect()
    }

    /// The job that is next, and whether it is so for its long wait.
    pub(super) fn first(&self, state: &ClusterState) -> Option<(Pick, bool)> {
        let goes_by_age = self.goes_by_age();
        let first = self.contenders.iter().min_by(|a, b| self.compare(a, b, goes_by_age))?;
        state.examine(Some(first.head.ticket.job));
        Some((first.head, first.aged.is_some()))
    }

    /// The first jobs that only the long wait of `aged` has put behind it, and that would hold it up little:
    /// their limits are brief beside it, and keep what it was promised. The shortest is first.
    pub(super) fn brief_before(&self, state: &ClusterState, aged: Pick) -> Vec<Pick> {
        let own = self.contenders.iter().find(|own| self.is_fair && own.head.user == aged.user);
        let Some((own, run_ms)) = own.zip(forecast::run_time(state, &state.jobs[aged.ticket.job])) else {
            return Vec::new();
        };
        let held = state.backlog.earmark().filter(|held| held.job == aged.ticket.job);
        let promised = held.and_then(|held| held.promised);
        let promised = promised.unwrap_or_else(|| earmark::promise(&state.jobs[aged.ticket.job], state.now));
        let most_ms = (run_ms / BRIEF).min(promised.saturating_sub(state.now));
        let is_brief = |pick: &Pick| state.jobs[pick.ticket.job].record.time_limit_ms.is_some_and(|ms| ms < most_ms);
        let ahead = self.contenders.iter().filter(|other| other.score < own.score);
        let mut brief: Vec<Pick> = ahead.map(|other| other.head).filter(is_brief).collect();
        brief.sort_by_cached_key(|pick| (forecast::run_time(state, &state.jobs[pick.ticket.job]), pick.ticket));
        brief
    }

    /// A task of this user has started since the lineup was last asked.
    pub(super) fn started(&mut self, state: &ClusterState, user: UserId) {
        let group = state.accounts[user].group;
        self.standings.forget(&state.accounts[user]);
        self.contenders.retain_mut(|other| {
            let own = other.head.user;
            if own == user || (group.is_some() && state.accounts[own].group == group) {
                other.score = self.standings.score(state, own);
            }
            own != user || other.find_head(state, &self.dropped, &self.cluster)
        });
    }

    /// Passes over the line of this user's first job.
    pub(super) fn drop_line(&mut self, state: &ClusterState, user: UserId) {
        self.contenders.retain_mut(|other| {
            other.head.user != user
                || (other.lines.pop().is_some() && other.find_head(state, &self.dropped, &self.cluster))
        });
    }

    pub(super) fn drop_user(&mut self, user: UserId) {
        self.contenders.retain(|other| other.head.user != user);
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
        self.dropped.insert(shape);
        self.contenders
            .retain_mut(|other| other.head.shape != shape || other.find_head(state, &self.dropped, &self.cluster));
    }

    /// Age lets a job pass younger ones. When everyone's backlog is old, the shares stand.
    fn goes_by_age(&self) -> bool {
        !self.contenders.iter().all(|contender| contender.is_old)
    }

    fn compare(&self, a: &Contender, b: &Contender, goes_by_age: bool) -> Ordering {
        if !self.is_fair {
            return a.head.ticket.cmp(&b.head.ticket);
        }
        let age = |contender: &Contender| {
            contender.aged.filter(|_| goes_by_age || contender.has_earmarked).unwrap_or(Millis::MAX)
        };
        let (own, other) = (a.score + a.stride, b.score + b.stride);
        age(a)
            .cmp(&age(b))
            .then(own.group.total_cmp(&other.group))
            .then(own.user.total_cmp(&other.user))
            .then(a.head.ticket.job.cmp(&b.head.ticket.job))
    }
}

impl Contender {
    /// False if it has nothing left to try.
    fn find_head(&mut self, state: &ClusterState, dropped: &BTreeSet<ShapeId>, cluster: &OnceCell<f64>) -> bool {
        let user = self.head.user;
        // During a round a line's first job only moves back, so the top is right once it is up to date.
        self.head = loop {
            let Some(&Reverse((ticket, shape))) = self.lines.peek() else { return false };
            let first = state
                .backlog
                .line(shape, user)
                .filter(|_| !dropped.contains(&shape))
                .and_then(|line| line.tickets.first());
            if first == Some(&ticket) {
                break Pick { user, shape, ticket };
            }
            self.lines.pop();
            self.lines.extend(first.map(|first| Reverse((*first, shape))));
        };
        let job = &state.jobs[self.head.ticket.job];
        // Once workers are being drained for it, it keeps its place, or that would be for nothing.
        self.has_earmarked = state.backlog.earmark().is_some_and(|held| held.is_aged && held.job == job.id);
        let shape = &state.backlog[self.head.shape].shape;
        self.is_old = has_waited_long(state, job, shape, cluster);
        // A week-old backlog must not shut newcomers out, so age counts only while one holds little.
        let is_aged = self.is_old && (self.has_earmarked || !fair_share::holds_much(state, user));
        self.aged = is_aged.then_some(job.waiting_since);

        self.stride = fair_share::stride(state, user, job, shape);
        true
    }
}

/// The more of the cluster a job needs, the longer it takes to make room for it. So its turn comes sooner, by up to half.
fn has_waited_long(state: &ClusterState, job: &Job, shape: &Shape, cluster: &OnceCell<f64>) -> bool {
    let waited = state.now.saturating_sub(job.waiting_since) as f64 / LONG_WAIT_MS as f64;
    let part = || fair_share::rough_cards(shape) / cluster.get_or_init(|| fair_share::rough_cluster(state));
    waited >= 1.0 || (waited >= 0.5 && waited + part() / 2.0 >= 1.0)
}
