//! `cancel` and `retry`, which differ only in their op.

use std::process::ExitCode;

use anyhow::Result;
use fairq_common::{Error, Job, State};
use serde_json::json;

use crate::output::{job_line, note, print_json, print_line};
use crate::session::{JobAnswer, JobName, Session};

#[derive(clap::Args)]
pub struct Args {
    /// Ids, or keys
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobName>,
    /// Only these tasks, such as 3 or 10-19
    #[arg(long, value_name = "INDICES")]
    tasks: Option<String>,
}

/// One job's refusal doesn't keep the others from their turn.
pub async fn run(op: &str, args: Args, session: &Session<'_>) -> Result<ExitCode> {
    let line = |job: &Job| match op {
        "cancel" if args.tasks.is_none() && !job.state.is_final() => format!("job {} is stopping", job.id),
        "cancel" if job.state == State::Succeeded => format!("job {} had already succeeded", job.id),
        _ => job_line(job),
    };
    let mut code = ExitCode::SUCCESS;
    for job in &args.jobs {
        let ask =
            async { session.ask(&json!({"op": op, "job": session.id_of(job).await?, "tasks": args.tasks})).await };
        match ask.await {
            Err(Error::Refused(refusal)) => {
                if session.wants_json() {
                    print_json(&json!({"ok": false, "error": refusal}))?;
                }
                note(refusal);
                code = ExitCode::FAILURE;
            }
            answer => session.show(&answer?, |JobAnswer { job }| print_line(line(&job)))?,
        }
    }
    Ok(code)
}
