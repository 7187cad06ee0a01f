use std::time::Duration;

use anyhow::Result;
use fairq_common::State;

use crate::follow::{Attempts, Chunk, Reader, Stream};
use crate::output::{job_line, note, print_line};
use crate::session::{JobName, Session};

#[derive(clap::Args)]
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
    stream: Option<Stream>,
    /// Start at this byte
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let job = session.id_of(&args.job).await?;
    let client = session.client().await?;
    let reader = |stream| Reader { attempt: args.attempt, offset: args.offset, ..Reader::new(job, args.task, stream) };
    if session.wants_json() && !args.follow {
        let chunk = reader(args.stream.unwrap_or(Stream::Stdout)).read(client, Duration::ZERO).await?;
        return print_line(chunk.answer.text());
    }
    // Following outlasts an outage, but a cluster that is away from the start is an error.
    let status = client.status(job).await?;
    if status.started_at.is_none() && status.state != State::Succeeded {
        note(format_args!("no output{}; {}", if status.state.is_final() { "" } else { " yet" }, job_line(&status)));
    }
    let copy = async |from: Stream, to: Stream| {
        let print =
            |chunk: &Chunk| if session.wants_json() { print_line(chunk.answer.text()) } else { chunk.print(to) };
        match args.follow {
            true => {
                reader(from).follow(session, args.attempt.map_or(Attempts::FromLatest, Attempts::Only), print).await
            }
            false => reader(from).read_all(client, print).await,
        }
    };
    match args.stream.or(session.wants_json().then_some(Stream::Stdout)) {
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
