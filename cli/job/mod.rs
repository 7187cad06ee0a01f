//! Puts jobs together from files, flags and the caller's surroundings.
//!
//! The fields flow one way. [`file`] and [`flags`] each make a [`Draft`], the flags' draft is laid over
//! each of the files', and [`surroundings`] fills in what is still missing. Values are checked in one
//! place only: by the parser that the scheduler uses too.

mod draft;
mod each;
mod file;
mod flags;
mod left_behind;
mod numbers;
mod own_copy;
mod rows;
mod script;
mod source;
mod surroundings;
mod sweep;
mod toml;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use fairq_common::api::{Raw, answer, op};
use fairq_common::{Accepted, Refusal, json, limits, spec, units};
use serde::Serialize;

pub use self::draft::Draft;
pub use self::flags::{Flags, command_of};
pub use self::left_behind::note_unread_stdin;
pub use self::surroundings::login_name;
use crate::output::note;
use crate::session::Session;

/// Of a list, this many jobs are examined for what they leave behind.
const JOBS_EXAMINED: usize = 20;
const PROGRAM_FIELDS: [&str; 2] = ["script", "script_path"];

/// One message for the submit queue.
pub struct Submission {
    pub jobs: Vec<Draft>,
    is_list: bool,
    warnings: BTreeSet<String>,
    /// For each job, the folder that it runs in a copy of.
    pub uploads: Vec<Option<PathBuf>>,
}

impl Submission {
    /// The jobs of `files`, or without any the one job that the flags describe. `words` are those after `--`.
    pub fn build(files: &[PathBuf], flags: &Flags, words: &[String]) -> Result<Self> {
        let given = flags.draft()?;
        if files.is_empty() {
            if !given.has_program() && words.is_empty() {
                bail!("there is nothing to run; give a command after --, as in `-- python train.py`");
            }
            return Self::of(vec![Draft::default()], false).complete(&given, flags, words, surroundings::add);
        }
        let mut all = Self::of(Vec::new(), files.len() > 1);
        for path in files {
            let read = || {
                let file::Jobs { jobs, is_list, is_script } = file::read(path)?;
                if is_script && given.has_program() {
                    bail!("it is the program, so -c, --script and --function don't apply; its arguments go after --");
                }
                Self::of(jobs, is_list).complete(&given, flags, words, surroundings::add)
            };
            let one = read().with_context(|| source::label(path))?;
            all.jobs.extend(one.jobs);
            all.uploads.extend(one.uploads);
            all.warnings.extend(one.warnings);
            all.is_list |= one.is_list;
        }
        Ok(all)
    }

    /// A job like an earlier one. It takes nothing from this shell, unless `--export` replaces its variables.
    pub fn like(mut job: Draft, flags: &Flags, words: &[String]) -> Result<Self> {
        let mut given = flags.draft()?;
        if flags.has_export() {
            job.remove("env");
        }
        // What the first job's flags have overruled stays overruled, unless the script's line has changed since.
        if let Some(old) = job.get::<String>("script").filter(|_| flags.has("script")) {
            let path = PathBuf::from(job.get::<String>("script_path").unwrap_or_default());
            let old = script::job(&path, &old).unwrap_or_default();
            let is_of_a_line = |field: &str| !flags.has(field) && !PROGRAM_FIELDS.contains(&field);
            let is_gone = |field: &str| field != "env" && is_of_a_line(field) && old.has(field) && !given.has(field);
            let mut changed = job.remove_if(|field, _| is_gone(field));
            given.remove_if(|field, value| is_of_a_line(field) && old.holds(field, value));
            changed.extend(given.clone().into_entries().into_keys().filter(|field| is_of_a_line(field)));
            if !changed.is_empty() {
                note(format_args!("the script's #FAIRQ lines have changed its {}", changed.join(", ")));
            }
        }
        let add = |job: &mut Draft| {
            if flags.has_export() {
                surroundings::add_exported(job);
            }
            job.1 = Some(surroundings::Export::None);
        };
        Self::of(vec![job], false).complete(&given, flags, words, add)
    }

    fn of(jobs: Vec<Draft>, is_list: bool) -> Self {
        Self { jobs, is_list, warnings: BTreeSet::new(), uploads: Vec::new() }
    }

    /// Adds the flags and the surroundings to each job, and checks the result.
    fn complete(mut self, given: &Draft, flags: &Flags, words: &[String], add: impl Fn(&mut Draft)) -> Result<Self> {
        if flags.has("command") && !words.is_empty() {
            bail!("-c (--command) is a shell line, so no other command may follow; for cores, use --cpus");
        }
        if flags.has("serve") && !words.is_empty() {
            bail!("--serve is a shell line, so no other command may follow; quote it, as in --serve 'python embed.py'");
        }
        let (mut bytes, is_list) = (0, self.jobs.len() > 1);
        for (done, job) in (1..).zip(&mut self.jobs) {
            job.overlay(given);
            if job.has("script") {
                job.set("args", &words);
            } else if !words.is_empty() {
                if !given.has_program() {
                    job.remove_program(false);
                }
                job.set("command", &command_of(words));
            }
            // A function takes a sweep's values as its input.
            if job.is_function() && given.has("expand") && !flags.has("expand") {
                job.remove("expand");
            }
            add(job);
            self.uploads.push(own_copy::prepare(job)?);
            bytes += job.bytes();
            // Each job of a list gets its own copy of a --script, so the whole could take gigabytes.
            if is_list && bytes > limits::MESSAGE_BYTES {
                let limit = units::size(limits::MESSAGE_BYTES as u64);
                let message = format!(
                    "the first {done} of its jobs are over the limit of {limit} for a message, with what each takes from \
                     your shell; send shorter lists, use one job with --rows or --each, or add --export none"
                );
                bail!(Refusal::new("too_large", message));
            }
        }
        let checked = spec::parse(&json::to_bytes(&self)).map_err(|refusal| anyhow!(refusal))?;
        self.warnings.extend(checked.warnings());
        for ((job, _), draft) in checked.jobs.iter().zip(&self.jobs).take(JOBS_EXAMINED) {
            left_behind::note(job, draft.1.is_some());
            let template = spec::Template::of(&job.task);
            let is_unused = |name: &&str| !draft.is_function() && !template.has(name) && !template.has("input");
            self.warnings.extend(flags.grid_names().filter(is_unused).map(|name| {
                format!("no argument has {{{name}}}, so the tasks get its value only in the JSON of $FAIRQ_INPUT")
            }));
        }
        Ok(self)
    }

    /// Stores each folder once for each user who needs it. Call it before the jobs are sent.
    pub async fn upload(&mut self, session: &Session<'_>, user: Option<&String>, is_dry_run: bool) -> Result<()> {
        let mut trees = BTreeMap::new();
        for (job, root) in self.jobs.iter_mut().zip(&self.uploads).filter_map(|(job, root)| Some((job, root.as_ref()?)))
        {
            let key = (root, job.get::<String>("user").or(user.cloned()));
            if !trees.contains_key(&key) {
                trees.insert(key.clone(), crate::transfer::upload(session, root, key.1.clone(), is_dry_run).await?);
            }
            job.set("files", &trees[&key]);
        }
        Ok(())
    }

    /// Sends the jobs, as `user`'s unless they name another, and passes on any warnings.
    pub async fn send(mut self, session: &Session<'_>, user: Option<String>) -> Result<Accepted> {
        self.address(user);
        let accepted = session.client().await?.submit(&self).await?;
        self.warnings.extend(accepted.warnings.iter().cloned());
        self.warn();
        if accepted.duplicate {
            note("this key was used before, so the id is the first job's");
        }
        Ok(accepted)
    }

    fn warn(&self) {
        let warnings = self.warnings.iter().filter(|warning| *warning != spec::UNREAD_DIRECTIVES);
        warnings.for_each(|warning| note(format_args!("warning: {warning}")));
    }

    /// The scheduler's account of what would become of the jobs.
    pub async fn dry_run(self, session: &Session<'_>, user: Option<String>) -> Result<Raw<answer::DryRun>> {
        let request = op::DryRun { jobs: self.into_message(user)? };
        Ok(session.client().await?.call_raw(&request).await?)
    }

    /// The jobs as a part of a request. It passes on the warnings.
    pub fn into_message(mut self, user: Option<String>) -> Result<Box<serde_json::value::RawValue>> {
        self.address(user);
        self.warn();
        Ok(serde_json::value::to_raw_value(&self)?)
    }

    fn address(&mut self, user: Option<String>) {
        for job in &mut self.jobs {
            job.set_default("user", &user);
            // The command decides for itself what to wait for.
            job.remove("reply");
        }
    }

    /// The least and the most tasks of the first job, if it is a gang.
    pub fn nodes(&self) -> Option<[u32; 2]> {
        let (job, _) = spec::parse(&json::to_bytes(self.jobs.first()?)).ok()?.jobs.pop()?;
        job.is_gang().then(|| job.node_range.unwrap_or([job.task_count() as u32; 2]))
    }
}

impl Serialize for Submission {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.jobs[..] {
            [job] if !self.is_list => job.serialize(serializer),
            jobs => jobs.serialize(serializer),
        }
    }
}
