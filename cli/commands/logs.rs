use anyhow::Result;
use fairq_common::State;
use fairq_common::api::op;
use fairq_common::logs::{Attempts, Reader, Stream};

use crate::failures;
use crate::follow::{last_lines, note_next_attempt, print_chunk, print_to};
use crate::output::{job_line, note, print_line};
use crate::session::{JobName, Session};

const FAILED_LINES: usize = 10;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq logs 17 --failed --tail 5")]
pub struct Args {
    /// Its id, or its key
    job: JobName,
    /// Go on until the task has ended, into further attempts too; Ctrl-C only detaches
    #[arg(long, short)]
    follow: bool,
    /// [default: the job's first]
    #[arg(long, short, value_name = "INDEX")]
    task: Option<u64>,
    /// [default: the latest]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// Print only this one, on stdout [default: stdout on stdout, and stderr on stderr]
    #[arg(long)]
    stream: Option<StreamName>,
    /// Only the last N lines [default with --failed: 10]
    #[arg(long, value_name = "N")]
    tail: Option<usize>,
    /// The end of each failed task's output, with equal failures shown once
    #[arg(long, conflicts_with_all = ["follow", "task", "attempt", "offset"])]
    failed: bool,
    /// Start at this byte
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StreamName {
    Stdout,
    Stderr,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    // Following outlasts an outage, but a cluster that is away from the start is an error.
    let status = session.ask(&args.job, |job| op::Status { job }).await?.read()?.job;
    let (job, client) = (status.id, session.client().await?);
    let only = args.stream.map(|name| match name {
        StreamName::Stdout => Stream::Stdout,
        StreamName::Stderr => Stream::Stderr,
    });
    if args.failed {
        return failures::print(&status, only, args.tail.unwrap_or(FAILED_LINES), session).await;
    }
    anyhow::ensure!(args.tail.is_none() || !session.wants_json(), "--tail prints text; with --json, give --offset");
    let open = |stream| {
        let mut reader = Reader::new(client, job, args.task, stream);
        (reader.attempt, reader.offset) = (args.attempt, args.offset);
        reader
    };
    if session.wants_json() && !args.follow {
        let first = open(only.unwrap_or_default()).next_written().await?;
        return first.map_or(Ok(()), |chunk| print_line(chunk.answer.text()));
    }
    if status.started_at.is_none() && status.state != State::Succeeded {
        note(format_args!("no output{}; {}", if status.state.is_final() { "" } else { " yet" }, job_line(&status)));
    }
    let attempts = if args.attempt.is_some() { Attempts::One } else { Attempts::Onwards };
    let copy = async |from: Stream, to: Stream| {
        let mut reader = open(from);
        if let Some(lines) = args.tail {
            print_to(to, &last_lines(&mut reader, lines).await?)?;
        }
        while let Some(chunk) = if args.follow { reader.follow(attempts).await? } else { reader.next_written().await? }
        {
            session.print(chunk.answer.text(), || print_chunk(to, &chunk))?;
            note_next_attempt(job, from, &chunk);
        }
        anyhow::Ok(())
    };
    match only.or(session.wants_json().then_some(Stream::Stdout)) {
        Some(stream) => copy(stream, Stream::Stdout).await,
        None if args.follow => {
            tokio::try_join!(copy(Stream::Stdout, Stream::Stdout), copy(Stream::Stderr, Stream::Stderr)).map(drop)
        }
        None => {
            copy(Stream::Stdout, Stream::Stdout).await?;
            copy(Stream::Stderr, Stream::Stderr).await
        }
    }
}
