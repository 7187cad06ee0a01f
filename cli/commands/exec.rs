use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fairq_common::api::answer::Exec;
use fairq_common::api::argument::{Argument, Command, TaskIndices};
use fairq_common::api::op;
use fairq_common::{JobId, State, Task, limits};
use futures_util::future::try_join_all;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::run::{INTERRUPTED, first_failure};
use crate::console::{self, Parting, shell_command};
use crate::job::command_of;
use crate::output::{escape, job_line, note, print_json, task_count};
use crate::prefixed;
use crate::session::{JobName, Session};

const POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(
    after_help = "Ctrl-C cancels these tasks, and not the job.\n\nExamples:\n  fairq exec 17 -- nvidia-smi\n  fairq exec 17 --task 3 --pty"
)]
pub struct Args {
    /// Its id, or its key [default: in a task, its own job]
    job: Option<JobName>,
    /// Workers by name or address, or members such as trainer-2 [default: each of the job's workers]
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    hosts: Vec<String>,
    /// Run beside the task with this index; an array needs it
    #[arg(long, value_name = "N", conflicts_with_all = ["hosts", "rsh"])]
    task: Option<u64>,
    /// Give it a terminal [default command: a shell]
    #[arg(long, conflicts_with_all = ["stdin", "rsh"])]
    pty: bool,
    /// Pass on stdin, and give its output as it is
    #[arg(long)]
    stdin: bool,
    /// Stand in for ssh, as mpirun needs: the words are a line for `sh -c`, and output has no prefix
    #[arg(long, value_names = ["HOST", "WORD"], num_args = 2.., allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["hosts", "command"])]
    rsh: Vec<String>,
    /// The program and its arguments; a single argument with spaces is a line for `sh -c`
    #[arg(last = true, required_unless_present_any = ["rsh", "pty"])]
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
    let has_console = args.pty || args.stdin;
    ensure!(!has_console || !session.wants_json(), "--json can't be used with --pty or --stdin, whose task has stdout");
    let (hosts, command) = match &args.rsh[..] {
        [host, words @ ..] => (vec![host.clone()], json!(words.join(" "))),
        [] if args.command.is_empty() => (args.hosts, json!(shell_command(&["-i"]))),
        [] => (args.hosts, command_of(&args.command)),
    };
    let (hosts, task) = match (hosts.is_empty(), args.task) {
        (false, _) => (Some(hosts), None),
        (true, None) if !has_console => (Some(workers_of(session, job).await?), None),
        (true, task) => (None, Some(running_task(session, job, task).await?)),
    };

    // From here tasks may exist, so a signal must wait for their indices. mpirun sends TERM.
    let (mut interrupts, mut terms) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || tokio::select! { _ = interrupts.recv() => {}, _ = terms.recv() => {} };
    let request = op::Exec {
        job: job.into(),
        hosts,
        task,
        command: Command::parse("command", &command)?,
        pty: args.pty.then_some(true),
        stdin: args.stdin.then_some(true),
    };
    // Events can be lost in an outage, so the outcomes are asked for instead.
    let started = session.call(&request).await?.tasks;
    let mut end = Box::pin(async {
        match &started[..] {
            [only] if has_console => join(session, job, only.task).await,
            started => show_until_ended(session, job, started, args.rsh.is_empty() && task.is_none()).await,
        }
    });
    let left = tokio::select! {
        biased;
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
            // No more of stdin may go, least of all its end.
            None if args.stdin => {
                drop(end);
                cancel.await?;
                try_join_all(started.iter().map(|started| end_of(session, job, started.task))).await.map(drop)
            }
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

/// Joins an exec task's terminal or stdin, and gives the code to exit with.
pub async fn join(session: &Session<'_>, job: JobId, task: u64) -> Result<u8> {
    let parting = match console::join(session, job, task).await?.0 {
        Parting::Left(code) => return Ok(code),
        Parting::Ended(Some(code)) => return Ok(code as u8),
        parting => parting,
    };
    let ended = end_of(session, job, task).await?;
    ended.reason.iter().for_each(note);
    let is_whole = matches!(parting, Parting::Ended(_));
    ensure!(is_whole || ended.state != State::Succeeded, "the task has ended, and not all of its output has come here");
    Ok(first_failure([&ended]).unwrap_or(0))
}

/// `chosen` if it is given, and else the only task or the first of a gang. It waits for a task that is just starting.
pub async fn running_task(session: &Session<'_>, id: JobId, chosen: Option<u64>) -> Result<u64> {
    loop {
        let job = session.status(id).await?;
        match job.state {
            State::Starting => tokio::time::sleep(POLL_PERIOD / 5).await,
            State::Running => {
                let first = job.tasks.first().filter(|_| task_count(&job) == Some(1) || job.nodes.is_some());
                let index = chosen.or(first.map(|task| task.index));
                return index.with_context(|| {
                    format!("job {id} is an array, so choose a task; `fairq tasks {id} --state running` lists them")
                });
            }
            _ => bail!("{}, so it has no task to reach", job_line(&job)),
        }
    }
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

pub async fn end_of(session: &Session<'_>, job: JobId, index: u64) -> Result<Task> {
    let request = op::Tasks { cursor: Some(index.to_string()), limit: Some(1), ..op::Tasks::of(job) };
    loop {
        match session.call_patiently(&request).await?.tasks.pop() {
            Some(task) if task.index == index && !task.state.is_final() => tokio::time::sleep(POLL_PERIOD).await,
            Some(task) if task.index == index => return Ok(task),
            _ => bail!("job {job} has no record of task {index}"),
        }
    }
}
