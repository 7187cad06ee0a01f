//! Job files and scripts.

use std::path::Path;

use anyhow::{Result, bail};
use fairq_common::text;

use super::draft::Draft;
use super::source::{self, extension, fault};
use super::{script, toml, yaml};

pub struct Jobs {
    pub jobs: Vec<Draft>,
    pub is_list: bool,
    pub is_script: bool,
}

enum Format {
    Json,
    Toml,
    Yaml,
    Script,
}

/// Reads a job, a list of jobs or a script. `-` is stdin.
pub fn read(path: &Path) -> Result<Jobs> {
    let saved = source::text(path)?;
    if saved.trim().is_empty() {
        bail!("it is empty");
    }
    let text = text::unix_lines(&saved);
    let json = match format(path, &text)? {
        Format::Json => text,
        Format::Toml => toml::to_json(&text)?,
        Format::Yaml => yaml::to_json(&text)?,
        Format::Script => return Ok(Jobs { jobs: vec![script::job(path, &saved)?], is_list: false, is_script: true }),
    };
    let is_list = json.trim_start().starts_with('[');
    let jobs = if is_list { serde_json::from_str(&json) } else { serde_json::from_str(&json).map(|job| vec![job]) };
    Ok(Jobs { jobs: jobs.map_err(|error| fault(&json, error.line(), error))?, is_list, is_script: false })
}

/// Tells a file's format by its name, or else by its first line. What is unclear is never run as a script.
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
