//! Carries out what the planner decides.

use fairq_common::JobId;
use fairq_policy::placement::Place;
use fairq_policy::plan::runs::Run;
use fairq_policy::plan::{Decision, Findings, Preemption, Review, Round, ranking};
use fairq_state::ClusterState;
use fairq_state::allocations::Allocation;
use fairq_state::timers::Timer;

use super::context::{Context, STEPS_PER_TURN};
use super::{allocation, calendar, gang, waiting};

pub(crate) fn plan(context: &mut Context) {
    if !context.state.needs_plan() {
        return;
    }
    calendar::replace_failed_cards(context);
    ranking::refresh(&mut context.state);
    let mut round = Round::new(STEPS_PER_TURN);
    while let Some(decision) = round.decide(&context.state) {
        match decision {
            Decision::Review(review) => move_lines(&mut context.state, review),
            Decision::Start { run, place, has_passed } => start_run(context, run, place, has_passed),
            Decision::Launch { job, places, has_passed } => start_gang(context, job, places, has_passed),
            Decision::Earmark(earmark) => context.state.backlog.set_earmark(earmark),
            Decision::Conclude(findings) => remember(&mut context.state, findings),
            Decision::Preempt(preemption) => preempt(context, preemption),
        }
    }
}

/// `has_passed` is true if it takes earmarked room.
pub(super) fn start_run(
    context: &mut Context,
    Run { kind, legs }: Run,
    Place { worker, booking, shared }: Place,
    has_passed: bool,
) {
    let jobs: Vec<JobId> = legs.iter().map(|(id, ..)| *id).collect();
    for (id, start, end) in &legs {
        context.state.jobs.take(*id, *start..*end);
    }
    let user = context.state.jobs[jobs[0]].record.user.clone();
    allocation::book(
        context,
        worker,
        Allocation { user, booking, shared, legs, kind, has_passed, ..Allocation::default() },
    );
    for id in jobs {
        note_start(&mut context.state, id);
    }
}

pub(super) fn start_gang(context: &mut Context, id: JobId, places: Vec<Place>, has_passed: bool) {
    gang::launch(context, id, places, has_passed);
    note_start(&mut context.state, id);
}

fn note_start(state: &mut ClusterState, id: JobId) {
    state.backlog.end_earmark(id);
    waiting::relist(state, id);
}

fn move_lines(state: &mut ClusterState, Review { moves, sweeps, has_swept, next_at }: Review) {
    for (shape, user, standing) in moves {
        state.backlog.set_standing(shape, user, standing);
    }
    for (lane, sweep) in sweeps {
        state.backlog.set_sweep(&lane, sweep);
    }
    state.backlog.note_review(has_swept.then_some(state.now));
    if let Some(at) = next_at {
        state.timers.set(at, Timer::Plan);
    }
}

fn remember(state: &mut ClusterState, Findings { blocked, servable, is_complete }: Findings) {
    for (shape, is_blocked) in blocked {
        state.backlog.set_blocked(shape, is_blocked);
    }
    for (shape, is_servable) in servable {
        state.backlog.set_servable(shape, state.fleet.version(), is_servable);
    }
    if is_complete {
        state.clear_news();
    }
    state.backlog.trim_windows();
}

fn preempt(context: &mut Context, Preemption { has_searched, stops, again_at }: Preemption) {
    if has_searched {
        context.state.backlog.note_search(context.state.now);
    }
    if let Some(at) = again_at {
        context.state.timers.set(at, Timer::Plan);
    }
    for (worker, token, stop) in stops {
        context.state.fleet.note_preemption(worker);
        allocation::stop_tasks(context, token, &stop, |_| true);
    }
}
