//! `exec`: further tasks on named hosts, inside a running job's allocations.
//!
//! They take the indices after the job's own, book nothing, are never retried, and don't count towards the job's
//! result. The job's allocations are released only when they are gone too.

use fairq_common::api::{self, answer};
use fairq_common::indices::Indices;
use fairq_common::spec::Program;
use fairq_common::{JobId, Refusal};
use fairq_journal::Notice;
use fairq_policy::exec::{Host, find_hosts};
use fairq_state::allocations::{Allocation, Role, Stop};
use fairq_state::jobs::Caller;

use super::allocation;
use super::context::Context;

/// Checks every host, then starts a task on each.
pub(super) fn start(
    context: &mut Context,
    id: JobId,
    names: Vec<String>,
    command: Program,
    caller: Option<&Caller>,
) -> Result<(), Refusal> {
    let hosts = find_hosts(&context.state, &context.state.jobs[id], &names)?;
    let positions = context.state.jobs.add_execs(id, hosts.len() as u64, command, caller);
    for (position, Host { worker, token, rank }) in positions.clone().zip(hosts) {
        context.state.allocations.keep_for(token, id);
        let (user, legs) = (context.state.jobs[id].record.user.clone(), vec![(id, position, position + 1)]);
        allocation::book(
            context,
            worker,
            Allocation { user, legs, role: Role::Exec { host: token, rank }, ..Allocation::default() },
        );
    }
    // The answer is sent with this turn, so that it comes before the first event.
    if let Some(caller) = caller {
        let tasks = names.into_iter().zip(positions).map(|(host, task)| answer::Exec { host, task }).collect();
        context.journal.notify(Notice::Event(caller.clone(), api::success(&answer::Execs { id, tasks }).into()));
    }
    Ok(())
}

/// Cancels the exec tasks among `tasks`. False if `tasks` names one of the job's own.
pub(super) fn cancel(context: &mut Context, id: JobId, tasks: &Indices) -> bool {
    let job = &context.state.jobs[id];
    let own = job.spec.task_count();
    if job.spec.is_array() || !(own..own + job.record.execs).contains(&tasks.index_at(0)) {
        return false;
    }
    for token in job.execs.clone().into_values() {
        allocation::stop_tasks(context, token, &Stop::Cancel, |task| tasks.position_of(task.position).is_some());
    }
    true
}

/// Once a job's own tasks have ended, stops its exec tasks, and then releases what was kept for it.
pub(super) fn wind_down(context: &mut Context, id: JobId) {
    let job = &context.state.jobs[id];
    if job.out > 0 {
        return;
    }
    if !job.execs.is_empty() {
        return allocation::stop_execs(context, id, |_| true);
    }
    for token in job.allocations.clone() {
        allocation::let_go(context, token, vec![id]);
    }
}
