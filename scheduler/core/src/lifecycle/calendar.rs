//! What happens at set times: reservations begin and end, timed drains begin, and budgets run low and return.

use fairq_common::json::to_bytes;
use fairq_common::reason::Code;
use fairq_common::request::{Drain, Wish};
use fairq_common::view::PlannedDrain;
use fairq_common::{Reason, Refusal, Timestamp};
use fairq_journal::store::{Table, names};
use fairq_policy::calendar::{self, clearing, reserving};
use fairq_policy::{budgets, notifications};
use fairq_state::budgets::{Alert, Alerts};
use fairq_state::fleet::WorkerId;
use fairq_state::reservations::{Reservation, Review};
use fairq_state::timers::Timer;
use serde_json::json;

use super::context::Context;
use super::{allocation, notify};

/// Without a wish, the reservation is removed.
pub(super) fn reserve(context: &mut Context, name: String, wish: Option<Wish>) -> Result<(), Refusal> {
    match wish {
        Some(wish) => put(context, reserving::accept(&context.state, name, wish)?),
        None => {
            reserving::named(&context.state, &name)?;
            remove(context, &name);
        }
    }
    follow(context);
    Ok(())
}

pub(super) fn drain(context: &mut Context, id: WorkerId, Drain { at, reason }: Drain) -> Result<(), Refusal> {
    let (now, record) = (context.state.now, &context.state.fleet[id].record);
    match at.map(|at| Timestamp(at.after(now))).filter(|at| at.0 > now) {
        Some(_) if record.drained => {
            let message = format!("worker {} is drained already; resume it, and then give the time", record.name);
            return Err(Refusal::new("conflict", message).at("at"));
        }
        Some(at) => context.change_fleet(|fleet| fleet.plan_drain(id, PlannedDrain { at, reason })),
        None => context.change_fleet(|fleet| fleet.drain(id, reason.map(|text| Reason::new(Code::Drained, text)))),
    }
    follow(context);
    Ok(())
}

/// Does what has fallen due, has every waiting job looked at anew, and sets the timer for the next time.
pub(super) fn follow(context: &mut Context) {
    let (state, now) = (&context.state, context.state.now);
    let ended = Vec::from_iter(state.reservations.iter().filter(|it| it.until <= now).map(|it| it.name.clone()));
    for id in state.fleet.ids_where(|worker| worker.drains_at().is_some_and(|at| at <= now)) {
        context.change_fleet(|fleet| fleet.drain(id, None));
    }
    ended.iter().for_each(|name| remove(context, name));
    context.state.fleet.invalidate();
    context.state.backlog.unblock_all();
    if let Some(at) = calendar::next_change(&context.state) {
        context.state.timers.set(at, Timer::Calendar);
    }
    replace_failed_cards(context);
    clear(context);
    warn_of_budgets(context);
}

/// It comes before each plan, so that a reservation that is short gets a card that has come free before any job does.
pub(super) fn replace_failed_cards(context: &mut Context) {
    let fleet = &context.state.fleet;
    let workers = match context.state.reservations.last_review().filter(|last| last.fleet_version == fleet.version()) {
        _ if context.state.reservations.is_empty() => return,
        Some(last) if !last.is_short || fleet.roomier().is_empty() => return,
        Some(_) => Vec::from_iter(fleet.roomier().iter().copied()),
        None => fleet.ids_where(|_| true),
    };
    let mut has_changed = false;
    for name in Vec::from_iter(context.state.reservations.iter().map(|it| it.name.clone())) {
        let state = &context.state;
        if let Some(mended) = state.reservations.get(&name).and_then(|old| reserving::mended(state, old, &workers)) {
            put(context, mended);
            has_changed = true;
        }
    }
    if has_changed {
        context.state.fleet.invalidate();
        context.state.backlog.unblock_all();
        clear(context);
    }
    let state = &mut context.state;
    let is_short = state.reservations.iter().any(|it| reserving::faults(state, it).any(|(_, card, _)| card.is_some()));
    state.reservations.note_review(Review { fleet_version: state.fleet.version(), is_short });
}

/// The chores of each minute.
pub(super) fn keep_books(context: &mut Context) {
    // As a reservation or a drain draws near, idle workers can hold fewer of the waiting jobs.
    if calendar::has_entries(&context.state) {
        context.state.fleet.invalidate();
    }
    warn_of_budgets(context);
}

/// Each budget is announced once when it is low and once when it is spent, and anew in a new period or after a raise.
fn warn_of_budgets(Context { state, journal, .. }: &mut Context) {
    let (mut alerts, mut notes) = (Alerts::new(), Vec::new());
    for (alert, budget) in budgets::all(state).filter_map(|budget| Some((budget.alert()?, budget))) {
        let told = state.accounts.alerts().get(&budget.key()).filter(|(_, until)| *until == budget.period.end);
        if told.is_none_or(|(told, _)| *told < alert) {
            let kind = if alert == Alert::Low { "budget.low" } else { "budget.spent" };
            let owner = if budget.is_of_a_group { "group" } else { "user" };
            journal.announce(kind, &json!({owner: budget.owner, "budget": budget.view(), "reason": budget.reason()}));
            notes.push(notifications::of_budget(&state.config, &budget));
        }
        alerts.insert(budget.key(), (alert, budget.period.end));
    }
    if alerts != *state.accounts.alerts() {
        journal.commit().put(Table::State, names::ALERTS.into(), to_bytes(&alerts));
        state.accounts.set_alerts(alerts);
    }
    for (channels, note) in notes {
        channels.iter().for_each(|channel| notify::add(state, channel, note.clone()));
    }
}

pub(super) fn clear(context: &mut Context) {
    let (stops, again_at) = clearing::due(&context.state);
    for (token, stop) in stops {
        allocation::stop_tasks(context, token, &stop, |_| true);
    }
    if let Some(at) = again_at {
        context.state.timers.set(at, Timer::Calendar);
    }
}

fn put(context: &mut Context, reservation: Reservation) {
    let view = context.query().describe_reservation(&reservation);
    context.journal.announce("reservation.updated", &json!({"reservation": reservation.name, "details": view}));
    context.state.reservations.put(reservation);
}

fn remove(context: &mut Context, name: &str) {
    context.journal.announce("reservation.removed", &json!({"reservation": name}));
    context.state.reservations.remove(name);
}
