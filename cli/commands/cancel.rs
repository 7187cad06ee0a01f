//! `cancel` and `retry`, which take the same arguments.

use std::process::ExitCode;

use anyhow::Result;
use fairq_common::api::argument::{Argument, TaskIndices};
use fairq_common::api::{Operation, answer, op};
use fairq_common::request::JobRef;
use fairq_common::{Error, Job, State};
use serde_json::json;

use crate::output::{job_line, note, print_json, print_line};
use crate::session::{JobName, Session};

#[derive(clap::Args)]
pub struct Args {
    /// Ids, or keys
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobName>,
    /// Only these tasks, such as 3 or 10-19
    #[arg(long, value_name = "INDICES")]
    tasks: Option<String>,
}

pub async fn cancel(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let tasks = <Option<TaskIndices>>::parse("tasks", &args.tasks)?;
    let line = |job: &Job| match job.state {
        state if tasks.is_none() && !state.is_final() => format!("job {} is stopping", job.id),
        State::Succeeded => format!("job {} had already succeeded", job.id),
        _ => job_line(job),
    };
    change_each(&args.jobs, session, |job| op::Cancel { job, tasks: tasks.clone() }, line).await
}

pub async fn retry(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let tasks = <Option<TaskIndices>>::parse("tasks", &args.tasks)?;
    change_each(&args.jobs, session, |job| op::Retry { job, tasks: tasks.clone() }, job_line).await
}

/// One job's refusal doesn't keep the others from their turn.
async fn change_each<O: Operation<Answer = answer::Status>>(
    jobs: &[JobName],
    session: &Session<'_>,
    request: impl Fn(JobRef) -> O,
    line: impl Fn(&Job) -> String,
) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for job in jobs {
        let call = async { session.client().await?.call_raw(&request(session.id_of(job).await?.into())).await };
        match call.await {
            Err(Error::Refused(refusal)) => {
                if session.wants_json() {
                    print_json(&json!({"ok": false, "error": refusal}))?;
                }
                note(refusal);
                code = ExitCode::FAILURE;
            }
            answer => session.show(&answer?, |status| print_line(line(&status.job)))?,
        }
    }
    Ok(code)
}
