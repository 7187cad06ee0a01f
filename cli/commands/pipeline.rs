//! `run` of a list of jobs.

use anyhow::Result;
use fairq_common::api::op;
use fairq_common::reason::Code;
use fairq_common::{Job, JobId, State};
use futures_util::future::try_join_all;
use tokio::sync::Notify;

use super::run::{INTERRUPTED, exit_code};
use crate::output::{escape, job_line, note, note_hints, task_count};
use crate::prefixed;
use crate::session::Session;

/// Of a longer list, only each job's end is shown.
const JOBS_WITH_OUTPUT: usize = 100;

/// Shows each job's output and its end, and gives the code to exit with and the jobs.
pub async fn follow(session: &Session<'_>, ids: &[JobId], interrupted: &Notify) -> Result<(u8, Vec<Job>)> {
    let shows_output = ids.len() <= JOBS_WITH_OUTPUT && !session.wants_json();
    let mut all = std::pin::pin!(try_join_all(ids.iter().map(|id| follow_one(session, *id, shows_output))));
    tokio::select! {
        jobs = &mut all => {
            // A job that was there for a failure, and wasn't needed, is no setback.
            let is_setback = |job: &&Job| job.state != State::Succeeded && !job.reason.as_ref().is_some_and(|it| it.is(Code::NotNeeded));
            let jobs = jobs?;
            Ok((jobs.iter().filter(is_setback).min_by_key(|job| (job.state, job.finished_at)).map_or(0, exit_code), jobs))
        }
        () = interrupted.notified() => {
            note("cancelling the jobs; Ctrl-C again leaves without waiting");
            tokio::try_join!(all, cancel(session, ids)).map(|(jobs, ())| (INTERRUPTED, jobs))
        }
    }
}

/// The waiting jobs are held first, or those that come after a failure would start.
async fn cancel(session: &Session<'_>, ids: &[JobId]) -> Result<()> {
    let hold = async |id: &JobId| {
        let request = op::Update { job: session.reference(*id), hold: Some(true), ..op::Update::default() };
        session.call_patiently(&request).await.ok()
    };
    futures_util::future::join_all(ids.iter().map(hold)).await;
    let cancel =
        async |id: &JobId| session.call_patiently(&op::Cancel { job: session.reference(*id), tasks: None }).await;
    Ok(try_join_all(ids.iter().rev().map(cancel)).await.map(drop)?)
}

async fn follow_one(session: &Session<'_>, id: JobId, shows_output: bool) -> Result<Job> {
    let output = async {
        let job = if shows_output { session.status(id).await? } else { return Ok(false) };
        let name = escape(&job.name);
        match (job.nodes, job.tasks.first().filter(|_| task_count(&job) == Some(1))) {
            (Some(nodes), _) => {
                prefixed::follow_gang(session, id, job.node_range.unwrap_or([nodes; 2]), &format!("{name} "))
                    .await
                    .map(|()| true)
            }
            (_, Some(task)) => prefixed::follow(session, id, task.index, &format!("[{name}] ")).await.map(|()| true),
            _ => Ok(false),
        }
    };
    let (answer, was_shown) = tokio::try_join!(async { Ok(session.wait(id).await?) }, output)?;
    let job = answer.read()?.job;
    session.print(answer.text(), || Ok(()))?;
    note(format_args!("{}: {}", job.name, job_line(&job)));
    if job.counts.failed > 0 && !was_shown {
        note(format_args!("`fairq logs {id} --failed` shows why"));
    }
    note_hints(&job, was_shown);
    Ok(job)
}
