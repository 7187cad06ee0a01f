//! What people do to a job.

use fairq_common::indices::Indices;
use fairq_common::reason::Code;
use fairq_common::request::Update;
use fairq_common::spec::Reply;
use fairq_common::{JobId, Reason, Refusal};
use fairq_policy::placement::pinned;
use fairq_policy::plan::runs::Run;
use fairq_policy::{Sender, queues, reopening};

use super::context::Context;
use super::{allocation, cancel, exec, retry, settle, start, waiting};
use crate::command::{Applied, JobChange};

pub(super) fn change_job(
    context: &mut Context,
    id: JobId,
    sender: &Sender,
    change: JobChange,
) -> Result<Applied, Refusal> {
    if matches!(change, JobChange::Place(_)) {
        sender.check_admin(&context.state.config, "place jobs")?;
        // A job that was submitted in this turn is not in the backlog yet.
        settle::settle(context);
    }
    if !matches!(change, JobChange::Retry(..)) && sender.own_job(&context.state, id)?.is_none() {
        return Ok(Applied::Skipped);
    }
    match change {
        JobChange::Wait => {
            if let Some(caller) = &sender.caller {
                waiting::subscribe(context, id, caller, Reply::Finished);
            }
        }
        JobChange::Cancel(tasks) => cancel_on_request(context, id, tasks.as_ref(), sender)?,
        JobChange::Retry(tasks, page) => retry::take_page(context, id, tasks.as_ref(), *page, sender)?,
        JobChange::Update(changes) => update(context, id, &changes)?,
        JobChange::Place(workers) => place(context, id, &workers)?,
        JobChange::Exec { hosts, command } => exec::start(context, id, hosts, command, sender.caller.as_ref())?,
    }
    Ok(Applied::Done)
}

fn cancel_on_request(
    context: &mut Context,
    id: JobId,
    tasks: Option<&Indices>,
    sender: &Sender,
) -> Result<(), Refusal> {
    if tasks.is_some_and(|tasks| exec::cancel(context, id, tasks)) {
        return Ok(());
    }
    let job = &context.state.jobs[id];
    let positions = reopening::select(job, tasks)?;
    if positions.count() < job.spec.task_count() {
        reopening::check_cancel(job, &positions)?;
        cancel::tasks(context, id, &positions);
    } else {
        let login = sender.login.as_ref().filter(|_| context.state.config.require_identity.0);
        let message = login.map_or_else(|| "cancelled on request".into(), |login| format!("cancelled by {login}"));
        cancel::job(context, id, Reason::new(Code::Cancelled, message));
    }
    Ok(())
}

fn update(context: &mut Context, id: JobId, changes: &Update) -> Result<(), Refusal> {
    let job = &context.state.jobs[id];
    let settings = queues::updated(&context.state.config, job, changes)?;
    let retimed =
        if settings.time_limit_ms == job.record.time_limit_ms { Default::default() } else { job.allocations.clone() };
    context.state.jobs.update(id, settings);
    for token in retimed {
        context.state.allocations.retime(token);
        allocation::send_steer(context, token);
    }
    Ok(())
}

fn place(context: &mut Context, id: JobId, workers: &[String]) -> Result<(), Refusal> {
    let job = &context.state.jobs[id];
    let places = pinned::places(&context.state, job, workers)?;
    if job.spec.is_gang() {
        start::start_gang(context, id, places, false);
    } else {
        for place in places {
            start::start_run(context, Run::of_one(&context.state.jobs[id]), place, false);
        }
    }
    Ok(())
}
