use std::path::PathBuf;

use anyhow::{Result, bail};
use fairq_common::api::answer;
use fairq_common::reason::Code;

use super::why;
use crate::job::{Flags, Submission, note_unread_stdin};
use crate::output::print_line;
use crate::session::Session;

#[derive(clap::Args)]
#[command(after_help = "Flags override what a file says. Several jobs are accepted all or none.\n\n\
    Examples:\n  fairq submit train.yaml\n  fairq submit --gpus 1 train.sh -- --epochs 10\n  \
    fairq submit --grid lr=0.1,0.01 --grid seed=1,2,3 -- python train.py --lr {lr} --seed {seed}\n  \
    fairq submit --each urls.txt -c 'curl -O \"$FAIRQ_INPUT\"'")]
pub struct Args {
    /// A JSON, TOML or YAML job or list of jobs, or a script; - is stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The program and its arguments, or a script's arguments
    #[arg(last = true)]
    command: Vec<String>,
    /// Check the jobs, and say whether they would start now, without submitting them
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    if let Some(word) = args.files.iter().find(|path| path.extension().is_none() && *path != "-" && !path.exists()) {
        bail!("{}: there is no such file; a command and its arguments go after --", word.display());
    }
    let submission = Submission::build(&args.files, &args.flags, &args.command)?;
    note_unread_stdin(false);
    send(submission, args.dry_run, session).await
}

/// Prints the ids, or what would become of the jobs.
pub async fn send(mut submission: Submission, is_dry_run: bool, session: &Session<'_>) -> Result<()> {
    let user = session.user().await?;
    submission.upload(session, user.as_ref(), is_dry_run).await?;
    if is_dry_run {
        return dry_run(submission, session, user).await;
    }
    let accepted = submission.send(session, user).await?;
    session.print(accepted.answer.text(), || accepted.ids.iter().try_for_each(print_line))
}

async fn dry_run(submission: Submission, session: &Session<'_>, user: Option<String>) -> Result<()> {
    let answer = submission.dry_run(session, user).await?;
    session.show(&answer, |answer::DryRun { jobs }| {
        for (number, job) in (1..).zip(&jobs) {
            let name = if jobs.len() > 1 { format!("job {number} of the list") } else { "the job".into() };
            let outcome = match &job.reasons[..] {
                [] => "start now",
                [reason] if reason.is(Code::Preempts) => "start once others have stopped for it",
                _ => "not start now",
            };
            why::print(&format!("{name} would {outcome}"), job)?;
        }
        Ok(())
    })
}
