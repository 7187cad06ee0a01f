//! Which tasks a cancel or a `retry` names, and when a job may be retried.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::indices::Indices;
use fairq_common::ranges::Ranges;
use fairq_common::reason::Code;
use fairq_common::request::Update;
use fairq_common::view::Condition;
use fairq_common::{JobId, Refusal, State, limits};
use fairq_state::ClusterState;
use fairq_state::jobs::{Job, Recalled};

use crate::conditions::{self, Standing};
use crate::{admission, queues};

/// The positions of `tasks`, or of every task.
pub fn select(job: &Job, tasks: Option<&Indices>) -> Result<Ranges, Refusal> {
    let Some(tasks) = tasks else { return Ok(std::iter::once(0..job.spec.task_count()).collect()) };
    let refuse = |cause: String| Refusal::new("invalid_request", format!("tasks {cause}")).at("tasks");
    if job.spec.is_gang() {
        return Err(refuse("can't be given for a gang, which starts and stops as one".into()));
    }
    let positions = job.spec.indices().select(tasks).map_err(refuse)?;
    if positions.is_empty() {
        return Err(refuse(format!("names none of job {}'s, which are {}", job.id, job.spec.indices())));
    }
    Ok(positions)
}

/// Each separate range of cancelled tasks is stored.
pub fn check_cancel(job: &Job, positions: &Ranges) -> Result<(), Refusal> {
    if job.record.dropped.pieces() + positions.pieces() <= limits::CANCELLED_RANGES {
        return Ok(());
    }
    let (id, most) = (job.id, limits::CANCELLED_RANGES);
    let message = format!(
        "tasks could leave job {id} with over {most} separate ranges of cancelled tasks; leave it out to cancel the whole job"
    );
    Err(Refusal::new("invalid_request", message).at("tasks"))
}

/// Checks one page of a retry. A retry that has begun is carried through, or a gang would be left in parts.
pub fn check(
    state: &ClusterState,
    recalled: &Recalled,
    job: &Job,
    is_first: bool,
    has_work: bool,
) -> Result<(), Refusal> {
    let (id, record) = (job.id, &job.record);
    check_page(job)?;
    if !is_first && !record.state.is_final() {
        return Ok(());
    }
    if !is_first && job.spec.is_gang() {
        return conflict(format!("job {id} ended while it was being retried; retry it again"));
    }
    if !has_work || record.state == State::Succeeded {
        return conflict(format!("job {id} has no failed or cancelled task to retry, or none among those named"));
    }
    queues::open_to(&state.config, &record.queue, &record.user)?;
    if !record.state.is_final() {
        return Ok(());
    }
    admission::check_pending_cap(state, &record.user, 1)?;
    let has_own_failures = record.shelved[1] + record.shelved[2] > 0;
    let has_freed = |dependency| {
        let unsuccessful = recalled.record(&state.jobs, dependency).and_then(|other| other.unsuccessful());
        unsuccessful.is_some_and(|them| record.dropped.clone().remove_all(&them).count() < record.dropped.count())
    };
    for dependency in record.awaited() {
        let on = job.condition_on(dependency);
        let cause =
            match recalled.record(&state.jobs, dependency).map(|other| conditions::judge(on, dependency, other.fate()))
            {
                _ if on == Condition::Each && (has_own_failures || has_freed(dependency)) => continue,
                Some(Standing::Broken(reason)) if reason.is(Code::NotNeeded) => {
                    return conflict(format!("job {id} is not needed: {reason}"));
                }
                Some(Standing::Broken(_)) => format!("did not {}; retry that first", conditions::verb(on)),
                None => "is past its retention".into(),
                Some(_) => continue,
            };
        return conflict(format!("job {id} comes after job {dependency}, which {cause}"));
    }
    Ok(())
}

/// A finished job takes other settings only for the sake of a retry.
pub fn check_update(job: &Job, update: &Update) -> Result<(), Refusal> {
    let (id, state) = (job.id, job.record.state);
    if state == State::Succeeded || update.hold.is_some() {
        return conflict(format!("job {id} has ended ({state})")).map_err(|refusal| refusal.at("job"));
    }
    check_page(job)
}

/// The jobs that were cancelled because of `root`, each after those that it waits for. `cancelled` has the jobs that
/// were cancelled for any dependency, with what they waited for.
pub fn downstream(root: JobId, cancelled: &BTreeMap<JobId, BTreeSet<JobId>>) -> Vec<JobId> {
    let mut dependents: BTreeMap<JobId, Vec<JobId>> = BTreeMap::new();
    for (id, after) in cancelled {
        after.iter().for_each(|dependency| dependents.entry(*dependency).or_default().push(*id));
    }
    // A depth-first walk finishes with each job after all that wait for it.
    let (mut finished, mut path) = (Vec::new(), vec![(root, dependents.remove(&root).unwrap_or_default())]);
    let mut seen = BTreeSet::from([root]);
    while let Some((id, rest)) = path.last_mut() {
        match rest.pop() {
            Some(next) if seen.insert(next) => path.push((next, dependents.remove(&next).unwrap_or_default())),
            Some(_) => {}
            None => {
                finished.push(*id);
                path.pop();
            }
        }
    }
    finished.into_iter().rev().skip(1).collect()
}

/// Checks what every page of a retry needs.
fn check_page(job: &Job) -> Result<(), Refusal> {
    let (id, record) = (job.id, &job.record);
    if record.is_damaged() {
        return conflict(format!("job {id}'s stored record was damaged; submit it again"));
    }
    if !record.state.is_final() && (record.verdict.is_some() || record.has_given_up || !record.cancelling.is_empty()) {
        return conflict(format!("job {id} is still being cancelled; retry it when it has ended"));
    }
    Ok(())
}

fn conflict(message: String) -> Result<(), Refusal> {
    Err(Refusal::new("conflict", message))
}
