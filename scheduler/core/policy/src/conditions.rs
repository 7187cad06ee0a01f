//! Whether what a job has done meets the condition of one that comes after it.

use std::collections::BTreeMap;

use fairq_common::reason::Code;
use fairq_common::view::Condition;
use fairq_common::{JobId, Reason, State, limits};
use fairq_state::ClusterState;
use fairq_state::jobs::{Fate, JobRecord, Recalled};

pub enum Standing {
    Met,
    Open,
    /// It can no longer be met, so the job that waits is cancelled for this reason.
    Broken(Reason),
}

pub fn judge(on: Condition, id: JobId, Fate { state, has_started, was_not_needed }: Fate) -> Standing {
    let ended = if state == State::Cancelled { "was cancelled" } else { "failed" };
    let broken = |code, message| Standing::Broken(Reason::new(code, message));
    match on {
        Condition::Start if has_started || state == State::Succeeded => Standing::Met,
        _ if !state.is_final() => Standing::Open,
        Condition::End => Standing::Met,
        _ if was_not_needed => {
            broken(Code::NotNeeded, format!("job {id}, which had to {} first, was not needed", verb(on)))
        }
        Condition::Failure if state == State::Succeeded => {
            broken(Code::NotNeeded, format!("job {id} succeeded, and this was to run only if that failed"))
        }
        Condition::Failure => Standing::Met,
        _ if state == State::Succeeded => Standing::Met,
        _ => broken(Code::DependencyFailed, format!("job {id}, which had to {} first, {ended}", verb(on))),
    }
}

pub fn verb(on: Condition) -> &'static str {
    match on {
        Condition::Failure => "fail",
        Condition::End => "end",
        Condition::Start => "start",
        _ => "succeed",
    }
}

/// Notes in a new job's record what it waits for. It gives the reason if a condition is already broken.
pub fn enter(
    record: &mut JobRecord,
    after: &BTreeMap<JobId, Condition>,
    state: &ClusterState,
    recalled: &Recalled,
) -> Option<Reason> {
    let (paired, whole): (Vec<_>, Vec<_>) =
        after.iter().map(|(id, on)| (*id, *on)).partition(|(_, on)| *on == Condition::Each);
    record.sources = Vec::from_iter(paired.iter().chain(&whole).take(limits::DEPENDENCIES_SHOWN).copied()).into();
    record.paired = Vec::from_iter(paired.iter().map(|(id, _)| *id)).into();
    let mut doom = None;
    for (id, on) in whole {
        match judge(on, id, recalled.record(&state.jobs, id).map(JobRecord::fate).unwrap_or_default()) {
            Standing::Met => continue,
            Standing::Open => {}
            Standing::Broken(reason) => doom = doom.or(Some(reason)),
        }
        record.after.insert(id);
    }
    doom
}
