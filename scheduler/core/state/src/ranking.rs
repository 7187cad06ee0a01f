//! The waiting users, each under the best place that they could have in a fair queue. It is not stored.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;

use fairq_common::JobId;
use fairq_common::time::Millis;

use crate::accounts::UserId;

/// No job of the user comes before this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// None of their jobs can count as having waited long.
    pub is_young: bool,
    /// The bits of a score, which sort as it does, since it is never negative.
    score: u64,
    pub job: JobId,
    pub user: UserId,
}

#[derive(Default)]
pub struct Ranking {
    order: BTreeSet<Rank>,
    /// Each user's rank, and when it was worked out.
    ranks: HashMap<UserId, (Rank, Millis)>,
    /// Until then a rank holds, unless its user's account or lines change.
    pub holds_until: Millis,
}

impl Rank {
    pub fn new(is_young: bool, score: f64, job: JobId, user: UserId) -> Self {
        Self { is_young, score: score.abs().to_bits(), job, user }
    }

    pub fn score(&self) -> f64 {
        f64::from_bits(self.score)
    }
}

impl Ranking {
    pub fn next_after(&self, last: Option<Rank>) -> Option<Rank> {
        self.order.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next().copied()
    }

    /// The young users in order, each with the time of their rank.
    pub fn young(&self) -> impl Iterator<Item = (UserId, Millis)> {
        let ranks = self.order.range(Rank::new(true, 0.0, 0, UserId::default())..);
        ranks.map(|rank| (rank.user, self.ranks[&rank.user].1))
    }

    /// A user who has no rank doesn't wait.
    pub fn set(&mut self, user: UserId, rank: Option<Rank>, now: Millis) {
        let old = match rank {
            Some(rank) => self.ranks.insert(user, (rank, now)),
            None => self.ranks.remove(&user),
        };
        if let Some((old, _)) = old {
            self.order.remove(&old);
        }
        self.order.extend(rank);
    }
}
