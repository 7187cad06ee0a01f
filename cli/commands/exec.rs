use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fairq_common::api::answer::Exec;
use fairq_common::api::argument::{Argument, Command, TaskIndices};
use fairq_common::api::op;
use fairq_common::{JobId, State, Task, limits};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::run::{INTERRUPTED, first_failure};
use crate::job::command_of;
use crate::output::{escape, note, print_json, task_count};
use crate::prefixed;
use crate::session::{JobName, Session};

const POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Ctrl-C cancels these tasks, and not the job.\n\nExample: fairq exec 17 -- nvidia-smi")]
pub struct Args {
    /// Its id, or its key [default: in a task, its own job]
    job: Option<JobName>,
    /// Workers by name or address, or members such as trainer-2 [default: each of the job's workers]
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<String>,
    /// Stand in for ssh, as mpirun needs: the words are a line for `sh -c`, and output has no prefix
    #[arg(long, value_names = ["HOST", "WORD"], num_args = 2.., allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["hosts", "command"])]
    rsh: Vec<String>,
    /// The program and its arguments; a single argument with spaces is a line for `sh -c`
    #[arg(last = true, required_unless_present = "rsh")]
    command: Vec<String>,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let job = match args.job {
        Some(job) => session.id_of(&job).await?,
        None => std::env::var("FAIRQ_JOB_ID")
            .ok()
            .and_then(|id| id.parse().ok())
            .context("name the job, as in `fairq exec 17 -- hostname`; only a task may leave it out")?,
    };
    let (hosts, command) = match &args.rsh[..] {
        [host, words @ ..] => (vec![host.clone()], json!(words.join(" "))),
        [] if args.hosts.is_empty() => (workers_of(session, job).await?, command_of(&args.command)),
        [] => (args.hosts, command_of(&args.command)),
    };

    // From here tasks may exist, so a signal must wait for their indices. mpirun sends TERM.
    let (mut interrupts, mut terms) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || tokio::select! { _ = interrupts.recv() => {}, _ = terms.recv() => {} };
    let request = op::Exec { job: job.into(), hosts, command: Command::parse("command", &command)? };
    // Events can be lost in an outage, so the outcomes are asked for instead.
    let started = session.call(&request).await?.tasks;
    let mut end = std::pin::pin!(show_until_ended(session, job, &started, args.rsh.is_empty()));
    let left = tokio::select! {
        code = &mut end => match code {
            Ok(code) => return Ok(code.into()),
            Err(error) => Some(error),
        },
        () = signalled() => None,
    };
    let indices: Vec<String> = started.iter().map(|started| started.task.to_string()).collect();
    let request = op::Cancel { job: job.into(), tasks: Some(TaskIndices::parse("tasks", &indices.join(","))?) };
    let stop = async {
        let cancel = async { Ok(session.call_patiently(&request).await?) };
        match left {
            Some(error) => cancel.await.and(Err(error)),
            // Both are polled, since `end` may be making the connection that the cancel waits for.
            None => tokio::try_join!(end, cancel).map(drop),
        }
    };
    tokio::select! {
        stopped = stop => stopped?,
        () = signalled() => note(format_args!("left before the tasks had stopped; see `fairq tasks {job}`")),
    }
    Ok(INTERRUPTED.into())
}

async fn workers_of(session: &Session<'_>, job: JobId) -> Result<Vec<String>> {
    let client = session.client().await?;
    let status = client.status(job).await?;
    if status.state != State::Running {
        bail!("job {job} is not running; its state is {}", status.state);
    }
    // A job with more tasks is an array, which the scheduler will refuse.
    let own = task_count(&status).unwrap_or(1).clamp(1, limits::GANG_TASKS);
    let tasks = client.outlast(|| client.list(op::Tasks::of(job), Some(own))).await?.read()?;
    let workers: BTreeSet<_> = tasks.into_iter().filter(|task| !task.exec).filter_map(|task| task.worker).collect();
    Ok(workers.into_iter().collect())
}

/// Shows the tasks until all have ended, and gives the exit code.
async fn show_until_ended(session: &Session<'_>, job: JobId, started: &[Exec], has_prefix: bool) -> Result<u8> {
    let show = async |Exec { host, task }: &Exec| {
        let prefix = if has_prefix { format!("[{}] ", escape(host)) } else { String::new() };
        if !session.wants_json() {
            prefixed::follow(session, job, *task, &prefix).await?;
        }
        let ended = end_of(session, job, *task).await?;
        ended.reason.iter().for_each(|reason| note(format_args!("{host}: {reason}")));
        anyhow::Ok(ended)
    };
    let tasks = try_join_all(started.iter().map(show)).await?;
    if session.wants_json() {
        print_json(&json!({"ok": true, "id": job, "tasks": tasks}))?;
    }
    Ok(first_failure(&tasks).unwrap_or(0))
}

async fn end_of(session: &Session<'_>, job: JobId, index: u64) -> Result<Task> {
    let request = op::Tasks { cursor: Some(index.to_string()), limit: Some(1), ..op::Tasks::of(job) };
    loop {
        match session.call_patiently(&request).await?.tasks.pop() {
            Some(task) if task.index == index && !task.state.is_final() => tokio::time::sleep(POLL_PERIOD).await,
            Some(task) if task.index == index => return Ok(task),
            _ => bail!("job {job} has no record of task {index}"),
        }
    }
}
