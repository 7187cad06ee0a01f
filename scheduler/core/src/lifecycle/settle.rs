//! Works out each touched job's state from its tasks, and what follows from a change of it.

use fairq_common::{JobId, State};
use fairq_state::jobs::DependencyEnd;
use fairq_state::timers::Timer;

use super::context::{Context, STEPS_PER_TURN};
use super::{cancel, exec, gang, waiting};

/// Brings every touched job up to date. Work that would make the commit large is left for the next turn.
pub(crate) fn settle(context: &mut Context) {
    let (mut budget, mut left_over) = (STEPS_PER_TURN, Vec::new());
    loop {
        while let Some(id) = context.state.jobs.next_touched() {
            if context.state.jobs.unfinished(id).is_some() {
                context.state.examine(Some(id));
                exec::wind_down(context, id);
                gang::advance(context, id);
                cancel::rest_if_failing(context, id);
                if !cancel::tried_tasks(context, id, &mut budget) {
                    left_over.push(id);
                }
                context.state.examine(Some(id));
                refresh(context, id);
            }
        }
        let ends = context.state.jobs.take_dependency_ends(budget);
        if ends.is_empty() {
            break;
        }
        budget -= ends.len();
        for end in ends {
            pass_on(context, end);
        }
    }
    for id in left_over {
        context.state.jobs.touch(id);
    }
    context.state.examine(None);
}

fn refresh(Context { state, journal, .. }: &mut Context, id: JobId) {
    let is_running = |token| state.allocations[token].current_task().is_some_and(|task| task.job == id);
    if state.jobs.refresh(id, state.now, is_running).is_final() {
        let record = &state.jobs[id].record;
        if let Some(at) = record.not_before {
            state.timers.unset(at, Timer::Job(id));
        }
        state.accounts.charge(&record.user, state.now, &state.config);
        journal.count_finished(&record.user);
    }
    waiting::relist(state, id);
}

/// Frees or cancels a job that waited for a finished one.
fn pass_on(context: &mut Context, DependencyEnd { dependent, dependency, state }: DependencyEnd) {
    context.state.examine(Some(dependent));
    match context.state.jobs.unfinished(dependent) {
        Some(_) if state == State::Succeeded => context.state.jobs.free(dependent, dependency, context.state.now),
        Some(_) => cancel::dependent(context, dependent, dependency, state),
        None => {}
    }
}
