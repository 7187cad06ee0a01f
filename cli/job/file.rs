//! Job files and scripts.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use fairq_common::{limits, text, units};

use super::{Draft, Submission, toml, yaml};
use crate::output::{escape, note};

/// Leaves room for UTF-16, comments and indentation, none of which is sent.
const FILE_BYTES: u64 = 8 * limits::MESSAGE_BYTES as u64;

enum Format {
    Json,
    Toml,
    Yaml,
    Script,
}

/// Reads a job, a list of jobs or a script. `-` is stdin.
pub fn read(path: &Path) -> Result<Submission> {
    let saved = text(path)?;
    if saved.trim().is_empty() {
        bail!("it is empty");
    }
    let text = text::unix_lines(&saved);
    let json = match format(path, &text)? {
        Format::Json => text,
        Format::Toml => toml::to_json(&text)?,
        Format::Yaml => yaml::to_json(&text)?,
        Format::Script => {
            let mut job = Draft::default();
            add_script(&mut job, path, &saved);
            return Ok(Submission { jobs: vec![job], is_list: false });
        }
    };
    let is_list = json.trim_start().starts_with('[');
    let jobs = if is_list { serde_json::from_str(&json) } else { serde_json::from_str(&json).map(|job| vec![job]) };
    Ok(Submission { jobs: jobs.map_err(|error| fault(&json, error.line(), error))?, is_list })
}

pub fn add_script(job: &mut Draft, path: &Path, script: &str) {
    note_directives(path, script);
    job.set("script", &script);
    job.set_default("name", &job_name(path));
}

/// A script from another scheduler would else run, unnoticed, without the cards that it asks for.
fn note_directives(path: &Path, script: &str) {
    let mut words = script.lines().filter_map(|line| line.split_whitespace().next());
    if let Some(word) = words.find(|word| ["#SBATCH", "#PBS", "#BSUB"].contains(word)) {
        note(format_args!("{}: {word} lines are only comments here; ask with flags such as --gpus", label(path)));
    }
}

/// Quotes the line too, which shows up a comment in JSON or a space that isn't one.
pub fn fault(text: &str, line: usize, cause: impl Display) -> anyhow::Error {
    match line.checked_sub(1).and_then(|at| text.lines().nth(at)) {
        Some(quoted) => anyhow!("{cause}, in {:?}", text::excerpt(quoted)),
        None => anyhow!("{cause}"),
    }
}

/// A file's text, in whatever encoding it was saved.
pub fn text(path: &Path) -> Result<String> {
    let source: Box<dyn Read> = if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > FILE_BYTES {
        bail!("it is too large; a message may be {}", units::size(limits::MESSAGE_BYTES as u64));
    }
    Ok(text::decode(&bytes).map_err(|cause| anyhow!(cause))?.into_owned())
}

/// How messages name a file.
pub fn label(path: &Path) -> String {
    if is_stdin(path) { "stdin".into() } else { path.display().to_string() }
}

fn job_name(script: &Path) -> Option<String> {
    let name = script.file_name().filter(|_| !is_stdin(script))?;
    Some(text::shorten(&escape(&name.to_string_lossy()), limits::LABEL_BYTES))
}

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// By the file's name, else by its first line. What is unclear is never run as a script.
fn format(path: &Path, text: &str) -> Result<Format> {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or_default();
    let after_key = first.trim_start_matches(|c: char| c.is_alphanumeric() || "_-.$\"'".contains(c)).trim_start();
    Ok(match extension(path).as_str() {
        "json" => Format::Json,
        "toml" => Format::Toml,
        "yaml" | "yml" => Format::Yaml,
        "sh" => Format::Script,
        _ if text.trim_start().starts_with("#!") => Format::Script,
        _ if first.starts_with("[[") || after_key.starts_with('=') => Format::Toml,
        _ if first.starts_with(['{', '[']) => Format::Json,
        _ if first.starts_with('-') || after_key.starts_with(':') => Format::Yaml,
        _ => bail!("it is not a JSON, TOML or YAML job; if it is a script, start it with a line such as #!/bin/sh"),
    })
}
