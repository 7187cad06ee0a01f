//! Workers' messages, and workers joining, leaving, falling silent and coming back.

use fairq_common::protocol::{FromWorker, Heartbeat, Incarnation, Order, Phase};
use fairq_common::reason::Code;
use fairq_common::{Reason, units};
use fairq_policy::membership::{self, Claim};
use fairq_state::fleet::WorkerId;

use super::context::Context;
use super::{allocation, card_use, reports};

/// Takes a message from a worker. `login` is its broker-checked `user_id`.
pub(super) fn hear(context: &mut Context, message: FromWorker, login: &str) {
    let FromWorker { worker: name, incarnation, reports, heartbeat } = message;
    let fleet = &context.state.fleet;
    let id = match &heartbeat {
        Some(heartbeat) => recognise(context, &name, incarnation, login, heartbeat),
        None => fleet.id(&name).filter(|id| fleet[*id].is(incarnation, login) && !fleet[*id].is_lost()),
    };
    let Some(id) = id else {
        context.ignored_reports += reports.len() as u64;
        return;
    };
    for report in reports {
        reports::take(context, id, report);
    }
    if let Some(heartbeat) = heartbeat {
        take_heartbeat(context, id, heartbeat);
    }
}

/// The scheduler has been able to hear for `ms` more.
pub(super) fn listened(context: &mut Context, ms: u64) {
    let terms = context.query().terms();
    for id in context.state.fleet.listen(ms, terms) {
        lose(
            context,
            id,
            Reason::new(Code::Silent, format!("nothing was heard from it for {}", units::duration(terms.timeout_ms))),
        );
    }
}

pub(crate) fn hear_anew(context: &mut Context) {
    context.state.fleet.restart_silence();
    context.journal.order_everyone(Order::Hello);
}

pub(super) fn forget_long_lost(context: &mut Context) {
    for id in membership::long_lost(&context.state) {
        context.change_fleet(|fleet| fleet.remove(id));
    }
}

/// The worker that a heartbeat is from, which joins if it is new and may.
fn recognise(
    context: &mut Context,
    name: &str,
    incarnation: Incarnation,
    login: &str,
    heartbeat: &Heartbeat,
) -> Option<WorkerId> {
    let fleet = &context.state.fleet;
    let known = fleet.id(name);
    let current = known.filter(|id| fleet[*id].is(incarnation, login));
    match current.map(|id| &fleet[id]) {
        Some(worker) if heartbeat.number <= worker.last_heartbeat => return current.filter(|_| !worker.is_lost()),
        Some(worker) if !worker.is_lost() && worker.record.offer == heartbeat.offer => return current,
        _ if heartbeat.phase == Phase::Leaving && known.is_none() => return None,
        _ => {}
    }
    let refusal = match membership::judge_claim(fleet, name, incarnation, login, &heartbeat.offer) {
        Claim::Granted { lost_owners } => {
            for owner in lost_owners {
                context.change_fleet(|fleet| fleet.remove(owner));
            }
            let id = context.change_fleet(|fleet| fleet.join(name, incarnation, login, heartbeat));
            if current.is_none() {
                reports::lose_unadopted(context, id, &heartbeat.held);
            }
            return Some(id);
        }
        Claim::Contested { owner, reason } => {
            context.journal.order(fleet[owner].record.incarnation.id, Order::Hello);
            context.state.fleet.contest(owner, incarnation.id).then_some(reason)
        }
        Claim::Refused(reason) => Some(reason),
        Claim::Ignored => None,
    };
    context.journal.order(incarnation.id, Order::Refuse(refusal?));
    None
}

fn take_heartbeat(context: &mut Context, id: WorkerId, heartbeat: Heartbeat) {
    let Heartbeat { number, phase, terms, held, cards, uses, sickness, .. } = heartbeat;
    if !context.state.fleet.note_heartbeat(id, number) {
        return;
    }
    if phase == Phase::Leaving {
        return see_off(context, id, held.is_empty());
    }
    context.change_fleet(|fleet| {
        fleet.set_phase(id, phase);
        fleet.set_sickness(id, sickness.as_ref());
        fleet.take_card_states(id, cards);
    });
    let present_terms = membership::terms_of(&context.state.fleet[id], context.query().terms());
    if terms != Some(present_terms) {
        context.journal.order(context.state.fleet[id].record.incarnation.id, Order::Welcome(present_terms));
    }
    card_use::take_running(&mut context.state, id, uses);
    let is_clean = reports::reconcile(context, id, &held);
    context.state.fleet.note_reconciled(id, is_clean);
}

/// A worker has exited. What it was sent and doesn't hold, it never started.
fn see_off(context: &mut Context, id: WorkerId, holds_nothing: bool) {
    let tokens = context.state.fleet[id].allocations.clone();
    if !holds_nothing && !tokens.is_empty() {
        // It has results on its disk, and may be back with them.
        return context.change_fleet(|fleet| fleet.set_phase(id, Phase::Leaving));
    }
    let mut tokens = tokens.into_iter();
    while let Some(token) = allocation::next_held(context, &mut tokens) {
        let held = &context.state.allocations[token];
        let jobs = held.open_jobs();
        if held.current.is_some() {
            allocation::lose_tasks(context, token, &Reason::new(Code::WorkerLost, "its worker stopped"));
        }
        allocation::hand_back(context, token, 0);
        allocation::let_go(context, token, jobs);
    }
    // A drain outlasts the maintenance that it was for.
    if context.state.fleet[id].has_drain() {
        lose(context, id, Reason::new(Code::Stopped, "it was stopped"));
    } else {
        context.change_fleet(|fleet| fleet.remove(id));
    }
}

fn lose(context: &mut Context, id: WorkerId, cause: Reason) {
    let (now, name) = (context.state.now, &context.state.fleet[id].record.name);
    let reason = Reason::new(Code::WorkerLost, format!("worker {name} was lost: {cause}"));
    context.change_fleet(|fleet| fleet.lose(id, cause, now));
    let mut tokens = context.state.fleet[id].allocations.clone().into_iter();
    while let Some(token) = allocation::next_held(context, &mut tokens) {
        allocation::lose(context, token, &reason);
    }
}
