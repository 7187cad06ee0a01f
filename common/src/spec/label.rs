//! The name of a job that has none. Events carry it to everyone, and commands can hold secrets, so it has
//! only the program and its script.

use super::code::program_name;
use super::types::{JobSpec, Program};
use crate::text;

/// A shell line's commands that only prepare for the one that matters.
const PREPARATIONS: &[&str] =
    &["cd", "pushd", "source", ".", "export", "unset", "set", "ulimit", "umask", "module", "ml", "mkdir", "eval"];
/// Programs that start the one that follows.
const LAUNCHERS: &[&str] = &["env", "exec", "time", "nice", "nohup", "stdbuf"];
/// These do so with `run`, and prepare with `activate`.
const ENVIRONMENTS: &[&str] = &["uv", "poetry", "pixi", "pipenv", "conda", "mamba", "micromamba"];

impl JobSpec {
    pub fn label(&self) -> String {
        let words: Vec<&str> = match (&self.name, &self.task_at(0).program) {
            (Some(name), _) | (_, Program::Function(name)) => return name.clone(),
            (_, Program::Shell(line)) => main_command(line),
            (_, Program::Argv(argv)) => argv.iter().take(20).map(String::as_str).collect(),
            (_, Program::Script(_)) => vec!["script"],
        };
        let file = |word: &str| word.rsplit('/').next().unwrap_or(word).replace(char::is_control, " ");
        let is_script = |word: &str| {
            [".py", ".sh", ".R", ".jl", ".js", ".pl"].iter().any(|end| word.ends_with(end))
                && !word.contains([' ', '='])
        };
        let is_module = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
        let Some((program, mut rest)) = without_launchers(&words).split_first() else { return "command".into() };
        let is_python = program_name(program) == "python";
        while is_python && rest.first().is_some_and(|word| ["-u", "-O", "-B", "-I", "-s"].contains(word)) {
            rest = &rest[1..];
        }
        text::excerpt(&match rest {
            ["-m", module, ..] if is_python && is_module(module) => format!("{} -m {module}", file(program)),
            [script, ..] if is_script(script) => format!("{} {}", file(program), file(script)),
            _ => file(program),
        })
    }
}

/// The words of a line's first command that does more than prepare. It gives none where a quote could hide
/// where a value ends.
fn main_command(line: &str) -> Vec<&str> {
    for command in line.split([';', '&', '\n']) {
        let mut words = command.split_whitespace().peekable();
        while let Some(assignment) = words.next_if(|word| word.contains('=')) {
            if may_continue(assignment) {
                return Vec::new();
            }
        }
        let words: Vec<&str> = words.take(20).collect();
        let prepares = match words[..] {
            [tool, "activate", ..] => ENVIRONMENTS.contains(&tool),
            [first, ..] => PREPARATIONS.contains(&first),
            [] => true,
        };
        if !prepares {
            return words;
        } else if may_continue(command) {
            return words[..words.len().min(1)].into();
        }
    }
    Vec::new()
}

fn without_launchers<'a>(mut words: &'a [&'a str]) -> &'a [&'a str] {
    let is_program = |word: &str| !word.starts_with('-') && !word.contains('=');
    loop {
        words = match words {
            [launcher, next, ..] if LAUNCHERS.contains(launcher) && is_program(next) => &words[1..],
            [tool, "run", next, ..] if ENVIRONMENTS.contains(tool) && is_program(next) => &words[2..],
            _ => return words,
        };
    }
}

/// Whether a shell might read what follows this text as more of it.
fn may_continue(text: &str) -> bool {
    let count = |marks: &[char]| text.matches(marks).count();
    let (single, double) = (count(&['\'']), count(&['"']));
    single % 2 + double % 2 > 0
        || single.min(double) > 0
        || count(&['\\', '`', '(', '<']) > 0
        || count(&['{']) > count(&['}'])
}

#[test]
fn the_name_is_that_of_the_program_that_does_the_work() {
    for (line, name) in [
        ("cd /data && python3 -u train.py --lr 1", "python3 train.py"),
        ("source venv/bin/activate; conda activate ml\nA=1 python -m lab.train", "python -m lab.train"),
        ("module load cuda && time uv run ./sim --in x", "sim"),
        ("export TOKEN='a; b' && ./sim", "export"),
        ("TOKEN='a; b' ./sim", "command"),
        ("python -c print", "python"),
    ] {
        let job = super::parse(serde_json::json!({"command": line}).to_string().as_bytes()).unwrap();
        assert_eq!(job.jobs[0].0.label(), name, "{line}");
    }
}
