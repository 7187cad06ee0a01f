//! The tables of job fields in `docs/reference.md` are made here, from the fields' declarations.

use std::{env, fs};

use fairq_common::spec::{FIELDS, Field, Level};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference.md");
const START: &str =
    "<!-- Made from common/src/spec/table.rs by: FAIRQ_WRITE_DOCS=1 cargo test --workspace reference -->\n";
const END: &str = "<!-- End of the generated part. -->\n";

fn row(field: &Field) -> String {
    let excluded: Vec<String> = field.excludes.iter().map(|name| format!("`{name}`")).collect();
    let excludes = if excluded.is_empty() { String::new() } else { format!("; excludes {}", excluded.join(", ")) };
    let default = if field.default.is_empty() { String::new() } else { format!(" {}", field.default) };
    format!("| `{}` | {}{excludes} |{default} |\n", field.name, field.meaning.replace('|', "\\|"))
}

fn table(level: Level, introduction: &str) -> String {
    let rows: String = FIELDS.iter().filter(|field| field.level == level).map(row).collect();
    format!("\n{introduction}\n\n| Field | Meaning | Default |\n|---|---|---|\n{rows}")
}

#[test]
fn the_reference_has_the_declared_fields() {
    let tables = [
        table(
            Level::Task,
            "These describe a task. A member of a `gang` may give them too, and otherwise has the job's.",
        ),
        table(Level::Job, "These are about the whole job."),
        table(Level::Member, "A member of a `gang` also has these."),
    ];
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, after) = (page.split_once(START).unwrap().0, page.split_once(END).unwrap().1);
    let current = format!("{before}{START}{}\n{END}{after}", tables.concat());
    if env::var_os("FAIRQ_WRITE_DOCS").is_some() {
        fs::write(PAGE, &current).unwrap();
    }
    assert!(fs::read_to_string(PAGE).unwrap() == current, "run: FAIRQ_WRITE_DOCS=1 cargo test --workspace reference");
}
