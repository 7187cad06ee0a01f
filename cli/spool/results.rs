//! Writes `NAME.out/`. `exitstatus` comes last, so a folder that has it is complete.
//!
//! Users can write to these folders too, so no link is followed on the way to a result.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use fairq_common::logs::{Reader, Stream};
use fairq_common::{Client, Job, JobId, State};
use rustix::fs::{AtFlags, Mode, OFlags, fchmod, fstat, fsync, mkdirat, open, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::scan::results_of;
use crate::commands::run::exit_code;
use crate::output::job_line;
use crate::table::optional;

const DRAFT: &str = ".draft";

pub async fn write(client: &Client, root: &Path, path: &str, job: &Job) -> Result<()> {
    let folder = Folder::make(root, path)?;
    let task = job.tasks.first().cloned().unwrap_or_default();
    let mut notes = Vec::new();
    for (stream, name) in [(Stream::Stdout, "stdout.txt"), (Stream::Stderr, "stderr.txt")] {
        let mut file = folder.draft()?;
        let mut reader = Reader::new(client, job.id, None, stream);
        while let Some(chunk) = reader.next_written().await? {
            notes.extend(chunk.gap);
            file.write_all(&chunk.bytes)?;
        }
        if stream == Stream::Stdout {
            task.result.iter().try_for_each(|result| writeln!(file, "{}", result.text()))?;
        } else {
            // A plain failure is told by `exitstatus` and the program's own words.
            let is_plain = job.state == State::Failed && task.reason.as_ref().is_none_or(|why| why.code == "exit_code");
            notes.extend((job.state != State::Succeeded && !is_plain).then(|| job_line(job)));
            notes.dedup();
            notes.iter().try_for_each(|note| writeln!(file, "fairq: {note}"))?;
        }
        folder.publish(&file, name)?;
    }
    let ms = task.started_at.zip(task.finished_at).map(|(start, end)| end.0.saturating_sub(start.0));
    folder.line("host", &optional(task.worker))?;
    folder.line("start", &optional(task.started_at))?;
    folder.line("duration", &optional(ms.map(|ms| format!("{:.3}", ms as f64 / 1000.0))))?;
    folder.line("exitstatus", &exit_code(job).to_string())
}

/// Writes the result of a job whose retention ended while no spool was running. It may well have run, so it isn't
/// run again unasked.
pub fn write_forgotten(root: &Path, path: &str, id: JobId) -> Result<()> {
    let folder = Folder::make(root, path)?;
    if rustix::fs::statat(&folder.0, "exitstatus", AtFlags::SYMLINK_NOFOLLOW).is_ok() {
        return Ok(());
    }
    let message = format!("fairq: the cluster no longer knows job {id}; delete this folder to run the file again");
    folder.line("stderr.txt", &message)?;
    folder.line("exitstatus", "unknown")
}

struct Folder(OwnedFd);

impl Folder {
    fn make(root: &Path, path: &str) -> Result<Self> {
        let out = results_of(path);
        let make = || -> io::Result<Self> {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let below = |parent: &OwnedFd, name| openat(parent, name, flags | OFlags::NOFOLLOW, Mode::empty());
            let (folders, name) = out.rsplit_once('/').unwrap_or((".", &out));
            let parent = folders.split('/').try_fold(open(root, flags, Mode::empty())?, |at, name| below(&at, name))?;
            let is_new = match mkdirat(&parent, name, Mode::RWXU) {
                Err(Errno::EXIST) => false,
                other => other.map(|()| true)?,
            };
            let folder = below(&parent, name)?;
            if is_new {
                // Whoever may put files here should be able to delete their results.
                let like = fstat(&parent)?;
                std::os::unix::fs::fchown(&folder, None, Some(like.st_gid)).ok();
                std::os::unix::fs::fchown(&folder, Some(like.st_uid), None).ok();
                fchmod(&folder, Mode::from_raw_mode(like.st_mode) - Mode::SVTX).ok();
                fsync(&parent)?;
            }
            Ok(Self(folder))
        };
        make().with_context(|| format!("can't make the folder {out:?}"))
    }

    fn line(&self, name: &str, text: &str) -> Result<()> {
        let mut file = self.draft()?;
        writeln!(file, "{text}")?;
        self.publish(&file, name)
    }

    fn draft(&self) -> Result<File> {
        unlinkat(&self.0, DRAFT, AtFlags::empty()).ok();
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(openat(&self.0, DRAFT, flags, Mode::from_raw_mode(0o666)).context("can't write its results")?.into())
    }

    fn publish(&self, draft: &File, name: &str) -> Result<()> {
        draft.sync_all()?;
        renameat(&self.0, DRAFT, &self.0, name).with_context(|| format!("can't write {name}"))
    }
}
