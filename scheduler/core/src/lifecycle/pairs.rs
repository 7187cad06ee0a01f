//! `on: each`: lets a task go, or cancels it, when the same task of the jobs before it has ended.

use fairq_common::ranges::Ranges;
use fairq_common::view::Condition;
use fairq_common::{JobId, State};
use fairq_policy::conditions::{self, Standing};
use fairq_state::ClusterState;
use fairq_state::jobs::{Fate, Job, JobRecord, Recalled};

/// Holds a job's untried tasks at these positions to what the jobs before it have done so far.
pub(super) fn gate(state: &mut ClusterState, recalled: &Recalled, id: JobId, positions: Ranges) {
    let paired = Vec::from_iter(state.jobs[id].record.paired());
    if paired.is_empty() {
        return;
    }
    state.jobs.close_gates(id, &positions);
    let mut free = positions.clone();
    for other in paired {
        let unsuccessful = recalled.record(&state.jobs, other).and_then(|record| record.unsuccessful());
        let open = state.jobs.get(other).map(|job| open_positions(state, job)).unwrap_or_default();
        follow_if_needless(state, id, other, recalled.record(&state.jobs, other).map(JobRecord::fate));
        state.jobs.spoil(id, other, unsuccessful.as_ref().unwrap_or(&positions));
        free.remove_all(&open);
    }
    state.jobs.open_gates(id, &free, state.now);
}

/// Passes on the ends of this turn's tasks. True if there were any.
pub(super) fn pass_on(state: &mut ClusterState) -> bool {
    let mut has_news = false;
    while let Some((ended, ends)) = state.jobs.take_task_ends() {
        has_news = true;
        for id in Vec::from_iter(state.jobs.paired_dependents(ended)) {
            state.examine(Some(id));
            follow_if_needless(state, id, ended, state.jobs.get(ended).map(|job| job.record.fate()));
            state.jobs.spoil(id, ended, &ends.others);
            let mut free = ends.succeeded.clone();
            for other in
                state.jobs[id].record.paired().filter(|other| *other != ended).filter_map(|it| state.jobs.get(it))
            {
                let placed = state.placed_positions(other);
                let is_awaited = |at: &u64| {
                    [&other.record.fresh, &other.record.gated, &placed].iter().any(|open| open.contains(*at))
                        || other.tried.contains_key(at)
                        || state.jobs.is_bad_news(other.id, *at)
                };
                free = free.from(0).filter(|at| !is_awaited(at)).map(|at| at..at + 1).collect();
            }
            state.jobs.open_gates(id, &free, state.now);
        }
    }
    has_news
}

/// A job that was not needed has run no task, so all of this one's are about to be cancelled.
fn follow_if_needless(state: &mut ClusterState, id: JobId, other: JobId, fate: Option<Fate>) {
    if let Some(fate) = fate.filter(|fate| fate.was_not_needed)
        && let Standing::Broken(reason) =
            conditions::judge(Condition::Each, other, Fate { state: State::Cancelled, ..fate })
    {
        state.jobs.mark_cancelled(id, reason);
    }
}

fn open_positions(state: &ClusterState, job: &Job) -> Ranges {
    let mut open: Ranges = job.tried.keys().map(|at| *at..at + 1).collect();
    [&job.record.fresh, &job.record.gated, &state.placed_positions(job)].into_iter().for_each(|it| open.insert_all(it));
    open
}
