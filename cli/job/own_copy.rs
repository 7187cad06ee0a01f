//! A job with `files` or `inputs` runs in a folder of its own, and not in the submitter's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fairq_common::files::Digest;

use super::Draft;
use crate::output::note_once;

pub fn has_one(job: &Draft) -> bool {
    job.has("files") || job.has("inputs")
}

/// Gives the folder to upload, if `files` names one. The field has a stand-in for the digest until that is known.
pub fn prepare(job: &mut Draft) -> Result<Option<PathBuf>> {
    // A job that is run again has the directory from which it was first submitted.
    if has_one(job) && job.get("cwd_optional") == Some(true) {
        ["cwd", "cwd_optional"].iter().for_each(|field| job.remove(field));
    }
    let Some(named) = job.get::<String>("files").filter(|text| text.parse::<Digest>().is_err()) else {
        return Ok(None);
    };
    let advice = "for the current folder, write `--upload .`, or put another flag or -- after it";
    let root = Path::new(&named).canonicalize().with_context(|| format!("--upload {named} is not there; {advice}"))?;
    ensure!(root.is_dir(), "--upload {named} is not a folder; {advice}");
    job.set("files", &Digest::default());
    if let Some(script) = job.get::<PathBuf>("script_path").filter(|path| path.is_absolute()) {
        let real = script.parent().and_then(|folder| folder.canonicalize().ok()).zip(script.file_name());
        match real.as_ref().and_then(|(folder, name)| Some(folder.strip_prefix(&root).ok()?.join(name))) {
            Some(inside) => job.set("script_path", &inside),
            None => job.remove("script_path"),
        }
    }
    note_paths_into(&root, job);
    Ok(Some(root))
}

/// An absolute path leads to the folder itself, which may have changed or be missing by then.
fn note_paths_into(root: &Path, job: &Draft) {
    let path = format!("{}/", root.display());
    let has_path = |field| job.get::<fairq_common::Json>(field).is_some_and(|value| value.text().contains(&path));
    let python_path = job.get::<Draft>("env").and_then(|env| env.get::<String>("PYTHONPATH")).unwrap_or_default();
    let place = ["command", "args"].into_iter().find(|field| has_path(field));
    if let Some(place) =
        place.or(std::env::split_paths(&python_path).any(|part| part.starts_with(root)).then_some("PYTHONPATH"))
    {
        note_once(format_args!(
            "the job's {place} names {path}, which is the folder itself and not the task's copy; use a relative path"
        ));
    }
}
