//! Works out each touched job's state from its tasks, and what follows from a change of it.

use fairq_common::JobId;
use fairq_policy::conditions::{self, Standing};
use fairq_state::jobs::DependencyNews;
use fairq_state::timers::Timer;

use super::context::{Context, STEPS_PER_TURN};
use super::{cancel, exec, gang, notify, pairs, waiting};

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
        let ends = context.state.jobs.take_dependency_news(budget);
        if !pairs::pass_on(&mut context.state) && ends.is_empty() {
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
        state.schedules.note_job(id, record);
        notify::of_job(state, id);
    }
    waiting::relist(state, id);
}

/// Frees or cancels a job that waited for another.
fn pass_on(context: &mut Context, DependencyNews { dependent, dependency, fate }: DependencyNews) {
    context.state.examine(Some(dependent));
    let Some(job) = context.state.jobs.unfinished(dependent) else { return };
    match conditions::judge(job.condition_on(dependency), dependency, fate) {
        Standing::Met => context.state.jobs.free(dependent, dependency, context.state.now),
        Standing::Broken(reason) => cancel::job(context, dependent, reason),
        Standing::Open => {}
    }
}
