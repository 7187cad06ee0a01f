//! Keeps the waiting users ranked, so that a lineup need look only at those near the front.
//!
//! Scores move with time, so a rank is the least that a user's score can be for a while. A rank that is too low
//! costs a look, and never changes who is served.

use std::collections::BTreeSet;

use fairq_common::JobId;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::{LanePlace, Standing};
use fairq_state::ranking::Heads;

use super::order::LONG_WAIT_MS;
use crate::fair_share::{self, Standings};

const RANKS_HOLD_MS: u64 = 60_000;
/// A score that rises leaves its rank behind. So this many at the front are worked out anew for each plan.
const FRESH: usize = 4;

/// Brings the ranks up to date before a plan.
pub fn refresh(state: &mut ClusterState) {
    let mut users = state.accounts.take_changed();
    users.append(&mut state.backlog.take_changed());
    if state.now >= state.ranking.holds_until {
        state.ranking.holds_until = state.now + RANKS_HOLD_MS;
        users.extend(state.backlog.lanes().map(|(user, _)| user));
    }
    let until = state.ranking.holds_until;
    let young_from = state.jobs.first_id_after(until.saturating_sub(LONG_WAIT_MS / 2));
    let groups: BTreeSet<usize> = users.iter().filter_map(|user| state.accounts.get(*user)?.group).collect();
    users.extend(groups.iter().flat_map(|at| &state.accounts.groups()[*at].members));

    let mut standings = Standings::least_until(state, until);
    for user in users {
        match heads_of(state, user, young_from) {
            Some(heads) => rank(state, user, heads, &mut standings),
            None => state.ranking.remove(user),
        }
    }
    let first_stale = |state: &ClusterState| state.ranking.young().take(FRESH).find(|it| it.ranked_at < state.now);
    while let Some(stale) = first_stale(state) {
        rank(state, stale.rank.user, stale.heads, &mut standings);
    }
}

fn rank(state: &mut ClusterState, user: UserId, heads: Heads, standings: &mut Standings) {
    let score = standings.score(state, user).group;
    state.ranking.set(user, score, heads, state.now);
}

/// `None` if no line of the user is awake.
fn heads_of(state: &ClusterState, user: UserId, young_from: JobId) -> Option<Heads> {
    let lines = || state.backlog.lanes_of(user).flat_map(|lane| lane.lines(Standing::Awake));
    let oldest = lines().map(|line| line.head.job).min()?;
    let stride_of = |line: LanePlace| {
        fair_share::stride(state, user, &state.jobs[line.head.job], &state.backlog[line.shape].shape).group
    };
    Some(Heads { is_young: oldest >= young_from, stride: lines().map(stride_of).reduce(f64::min)?, oldest })
}
