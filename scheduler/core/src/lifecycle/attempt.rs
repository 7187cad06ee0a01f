//! What becomes of a task when an attempt starts or ends.

use fairq_common::protocol::{End, Outcome, Started};
use fairq_common::{JobId, State};
use fairq_journal::store::Set;
use fairq_policy::attempts;
use fairq_state::allocations::{Ending, RunTask};
use fairq_state::jobs::task::{self, AttemptRecord, Shelf, Site, TaskRecord};
use fairq_state::timers::Timer;

use super::context::Context;
use super::notify;

/// A stored run of results is cut at this size, so that a page reads little more than it shows.
const RUN_RECORD_BYTES: usize = 64 * 1024;

/// Consecutive first-time successes of one job, on their way to one record.
#[derive(Default)]
struct Successes {
    job: JobId,
    first: u64,
    outcomes: Vec<Outcome>,
    bytes: usize,
}

pub(super) fn begin(Context { state, journal, .. }: &mut Context, task: RunTask, worker: &str, started: &Started) {
    if let Some(job) = state.jobs.get(task.job) {
        journal.announce_start(job, task.position, worker, started);
        if let Some(waited_ms) = state.jobs.note_start(task.job, started.at) {
            journal.note_wait(waited_ms);
            notify::of_job(state, task.job);
        }
    }
}

/// Records attempts that ended one after another in one allocation.
pub(super) fn end_all(context: &mut Context, site: &Site, endings: Vec<Ending>) {
    learn_run_times(context, &endings);
    let mut successes = Successes::default();
    for ending in endings {
        let RunTask { job: id, position, .. } = ending.task;
        context.state.examine(Some(id));
        if let Some(started) = ending.outcome.started.as_ref().filter(|_| !ending.was_running) {
            begin(context, ending.task, &site.worker, started);
        }
        let Some(job) = context.state.jobs.get(id) else { continue };
        let is_plain =
            ending.outcome.end == End::Succeeded && ending.stop.is_none() && ending.outcome.started.is_some();
        // A caller who waits for one task is answered from its own record, without a read.
        let is_awaited = !job.record.waiting.is_empty() && job.spec.task_count() == 1;
        if !is_plain
            || is_awaited
            || position >= job.spec.task_count()
            || job.spec.is_gang()
            || job.tried.contains_key(&position)
        {
            end_one(context, site, ending);
            continue;
        }
        context.journal.announce_success(job, position, &site.worker, &ending.outcome);
        context.state.jobs.count_success(id, position);
        if (successes.job, successes.first + successes.outcomes.len() as u64) != (id, position)
            || successes.bytes > RUN_RECORD_BYTES
        {
            store_successes(
                context,
                site,
                std::mem::replace(&mut successes, Successes { job: id, first: position, ..Successes::default() }),
            );
        }
        successes.bytes += ending.outcome.weight();
        successes.outcomes.push(ending.outcome);
    }
    store_successes(context, site, successes);
    context.state.examine(None);
}

/// Puts a task back for a further attempt.
pub(super) fn requeue(Context { state, journal, .. }: &mut Context, id: JobId, position: u64, task: TaskRecord) {
    journal.announce_end(&state.jobs[id], position, &task);
    if let Some(at) = task.not_before {
        state.timers.set(at, Timer::BackedOff(id, position));
    }
    state.jobs.requeue(id, position, task);
}

/// Stores a task that has reached its final state.
pub(super) fn shelve(context: &mut Context, id: JobId, position: u64, task: TaskRecord) {
    context.journal.announce_end(&context.state.jobs[id], position, &task);
    count_results(context, id, position, task.weight());
    context.state.jobs.shelve(id, position, task);
}

/// Cancels a task that is in no allocation, without a further attempt.
pub(super) fn cancel_unstarted(context: &mut Context, id: JobId, position: u64) {
    let Some(task) = context.state.jobs.cancel_one(id, position) else { return };
    if let Some(at) = task.not_before {
        context.state.timers.unset(at, Timer::BackedOff(id, position));
    }
    let reason = Some(context.state.jobs[id].cancel_reason());
    shelve(context, id, position, TaskRecord { state: State::Cancelled, reason, not_before: None, ..task });
}

fn learn_run_times(Context { state, .. }: &mut Context, endings: &[Ending]) {
    let ran_its_course =
        |ending: &&Ending| ending.stop.is_none() && !ending.is_lost && ending.outcome.started.is_some();
    for ending in endings.iter().rev().take(2).filter(ran_its_course) {
        if let Some(job) = state.jobs.get(ending.task.job).filter(|job| ending.task.position < job.spec.task_count()) {
            state.accounts.note_change(&job.record.user);
            if state.run_times.learn(job.likeness, job.record.time_limit_ms, ending.outcome.micros / 1000) {
                state.ranking.since = None;
            }
        }
    }
}

fn store_successes(context: &mut Context, site: &Site, Successes { job, first, outcomes, .. }: Successes) {
    if outcomes.is_empty() {
        return;
    }
    let member = [Shelf::Succeeded.key(job, first).into_bytes(), task::encode_run(site, &outcomes)].concat();
    count_results(context, job, first, member.len() as u64);
    context.journal.commit().insert(Set::Tasks, member);
}

fn count_results(Context { state, journal, .. }: &mut Context, id: JobId, position: u64, bytes: u64) {
    if let Some(from) = state.jobs.count_results(id, position, bytes, state.config.endless_results_size.0) {
        journal.commit().sweeps.extend(Shelf::FINAL.map(|shelf| (shelf.key(id, 0), shelf.key(id, from))));
    }
}

fn end_one(context: &mut Context, site: &Site, ending: Ending) {
    let (RunTask { job: id, position, .. }, now) = (ending.task, context.state.now);
    let job = &context.state.jobs[id];
    let verdict = attempts::verdict(job, &ending);
    let mut task = job.tried.get(&position).cloned().unwrap_or_default();
    (task.state, task.reason, task.not_before) = (verdict.state(), verdict.reason().cloned(), None);
    task.push(AttemptRecord {
        number: task.attempts_made() + 1,
        state: task.state,
        reason: task.reason.clone(),
        site: site.clone(),
        finished_at: task::finish_time(&ending.outcome).filter(|_| !ending.is_lost).unwrap_or(now),
        outcome: ending.outcome,
        is_lost: ending.is_lost,
    });
    if position >= job.spec.task_count() {
        context.journal.announce_end(job, position, &task);
        return context.state.jobs.shelve_exec(id, position, task);
    }
    context.state.jobs.end_attempt(id);
    let job = &context.state.jobs[id];
    if let Some(launch) = &job.record.launch {
        let setback = attempts::setback(launch, position, verdict);
        context.state.jobs.end_member(id, position, task, setback);
    } else if let Some(again) = attempts::again(job, &task, &verdict, now) {
        requeue(context, id, position, again.applied_to(task));
    } else {
        let reason = attempts::final_reason(job, &verdict);
        shelve(context, id, position, TaskRecord { reason, ..task });
    }
}
