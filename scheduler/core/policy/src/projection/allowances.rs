//! Shares, caps, budgets and cluster-wide resources, as they change in a projection.

use std::collections::BTreeMap;

use fairq_common::config::Allowance;
use fairq_common::time::Millis;
use fairq_state::ClusterState;
use fairq_state::accounts::{CARD, Held, UserId};
use fairq_state::backlog::Shape;

use crate::budgets::{self, Budget};
use crate::fair_share::{self, Score, Standings};

pub(super) struct Allowances {
    /// The waiting users, and their groups.
    owners: BTreeMap<Owner, Standing>,
    /// What is free of each cluster-wide resource.
    free: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    User(UserId),
    Group(usize),
}

struct Standing {
    group: Option<usize>,
    weight: f64,
    score: f64,
    /// In millionths of a card, like `max_gpus` here.
    gpus: u64,
    max_gpus: Option<u64>,
    /// With the hours that are left, and the end of the period.
    budget: Option<(Allowance, f64, Millis)>,
}

impl Allowances {
    pub fn new(state: &ClusterState, users: impl Iterator<Item = UserId>) -> Self {
        let (accounts, mut standings, mut owners) = (&state.accounts, Standings::new(state), BTreeMap::new());
        let standing = |group, weight, score, gpus, max_gpus: Option<u64>, budget: Option<Budget<'_>>| Standing {
            group,
            weight,
            score,
            gpus,
            max_gpus: max_gpus.map(|most| most * CARD + CARD / 1000),
            budget: budget.map(|budget| (budget.allowance, budget.hours_left, budget.period.end)),
        };
        for id in users {
            let (own, score) = (&accounts[id], standings.score(state, id));
            owners.entry(Owner::User(id)).or_insert_with(|| {
                standing(own.group, own.weight, score.user, own.held.gpus, own.max_gpus, budgets::own(state, id))
            });
            if let Some((at, group)) = own.group.map(|at| (at, &accounts.groups()[at])) {
                owners.entry(Owner::Group(at)).or_insert_with(|| {
                    let gpus = group.members.iter().map(|member| accounts[*member].held.gpus).sum();
                    standing(None, group.weight, score.group, gpus, group.max_gpus, budgets::of_group(state, group))
                });
            }
        }
        let free = |name: &String| state.resource(name).map(|it| (name.clone(), it.total.saturating_sub(it.allocated)));
        Self { owners, free: state.config.resources.keys().filter_map(free).collect() }
    }

    pub fn score(&self, user: UserId) -> Score {
        let own = &self.owners[&Owner::User(user)];
        Score { group: own.group.map_or(own.score, |at| self.owners[&Owner::Group(at)].score), user: own.score }
    }

    pub fn allow(&self, state: &ClusterState, user: UserId, shape: &Shape) -> bool {
        let gpus = fair_share::least_gpus(state, shape);
        let allows = |it: &Standing| it.max_gpus.is_none_or(|most| it.gpus + gpus <= most) && !it.is_spent();
        shape.demand.resources.iter().all(|(name, amount)| self.free.get(name).is_none_or(|free| free >= amount))
            && (gpus == 0 || owners_of(state, Some(user)).all(|owner| allows(&self.owners[&owner])))
    }

    /// The whole run is charged at once, and nothing decays.
    pub fn hold(&mut self, state: &ClusterState, user: UserId, held: Held, ms: u64, shared: &BTreeMap<String, u64>) {
        let card_seconds = held.cost as f64 / CARD as f64 * ms as f64 / 1000.0;
        self.change(state, Some(user), |it| {
            (it.gpus, it.score) = (it.gpus + held.gpus, it.score + card_seconds / it.weight)
        });
        self.change_free(shared, u64::saturating_sub);
    }

    pub fn release(&mut self, state: &ClusterState, user: Option<UserId>, gpus: u64, shared: &BTreeMap<String, u64>) {
        self.change(state, user, |it| it.gpus = it.gpus.saturating_sub(gpus));
        self.change_free(shared, u64::saturating_add);
    }

    /// When the first of the spent budgets returns.
    pub fn next_return(&self) -> Option<Millis> {
        let spent = self.owners.values().filter(|it| it.is_spent()).filter_map(|it| it.budget);
        spent.filter(|(allowance, ..)| allowance.hours > 0.0).map(|(.., end)| end).min()
    }

    pub fn pass(&mut self, from: Millis, to: Millis) {
        for Standing { gpus, budget, .. } in self.owners.values_mut() {
            let Some((allowance, left, end)) = budget else { continue };
            let period = allowance.period.around(to);
            if to >= *end {
                (*left, *end) = (allowance.hours, period.end);
            }
            *left -= *gpus as f64 / CARD as f64 * to.saturating_sub(from.max(period.start)) as f64 / 3_600_000.0;
        }
    }

    fn change(&mut self, state: &ClusterState, user: Option<UserId>, change: impl Fn(&mut Standing)) {
        for owner in owners_of(state, user) {
            self.owners.entry(owner).and_modify(&change);
        }
    }

    fn change_free(&mut self, shared: &BTreeMap<String, u64>, operation: impl Fn(u64, u64) -> u64) {
        for (name, amount) in shared {
            if let Some(free) = self.free.get_mut(name) {
                *free = operation(*free, *amount);
            }
        }
    }
}

impl Standing {
    fn is_spent(&self) -> bool {
        self.budget.is_some_and(|(_, left, _)| left <= 0.0)
    }
}

fn owners_of(state: &ClusterState, user: Option<UserId>) -> impl Iterator<Item = Owner> + use<> {
    user.map(Owner::User).into_iter().chain(user.and_then(|id| state.accounts[id].group).map(Owner::Group))
}
