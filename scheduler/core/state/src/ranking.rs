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

/// The least that a user's first job adds to their place, whichever of their lines it is in.
#[derive(Clone, Copy)]
pub struct Heads {
    pub is_young: bool,
    pub stride: f64,
    pub oldest: JobId,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub rank: Rank,
    pub heads: Heads,
    pub ranked_at: Millis,
}

#[derive(Default)]
pub struct Ranking {
    order: BTreeSet<Rank>,
    entries: HashMap<UserId, Entry>,
    /// Until then a rank holds, unless its user's account or lines change.
    pub holds_until: Millis,
}

impl Rank {
    pub fn score(&self) -> f64 {
        f64::from_bits(self.score)
    }
}

impl Ranking {
    pub fn next_after(&self, last: Option<Rank>) -> Option<Rank> {
        self.order.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).next().copied()
    }

    /// The young users, in order.
    pub fn young(&self) -> impl Iterator<Item = Entry> {
        let first = Rank { is_young: true, score: 0, job: 0, user: UserId::default() };
        self.order.range(first..).map(|rank| self.entries[&rank.user])
    }

    pub fn set(&mut self, user: UserId, score: f64, heads: Heads, now: Millis) {
        let score = (score + heads.stride).abs().to_bits();
        let rank = Rank { is_young: heads.is_young, score, job: heads.oldest, user };
        self.remove(user);
        self.order.insert(rank);
        self.entries.insert(user, Entry { rank, heads, ranked_at: now });
    }

    pub fn remove(&mut self, user: UserId) {
        if let Some(old) = self.entries.remove(&user) {
            self.order.remove(&old.rank);
        }
    }
}
