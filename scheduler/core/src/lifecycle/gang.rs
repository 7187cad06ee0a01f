//! Gangs: tasks that start together, stop together and are retried as one.
//!
//! All members are booked in one commit. Their workers only hold the assignments until every one has acknowledged,
//! so until then the gang can be rolled back without a trace. After that, a member that has ended keeps its
//! allocation until the rest have, and what becomes of each task is decided only then.

use fairq_common::protocol::{Gang, Peer, Token};
use fairq_common::reason::Code;
use fairq_common::{JobId, Reason, State, units};
use fairq_journal::store::Entry;
use fairq_policy::attempts;
use fairq_policy::placement::Place;
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, PORTS, Role, Stop};
use fairq_state::jobs::task::TaskRecord;
use fairq_state::stored::slot;
use fairq_state::timers::Timer;

use super::context::Context;
use super::{allocation, attempt, cancel};

const ACKNOWLEDGE_MS: u64 = 10_000;

/// Books every member, in rank order.
pub(super) fn launch(context: &mut Context, id: JobId, places: Vec<Place>, has_passed: bool) {
    let port = context
        .state
        .allocations
        .free_port(context.random.u16(PORTS))
        .expect("a gang is placed only while a port is free");
    let peers = (0..).zip(&places).map(|(rank, place)| peer(&context.state, id, rank, place)).collect();
    let gang = Gang { id: context.new_token(), rank: 0, port, peers };
    context.state.jobs.launch(id, gang);
    context.journal.enter(Entry::Capacity { slot: slot::port(port), total: 1 });
    for (rank, Place { worker, booking, shared }) in (0..).zip(places) {
        let (user, legs) = (context.state.jobs[id].record.user.clone(), vec![(id, rank, rank + 1)]);
        let role = Role::Member { job: id, port: (rank == 0).then_some(port) };
        allocation::book(
            context,
            worker,
            Allocation { user, role, booking, shared, legs, has_passed, ..Allocation::default() },
        );
    }
}

/// Starts a gang that is ready, rolls back one that never will be, and concludes one that is over.
pub(super) fn advance(context: &mut Context, id: JobId) {
    let job = &context.state.jobs[id];
    match &job.record.launch {
        None => {}
        Some(launch) if !launch.is_started && (job.out < job.spec.task_count() || job.record.verdict.is_some()) => {
            roll_back(context, id)
        }
        Some(launch) if !launch.is_started => start_when_acknowledged(context, id),
        Some(_) if job.allocations.is_empty() => conclude(context, id),
        Some(launch) if attempts::is_gang_over(job, launch) => {
            for token in job.allocations.clone() {
                allocation::stop_tasks(context, token, &Stop::Gang, |_| true);
            }
        }
        Some(_) => {}
    }
}

fn peer(state: &ClusterState, id: JobId, rank: u64, place: &Place) -> Peer {
    let (spec, record, booking) = (&state.jobs[id].spec, &state.fleet[place.worker].record, &place.booking);
    Peer {
        name: spec
            .member_at(rank)
            .map_or(format!("task-{rank}"), |(member, replica)| format!("{}-{replica}", member.name)),
        worker: record.name.clone(),
        address: record.offer.address.clone(),
        slots: if booking.cards.is_empty() {
            (booking.cpus / units::CORE).max(1) as u32
        } else {
            booking.cards.len() as u32
        },
        engine: record.offer.engine.clone().filter(|_| spec.task_at(rank).image.is_some()),
    }
}

fn start_when_acknowledged(context: &mut Context, id: JobId) {
    let state = &mut context.state;
    let deadline = state.jobs.launch_deadline(id, state.now + ACKNOWLEDGE_MS.min(state.config.worker_timeout.0));
    let members = state.jobs[id].allocations.clone();
    let late: Vec<Token> = members.iter().copied().filter(|token| !state.allocations[*token].is_acknowledged).collect();
    if late.is_empty() {
        state.jobs.start_launch(id);
        for token in members {
            allocation::send_steer(context, token);
        }
    } else if state.now < deadline {
        state.timers.set(deadline, Timer::Job(id));
    } else {
        for token in late {
            if let Some(worker) = state.fleet.id(&state.allocations[token].worker) {
                state.fleet.doubt(worker);
            }
        }
        roll_back(context, id);
    }
}

/// No member was told to start, so nothing runs, whatever its worker knows.
fn roll_back(context: &mut Context, id: JobId) {
    for token in context.state.jobs[id].allocations.clone() {
        allocation::hand_back(context, token, 0);
        allocation::let_go(context, token, Vec::new());
    }
    context.state.jobs.end_launch(id, None);
    let job = &context.state.jobs[id];
    if job.record.verdict.is_some() {
        cancel::job(context, id, job.cancel_reason());
    }
}

fn conclude(context: &mut Context, id: JobId) {
    let job = &context.state.jobs[id];
    let setback = attempts::gang_verdict(job);
    let again = setback
        .as_ref()
        .zip(job.tried.values().next())
        .and_then(|(verdict, task)| attempts::again(job, task, verdict, context.state.now));
    let failure = setback.as_ref().filter(|_| again.is_none()).and_then(|verdict| attempts::final_reason(job, verdict));
    let cause = setback.as_ref().and_then(|verdict| verdict.reason());
    for rank in context.state.jobs.end_launch(id, failure) {
        let job = &context.state.jobs[id];
        let mut task = job.tried[&rank].clone();
        if let Some(again) = again {
            attempt::requeue(context, id, rank, again.applied_to(TaskRecord { reason: cause.cloned(), ..task }));
            continue;
        }
        if task.state == State::Succeeded && job.spec.member_at(rank).is_some_and(|(member, _)| member.service) {
            task.reason = Some(Reason::new(Code::ServiceEnded, "a service, which ends with the other members"));
        }
        attempt::shelve(context, id, rank, task);
    }
}
