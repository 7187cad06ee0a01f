//! A job that waits: its place in the backlog, and the callers who wait with it.

use fairq_common::spec::Reply;
use fairq_common::{JobId, Refusal};
use fairq_journal::Notice;
use fairq_policy::eligibility;
use fairq_policy::placement::packing;
use fairq_state::ClusterState;
use fairq_state::jobs::Caller;
use fairq_state::timers::Timer;

use super::context::Context;

/// Takes note of a job that has just come into memory.
pub(crate) fn welcome(state: &mut ClusterState, id: JobId) {
    let job = &state.jobs[id];
    state.accounts.open(&job.record.user, &state.config);
    state.mix.learn(job.spec.demand(), job.spec.task_count(), packing::rarity(&state.fleet));
    if let Some(at) = job.record.not_before.filter(|at| *at > state.now) {
        state.timers.set(at, Timer::Job(id));
    }
}

/// Puts a job in the backlog if it could start, and takes it out if not.
pub(crate) fn relist(state: &mut ClusterState, id: JobId) {
    let job = &state.jobs[id];
    if eligibility::may_start(state, job) {
        let user = state.accounts.open(&job.record.user, &state.config);
        state.backlog.list(job, user);
    } else {
        state.backlog.unlist(id);
    }
}

/// Stores a caller with a job that is in memory.
pub(super) fn subscribe(Context { state, journal, .. }: &mut Context, id: JobId, caller: &Caller, reply: Reply) {
    if let Some(displaced) = state.jobs.subscribe(id, caller, reply) {
        let message = format!(
            "too many callers wait for job {id}, and this was among the oldest; ask for its status, or wait again"
        );
        journal.notify(Notice::Refused(displaced, Refusal::new("busy", message)));
    }
}
