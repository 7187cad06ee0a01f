//! `shell` and `attach`, and what `run` does for a job with `pty` or `stdin`.

use std::process::ExitCode;

use anyhow::{Result, bail};
use fairq_common::api::op;
use fairq_common::logs::Stream;
use fairq_common::{Job, JobId, State, Task};
use tokio::sync::Notify;

use super::run::{self, INTERRUPTED, exit_code};
use crate::console::{self, Parting, shell_command};
use crate::follow::{self, print_chunk};
use crate::job::{Flags, Submission};
use crate::output::{job_line, note, note_hints};
use crate::session::{JobName, Session};

const POLL_PERIOD: std::time::Duration = std::time::Duration::from_millis(250);

#[derive(clap::Args)]
#[command(
    after_help = "Enter, ~ and . leave it running, and `fairq attach` returns to it.\n\nExample: fairq shell --gpus 1"
)]
pub struct Shell {
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Args)]
#[command(after_help = "Enter, ~ and . leave it again.\n\nExample: fairq attach 17")]
pub struct Attach {
    /// Its id, or its key
    job: JobName,
    /// The task that `exec --pty` started
    #[arg(long, value_name = "N", default_value_t = 0)]
    task: u64,
}

pub async fn shell(Shell { flags }: Shell, session: &Session<'_>) -> Result<ExitCode> {
    let flags = flags.or("pty", "true").or("name", "shell");
    run::submit_and_show(Submission::build(&[], &flags, &shell_command(&["-i"]))?, session).await
}

pub async fn attach(Attach { job, task }: Attach, session: &Session<'_>) -> Result<ExitCode> {
    let job = session.ask(&job, |job| op::Status { job }).await?.read()?.job;
    if job.state.is_final() {
        bail!("{}; `fairq logs {}` has its output", job_line(&job), job.id);
    } else if task > 0 {
        return super::exec::join(session, job.id, task).await.map(ExitCode::from);
    }
    Ok(stay_with(session, job.id, &Notify::new()).await?.0.into())
}

/// Gives the code to exit with, and the job if it has ended.
pub async fn stay_with(session: &Session<'_>, id: JobId, interrupted: &Notify) -> Result<(u8, Vec<Job>)> {
    let (parting, attempt) = tokio::select! {
        biased;
        joined = console::join(session, id, 0) => joined.map(|(parting, attempt)| (Some(parting), attempt))?,
        () = interrupted.notified() => (None, u32::MAX),
    };
    match parting {
        Some(Parting::Left(code)) => return Ok((code, Vec::new())),
        Some(Parting::Missed) => {
            let copy = async |stream| follow::copy(session, id, None, stream, |chunk| print_chunk(stream, chunk)).await;
            tokio::try_join!(copy(Stream::Stdout), copy(Stream::Stderr))?;
        }
        _ => {}
    }
    let mut was_interrupted = false;
    let cancel = async {
        if parting.is_some() {
            interrupted.notified().await;
        }
        was_interrupted = true;
        note(format_args!("cancelling job {id}; Ctrl-C again leaves without waiting"));
        session.call_patiently(&op::Cancel { job: session.reference(id), tasks: None }).await?;
        session.wait(id).await
    };
    let job = tokio::select! {
        biased;
        job = cancel => job?.read()?.job,
        job = end_of_attempt(session, id, attempt) => job?,
    };
    if !job.state.is_final() {
        let cause = job.tasks.first().and_then(|task| task.attempts.iter().rev().find_map(|it| it.reason.as_ref()));
        let cause = cause.map(|reason| format!(" ({reason})")).unwrap_or_default();
        note(format_args!("this attempt has ended{cause}, and job {id} is back in line; see `fairq attach {id}`"));
        return Ok((1, Vec::new()));
    }
    // A terminal's user has seen why its program exited.
    if job.state != State::Succeeded && !matches!(parting, Some(Parting::Ended(Some(1..)))) {
        note(job_line(&job));
    }
    note_hints(&job, false);
    if job.state == State::Succeeded && matches!(parting, Some(Parting::Cut)) {
        note(format_args!("not all of its output has come here; `fairq logs {id}` has it"));
        return Ok((1, vec![job]));
    }
    Ok((if was_interrupted { INTERRUPTED } else { exit_code(&job) }, vec![job]))
}

/// The job, once it is final or that attempt has ended.
async fn end_of_attempt(session: &Session<'_>, id: JobId, number: u32) -> Result<Job> {
    let has_ended =
        |task: &Task| task.attempts.iter().any(|attempt| attempt.attempt == number && attempt.state.is_final());
    let requeued = async {
        loop {
            tokio::time::sleep(POLL_PERIOD).await;
            let job = session.status(id).await?;
            if job.tasks.first().is_some_and(has_ended) {
                return anyhow::Ok(job);
            }
        }
    };
    tokio::select! { job = session.wait(id) => Ok(job?.read()?.job), job = requeued => job }
}
