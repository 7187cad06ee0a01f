//! Puts jobs together from files, flags and the caller's surroundings.
//!
//! The fields flow one way. [`file`] and [`flags`] each make a [`Draft`], the flags' draft is laid over
//! each of the files', and [`surroundings`] fills in what is still missing. Values are checked in one
//! place only: by the parser that the scheduler uses too.

mod draft;
mod each;
mod file;
mod flags;
mod numbers;
mod script;
mod source;
mod surroundings;
mod toml;
mod yaml;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use fairq_common::api::{Raw, answer, op};
use fairq_common::{Accepted, Refusal, json, limits, spec, units};
use serde::Serialize;

pub use self::draft::Draft;
pub use self::flags::{Flags, command_of};
pub use self::surroundings::login_name;
use crate::output::note;
use crate::session::Session;

/// One message for the submit queue.
pub struct Submission {
    pub jobs: Vec<Draft>,
    is_list: bool,
}

impl Submission {
    /// The jobs of `files`, or without any the one job that the flags describe.
    pub fn build(files: &[PathBuf], flags: &Flags, command: &[String]) -> Result<Self> {
        let given = flags.draft(command)?;
        if files.is_empty() {
            if !given.has_program() {
                bail!("there is nothing to run; give a command after --, as in `-- python train.py`");
            }
            return Self { jobs: vec![Draft::default()], is_list: false }.complete(&given, flags);
        }
        let mut all = Self { jobs: Vec::new(), is_list: files.len() > 1 };
        for path in files {
            let read = || {
                let file::Jobs { jobs, is_list } = file::read(path)?;
                Self { jobs, is_list }.complete(&given, flags)
            };
            let one = read().with_context(|| source::label(path))?;
            all.jobs.extend(one.jobs);
            all.is_list |= one.is_list;
        }
        Ok(all)
    }

    /// Adds the flags and the surroundings to each job, and checks the result.
    fn complete(mut self, given: &Draft, flags: &Flags) -> Result<Self> {
        let mut bytes = 0;
        for (done, job) in self.jobs.iter_mut().enumerate() {
            // Each job of a list gets its own copy of a --script, so the whole could take gigabytes.
            if bytes > limits::MESSAGE_BYTES {
                let limit = units::size(limits::MESSAGE_BYTES as u64);
                let message = format!("the first {done} of its jobs are over the limit of {limit} for a message");
                bail!(Refusal::new("too_large", message));
            }
            job.overlay(given);
            surroundings::add(job, flags.export());
            bytes += job.bytes();
        }
        spec::parse(&json::to_bytes(&self)).map_err(|refusal| anyhow!(refusal))?;
        Ok(self)
    }

    /// Sends the jobs, as `user`'s unless they name another, and passes on any warnings.
    pub async fn send(mut self, session: &Session<'_>, user: Option<String>) -> Result<Accepted> {
        self.address(user);
        let accepted = session.client().await?.submit(&self).await?;
        accepted.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        if accepted.duplicate {
            note("this key was used before, so the id is the first job's");
        }
        Ok(accepted)
    }

    /// The scheduler's account of what would become of the jobs.
    pub async fn dry_run(mut self, session: &Session<'_>, user: Option<String>) -> Result<Raw<answer::DryRun>> {
        self.address(user);
        let request = op::DryRun { jobs: serde_json::value::to_raw_value(&self)? };
        Ok(session.client().await?.call_raw(&request).await?)
    }

    fn address(&mut self, user: Option<String>) {
        for job in &mut self.jobs {
            job.set_default("user", &user);
            // The command decides for itself what to wait for.
            job.remove("reply");
        }
    }

    /// The first job's `nodes`.
    pub fn nodes(&self) -> Option<u64> {
        let (job, _) = spec::parse(&json::to_bytes(self.jobs.first()?)).ok()?.jobs.pop()?;
        job.is_gang().then(|| job.task_count())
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
