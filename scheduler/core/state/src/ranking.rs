//! The waiting users, in an order that the passing of time doesn't disturb. It is not stored.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use fairq_common::JobId;
use fairq_common::time::Millis;

use crate::accounts::UserId;

#[derive(Clone, Copy, Debug)]
pub struct Ordered(pub f64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// None of the user's jobs can count as having waited long.
    pub is_young: bool,
    /// What their score tends to. The users who agree in this and the field above are a *class*.
    pub limit: Ordered,
    /// How far above the limit it was at [`Ranking::since`].
    pub lead: Ordered,
    /// The oldest job that is first in one of their lines.
    pub job: JobId,
    pub user: UserId,
}

#[derive(Default)]
pub struct Ranking {
    order: BTreeSet<Rank>,
    ranks: HashMap<UserId, Rank>,
    /// `None` if everyone must be ranked anew.
    pub since: Option<Millis>,
}

impl Ranking {
    pub fn first_of_each_class(&self) -> impl Iterator<Item = Rank> {
        let next = |last: &Rank| self.after(Rank { lead: Ordered(f64::INFINITY), ..*last });
        std::iter::successors(self.order.first().copied(), next)
    }

    pub fn next_in_class(&self, last: Rank) -> Option<Rank> {
        self.after(last).filter(|next| (next.is_young, next.limit) == (last.is_young, last.limit))
    }

    /// A user without a rank doesn't wait.
    pub fn set(&mut self, user: UserId, rank: Option<Rank>) {
        if let Some(old) = self.ranks.remove(&user) {
            self.order.remove(&old);
        }
        self.order.extend(rank);
        self.ranks.extend(rank.map(|rank| (user, rank)));
    }

    fn after(&self, last: Rank) -> Option<Rank> {
        self.order.range((Excluded(last), Unbounded)).next().copied()
    }
}

impl Ord for Ordered {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Ordered {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Ordered {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Ordered {}
