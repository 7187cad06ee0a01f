//! Budgets of GPU-hours. One that is spent starts no further task with cards, and stops none.

use std::ops::Range;

use fairq_common::config::Allowance;
use fairq_common::reason::Code;
use fairq_common::time::Millis;
use fairq_common::{Reason, Timestamp, view};
use fairq_state::ClusterState;
use fairq_state::accounts::{Group, UserId};
use fairq_state::budgets::Alert;

/// People are warned when this part of a budget is left.
const LOW: f64 = 0.2;

/// How one `gpu_hours` stands.
pub struct Budget<'a> {
    pub owner: &'a str,
    pub is_of_a_group: bool,
    pub allowance: Allowance,
    pub period: Range<Millis>,
    /// It is negative once running tasks have overdrawn the budget.
    pub hours_left: f64,
}

/// The budgets that bind a user: their own, and their group's.
pub fn of_user(state: &ClusterState, id: UserId) -> impl Iterator<Item = Budget<'_>> {
    let group = state.accounts[id].group.and_then(|at| of_group(state, &state.accounts.groups()[at]));
    own(state, id).into_iter().chain(group)
}

pub fn own(state: &ClusterState, id: UserId) -> Option<Budget<'_>> {
    let account = &state.accounts[id];
    Some(Budget::new(state, &account.name, account.gpu_hours?, &[id]))
}

pub fn of_group<'a>(state: &'a ClusterState, group: &'a Group) -> Option<Budget<'a>> {
    Some(Budget { is_of_a_group: true, ..Budget::new(state, &group.name, group.gpu_hours?, &group.members) })
}

pub fn all(state: &ClusterState) -> impl Iterator<Item = Budget<'_>> {
    let groups = state.accounts.groups().iter().filter_map(|group| of_group(state, group));
    state.accounts.iter().filter_map(|(id, _)| own(state, id)).chain(groups)
}

/// The budgets that bind a user by name, who may have no account yet.
pub fn of_name<'a>(state: &'a ClusterState, user: &'a str) -> Vec<Budget<'a>> {
    match state.accounts.id(user) {
        Some(id) => of_user(state, id).collect(),
        None => Vec::from_iter(state.config.settings_of(user).gpu_hours.map(|it| Budget::new(state, user, it, &[]))),
    }
}

impl<'a> Budget<'a> {
    fn new(state: &ClusterState, owner: &'a str, allowance: Allowance, spenders: &[UserId]) -> Self {
        let period = allowance.period.around(state.now);
        let spent: f64 = spenders.iter().map(|id| state.accounts[*id].gpu_hours_since(period.start, state.now)).sum();
        Self { owner, is_of_a_group: false, allowance, period, hours_left: allowance.hours - spent }
    }

    pub fn is_spent(&self) -> bool {
        self.hours_left <= 0.0
    }

    /// `None` for a budget of nothing, which never returns.
    pub fn returns_at(&self) -> Option<Millis> {
        (self.allowance.hours > 0.0).then_some(self.period.end)
    }

    /// What its owner should have been told by now.
    pub fn alert(&self) -> Option<Alert> {
        self.returns_at()?;
        let is_low = self.hours_left <= self.allowance.hours * LOW;
        is_low.then_some(if self.is_spent() { Alert::Spent } else { Alert::Low })
    }

    /// A user and a group may have the same name.
    pub fn key(&self) -> String {
        format!("{} {}", if self.is_of_a_group { "group" } else { "user" }, self.owner)
    }

    /// How it stands, in a sentence.
    pub fn reason(&self) -> Reason {
        let Allowance { hours, period } = self.allowance;
        let owner = format!("{}{}", if self.is_of_a_group { "the group " } else { "" }, self.owner);
        let message = match self.returns_at().map(Timestamp) {
            None => format!("{owner} has a budget of no GPU-hours"),
            Some(at) if self.is_spent() => {
                format!("{owner} has used the budget of {hours} GPU-hours a {period}, which returns at {at}")
            }
            Some(at) => format!("{owner} has {}; after that, new tasks wait until {at}", self.view()),
        };
        Reason::new(Code::Budget, message)
    }

    pub fn view(&self) -> view::Budget {
        view::Budget {
            owner: self.owner.into(),
            gpu_hours: self.allowance.hours,
            period: self.allowance.period.to_string(),
            gpu_hours_left: self.hours_left.max(0.0),
            is_low: self.is_spent() || self.alert().is_some(),
            renews_at: Timestamp(self.period.end),
        }
    }
}
