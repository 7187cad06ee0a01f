//! Cancelling a job, or some of its tasks.

use fairq_common::ranges::Ranges;
use fairq_common::{JobId, Reason};
use fairq_policy::attempts;
use fairq_state::allocations::Stop;

use super::context::Context;
use super::{allocation, attempt};

pub(super) fn job(context: &mut Context, id: JobId, reason: Reason) {
    context.state.jobs.mark_cancelled(id, reason);
    all_tasks(context, id);
}

/// Cancels the rest of a job that has reached its `max_failures`. It ends as failed.
pub(super) fn rest_if_failing(context: &mut Context, id: JobId) {
    if attempts::must_give_up(&context.state.jobs[id]) {
        context.state.jobs.give_up(id);
        all_tasks(context, id);
    }
}

fn all_tasks(context: &mut Context, id: JobId) {
    let all = std::iter::once(0..context.state.jobs[id].spec.task_count()).collect();
    tasks(context, id, &all);
}

pub(super) fn tasks(context: &mut Context, id: JobId, positions: &Ranges) {
    context.state.jobs.cancel_waiting(id, positions);
    for token in context.state.jobs[id].allocations.clone() {
        allocation::stop_tasks(context, token, &Stop::Cancel, |task| {
            task.job == id && positions.contains(task.position)
        });
    }
}

/// Each tried task has a record to move, so many take several turns. True when none is left.
pub(super) fn tried_tasks(context: &mut Context, id: JobId, budget: &mut usize) -> bool {
    if !context.state.jobs[id].record.cancelling.is_empty() {
        for position in context.state.jobs.next_to_cancel(id, *budget) {
            *budget -= 1;
            attempt::cancel_unstarted(context, id, position);
        }
    }
    context.state.jobs[id].record.cancelling.is_empty()
}
