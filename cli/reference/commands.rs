//! Each command with its flags, as `--help` has them.

use std::collections::BTreeSet;
use std::fmt::Write;

use clap::{Arg, Command, CommandFactory, Parser};

use super::{assert_page_ends_with, escaped};
use crate::Cli;

fn root() -> Command {
    let mut root = Cli::command();
    root.build();
    root
}

/// The command, and then all below it.
fn tree(command: &Command) -> Vec<&Command> {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    std::iter::once(command).chain(shown.flat_map(tree)).collect()
}

fn full_name(command: &Command) -> &str {
    command.get_bin_name().unwrap_or(command.get_name())
}

/// What a command's help says after its flags: remarks, and then examples.
fn remarks_and_examples(command: &Command) -> (String, Vec<String>) {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (remarks, rest) = text.split_once("Example").unwrap_or((&text, ":"));
    (remarks.trim().into(), rest.split_once(':').unwrap().1.trim().lines().map(|line| line.trim().into()).collect())
}

fn row(argument: &Arg) -> String {
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let mut help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if argument.get_action().takes_values() {
        let choices = Vec::from_iter(argument.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        if !choices.is_empty() {
            write!(help, " [one of: {}]", choices.join(", ")).unwrap();
        }
        if let [default] = argument.get_default_values() {
            write!(help, " [default: {}]", default.display()).unwrap();
        }
    }
    format!("| {} | {} |\n", escaped(&format!("`{short}{argument}`")), escaped(help.trim()))
}

fn table<'a>(arguments: impl Iterator<Item = &'a Arg>) -> String {
    let rows: String = arguments.filter(|it| !it.is_hide_set() && it.get_id() != "help").map(row).collect();
    if rows.is_empty() { rows } else { format!("\n| Argument | Meaning |\n|---|---|\n{rows}") }
}

#[test]
fn the_reference_has_every_command() {
    let root = root();
    let of = |name| root.find_subcommand(name).unwrap().get_arguments().filter(|it| !it.is_global_set());
    let job_flags = || of("run").filter(|it| it.get_help_heading().is_some());
    let worker_flags = || of("worker").filter(|it| of("dev").any(|other| row(other) == row(it)));
    let mut page =
        format!("\n## Flags of every command\n{}", table(root.get_arguments().filter(|it| it.is_global_set())));
    write!(page, "\n## Flags of a job\n{}", table(job_flags())).unwrap();
    let lists = [
        ("[flags of a job](#flags-of-a-job)", BTreeSet::from_iter(job_flags().map(row))),
        ("flags of [`fairq worker`](#fairq-worker)", BTreeSet::from_iter(worker_flags().map(row))),
    ];
    for command in &tree(&root)[1..] {
        let (name, (remarks, examples)) = (full_name(command), remarks_and_examples(command));
        let level = "#".repeat(name.split(' ').count());
        let rows = BTreeSet::from_iter(command.get_arguments().map(row));
        let shared = lists.iter().find(|(_, list)| name != "fairq worker" && list.is_subset(&rows));
        let mut about = vec![format!("{}.", escaped(&command.get_about().unwrap().to_string()))];
        about.extend(shared.map(|(link, _)| format!("It takes the {link}.")));
        about.extend((!remarks.is_empty()).then(|| escaped(&remarks)));
        let is_own = |it: &&Arg| !it.is_global_set() && shared.is_none_or(|(_, list)| !list.contains(&row(it)));
        let (examples, own) = (examples.join("\n"), table(command.get_arguments().filter(is_own)));
        write!(page, "\n{level} {name}\n\n{}\n\n```bash\n{examples}\n```\n{own}", about.join(" ")).unwrap();
    }
    assert_page_ends_with("commands.md", &page);
}

#[test]
fn every_command_has_examples_that_it_takes() {
    Cli::command().debug_assert();
    for command in tree(&root()) {
        let (name, (_, examples)) = (full_name(command), remarks_and_examples(command));
        assert!(!examples.is_empty(), "{name} has no example");
        for example in examples {
            let words = shlex::split(&example).unwrap().into_iter();
            let words = words.take_while(|word| !["|", "<", ">", ">>"].contains(&word.as_str()));
            let error = Cli::try_parse_from(words).err();
            assert!(example.starts_with(name) && error.is_none(), "{name}: {example}: {error:?}");
        }
    }
}
