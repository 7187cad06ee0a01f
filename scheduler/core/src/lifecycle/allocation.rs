//! Allocations: booking them, steering them, and releasing them exactly once.

use fairq_common::protocol::{End, Order, Serial, Token};
use fairq_common::reason::Code;
use fairq_common::{JobId, Reason};
use fairq_journal::store::Entry;
use fairq_policy::calendar::clearing;
use fairq_policy::{fair_share, forecast};
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, Returned, RunTask, Stop};
use fairq_state::fleet::WorkerId;
use fairq_state::stored::slot;
use fairq_state::timers::Timer;

use super::attempt;
use super::context::Context;

/// Books an allocation, of which the caller has filled in the user, the role, the amounts and the run, and sends
/// it to its worker.
pub(super) fn book(context: &mut Context, worker: WorkerId, mut allocation: Allocation) {
    let token = context.new_token();
    let Context { state, journal, .. } = context;
    let record = &state.fleet[worker].record;
    (allocation.held, allocation.worker) = (fair_share::held(&allocation.booking, &record.offer), record.name.clone());
    allocation.serial = Serial { epoch: journal.epoch(), number: state.fleet.next_serial(worker) };
    (allocation.token, allocation.assigned_at) = (token, state.now);
    if let Some(job) = state.job_of(&allocation) {
        allocation.forecast_ms = forecast::run_time(state, job);
        state.jobs.note_served(job.id, state.now);
    }
    if allocation.host().is_none() {
        state.accounts.charge(&allocation.user, state.now, &state.config);
        journal.enter(Entry::Book {
            token,
            user: allocation.user.clone(),
            amounts: allocation.amounts(),
            held: allocation.held,
        });
    }
    if let Some(at) = clearing::early_stop(state, &allocation) {
        state.timers.set(at, Timer::Calendar);
    }
    attach(state, &allocation);
    state.fleet.take_warm(worker, allocation.kind, &allocation.booking);
    journal.announce_allocation("allocation.booked", &state.fleet, &allocation);
    for (id, ..) in &allocation.legs {
        state.jobs.touch(*id);
    }
    state.allocations.insert(allocation);
    send_assignment(context, token);
}

/// Adds an allocation to what its user, its worker and its jobs hold.
pub(crate) fn attach(state: &mut ClusterState, allocation: &Allocation) {
    state.accounts.hold(&allocation.user, allocation.held, &state.config);
    if let Some(worker) = state.fleet.id(&allocation.worker) {
        state.fleet.book(worker, allocation.token, &allocation.booking);
    }
    for (id, open) in allocation.open_legs().chain(allocation.kept_for().map(|id| (id, 0))) {
        match exec_position(allocation) {
            Some(position) => state.jobs.attach_exec(id, position, allocation.token),
            None => state.jobs.attach(id, allocation.token, open),
        }
    }
}

pub(super) fn send_assignment(Context { state, journal, vars, .. }: &mut Context, token: Token) {
    state.allocations.note_sent(token, state.now);
    journal.assign(state, &state.allocations[token], vars.clone());
}

pub(super) fn send_steer(Context { state, journal, .. }: &mut Context, token: Token) {
    state.allocations.note_sent(token, state.now);
    journal.steer(state, &state.allocations[token]);
}

/// Tells the worker to stop the chosen tasks. They stay booked until it says that they are gone.
pub(super) fn stop_tasks(context: &mut Context, token: Token, stop: &Stop, is_chosen: impl Fn(&RunTask) -> bool) {
    if context.state.allocations.stop(token, stop, context.state.now, is_chosen) {
        send_steer(context, token);
    }
}

/// Stops the job's exec tasks that run inside the chosen allocations.
pub(super) fn stop_execs(context: &mut Context, id: JobId, is_chosen: impl Fn(Token) -> bool) {
    let (jobs, allocations) = (&context.state.jobs, &context.state.allocations);
    let execs = jobs.get(id).into_iter().flat_map(|job| job.execs.values().copied());
    for token in execs.filter(|token| allocations[*token].host().is_some_and(&is_chosen)).collect::<Vec<_>>() {
        stop_tasks(context, token, &Stop::Host, |_| true);
    }
}

/// Takes back the tasks of a run after its first `keep`. They cost no attempt.
pub(super) fn hand_back(context: &mut Context, token: Token, keep: u32) {
    let allocation = &context.state.allocations[token];
    if allocation.task_count() <= keep.max(allocation.done) {
        return;
    }
    // These can't go back in line alone.
    if allocation.host().is_some() || context.state.awaits_start(allocation) {
        let unstarted = End::Interrupted(Reason::new(Code::WorkerStopped, "its worker did not start it"));
        let end = if allocation.stops.is_empty() { unstarted } else { End::Stopped };
        return end_open_tasks(context, token, &end);
    }
    for Returned { job, positions, cancelled } in context.state.allocations.cut(token, keep) {
        if context.state.jobs.get(job).is_some() {
            context.state.jobs.put_back(job, positions);
            for position in cancelled {
                attempt::cancel_unstarted(context, job, position);
            }
        }
    }
}

/// Any task of the run that has no outcome may have started, so each counts as an attempt.
pub(super) fn lose_tasks(context: &mut Context, token: Token, reason: &Reason) {
    match context.state.launch_of(&context.state.allocations[token]) {
        Some(launch) if !launch.is_started => hand_back(context, token, 0),
        _ => end_open_tasks(context, token, &End::Interrupted(reason.clone())),
    }
}

/// Takes tokens from the front until one is still held. An exec task's end may release the allocation that it was in, so
/// a walk that ends allocations goes by this.
pub(crate) fn next_held(context: &Context, tokens: &mut impl Iterator<Item = Token>) -> Option<Token> {
    tokens.find(|token| context.state.allocations.get(*token).is_some())
}

/// Ends an allocation whose worker can no longer say what became of it.
pub(crate) fn lose(context: &mut Context, token: Token, reason: &Reason) {
    let jobs = context.state.allocations[token].open_jobs();
    lose_tasks(context, token, reason);
    let_go(context, token, jobs);
}

/// Brings `jobs` up to date, which had open tasks in the allocation before it changed. It is released if its run
/// is over, unless it is kept for a job.
pub(super) fn review(context: &mut Context, token: Token, jobs: &[JobId]) {
    let kept_for = context.state.allocations[token].kept_for();
    release_if_over(context, token, jobs, kept_for);
}

/// Like [`review`], but the allocation is kept no longer, and the exec tasks inside it are stopped.
pub(super) fn let_go(context: &mut Context, token: Token, mut jobs: Vec<JobId>) {
    if let Some(id) = context.state.allocations[token].kept_for() {
        stop_execs(context, id, |host| host == token);
        context.state.allocations.stop_keeping(token);
        jobs.push(id);
    }
    release_if_over(context, token, &jobs, None);
}

fn exec_position(allocation: &Allocation) -> Option<u64> {
    allocation.host().and(allocation.legs.first().map(|(_, position, _)| *position))
}

fn end_open_tasks(context: &mut Context, token: Token, end: &End) {
    let endings = context.state.allocations.abandon_tasks(token, end);
    attempt::end_all(context, &context.state.allocations[token].site(), endings);
}

fn release_if_over(context: &mut Context, token: Token, jobs: &[JobId], kept_for: Option<JobId>) {
    let state = &mut context.state;
    let (open, exec) = (state.allocations[token].open_jobs(), exec_position(&state.allocations[token]));
    for &id in jobs {
        match exec {
            _ if kept_for == Some(id) || open.binary_search(&id).is_ok() => state.jobs.touch(id),
            Some(position) => state.jobs.detach_exec(id, position),
            None => state.jobs.detach(id, token),
        }
    }
    if open.is_empty() && kept_for.is_none() {
        let allocation = &state.allocations[token];
        let inside = allocation.host().zip(allocation.legs.first().map(|(id, ..)| *id));
        release(context, token);
        if let Some((host, id)) = inside {
            super::exec::note_release(context, id, host);
        }
    }
}

fn release(Context { state, journal, .. }: &mut Context, token: Token) {
    let Some(allocation) = state.allocations.remove(token) else { return };
    if allocation.host().is_none() {
        state.accounts.charge(&allocation.user, state.now, &state.config);
        if !allocation.is_unbooked {
            journal.enter(Entry::Release { token });
        }
    }
    if let Some(port) = allocation.port() {
        journal.enter(Entry::Capacity { slot: slot::port(port), total: 0 });
    }
    state.accounts.release(&allocation.user, allocation.held, &state.config);
    if let Some(worker) = state.fleet.id(&allocation.worker) {
        state.fleet.release(worker, token, &allocation.booking);
        if !state.fleet[worker].is_lost() {
            journal.order_for(state, &allocation, Order::Release(token));
        }
    }
    journal.announce_allocation("allocation.released", &state.fleet, &allocation);
}
