//! The values of `--each FILE`.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use fairq_common::{Json, text};

use super::file;

/// One value for each line that isn't blank: its text, or in a JSON Lines file its JSON.
pub fn read(path: &Path) -> Result<Vec<Json>> {
    let is_json = ["jsonl", "ndjson"].contains(&file::extension(path).as_str());
    let value = |(at, line): (usize, &str)| match is_json {
        true => serde_json::from_str(line).map_err(|error| {
            anyhow!("line {}, column {} is not JSON: {}", at + 1, error.column(), text::excerpt(line))
        }),
        false => Ok(Json::of(&line)),
    };
    let text = text::unix_lines(&file::text(path)?);
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let values: Vec<Json> = lines.map(value).collect::<Result<_>>()?;
    ensure!(!values.is_empty(), "it has no lines, so there would be no task");
    Ok(values)
}
