use std::process::ExitCode;

use anyhow::Result;
use fairq_common::State;
use fairq_common::api::argument::{Argument, TaskIndices};
use fairq_common::api::{answer, op};

use crate::bulk;
use crate::output::{job_line, print_line};
use crate::selection::{Chosen, Selection, UNFINISHED};
use crate::session::Session;

#[derive(clap::Args)]
#[command(after_help = "A range or a filter takes only your own jobs, unless --user names another's.\n\n\
    Examples:\n  fairq cancel 17\n  fairq cancel --mine --state pending\n  fairq cancel --name 'sweep-*'")]
pub struct Args {
    /// Only these tasks, such as 3 or 10-19
    #[arg(long, value_name = "INDICES")]
    tasks: Option<String>,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let tasks = <Option<TaskIndices>>::parse("tasks", &args.tasks)?;
    let mut chosen = args.selection.choose(session, UNFINISHED).await?;
    if let Chosen::Listed(jobs) = &mut chosen {
        jobs.retain(|job| !job.state.is_final());
        // The waiting ones go first, or they would start in the room of the others.
        jobs.sort_by_key(|job| (job.state, std::cmp::Reverse(job.id)));
    }
    let print = |answer::Status { job }| {
        print_line(match (job.state, &tasks) {
            (State::Succeeded, _) => format!("job {} had already succeeded", job.id),
            (state, None) if !state.is_final() => format!("job {} is stopping", job.id),
            (state, Some(tasks)) if !state.is_final() => format!("cancelled tasks {tasks}; {}", job_line(&job)),
            _ => job_line(&job),
        })
    };
    bulk::change(chosen, session, "cancelled", |job| op::Cancel { job, tasks: tasks.clone() }, print).await
}
