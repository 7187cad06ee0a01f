use std::path::PathBuf;

use anyhow::{Result, bail};
use fairq_common::Json;

use crate::job::{Flags, Submission};
use crate::output::print_line;
use crate::session::Session;

#[derive(clap::Args)]
#[command(after_help = "Flags override what a file says. Several jobs are accepted all or none.\n\n\
    Examples:\n  fairq submit train.yaml\n  fairq submit --gpus 1 train.sh\n  \
    fairq submit --each urls.txt -c 'curl -O \"$FAIRQ_INPUT\"'")]
pub struct Args {
    /// A JSON, TOML or YAML job or list of jobs, or a script; - is stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The program and its arguments
    #[arg(last = true)]
    command: Vec<String>,
    #[command(flatten)]
    flags: Flags,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    if let Some(word) = args.files.iter().find(|path| path.extension().is_none() && *path != "-" && !path.exists()) {
        bail!("{}: there is no such file; a command goes after --", word.display());
    }
    let submission = Submission::build(&args.files, &args.flags, &args.command)?;
    let accepted = submission.send(session, session.user().await?).await?;
    session.show(&accepted.answer, |_: Json| accepted.ids.iter().try_for_each(print_line))
}
