//! What tasks make of their cards: shown from memory, and added to each user's totals.
//!
//! Workers report each attempt's running totals, so a lost heartbeat loses nothing. The differences go to the
//! ledger once a minute, and when a task ends.

use fairq_common::protocol::{CardUse, Token};
use fairq_journal::store::Entry;
use fairq_policy::plan::idleness;
use fairq_state::ClusterState;
use fairq_state::accounts::CardTime;
use fairq_state::allocations::Ending;
use fairq_state::fleet::WorkerId;

use super::context::Context;

/// Takes a heartbeat's totals, each with its allocation and its task's place in the run.
pub(super) fn take_running(state: &mut ClusterState, worker: WorkerId, uses: Vec<(Token, u32, CardUse)>) {
    for (token, place, totals) in uses {
        let held = state.allocations.get(token).filter(|_| state.fleet[worker].allocations.contains(&token));
        if held.is_some_and(|held| held.current.is_some() && held.done == place) {
            advance(state, token, totals);
            state.allocations.set_idle(token, idleness::is_overly_idle(state, &state.allocations[token]));
        }
    }
}

pub(super) fn take_ended(context: &mut Context, token: Token, endings: &[Ending]) {
    let state = &mut context.state;
    if state.allocations[token].booking.cards.is_empty() || endings.is_empty() {
        return;
    }
    for ending in endings {
        if let Some(totals) = &ending.outcome.cards {
            advance(state, token, **totals);
        }
        state.allocations.end_card_use(token);
    }
    let user = state.allocations[token].user.clone();
    enter(context, Some(&user));
}

/// Gives the ledger what it lacks: one user's time, or everyone's.
pub(super) fn enter(Context { state, journal, .. }: &mut Context, user: Option<&str>) {
    for (user, CardTime { measured_ms, used_ms }) in state.accounts.take_card_time(user) {
        journal.enter(Entry::CardUse { user, measured_ms, used_ms });
    }
}

fn advance(state: &mut ClusterState, token: Token, totals: CardUse) {
    let added = state.allocations.advance_card_use(token, totals);
    state.accounts.add_card_time(&state.allocations[token].user, added);
}
