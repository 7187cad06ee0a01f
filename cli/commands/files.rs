//! `get` and `files`.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use fairq_common::api::{answer, op};
use fairq_common::{Job, units};
use serde_json::json;

use crate::output::{job_line, note, print_json, print_line, task_count};
use crate::session::{JobName, Session};
use crate::table::Table;
use crate::transfer::{Download, trees_of};

#[derive(clap::Args)]
#[command(after_help = "A file here that differs from the job's stays, and the job's goes beside it.\n\n\
    Example: fairq get 17 results/")]
pub struct Get {
    /// Its id, or its key
    job: JobName,
    /// Where the files go; those of an array's tasks go to DIR/INDEX/
    #[arg(default_value = ".")]
    dir: PathBuf,
    #[command(flatten)]
    which: Which,
    /// Replace the files here that differ from the job's
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairq files\n  fairq files 17")]
pub struct Files {
    /// List this job's files; without it, show how much of your quota is used
    job: Option<JobName>,
    #[command(flatten)]
    which: Which,
    /// Delete the job's snapshot, collected files and checkpoints
    #[arg(long, requires = "job", conflicts_with_all = ["task", "checkpoint"])]
    remove: bool,
    /// Whose quota to show [default: yours]
    #[arg(long, value_name = "NAME", conflicts_with = "job")]
    user: Option<String>,
}

#[derive(clap::Args)]
struct Which {
    /// Only the files of the task with this index
    #[arg(long, value_name = "N", requires = "job")]
    task: Option<u64>,
    /// The last checkpoint, and not the collected files
    #[arg(long, requires = "job")]
    checkpoint: bool,
}

pub async fn get(Get { job, dir, which, force }: Get, session: &Session<'_>) -> Result<()> {
    let (job, trees) = which.find(&job, session).await?;
    let is_by_index = which.task.is_none() && has_many_tasks(&job, session).await?;
    let download = Download { folder: dir, is_by_index, keeps_changes_since: (!force).then_some(UNIX_EPOCH) };
    let brought = download.run(session, &job, trees).await?;
    if !job.state.is_final() {
        note(format_args!("job {} has not ended, so there may be more to come", job.id));
    } else if brought.files == 0 {
        note(format_args!("job {} collected no file; `fairq status {0}` says which patterns matched nothing", job.id));
    }
    session.print(fairq_common::Json::of(&Answer { ok: true, brought }).text(), || Ok(()))
}

#[derive(serde::Serialize)]
struct Answer<T> {
    ok: bool,
    #[serde(flatten)]
    brought: T,
}

/// For `run`: brings back what a job that has ended collected, if anything.
pub async fn bring_back(session: &Session<'_>, job: &Job, folder: PathBuf, began_at: SystemTime) -> Result<()> {
    if job.collects {
        let download =
            Download { folder, is_by_index: has_many_tasks(job, session).await?, keeps_changes_since: Some(began_at) };
        download.run(session, job, trees_of(session, job, None, false).await?).await?;
    }
    Ok(())
}

pub async fn files(Files { job, which, remove, user }: Files, session: &Session<'_>) -> Result<()> {
    let Some(job) = job else {
        let user = if user.is_some() { user } else { session.user().await? };
        let print = |answer::Store { user, used, quota, max_upload, .. }| {
            let [used, quota, most] = [used, quota, max_upload].map(units::size);
            print_line(format_args!(
                "{user} has {used} in the file store, of a quota of {quota}; an upload may have {most}"
            ))
        };
        return session.call_and_show(&op::Store { user }, print).await;
    };
    if remove {
        let answer = session.ask(&job, |job| op::RemoveFiles { job }).await?;
        return session.show(&answer, |_| {
            print_line("removed its files; what no other job needs is free after files_delay, which is usually an hour")
        });
    }
    let (job, trees) = which.find(&job, session).await?;
    let (mut table, mut tasks) = (Table::new(&["TASK", "SIZE", "PATH"]), Vec::new());
    for tree in trees {
        let entries = session.files()?.manifest(Some(&job.user), tree.digest).await?.entries;
        for entry in entries.iter().filter(|entry| entry.size.is_some() || entry.link.is_some()) {
            table.row([
                tree.task.to_string(),
                entry.size.map_or("link".into(), units::size),
                entry.path.0.display().to_string(),
            ]);
        }
        tasks.push(json!({"task": tree.task, "attempt": tree.attempt, "digest": tree.digest, "entries": entries}));
    }
    if session.wants_json() { print_json(&json!({"ok": true, "files": tasks})) } else { table.print() }
}

impl Which {
    /// There is at least one tree.
    async fn find(&self, job: &JobName, session: &Session<'_>) -> Result<(Job, Vec<answer::Tree>)> {
        let job = session.ask(job, |job| op::Status { job }).await?.read()?.job;
        let (id, trees) = (job.id, trees_of(session, &job, self.task, self.checkpoint).await?);
        let whose = self.task.map_or(format!("job {id}"), |index| format!("task {index} of job {id}"));
        match trees.is_empty() {
            true if self.checkpoint => bail!("{whose} has no checkpoint in the store"),
            true if !job.collects => {
                bail!("job {id} has no --collect, so its files stayed on its worker; `fairq status {id}` says where")
            }
            true if !job.state.is_final() => {
                bail!("{whose} has stored no files yet, since it does that when an attempt ends; {}", job_line(&job))
            }
            true => bail!("{whose} has no files in the store: none were stored, or they were removed"),
            false => Ok((job, trees)),
        }
    }
}

/// An array of one task counts too, so that its files are where those of a longer one would be.
async fn has_many_tasks(job: &Job, session: &Session<'_>) -> Result<bool> {
    if task_count(job) != Some(1) || job.nodes.is_some() {
        return Ok(true);
    }
    let spec: crate::job::Draft = session.call_patiently(&op::Spec { job: job.id.into() }).await?.spec.parse()?;
    Ok(spec.has("array") || spec.has("each"))
}
