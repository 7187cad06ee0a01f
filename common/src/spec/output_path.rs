//! The paths of `stdout` and `stderr`, in which `{job}`, `{index}`, `{name}` and `{attempt}` are replaced.

use super::template::is_identifier;
use crate::JobId;

const PLACEHOLDERS: [&str; 4] = ["job", "index", "name", "attempt"];

/// The error continues "the path".
pub(super) fn check(path: &str) -> Result<(), String> {
    let mut names = path.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    if let Some(name) = names.find(|name| is_identifier(name) && !PLACEHOLDERS.contains(name)) {
        Err(format!("has {{{name}}}; only {{job}}, {{index}}, {{name}} and {{attempt}} are replaced"))
    } else if path.starts_with("~/") {
        Err("starts with ~, which only a shell replaces; write the whole path".into())
    } else if ["/proc/", "/dev/fd/", "/dev/std"].iter().any(|start| path.starts_with(start)) {
        Err("is one process's descriptor, and not a file; the output is kept anyway, for `fairq logs`".into())
    } else if path.ends_with('/') {
        Err("names a folder; add a file's name, such as {job}.{index}.out".into())
    } else {
        Ok(())
    }
}

/// Whether each task of a job gets a file of its own.
pub(super) fn suits_many_tasks(path: &str) -> bool {
    path.is_empty() || path == "/dev/null" || path.contains("{index}")
}

/// The job's name never leads to another folder.
pub fn output_path(path: &str, job: JobId, index: u64, attempt: u32, name: &str) -> String {
    let name = if name.trim_matches('.').is_empty() { name.replace('.', "_") } else { name.replace('/', "_") };
    path.replace("{job}", &job.to_string())
        .replace("{index}", &index.to_string())
        .replace("{attempt}", &attempt.to_string())
        .replace("{name}", &name)
}

#[test]
fn a_name_stays_within_its_part_of_the_path() {
    assert_eq!(output_path("{name}/{job}.{index}.{attempt}", 17, 3, 2, "../a{job}"), ".._a{job}/17.3.2");
    assert_eq!(output_path("{name}/x", 1, 0, 1, ".."), "__/x");
}
