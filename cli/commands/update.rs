use anyhow::Result;
use fairq_common::api::argument::{Argument, Priority, TimeLimit};
use fairq_common::api::{answer, op};

use crate::output::{escape, print_line, seconds};
use crate::session::{JobName, Session};

#[derive(clap::Args)]
pub struct Args {
    /// Its id, or its key
    job: JobName,
    #[command(flatten)]
    changes: Changes,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Changes {
    /// Higher starts first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<String>,
    /// Move it to this queue
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// For each attempt, such as 12h; or none
    #[arg(long, value_name = "DURATION")]
    time_limit: Option<String>,
    /// Start no further task
    #[arg(long)]
    hold: bool,
    /// Undo --hold
    #[arg(long, conflicts_with = "hold")]
    release: bool,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let Changes { priority, queue, time_limit, hold, release } = args.changes;
    let request = op::Update {
        job: session.id_of(&args.job).await?.into(),
        priority: <Option<Priority>>::parse("priority", &priority)?,
        queue,
        time_limit: <Option<TimeLimit>>::parse("time_limit", &time_limit)?,
        hold: (hold || release).then_some(hold),
    };
    session.call_and_show(&request, print).await
}

fn print(answer::Status { job }: answer::Status) -> Result<()> {
    let limit = job.time_limit.map_or("none".into(), seconds);
    let held = if job.hold { ", held" } else { "" };
    let queue = escape(&job.queue);
    print_line(format_args!("job {}: queue {queue}, priority {}, time limit {limit}{held}", job.id, job.priority))
}
