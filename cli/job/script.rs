//! A script as a job.

use std::path::Path;

use fairq_common::{limits, text};

use super::draft::Draft;
use super::source::{is_stdin, label};
use crate::output::{escape, note};

/// Gives the job the script, and unless it has a name, that of the script's file.
pub fn add(job: &mut Draft, path: &Path, script: &str) {
    note_directives(path, script);
    job.set("script", &script);
    job.set_default("name", &job_name(path));
}

/// A script from another scheduler would otherwise run, unnoticed, without the cards that it asks for.
fn note_directives(path: &Path, script: &str) {
    let mut words = script.lines().filter_map(|line| line.split_whitespace().next());
    if let Some(word) = words.find(|word| ["#SBATCH", "#PBS", "#BSUB"].contains(word)) {
        note(format_args!("{}: {word} lines are only comments here; ask with flags such as --gpus", label(path)));
    }
}

fn job_name(script: &Path) -> Option<String> {
    let name = script.file_name().filter(|_| !is_stdin(script))?;
    Some(text::shorten(&escape(&name.to_string_lossy()), limits::LABEL_BYTES))
}
