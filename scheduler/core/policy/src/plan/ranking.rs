//! Keeps the waiting users ranked, so that a lineup need look only at those near the front.
//!
//! Every score moves towards a limit that follows from what is held, and its distance from there halves with each
//! half-life. So users with one limit keep their order, and only the first of each such class need be scored. A rank
//! gives the least that a user's place can be. One that is too low costs a look, and never changes who is served.

use std::collections::BTreeSet;

use fairq_common::JobId;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{LanePlace, Standing};
use fairq_state::ranking::{Ordered, Rank};

use super::order::LONG_WAIT_MS;
use crate::fair_share::{self, Standings};

/// Everyone is ranked anew this often, since jobs grow old.
const RANKS_HOLD_MS: u64 = 60_000;
/// A score rounds in another way than its rank, by less than this part of it and this many card-seconds.
const ROUNDING: (f64, f64) = (1e-9, 1e-6);

/// No job of the user comes before this. Old users sort first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Floor {
    pub is_young: bool,
    pub score: Ordered,
    pub job: JobId,
    pub rank: Rank,
}

/// Goes through the ranking in the order of the floors. It holds the next of each class.
#[derive(Default)]
pub(super) struct Walk(BTreeSet<Floor>);

/// Brings the ranks up to date before a plan.
pub fn refresh(state: &mut ClusterState) {
    let mut users = state.accounts.take_changed();
    users.append(&mut state.backlog.take_changed());
    let hold_ms = RANKS_HOLD_MS.min(state.config.half_life.0);
    let since = state.ranking.since.filter(|since| state.now < since + hold_ms).unwrap_or_else(|| {
        users.extend(state.backlog.lanes().map(|(user, _)| user));
        state.now
    });
    state.ranking.since = Some(since);
    let groups: BTreeSet<usize> = users.iter().filter_map(|user| state.accounts.get(*user)?.group).collect();
    users.extend(groups.iter().flat_map(|at| &state.accounts.groups()[*at].members));

    let young_from = state.jobs.first_id_after((since + RANKS_HOLD_MS).saturating_sub(LONG_WAIT_MS / 2));
    let mut standings = Standings::new(state);
    for user in users {
        let rank = rank_of(state, user, young_from, &mut standings);
        state.ranking.set(user, rank);
    }
}

/// `None` if no line of the user is awake.
fn rank_of(state: &ClusterState, user: UserId, young_from: JobId, standings: &mut Standings) -> Option<Rank> {
    let lines = || state.backlog.lanes_of(user).flat_map(|lane| lane.lines(Standing::Awake));
    let stride_of = |line: LanePlace| {
        fair_share::stride(state, user, &state.jobs[line.head.job], &state.backlog[line.shape].shape).group
    };
    let job = lines().map(|line| line.head.job).min()?;
    // A stride adds nothing to a group's score.
    let stride = if state.accounts[user].group.is_some() { 0.0 } else { lines().map(stride_of).reduce(f64::min)? };
    let limit = standings.limit(state, user);
    let least = ((standings.score(state, user).group + stride) * (1.0 - ROUNDING.0) - ROUNDING.1).max(0.0);
    let lead = (least - limit) / part_kept(state);
    Some(Rank { is_young: job >= young_from, limit: Ordered(limit), lead: Ordered(lead), job, user })
}

/// The part of each lead that is left by now.
fn part_kept(state: &ClusterState) -> f64 {
    let elapsed = state.ranking.since.map_or(0, |since| state.now.saturating_sub(since));
    (-(elapsed as f64) / state.config.half_life.0 as f64).exp2()
}

impl Floor {
    fn of(state: &ClusterState, rank: Rank) -> Self {
        let score = Ordered(rank.limit.0 + rank.lead.0 * part_kept(state));
        Self { is_young: rank.is_young, score, job: rank.job, rank }
    }
}

impl Walk {
    pub fn new(state: &ClusterState) -> Self {
        Self(state.ranking.first_of_each_class().map(|rank| Floor::of(state, rank)).collect())
    }

    pub fn next_if(&mut self, state: &ClusterState, is_due: impl FnOnce(Floor) -> bool) -> Option<UserId> {
        let next = self.0.first().copied().filter(|next| is_due(*next))?;
        self.0.pop_first();
        self.0.extend(state.ranking.next_in_class(next.rank).map(|rank| Floor::of(state, rank)));
        Some(next.rank.user)
    }
}
