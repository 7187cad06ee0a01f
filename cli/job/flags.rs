//! Job fields as flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fairq_common::{Json, text};
use serde::Serialize;
use serde_json::{Value, json};

use super::surroundings::Export;
use super::{Draft, each, file};

#[derive(clap::Args)]
pub struct Flags {
    /// A line for `sh -c`, in place of a command after --
    #[arg(long = "command", short = 'c', value_name = "LINE", help_heading = "What to run")]
    shell: Option<String>,
    /// A script, sent as it is now and run by its #! line
    #[arg(long, value_name = "FILE", help_heading = "What to run")]
    script: Option<PathBuf>,
    /// A function that workers offer
    #[arg(long, value_name = "NAME", help_heading = "What to run")]
    function: Option<String>,
    /// The function's input, or a command's $FAIRQ_INPUT: JSON, or else a string
    #[arg(long, value_name = "VALUE", allow_negative_numbers = true, help_heading = "What to run")]
    input: Option<String>,
    /// Set a variable; without a value, pass on your own
    #[arg(long, short, value_name = "NAME[=VALUE]", help_heading = "What to run")]
    env: Vec<String>,
    /// Which of your variables to pass on [default: PATH, and those of a virtualenv or conda]
    #[arg(long, help_heading = "What to run")]
    pub(super) export: Option<Export>,
    /// Where to run [default: the current directory, or scratch on a worker that lacks it]
    #[arg(long, value_name = "DIR", help_heading = "What to run")]
    cwd: Option<PathBuf>,
    /// Run in scratch on a worker that lacks --cwd
    #[arg(long, requires = "cwd", help_heading = "What to run")]
    cwd_optional: bool,

    /// A named amount, such as a licence
    #[arg(long, visible_alias = "resource", value_name = "NAME=N", value_delimiter = ',', help_heading = "Needs")]
    resources: Vec<String>,
    /// A label that the worker must have
    #[arg(long, visible_alias = "label", value_name = "KEY=VALUE", help_heading = "Needs")]
    labels: Vec<String>,

    /// One task for each line, which is its input; a .jsonl file has JSON lines, and a .json file a list
    #[arg(long, value_name = "FILE", help_heading = "Many tasks")]
    each: Option<PathBuf>,

    /// Ids or keys of jobs that must succeed first
    #[arg(long, value_name = "JOB", value_delimiter = ',', help_heading = "When")]
    after: Vec<String>,

    #[command(flatten)]
    verbatim: Verbatim,
}

/// The flags whose text is the field's value.
#[derive(clap::Args, Serialize)]
struct Verbatim {
    /// Run the command in this container image
    #[arg(long, value_name = "IMAGE", help_heading = "What to run")]
    image: Option<String>,

    /// Cores to book for each task; may be fractional [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Needs")]
    cpus: Option<String>,
    /// Memory for each task, such as 16GiB; using more fails it
    #[arg(long, value_name = "SIZE", help_heading = "Needs")]
    memory: Option<String>,
    /// Cards for each task
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Needs")]
    gpus: Option<String>,
    /// Book only this much of each card, and share the rest
    #[arg(long, value_name = "SIZE", help_heading = "Needs")]
    gpu_memory: Option<String>,
    /// The kind of card, such as A100
    #[arg(long, value_name = "MODEL", help_heading = "Needs")]
    gpu_model: Option<String>,
    /// Allowed workers or host groups
    #[arg(long, value_name = "NAME", value_delimiter = ',', help_heading = "Needs")]
    hosts: Vec<String>,

    /// Task indices: 0-99, or 1,5,10-20:2, or 0- for no end
    #[arg(long, value_name = "INDICES", help_heading = "Many tasks")]
    array: Option<String>,
    /// Start this many tasks together, each on another worker
    #[arg(long, value_name = "N", help_heading = "Many tasks")]
    nodes: Option<String>,
    /// Most tasks at once
    #[arg(long, value_name = "N", help_heading = "Many tasks")]
    max_parallel: Option<String>,

    /// [default: default]
    #[arg(long, value_name = "NAME", help_heading = "When")]
    queue: Option<String>,
    /// Higher starts first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "When")]
    priority: Option<String>,
    /// A delay such as 2h, or a time such as 2026-12-25T10:00:00Z
    #[arg(long, value_name = "TIME", help_heading = "When")]
    not_before: Option<String>,
    /// Stop an attempt after this long, such as 90m or 2d
    #[arg(long, value_name = "DURATION", help_heading = "When")]
    time_limit: Option<String>,
    /// Time between TERM and KILL [default: 30s]
    #[arg(long, value_name = "DURATION", help_heading = "When")]
    grace: Option<String>,
    /// Further attempts after a failure [default: 0]
    #[arg(long, value_name = "N", help_heading = "When")]
    retries: Option<String>,
    /// Further attempts after losing the worker; 0 never runs a task twice [default: 10]
    #[arg(long, value_name = "N", help_heading = "When")]
    max_lost: Option<String>,

    /// A label for lists [default: from the command]
    #[arg(long, help_heading = "Names")]
    name: Option<String>,
    /// Makes submission exactly-once: a repeat gives the first job
    #[arg(long, help_heading = "Names")]
    key: Option<String>,
    /// Whose share pays [default: your login name]
    #[arg(long, value_name = "NAME", help_heading = "Names")]
    user: Option<String>,
}

impl Flags {
    pub fn has_cwd(&self) -> bool {
        self.cwd.is_some()
    }

    /// The fields that were given. `words` are the arguments after `--`.
    pub(super) fn fields(&self, words: &[String]) -> Result<Draft> {
        let mut job = Draft::default();
        for (field, value) in Json::of(&self.verbatim).parse::<Draft>()?.0 {
            job.set(&field, &value);
        }
        match words {
            [_, ..] if self.shell.is_some() => {
                bail!("-c (--command) is a shell line, so no other command may follow; for cores, use --cpus")
            }
            [] => job.set("command", &self.shell),
            words => job.set("command", &command_of(words)),
        }
        if let Some(path) = &self.script {
            file::add_script(&mut job, path, &file::text(path).with_context(|| file::label(path))?);
        }
        if let Some(path) = &self.each {
            job.set("each", &each::read(path).with_context(|| file::label(path))?);
        }
        if let Some(dir) = &self.cwd {
            let dir = std::path::absolute(dir).context("--cwd")?;
            job.set("cwd", &dir.to_str().context("--cwd is not UTF-8")?);
            job.set("cwd_optional", &self.cwd_optional);
        }
        job.set("function", &self.function);
        job.set("input", &self.input.as_deref().map(input).transpose()?);
        job.set("env", &pairs("--env", &self.env, |name| std::env::var(name).context("is not set here"))?);
        job.set("resources", &pairs("--resources", &self.resources, |_| Ok("1".into()))?);
        job.set("labels", &pairs("--labels", &self.labels, |_| bail!("has no value; write KEY=VALUE"))?);
        job.set("after", &self.after.iter().map(|job| dependency(job)).collect::<Vec<_>>());
        Ok(job)
    }
}

/// The `command` that the arguments after `--` mean.
pub fn command_of(words: &[String]) -> Value {
    match words {
        [line] if line.contains(char::is_whitespace) && !Path::new(line).exists() => json!(line),
        argv => json!(argv),
    }
}

fn input(value: &str) -> Result<Json> {
    match serde_json::from_str(value) {
        Ok(json) => Ok(json),
        Err(error) if value.trim_start().starts_with(['{', '[']) => {
            bail!("--input {} is not JSON: {error}; a string like it needs double quotes", text::excerpt(value))
        }
        Err(_) => Ok(Json::of(&value)),
    }
}

fn pairs<'a>(
    flag: &str,
    given: &'a [String],
    bare: impl Fn(&str) -> Result<String>,
) -> Result<BTreeMap<&'a str, String>> {
    let pair = |text: &'a String| match text.split_once('=') {
        Some((name, value)) => Ok((name, value.to_owned())),
        None => {
            bare(text).map(|value| (text.as_str(), value)).map_err(|cause| anyhow::anyhow!("{flag} {text} {cause}"))
        }
    };
    given.iter().map(pair).collect()
}

fn dependency(job: &str) -> Value {
    job.parse::<u64>().map_or_else(|_| json!(job), |id| json!(id))
}

#[test]
fn every_job_field_is_a_flag() {
    let command = <Flags as clap::Args>::augment_args(clap::Command::new("run"));
    let flags: Vec<_> = command.get_arguments().filter_map(|flag| Some(flag.get_long()?.replace('-', "_"))).collect();
    let fields = fairq_common::spec::FIELDS.concat();
    let without: Vec<_> = fields.into_iter().filter(|field| !flags.iter().any(|flag| flag == field)).collect();
    assert_eq!(without, ["gang", "reply"]);
}
