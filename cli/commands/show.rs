//! `show` and `rerun`, which start from a job as it was submitted.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail};
use fairq_common::api::{Raw, answer, op};
use fairq_common::request::JobRef;
use fairq_common::{Json, fields, spec, text};

use super::submit;
use crate::job::{Draft, Flags, Submission};
use crate::output::{note, print_line};
use crate::session::{JobName, Session};

#[derive(clap::Args)]
#[command(
    after_help = "Only the job's owner is shown the values of its variables.\n\nExample: fairq show 17 > job.json"
)]
pub struct Show {
    /// Its id, or its key
    job: JobName,
    /// Ask as the user that the job names, where the cluster doesn't require identity
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

#[derive(clap::Args)]
#[command(
    after_help = "The new job has the first one's script, directory and variables, but not its key, and doesn't wait for \
    what that has already waited for.\n\nExample: fairq rerun 17 --gpus 2 -e SEED=2"
)]
pub struct Rerun {
    /// Its id, or its key
    job: JobName,
    /// Another command, or other arguments for its script
    #[arg(last = true)]
    command: Vec<String>,
    /// Check the job, and say whether it would start now, without submitting it
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: Flags,
}

pub async fn show(Show { job, user }: Show, session: &Session<'_>) -> Result<()> {
    session.show(&read(&job, user, session).await?, |answer::Spec { spec }| {
        if !hidden_variables(&spec.parse()?).is_empty() {
            note("the values of its variables are shown to its owner alone; fill them in before you submit this");
        }
        print_line(fields::indented(spec.raw()))
    })
}

pub async fn rerun(Rerun { job, command, dry_run, flags }: Rerun, session: &Session<'_>) -> Result<()> {
    let status = session.ask(&job, |job| op::Status { job }).await?.read()?.job;
    let mut first: Draft =
        read(&JobName(status.id.to_string()), flags.text("user"), session).await?.read()?.spec.parse()?;
    spec::NOT_FOR_A_RERUN.iter().for_each(|field| first.remove(field));
    // The condition on an input also says which of its tasks' files appear.
    if status.started_at.is_some() && !first.has("inputs") {
        first.remove("after");
    }
    let hidden = hidden_variables(&first);
    if !hidden.is_empty() && !flags.has_export() {
        bail!(
            "job {} is {}'s, so its variables ({}) are hidden; add --export all or --export none to use your own",
            status.id,
            status.user,
            text::shorten(&hidden.join(", "), 200)
        );
    }
    if let Some(path) = changed_script(&first).filter(|_| !flags.has("script")) {
        note(format_args!("{path} has changed since; the job runs the old text, unless you add --script {path}"));
    }
    submit::send(Submission::like(first, &flags, &command)?, dry_run, session).await
}

async fn read(job: &JobName, user: Option<String>, session: &Session<'_>) -> Result<Raw<answer::Spec>> {
    let request = |job| match (job, user.clone()) {
        (JobRef::Id(id) | JobRef::AskedBy { id, .. }, Some(user)) => op::Spec { job: JobRef::AskedBy { id, user } },
        (job, _) => op::Spec { job },
    };
    Ok(session.ask(job, request).await?)
}

fn hidden_variables(job: &Draft) -> Vec<String> {
    let variables = job.get::<BTreeMap<String, Option<Json>>>("env").unwrap_or_default();
    variables.into_iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name).collect()
}

/// For `retry`, which says the rest if the job can't be read.
pub async fn note_changed_script(job: &JobName, session: &Session<'_>) {
    let spec = async { read(job, None, session).await.ok()?.read().ok()?.spec.parse().ok() };
    if let Some(path) = spec.await.as_ref().and_then(changed_script) {
        note(format_args!(
            "{path} has changed since, and a retry runs the old text; use `fairq rerun {} --script {path}`",
            job.0
        ));
    }
}

/// The path of a job's script, if the file there has another text now.
fn changed_script(job: &Draft) -> Option<String> {
    let (path, script) = job.get::<String>("script_path").zip(job.get::<String>("script"))?;
    let bytes = Some(Path::new(&path)).filter(|path| path.is_file()).and_then(|path| std::fs::read(path).ok())?;
    (text::unix_lines(&text::decode(&bytes).ok()?).trim() != text::unix_lines(&script).trim()).then_some(path)
}
