//! The hint for a task that failed on a file which its upload left out.

use std::path::Path;

use fairq_common::Reason;
use fairq_common::protocol::{End, Outcome};
use fairq_common::reason::Code;
use fairq_files::quoted;

/// How programs say that a file is missing, in lower case.
const COMPLAINTS: [&str; 8] =
    ["no such", "not found", "notfound", "no module", "not exist", "cannot open", "can't open", "missing"];

pub fn hint(left_out: &[String], has_snapshot: bool, outcome: &Outcome) -> Option<Reason> {
    let End::Failed(reason) = &outcome.end else { return None };
    let tails = [&outcome.stderr, &outcome.stdout].map(|tail| String::from_utf8_lossy(&tail.bytes));
    let lines = tails.iter().flat_map(|tail| tail.lines()).chain([reason.message.as_str()]);
    let complaints =
        Vec::from_iter(lines.filter(|line| COMPLAINTS.iter().any(|words| line.to_lowercase().contains(words))));
    let message = if has_snapshot {
        let path = left_out.iter().find(|path| complaints.iter().any(|line| names(line, path)))?;
        format!(
            "{} was left out of the upload; unless it is a virtualenv, the line !{0} in .fairqignore sends it",
            quoted(Path::new(path))
        )
    } else {
        complaints.first()?;
        "a job with inputs starts in a folder that has nothing else; add --upload to bring your own files".into()
    };
    Some(Reason::new(Code::LeftOut, message))
}

/// Whether a line has the path as a whole word, as the start of a longer path, or as a Python module.
fn names(line: &str, path: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let is_whole = |(at, _): (usize, &str)| {
        let (before, after) = (&line[..at], &line[at + path.len()..]);
        !before.ends_with(|c| is_in_name(c) || c == '.')
            && !after.strip_prefix('.').unwrap_or(after).starts_with(is_in_name)
    };
    let module = path.strip_suffix(".py").unwrap_or(path).replace('/', ".");
    line.match_indices(path).any(is_whole) || line.contains(&format!("'{module}'"))
}

#[test]
fn a_path_is_named_only_as_a_whole() {
    assert!(names("No such file or directory: '/w/1.0/data/train.csv'", "data"));
    assert!(names("No module named 'lib.local'", "lib/local.py") && names("cat: ./.env: No such file", ".env"));
    assert!(!names("metadata.json: not found", "data") && !names("data.csv: not found", "data"));
}
