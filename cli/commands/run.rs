use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fairq_common::api::op;
use fairq_common::logs::{Attempts, Reader, Stream};
use fairq_common::{Job, JobId, State, Task, limits};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use crate::follow::{self, print_chunk, print_to};
use crate::job::{Flags, Submission, note_unread_stdin};
use crate::output::{ClosedPipe, job_line, note, note_hints, print_line};
use crate::prefixed;
use crate::progress::Progress;
use crate::session::Session;

pub const INTERRUPTED: u8 = 130;
/// The words that are seldom meant for a command that was given without `--`.
const LIKELY_OURS: [&str; 8] =
    ["--", "--gpus", "--gpu-memory", "--cpus", "--memory", "--time-limit", "--upload", "--collect"];
const TASKS_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Ctrl-C cancels the job. The tasks of an array are shown one after another, in index order, \
    and those of --nodes at once, with the rank before each line.\n\n\
    Examples:\n  fairq run --gpu-memory 12GiB -- python train.py\n  \
    fairq run --upload --collect 'out/**' -- python train.py\n  fairq run pipeline.yaml")]
pub struct Args {
    /// The program and its arguments; a single argument with spaces is a line for `sh -c`. Or a file of jobs
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let submission = match &args.command[..] {
        [word] if is_job_file(word) && !args.flags.has("script") => {
            Submission::build(&[word.into()], &args.flags, &[])?
        }
        command => {
            note_stray_flag(command);
            Submission::build(&[], &args.flags, command)?
        }
    };
    submit_and_show(submission, session).await
}

/// Without `--`, the command begins at the first word that is no flag, which may have come from an unquoted pattern.
fn note_stray_flag(command: &[String]) {
    let follows_dashes = std::env::args_os().rev().nth(command.len()).is_some_and(|word| word == "--");
    let is_ours = |word: &&String| LIKELY_OURS.contains(&word.split('=').next().unwrap_or_default());
    if let Some(word) = command.iter().find(is_ours).filter(|_| !follows_dashes) {
        note(format_args!(
            "the command begins at {:?}, so {word} goes to it; put fairq's flags first, quote patterns, and write -- before the command",
            command[0]
        ));
    }
}

pub async fn submit_and_show(mut submission: Submission, session: &Session<'_>) -> Result<ExitCode> {
    let has_console =
        submission.jobs.iter().any(|job| ["pty", "stdin"].iter().any(|field| job.get(field) == Some(true)));
    anyhow::ensure!(!has_console || submission.jobs.len() == 1, "pty and stdin are for one job, and not for a list");
    anyhow::ensure!(
        !has_console || !session.wants_json(),
        "--json can't be used with --pty or --stdin, whose task has stdout"
    );
    let is_many = submission.jobs[0].has("array") || submission.jobs[0].has("each");
    let nodes = submission.nodes();
    let (user, began_at) = (session.user().await?, SystemTime::now());
    submission.upload(session, user.as_ref(), false).await?;
    let folders = submission.uploads.clone();

    // From here a job may exist, so Ctrl-C must wait for its id.
    let mut interrupts = signal(SignalKind::interrupt())?;
    let interrupted = Notify::new();
    let two_interrupts = async {
        interrupts.recv().await;
        interrupted.notify_one();
        interrupts.recv().await;
    };
    let submit_and_show = async {
        let connect = async { has_console && session.streams().await.is_ok() };
        let ids = tokio::join!(submission.send(session, user), connect).0?.ids;
        if !has_console {
            note_unread_stdin(true);
        }
        let (code, jobs) = match ids[..] {
            [id] if has_console => super::shell::stay_with(session, id, &interrupted).await?,
            [id] => show_until_ended(session, id, is_many, nodes, &interrupted).await.inspect_err(|error| {
                if error.is::<ClosedPipe>() {
                    note(format_args!("stdout was closed; job {id} goes on"));
                }
            })?,
            _ => super::pipeline::follow(session, &ids, &interrupted).await?,
        };
        let bring_back = async {
            // Where two jobs have the same path, that of the later one gets the name.
            let (mut jobs, mut code) = (Vec::from_iter(jobs.iter().zip(folders)), code);
            jobs.sort_by_key(|(job, _)| std::cmp::Reverse(job.finished_at));
            for (job, folder) in jobs {
                if let Err(error) =
                    super::files::bring_back(session, job, folder.unwrap_or_else(|| ".".into()), began_at).await
                {
                    note(format_args!("{error:#}"));
                    code = code.max(1);
                }
            }
            Ok(code)
        };
        tokio::select! {
            code = bring_back => code,
            () = interrupted.notified() => {
                note("not all files have come back; `fairq get JOB` brings them");
                anyhow::Ok(INTERRUPTED)
            }
        }
    };
    tokio::select! {
        code = submit_and_show => code.map(ExitCode::from),
        () = two_interrupts => {
            note("left before the job had stopped; check on it with `fairq jobs`");
            Ok(INTERRUPTED.into())
        }
    }
}

fn is_job_file(word: &str) -> bool {
    [".yaml", ".yml", ".toml", ".json"].iter().any(|end| word.to_lowercase().ends_with(end))
        && std::path::Path::new(word).is_file()
}

async fn show_until_ended(
    session: &Session<'_>,
    id: JobId,
    is_many: bool,
    nodes: Option<[u32; 2]>,
    interrupted: &Notify,
) -> Result<(u8, Vec<Job>)> {
    let progress = Progress::new();
    let output = async {
        match nodes {
            _ if session.wants_json() => Ok(()),
            Some(nodes) => prefixed::follow_gang(session, id, nodes, "").await,
            None if is_many => print_tasks(session, id, &progress).await,
            None => {
                tokio::try_join!(follow(session, id, Stream::Stdout), follow(session, id, Stream::Stderr)).map(drop)
            }
        }
    };
    let wait = async { if nodes.is_some() { Ok(session.wait(id).await?) } else { progress.wait(session, id).await } };
    let mut end = std::pin::pin!(async { tokio::try_join!(wait, output) });
    let ((answer, ()), was_interrupted) = tokio::select! {
        end = &mut end => (end?, false),
        () = interrupted.notified() => {
            progress.suspend(|| note(format_args!("cancelling job {id}; Ctrl-C again leaves without waiting")));
            let cancel = async { Ok(session.call_patiently(&op::Cancel { job: session.reference(id), tasks: None }).await?) };
            (tokio::try_join!(end, cancel)?.0, true)
        }
    };
    let job = answer.read()?.job;
    session.print(answer.text(), || job.tasks.iter().filter(|_| !is_many).try_for_each(print_result))?;
    if job.state != State::Succeeded {
        note(job_line(&job));
    }
    note_hints(&job, !session.wants_json());
    Ok((if was_interrupted { INTERRUPTED } else { exit_code(&job) }, vec![job]))
}

/// 0 only on success: a task that was stopped may well exit 0.
pub fn exit_code(job: &Job) -> u8 {
    match job.state {
        State::Succeeded => 0,
        _ => first_failure(job.tasks.iter().filter(|task| !task.exec)).unwrap_or(1),
    }
}

/// The code to exit with, unless all have succeeded. A task that failed by itself says more than
/// those that were stopped because of it.
pub fn first_failure<'a>(tasks: impl IntoIterator<Item = &'a Task>) -> Option<u8> {
    let code = |task: &Task| u8::try_from(task.exit_code?).ok().filter(|code| *code != 0);
    let failures = tasks.into_iter().filter(|task| task.state != State::Succeeded);
    failures.min_by_key(|task| (task.state, code(task).is_none())).map(|task| code(task).unwrap_or(1))
}

async fn follow(session: &Session<'_>, id: JobId, stream: Stream) -> Result<()> {
    follow::copy(session, id, None, stream, |chunk| print_chunk(stream, chunk)).await
}

/// Prints each task once it and all before it have ended.
async fn print_tasks(session: &Session<'_>, id: JobId, progress: &Progress) -> Result<()> {
    let mut request = op::Tasks { limit: Some(200), ..op::Tasks::of(id) };
    let (mut printed, mut is_final) = (None, false);
    loop {
        let page = session.call_patiently(&request).await?;
        let ended = page.tasks.iter().take_while(|task| task.state.is_final()).count();
        for task in &page.tasks[..ended] {
            if Some(task.index) > printed {
                print_task(session, id, task, progress).await?;
                printed = Some(task.index);
            }
        }
        if ended == page.tasks.len() && page.next.is_some() {
            request.cursor = page.next;
        } else if is_final {
            return Ok(());
        } else {
            is_final = session.status(id).await?.state.is_final();
            tokio::time::sleep(if is_final { Duration::ZERO } else { TASKS_PERIOD }).await;
        }
    }
}

async fn print_task(session: &Session<'_>, id: JobId, task: &Task, progress: &Progress) -> Result<()> {
    // A tail that is short and was valid text is the whole output, which saves asking the worker.
    let is_whole = |tail: &str| tail.len() < limits::TAIL_BYTES / 2 && !tail.contains(char::REPLACEMENT_CHARACTER);
    for (stream, tail) in [(Stream::Stdout, &task.stdout_tail), (Stream::Stderr, &task.stderr_tail)] {
        match tail {
            None => {}
            Some(tail) if is_whole(tail) => progress.suspend(|| print_to(stream, tail.as_bytes()))?,
            Some(_) => {
                let mut reader = Reader::new(session.client().await?, id, Some(task.index), stream);
                while let Some(chunk) = reader.follow(Attempts::Onwards).await? {
                    progress.suspend(|| print_chunk(stream, &chunk))?;
                }
            }
        }
    }
    if let (State::Failed, Some(reason)) = (task.state, &task.reason) {
        progress.suspend(|| note(format_args!("task {} failed: {reason}", task.index)));
    }
    task.result.as_ref().map_or(Ok(()), |_| progress.suspend(|| print_result(task)))
}

fn print_result(task: &Task) -> Result<()> {
    task.result.as_ref().map_or(Ok(()), |result| print_line(result.text()))
}
