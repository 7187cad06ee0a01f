//! `exec`: further tasks on named hosts, inside a running job's allocations.
//!
//! They take the indices after the job's own, book nothing, are never retried, and don't count towards the job's
//! result. The job's allocations are released only when they are gone too.

use fairq_common::api::{self, answer};
use fairq_common::indices::Indices;
use fairq_common::protocol::Token;
use fairq_common::request::Exec;
use fairq_common::{JobId, Refusal};
use fairq_journal::Notice;
use fairq_policy::exec::{Host, find_hosts, is_at};
use fairq_state::ClusterState;
use fairq_state::allocations::{Allocation, Role, Stop};
use fairq_state::jobs::{Caller, Job};

use super::allocation;
use super::context::Context;

/// Checks every host, then starts a task on each.
pub(super) fn start(context: &mut Context, id: JobId, exec: Exec, caller: Option<&Caller>) -> Result<(), Refusal> {
    let hosts = find_hosts(&context.state, &context.state.jobs[id], &exec)?;
    let Exec { hosts: mut names, command, console, .. } = exec;
    names.resize(hosts.len(), context.state.fleet[hosts[0].worker].record.name.clone());
    let positions = context.state.jobs.add_execs(id, hosts.len() as u64, command, caller);
    for (position, Host { worker, token, rank }) in positions.clone().zip(hosts) {
        context.state.allocations.keep_for(token, id);
        let (user, legs) = (context.state.jobs[id].record.user.clone(), vec![(id, position, position + 1)]);
        allocation::book(
            context,
            worker,
            Allocation { user, legs, role: Role::Exec { host: token, rank }, console, ..Allocation::default() },
        );
    }
    // The answer is sent with this turn, so that it comes before the first event.
    if let Some(caller) = caller {
        let indices = positions.map(|position| context.state.jobs[id].spec.index_at(position));
        let tasks = names.into_iter().zip(indices).map(|(host, task)| answer::Exec { host, task }).collect();
        context.journal.notify(Notice::Event(caller.clone(), api::success(&answer::Execs { id, tasks }).into()));
    }
    Ok(())
}

/// Cancels the exec tasks among `tasks`. False if `tasks` names one of the job's own.
pub(super) fn cancel(context: &mut Context, id: JobId, tasks: &Indices) -> bool {
    let job = &context.state.jobs[id];
    let (own, spec) = (job.spec.first_exec(), job.spec.to_arc());
    if !spec.position_of(tasks.index_at(0)).is_some_and(|first| (own..own + job.record.execs).contains(&first)) {
        return false;
    }
    for token in job.execs.clone().into_values() {
        allocation::stop_tasks(context, token, &Stop::Cancel, |task| {
            tasks.position_of(spec.index_at(task.position)).is_some()
        });
    }
    true
}

/// Once a job's own tasks have ended, stops its exec tasks, and then releases what was kept for it.
pub(super) fn wind_down(context: &mut Context, id: JobId) {
    let job = &context.state.jobs[id];
    if job.out > 0 {
        return leave_ended_tasks(context, id);
    }
    if !job.execs.is_empty() {
        return allocation::stop_execs(context, id, |_| true);
    }
    for token in job.allocations.clone() {
        allocation::let_go(context, token, vec![id]);
    }
}

/// In an array, an exec task ends with the task that it is beside.
fn leave_ended_tasks(context: &mut Context, id: JobId) {
    let (job, allocations) = (&context.state.jobs[id], &context.state.allocations);
    let is_left = |token: &&Token| match allocations[**token].role {
        Role::Exec { host, rank } => !allocations.get(host).is_some_and(|host| is_at(host, job, rank)),
        _ => false,
    };
    for token in Vec::from_iter(job.execs.values().filter(|_| job.spec.is_array()).filter(is_left).copied()) {
        allocation::stop_tasks(context, token, &Stop::Host, |_| true);
    }
}

/// An array's allocation is kept only until the last exec task inside it is gone, since its other tasks need the room.
pub(super) fn note_release(context: &mut Context, id: JobId, host: Token) {
    let ClusterState { jobs, allocations, .. } = &context.state;
    let is_empty = |job: &Job| job.execs.values().all(|token| allocations[*token].host() != Some(host));
    if jobs.get(id).is_some_and(|job| job.spec.is_array() && is_empty(job)) && allocations.get(host).is_some() {
        allocation::let_go(context, host, Vec::new());
    }
}
