//! Keeps the waiting users ranked, so that a lineup need look only at those near the front.
//!
//! Scores move with time, so a rank is the least that a user's score can be for a while. A rank that is too low
//! costs a look, and never changes who is served.

use std::collections::BTreeSet;

use fairq_common::JobId;
use fairq_state::ClusterState;
use fairq_state::accounts::UserId;
use fairq_state::backlog::Standing;
use fairq_state::ranking::Rank;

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
    let first_stale = |state: &ClusterState| state.ranking.young().take(FRESH).find(|(_, at)| *at < state.now);
    while let Some(user) = users.pop_first().or_else(|| Some(first_stale(state)?.0)) {
        let rank = rank_of(state, user, young_from, &mut standings);
        state.ranking.set(user, rank, state.now);
    }
}

fn rank_of(state: &ClusterState, user: UserId, young_from: JobId, standings: &mut Standings) -> Option<Rank> {
    let (mut oldest, mut stride) = (None::<JobId>, f64::INFINITY);
    for line in state.backlog.lanes_of(user).flat_map(|lane| lane.lines(Standing::Awake)) {
        let job = &state.jobs[line.head.job];
        oldest = Some(oldest.map_or(job.id, |id| id.min(job.id)));
        stride = stride.min(fair_share::stride(state, user, job, &state.backlog[line.shape].shape).group);
    }
    let oldest = oldest?;
    Some(Rank::new(oldest >= young_from, standings.score(state, user).group + stride, oldest, user))
}
