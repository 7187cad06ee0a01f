//! The values of `--each FILE`.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use fairq_common::{Json, text};

use super::source;
use crate::output::note;

/// The items of a JSON list, or one value for each line that isn't blank: its text, or in a JSON
/// Lines file its JSON.
pub fn read(path: &Path) -> Result<Vec<Json>> {
    let text = text::unix_lines(&source::text(path)?);
    note_other_kinds(path, &text);
    let values = match source::extension(path).as_str() {
        "json" if text.trim_start().starts_with('[') => {
            serde_json::from_str(&text).map_err(|error| source::fault(&text, error.line(), error))?
        }
        "json" | "jsonl" | "ndjson" => lines(&text).map(json_line).collect::<Result<_>>()?,
        _ => lines(&text).map(|(_, line)| Json::of(&line)).collect::<Vec<_>>(),
    };
    ensure!(!values.is_empty(), "it has no values, so there would be no task");
    Ok(values)
}

fn note_other_kinds(path: &Path, text: &str) {
    let (name, first) = (source::label(path), lines(text).next().map_or("", |(_, line)| line));
    match source::extension(path).as_str() {
        "csv" | "tsv" => note(format_args!(
            "{name}: --each makes a task of each line, headings and quotes included; for a table, use --rows"
        )),
        "yaml" | "yml" | "toml" => {
            note(format_args!("{name}: --each takes each line as plain text; a list goes in a .json file"))
        }
        "json" | "jsonl" | "ndjson" => {}
        _ if first.starts_with(['{', '[']) && serde_json::from_str::<Json>(first).is_ok() => {
            note(format_args!("{name}: each line is taken as a string; for JSON, name the file .jsonl"));
        }
        _ => {}
    }
}

/// Without what an editor doesn't show: spaces at the ends, and the byte order marks of joined files.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let trimmed = text.lines().map(|line| line.trim_matches(|c: char| c == ' ' || c == '\u{feff}'));
    (1..).zip(trimmed).filter(|(_, line)| !line.trim().is_empty())
}

fn json_line((number, line): (usize, &str)) -> Result<Json> {
    serde_json::from_str(line)
        .map_err(|error| anyhow!("line {number}, column {} is not JSON: {}", error.column(), text::excerpt(line)))
}
