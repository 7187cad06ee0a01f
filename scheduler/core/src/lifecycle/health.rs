//! What the ends of a run's tasks teach: how long the next run may be, and whether its worker or a card needs a rest.

use fairq_common::protocol::{End, Token};
use fairq_policy::health::{self, CardFinding};
use fairq_policy::plan::runs;
use fairq_state::ClusterState;
use fairq_state::allocations::Ending;
use fairq_state::fleet::WorkerId;
use fairq_state::timers::Timer;

use super::context::Context;

/// `was_cut` is true if the worker has just handed back part of the run.
pub(super) fn learn_pace(state: &mut ClusterState, token: Token, endings: &[Ending], was_cut: bool) {
    let allocation = &state.allocations[token];
    let user = state.accounts.open(&allocation.user, &state.config);
    let length =
        runs::next_length(allocation, endings, state.accounts[user].paces.length(allocation.kind, state.now), was_cut);
    let has_succeeded = endings.iter().any(|ending| ending.outcome.end == End::Succeeded);
    state.accounts.set_pace(user, allocation.kind, length, has_succeeded.then_some(&allocation.worker), state.now);
}

pub(super) fn judge(context: &mut Context, id: WorkerId, token: Token, endings: &[Ending]) {
    let is_down_to_cards =
        !context.state.allocations[token].booking.cards.is_empty() && judge_cards(context, id, token, endings);
    let (now, state) = (context.state.now, &mut context.state);
    let last = state.fleet.note_endings(id, endings, is_down_to_cards, now);
    if let Some(rest) = last.and_then(|last| health::judge_worker(state, id, &state.allocations[token], last)) {
        state.timers.set(rest.until, Timer::Worker(id));
        context.change_fleet(|fleet| fleet.rest(id, rest, now));
    }
}

/// True if these failures are no sign that the whole worker is broken.
fn judge_cards(context: &mut Context, id: WorkerId, token: Token, endings: &[Ending]) -> bool {
    let state = &mut context.state;
    state.fleet.note_card_endings(id, &state.allocations[token], endings, state.now);
    let findings = health::judge_cards(state, id, &state.allocations[token], endings);
    let is_down_to_cards = findings.iter().any(|finding| finding.is_accused);
    for CardFinding { at, is_accused, rest } in findings {
        context.state.fleet.accuse_card(id, at, is_accused);
        if let Some(rest) = rest {
            context.state.timers.set(rest.until, Timer::Worker(id));
            context.change_fleet(|fleet| fleet.rest_card(id, at, rest));
        }
    }
    is_down_to_cards
}
