//! Says what a command would have had in the submitter's shell, and lacks as a task.

use std::collections::BTreeSet;
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::{env, fs};

use fairq_common::spec::{JobSpec, Program};
use fairq_common::text;

use super::surroundings::is_local;
use crate::output::note_once;

/// A worker gives a task these, or they describe a terminal or a login.
const NOT_MISSED: &[&str] = &["HOME", "USER", "LOGNAME", "TMPDIR", "TERM", "SHELL", "COLUMNS", "LINES", "PS1"];
const SOURCE_FILES: &[&str] = &["py", "sh", "bash", "R", "jl", "js", "pl", "rb"];
const SOURCE_BYTES: u64 = 1 << 20;

/// `is_export_chosen` if the submitter has said which variables to pass on.
pub fn note(job: &JobSpec, is_export_chosen: bool) {
    let words: &[String] = match &job.task.program {
        Program::Shell(text) | Program::Script(text) => std::slice::from_ref(text),
        Program::Argv(argv) => argv,
        Program::Function(_) => return,
    };
    let is_descriptor = |word: &&String| {
        let number = word.rsplit_once("/dev/fd/").or(word.rsplit_once("/proc/self/fd/"));
        number.is_some_and(|(_, number)| number.parse::<u32>().is_ok_and(|number| number > 2))
    };
    if let Some(word) = words.iter().chain(job.task.args.iter()).find(is_descriptor) {
        let word = text::excerpt(word);
        note_once(format_args!(
            "{word} is open only in this shell; put the `<(…)` inside the task, as in `-- bash -c '…'`"
        ));
    }
    if is_export_chosen {
        return;
    }
    let files =
        words.iter().flat_map(|text| text.split_whitespace()).take(200).filter_map(|word| source_text(word.as_ref()));
    let sources = Vec::from_iter(words.iter().cloned().chain(files));
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let unsent = names.filter(|name| {
        !job.task.env.contains_key(name)
            && !job.task.secrets.contains(name)
            && !is_local(name)
            && !NOT_MISSED.contains(&name.as_str())
    });
    let missed = BTreeSet::from_iter(unsent.filter(|name| sources.iter().any(|source| reads(source, name))));
    if let Some(first) = missed.first() {
        let names = text::shorten(&Vec::from_iter(missed.iter().map(String::as_str)).join(", "), 200);
        note_once(format_args!(
            "the job seems to read {names}, which this shell has and doesn't pass on; add -e {first}, or --export all"
        ));
    }
}

/// Input that waits on stdin was meant for the command. A loop that reads lines has already taken some of a file.
pub fn note_unread_stdin(counts_pipes: bool) {
    let Ok(mut stdin) = io::stdin().as_fd().try_clone_to_owned().map(fs::File::from) else { return };
    let is_unread = stdin.stream_position().map_or(counts_pipes && !io::IsTerminal::is_terminal(&stdin), |at| at == 0);
    if is_unread && rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0) {
        note_once("stdin is not passed on to the task; `fairq run --stdin` does that");
    }
}

fn source_text(path: &Path) -> Option<String> {
    path.extension().filter(|end| SOURCE_FILES.iter().any(|known| end == known))?;
    fs::metadata(path).ok().filter(|file| file.is_file() && file.len() <= SOURCE_BYTES)?;
    fs::read_to_string(path).ok()
}

/// Whether the text has `$NAME`, or `NAME` in quotes, and doesn't set it.
fn reads(source: &str, name: &str) -> bool {
    let is_read = |(at, _): (usize, &str)| {
        let (before, after) = (&source[..at], &source[at + name.len()..]);
        let is_whole = !after.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        let is_quoted = ['"', '\''].iter().any(|quote| before.ends_with(*quote) && after.starts_with(*quote));
        is_whole && (before.ends_with('$') || before.ends_with("${") || is_quoted)
    };
    !name.is_empty() && source.match_indices(name).any(is_read) && !source.contains(&format!("{name}="))
}
