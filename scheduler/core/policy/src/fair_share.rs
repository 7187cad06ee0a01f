//! What work is charged, whose turn it is, and the caps on cards.

use std::f64::consts::LN_2;
use std::ops::Add;

use fairq_common::config::LONGEST_PERIOD_DAYS;
use fairq_common::protocol::{Booking, Offer};
use fairq_common::time::DAY_MS;
use fairq_common::units::{CORE, GIB};
use fairq_state::ClusterState;
use fairq_state::accounts::{Account, Accounts, CARD, Group, Held, UserId};
use fairq_state::backlog::Shape;
use fairq_state::jobs::Job;

use crate::forecast;

/// What costs as much as one card.
const CORES_PER_CARD: u64 = 16;
const MEMORY_PER_CARD: u64 = 128 * GIB;
/// What a user holds counts as if it will be held this long, so that near-equal users split a batch
/// of free cards instead of the first taking all.
const LOOKAHEAD_MS: u64 = 3_600_000;

/// A `max_gpus` that would be passed.
pub struct Cap<'a> {
    /// The user or the group that has it.
    pub owner: &'a str,
    pub gpus: u64,
    /// What they hold now, in millionths of a card.
    pub held: u64,
}

/// Who is next: the least score of the group, then the least of the user. A user outside any group
/// is a group of one.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Score {
    pub group: f64,
    pub user: f64,
}

/// Works out scores, and remembers those of groups.
pub struct Standings {
    /// Each group's load and the cost of what it holds, over its weight.
    groups: Vec<Option<(f64, f64)>>,
}

/// What a booking is charged: for the largest of its cards, cores and memory, so that the cores
/// which feed a card are free.
pub fn held(booking: &Booking, offer: &Offer) -> Held {
    let part =
        |amount: u64, whole: u64| (u128::from(amount) * u128::from(CARD)).div_ceil(u128::from(whole.max(1))) as u64;
    let memory_of = |uuid: &String| offer.cards.iter().find(|card| card.uuid == *uuid).map_or(0, |card| card.memory);
    let gpus = booking.cards.iter().map(|(uuid, bytes)| part(*bytes, memory_of(uuid))).sum();
    let cost =
        part(booking.cpus, CORES_PER_CARD * CORE).max(part(booking.memory.unwrap_or(0), MEMORY_PER_CARD)).max(gpus);
    Held { cost, cpus: booking.cpus, gpus }
}

/// What is added to a user's score for their next task: half of what it should add. The score swings between where
/// they start a task and a whole task above that. Ranked by the low end, those with large tasks would get more.
pub(crate) fn stride(state: &ClusterState, user: UserId, job: &Job, shape: &Shape) -> Score {
    let (account, half_life_ms) = (&state.accounts[user], state.config.half_life.0);
    let Some(run_ms) = forecast::usual(state, job) else { return Score::default() };
    // The start of a long task has decayed by its end.
    let mean_life_ms = half_life_ms as f64 / LN_2;
    let kept_ms = mean_life_ms * -(-(run_ms as f64) / mean_life_ms).exp_m1();
    let half = rough_cards(shape) * kept_ms / 2.0 / 1000.0 / account.weight;
    Score { group: if account.group.is_none() { half } else { 0.0 }, user: half }
}

/// About what a shape will be charged as, in cards. A share's part of its card is not known yet.
pub(crate) fn rough_cards(shape: &Shape) -> f64 {
    if shape.is_gang() {
        return shape.members.iter().map(|(member, replicas)| rough_cards(member) * f64::from(*replicas)).sum();
    }
    let whole_cards = if shape.demand.gpu_memory.is_some() { 0 } else { shape.demand.gpus };
    (shape.demand.cpus() as f64 / (CORES_PER_CARD * CORE) as f64).max(whole_cards.into())
}

/// About what all the workers that take work would be charged as, in cards.
pub(crate) fn rough_cluster(state: &ClusterState) -> f64 {
    let offers = state.fleet.iter().filter(|(_, worker)| worker.takes_work()).map(|(_, worker)| &worker.record.offer);
    offers.map(|offer| (offer.cpus as f64 / (CORES_PER_CARD * CORE) as f64).max(offer.cards.len() as f64)).sum()
}

/// The least that a shape can count towards `max_gpus`, in millionths of a card. A share is smallest on the largest card.
pub fn least_gpus(state: &ClusterState, shape: &Shape) -> u64 {
    if shape.is_gang() {
        return shape.members.iter().map(|(member, replicas)| least_gpus(state, member) * u64::from(*replicas)).sum();
    }
    let share = |bytes: u64| {
        (u128::from(bytes) * u128::from(CARD) / u128::from(state.fleet.largest_card().max(bytes).max(1))) as u64
    };
    u64::from(shape.demand.gpus) * shape.demand.gpu_memory.map_or(CARD, share).max(1)
}

/// The cap that `gpus` more, in millionths of a card, would break.
pub fn broken_cap(accounts: &Accounts, id: UserId, gpus: u64) -> Option<Cap<'_>> {
    let account = Some(&accounts[id]).filter(|_| gpus > 0)?;
    let own = account.max_gpus.map(|cap| Cap { owner: &account.name, gpus: cap, held: account.held.gpus });
    let shared = account.group.map(|at| &accounts.groups()[at]).and_then(|group| {
        Some(Cap {
            owner: &group.name,
            gpus: group.max_gpus?,
            held: group.members.iter().map(|member| accounts[*member].held.gpus).sum(),
        })
    });
    // Shares are rounded up, so three thirds may be a hair above one card.
    own.into_iter().chain(shared).find(|cap| cap.held + gpus > cap.gpus * CARD + CARD / 1000)
}

/// Whether a user's part of all that is held is above a quarter, and above their weight's part among
/// the users who have work.
pub(crate) fn holds_much(state: &ClusterState, id: UserId) -> bool {
    let (own, active) = (&state.accounts[id], state.jobs.by_user().keys().filter_map(|name| state.accounts.find(name)));
    let is_above = |part: f64| own.held.cost as f64 > state.accounts.held_cost() as f64 * part;
    // At most three users get past the first test, and the second looks at everyone.
    is_above(0.25) && is_above(own.weight / active.map(|account| account.weight).sum::<f64>())
}

/// The users whose accounts no longer matter: they have had no work for the retention, and the configuration doesn't
/// name them. Their usage must have rounded to nothing, which takes 54 half-lives, since any trace of it breaks ties.
/// No budget may count their hours any more.
pub fn dormant_users(state: &ClusterState) -> Vec<String> {
    let (now, config) = (state.now, &state.config);
    let is_dormant = |account: &&Account| {
        account.charged_at + config.retention.0 < now
            && account.held == Held::default()
            && account.usage(now, config.half_life.0) == 0.0
            && account.gpu_hours_since(now.saturating_sub((LONGEST_PERIOD_DAYS + 1) * DAY_MS), now) == 0.0
            && account.group.is_none()
            && !config.users.contains_key(&account.name)
            && !state.jobs.by_user().contains_key(&account.name)
    };
    state.accounts.iter().map(|(_, account)| account).filter(is_dormant).map(|account| account.name.clone()).collect()
}

impl Add for Score {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { group: self.group + other.group, user: self.user + other.user }
    }
}

impl Standings {
    pub fn new(state: &ClusterState) -> Self {
        Self { groups: vec![None; state.accounts.groups().len()] }
    }

    pub fn score(&mut self, state: &ClusterState, id: UserId) -> Score {
        let user = load(state, id) / state.accounts[id].weight;
        Score { group: self.of_group(state, id).map_or(user, |(score, _)| score), user }
    }

    /// What the first part of a user's score tends to, as long as all that is held stays so.
    pub(crate) fn limit(&mut self, state: &ClusterState, id: UserId) -> f64 {
        let own = state.accounts[id].held.cost as f64 / state.accounts[id].weight;
        let cost = self.of_group(state, id).map_or(own, |(_, cost)| cost);
        cost / CARD as f64 * (state.config.half_life.0 as f64 / LN_2 + lookahead_ms(state) as f64) / 1000.0
    }

    fn of_group(&mut self, state: &ClusterState, id: UserId) -> Option<(f64, f64)> {
        let at = state.accounts[id].group?;
        let Group { members, weight, .. } = &state.accounts.groups()[at];
        Some(*self.groups[at].get_or_insert_with(|| {
            let cost: u64 = members.iter().map(|id| state.accounts[*id].held.cost).sum();
            (members.iter().map(|id| load(state, *id)).sum::<f64>() / weight, cost as f64 / weight)
        }))
    }

    /// What this user holds has changed.
    pub(crate) fn forget(&mut self, account: &Account) {
        if let Some(at) = account.group {
            self.groups[at] = None;
        }
    }
}

/// A user's usage, and what they will add to it during the lookahead.
fn load(state: &ClusterState, id: UserId) -> f64 {
    let account = &state.accounts[id];
    account.usage(state.now, state.config.half_life.0)
        + account.held.cost as f64 / CARD as f64 * lookahead_ms(state) as f64 / 1000.0
}

/// Under a short half-life the lookahead shrinks with it, or it would drown out the usage.
fn lookahead_ms(state: &ClusterState) -> u64 {
    LOOKAHEAD_MS.min(state.config.half_life.0 / 4)
}
