use std::process::ExitCode;

use anyhow::Result;
use fairq_common::State;

use crate::output::{job_line, print_line};
use crate::progress::Progress;
use crate::session::{JobName, Session};

#[derive(clap::Args)]
#[command(after_help = "Ctrl-C only detaches.")]
pub struct Args {
    /// Ids, or keys
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobName>,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<ExitCode> {
    // A mistyped id, or a cluster that is away from the start, is an error now and not in a week.
    let mut ids = Vec::new();
    for job in &args.jobs {
        ids.push(session.client().await?.status(session.id_of(job).await?).await?.id);
    }
    let mut code = ExitCode::SUCCESS;
    for id in ids {
        let answer = Progress::new().wait(session, id).await?;
        let job = answer.read()?.job;
        session.print(answer.text(), || print_line(job_line(&job)))?;
        if job.state != State::Succeeded {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
