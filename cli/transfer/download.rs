//! Brings a job's files to this machine.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use fairq_common::api::{answer, op};
use fairq_common::files::Entry;
use fairq_common::{Job, Refusal, text, units};
use fairq_files::{Folder, Keep, Store, Unpacking, quoted};
use serde::Serialize;

use super::upload::leads_out;
use crate::output::note;
use crate::session::Session;

const PATHS_NAMED: usize = 10;

pub struct Download {
    pub folder: PathBuf,
    /// Each task's files go into a folder that is named for its index.
    pub is_by_index: bool,
    /// A file here that has changed since then is not replaced.
    pub keeps_changes_since: Option<SystemTime>,
}

#[derive(Default, Serialize)]
pub struct Brought {
    pub files: u64,
    pub bytes: u64,
    /// The files here that were not replaced.
    pub kept: Vec<String>,
    /// The job's links that lead out of the folder, and what it has for a repository's own files.
    pub left_out: Vec<String>,
}

/// What a job's tasks have left, or one of them.
pub async fn trees_of(
    session: &Session<'_>,
    job: &Job,
    task: Option<u64>,
    is_checkpoint: bool,
) -> Result<Vec<answer::Tree>> {
    let (client, cursor) = (session.client().await?, task.map(|index| index.to_string()));
    let request = op::Files { job: job.id.into(), cursor, limit: None, checkpoint: Some(is_checkpoint) };
    let trees = client.outlast(|| client.list(request.clone(), task.map(|_| 1))).await?.read()?;
    Ok(trees.into_iter().filter(|tree| task.is_none_or(|index| index == tree.task)).collect())
}

impl Download {
    /// It says on stderr what it has done.
    pub async fn run(self, session: &Session<'_>, job: &Job, trees: Vec<answer::Tree>) -> Result<Brought> {
        let (place, suffix) = (self.folder.display().to_string(), format!(".job-{}", job.id));
        let keep = self.keeps_changes_since.map(|changed_since| Keep { changed_since, suffix: suffix.clone() });
        let brought = super::with_store(session, &job.user, "fetched", move |store, _| {
            let (mut brought, mut first_fault) = (Brought::default(), None);
            for tree in &trees {
                // One task's damaged file must not keep the others' from coming.
                match self.bring(store, tree, keep.as_ref(), &mut brought) {
                    Err(fault) if fault.is_temporary() => return Ok((brought, Some(fault))),
                    Err(fault) => _ = first_fault.get_or_insert(fault),
                    Ok(()) => {}
                }
            }
            Ok((brought, first_fault))
        });
        let (brought, fault) = brought.await?;
        if brought.files > 0 {
            note(format_args!(
                "brought {} of {} to {place}",
                text::count(brought.files, "file"),
                units::size(brought.bytes)
            ));
        }
        note_each(&brought.kept, |path| {
            format!(
                "{path} here differs from the job's and stays, so the job's is {path}{suffix}; `fairq get --force` replaces it"
            )
        });
        note_each(&brought.left_out, |path| {
            format!("{path} is left out, since it leads out of the folder or into .git")
        });
        fault
            .map_or(Ok(brought), Err)
            .with_context(|| format!("can't bring all of job {0}'s files; `fairq get {0} DIR` tries again", job.id))
    }

    fn bring(
        &self,
        store: &Store,
        tree: &answer::Tree,
        keep: Option<&Keep>,
        brought: &mut Brought,
    ) -> Result<(), Refusal> {
        let manifest = store.manifest(tree.digest)?;
        if manifest.entries.is_empty() {
            return Ok(());
        }
        let below = PathBuf::from(if self.is_by_index { tree.task.to_string() } else { String::new() });
        let opened = fs::create_dir_all(&self.folder).and_then(|()| Folder::open(&self.folder)?.below(&below, true));
        let fault = |error| {
            Refusal::new("file_error", format!("can't write to {}: {error}", self.folder.join(&below).display()))
        };
        let (name, brought) = (|path: &Path| quoted(&below.join(path)), RefCell::new(brought));
        let wants = |entry: &Entry| {
            let (path, mut brought) = (&entry.path.0, brought.borrow_mut());
            // Git would run a hook that it found there.
            let is_unsafe = path.iter().any(|step| step.eq_ignore_ascii_case(".git"))
                || entry.link.as_ref().is_some_and(|target| leads_out(path, &target.0));
            match entry.size {
                _ if is_unsafe => brought.left_out.push(name(path)),
                Some(size) => (brought.files, brought.bytes) = (brought.files + 1, brought.bytes + size),
                None => {}
            }
            !is_unsafe
        };
        let before = (brought.borrow().files, brought.borrow().bytes);
        let kept = Unpacking { wants: &wants, keep }.run(store, tree.digest, &manifest, &mut opened.map_err(fault)?);
        let brought = brought.into_inner();
        let kept = kept.inspect_err(|_| (brought.files, brought.bytes) = before)?;
        brought.kept.extend(kept.iter().map(|path| name(path)));
        Ok(())
    }
}

fn note_each(paths: &[String], sentence: impl Fn(&str) -> String) {
    paths.iter().take(PATHS_NAMED).for_each(|path| note(sentence(path)));
    if paths.len() > PATHS_NAMED {
        note(format_args!("the same goes for {} more", paths.len() - PATHS_NAMED));
    }
}
