use std::process::ExitCode;

use anyhow::{Result, ensure};
use fairq_common::State;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::output::{job_line, note, note_hints, print_line};
use crate::progress::Progress;
use crate::selection::{Chosen, Selection, UNFINISHED};
use crate::session::Session;

const LOOKUPS_AT_ONCE: usize = 64;

#[derive(clap::Args)]
#[command(
    after_help = "Ctrl-C only detaches. --mine, --user and --queue alone take only the jobs that have not ended.\n\n\
    Example: fairq wait --name 'sweep-*'"
)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(Args { selection }: Args, session: &Session<'_>) -> Result<ExitCode> {
    let usual = if selection.jobs.is_empty() && selection.name.is_none() { UNFINISHED } else { &[] };
    // A mistyped id, or a cluster that is away from the start, is an error now and not in a week.
    let ids: Vec<_> = match selection.choose(session, usual).await? {
        Chosen::Named(jobs) => {
            stream::iter(&jobs).map(|job| session.id_of(job)).buffered(LOOKUPS_AT_ONCE).try_collect().await?
        }
        Chosen::Listed(jobs) => jobs.iter().map(|job| job.id).collect(),
    };
    if ids.is_empty() {
        ensure!(!usual.is_empty(), "no job matches");
        note("no job matches, so there is nothing to wait for");
    }
    // All are waited for at once, since one that ends early may be deleted before the others end.
    let mut answers = stream::iter(&ids).map(|id| session.wait(*id)).buffered(ids.len().max(1));
    let mut code = ExitCode::SUCCESS;
    for id in &ids {
        let Some(answer) = Progress::new().during(session, *id, answers.next()).await.transpose()? else { break };
        let job = answer.read()?.job;
        session.print(answer.text(), || print_line(job_line(&job)))?;
        note_hints(&job, false);
        if job.state != State::Succeeded {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
