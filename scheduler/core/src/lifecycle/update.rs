//! `update`: gives a job other settings, for the tasks that have yet to start or for a retry.

use fairq_common::json::to_bytes;
use fairq_common::request::Update;
use fairq_common::{JobId, Refusal};
use fairq_journal::store::Table;
use fairq_policy::{Sender, queues, reopening};
use fairq_state::jobs::{Job, Settings};

use super::allocation;
use super::context::Context;

pub(super) fn unfinished(context: &mut Context, id: JobId, changes: &Update) -> Result<(), Refusal> {
    let settings = queues::updated(&context.state, &context.state.jobs[id], changes)?;
    apply(context, id, settings);
    Ok(())
}

pub(super) fn apply(context: &mut Context, id: JobId, settings: Settings) {
    let (job, resizes) = (&context.state.jobs[id], settings.resize.is_some());
    let retimed =
        if settings.time_limit_ms == job.record.time_limit_ms { Default::default() } else { job.allocations.clone() };
    context.state.jobs.update(id, settings);
    if resizes {
        context.state.backlog.unlist(id);
        context.journal.announce_arrival("job.updated", &context.state.jobs[id]);
    }
    for token in retimed {
        context.state.allocations.retime(token);
        allocation::send_steer(context, token);
    }
    // With a longer limit, its tasks may now have to make way for a reservation.
    if context.state.jobs[id].is_placed() {
        super::calendar::clear(context);
    }
}

pub(super) fn finished(
    context: &mut Context,
    id: JobId,
    stored: Option<Box<Job>>,
    changes: &Update,
    sender: &Sender,
) -> Result<(), Refusal> {
    // It has been retried since it was asked about.
    if sender.own_job(&context.state, id)?.is_some() {
        return unfinished(context, id, changes);
    }
    let mut job = stored.ok_or_else(|| Refusal::no_job(id))?;
    sender.check_owner(&context.state.config, &job.record.user)?;
    reopening::check_update(&job, changes)?;
    job.take_settings(queues::updated(&context.state, &job, changes)?);
    context.journal.commit().put(Table::Jobs, id.to_string(), to_bytes(&job.record));
    Ok(())
}
