//! Writes the pages of the manual that follow from the code, and checks that they are up to date.

mod commands;
mod requests;

use std::{env, fs};

const REMEDY: &str = "FAIRQ_WRITE_DOCS=1 cargo test --workspace reference";

/// The page keeps its introduction, and `text` is all that follows.
#[track_caller]
pub fn assert_page_ends_with(page: &str, text: &str) {
    let (path, mark) = (format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR")), format!("<!-- Made by: {REMEDY} -->\n"));
    let old = fs::read_to_string(&path).unwrap();
    let new = format!("{}{mark}{text}", old.split(&mark).next().unwrap());
    if env::var_os("FAIRQ_WRITE_DOCS").is_some() {
        fs::write(&path, &new).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == new, "docs/{page} is out of date; run: {REMEDY}");
}

/// Plain text in Markdown, where it may be in a table.
fn escaped(text: &str) -> String {
    let part = |(at, part): (usize, &str)| match at % 2 {
        0 => part.replace('\\', r"\\").replace('*', r"\*").replace('<', "&lt;"),
        _ => part.to_owned(),
    };
    Vec::from_iter(text.split('`').enumerate().map(part)).join("`").replace('|', r"\|").replace('\n', " ")
}
