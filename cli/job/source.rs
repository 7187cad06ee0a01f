//! The text of a file that the command line names, and errors that point into it.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use fairq_common::{limits, text, units};

/// Leaves room for UTF-16, comments and indentation, none of which is sent.
const FILE_BYTES: u64 = 8 * limits::MESSAGE_BYTES as u64;

/// A file's text, from UTF-8 or UTF-16. `-` is stdin.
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

/// Quotes the line too, which shows up a comment in JSON or a space that isn't one.
pub fn fault(text: &str, line: usize, cause: impl Display) -> anyhow::Error {
    match line.checked_sub(1).and_then(|at| text.lines().nth(at)) {
        Some(quoted) => anyhow!("{cause}, in {:?}", text::excerpt(quoted)),
        None => anyhow!("{cause}"),
    }
}

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
