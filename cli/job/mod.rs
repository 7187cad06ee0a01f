//! Puts jobs together from files, flags and the caller's surroundings.
//!
//! Flags win over a file, and a file over the surroundings. Values are checked in one place only:
//! by the parser that the scheduler uses too.

mod each;
mod file;
mod flags;
mod place;
mod surroundings;
mod toml;
mod yaml;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use fairq_common::api::{Raw, answer, op};
use fairq_common::{Accepted, Json, json, spec};
use serde::de::{self, MapAccess};
use serde::{Deserialize, Deserializer, Serialize};

pub use self::flags::{Flags, command_of};
pub use self::surroundings::login_name;
use crate::output::note;
use crate::session::Session;

/// A job's fields, not yet checked.
#[derive(Clone, Default, Serialize)]
pub struct Draft(BTreeMap<String, Json>);

/// One message for the submit queue.
pub struct Submission {
    pub jobs: Vec<Draft>,
    is_list: bool,
}

impl Submission {
    /// The jobs of `files`, or without any the one job that the flags describe.
    pub fn build(files: &[PathBuf], flags: &Flags, command: &[String]) -> Result<Self> {
        let given = flags.fields(command)?;
        let complete = |submission: &mut Self| {
            for job in &mut submission.jobs {
                job.overlay(&given);
                surroundings::add(job, flags.export);
            }
            submission.check()
        };
        if files.is_empty() {
            if !given.has_program() {
                bail!("there is nothing to run; give a command after --, as in `-- python train.py`");
            }
            let mut submission = Self { jobs: vec![Draft::default()], is_list: false };
            return complete(&mut submission).map(|()| submission);
        }
        let mut all = Self { jobs: Vec::new(), is_list: files.len() > 1 };
        for path in files {
            let read = || file::read(path).and_then(|mut one| complete(&mut one).map(|()| one));
            let one = read().with_context(|| file::label(path))?;
            all.jobs.extend(one.jobs);
            all.is_list |= one.is_list;
        }
        Ok(all)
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

    fn check(&self) -> Result<()> {
        spec::parse(&json::to_bytes(self)).map(drop).map_err(|refusal| anyhow!(refusal))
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

impl Draft {
    const PROGRAMS: [&str; 3] = ["command", "script", "function"];

    pub fn get<T: de::DeserializeOwned>(&self, field: &str) -> Option<T> {
        self.0.get(field)?.parse().ok()?
    }

    pub fn has(&self, field: &str) -> bool {
        self.0.get(field).is_some_and(|value| value.text() != "null")
    }

    /// A value of `None`, or an empty list or map, sets nothing.
    pub fn set(&mut self, field: &str, value: &impl Serialize) {
        let value = Json::of(value);
        if field == "input" && value.text() != "null" || !["null", "[]", "{}"].contains(&value.text()) {
            self.0.insert(field.into(), value);
        }
    }

    pub fn set_default(&mut self, field: &str, value: &impl Serialize) {
        if !self.has(field) {
            self.set(field, value);
        }
    }

    pub fn remove(&mut self, field: &str) {
        self.0.remove(field);
    }

    fn has_program(&self) -> bool {
        Self::PROGRAMS.iter().any(|field| self.has(field))
    }

    /// Maps such as `env` are merged, and other fields replaced.
    fn overlay(&mut self, over: &Self) {
        if over.has_program() {
            self.0.retain(|field, _| !Self::PROGRAMS.contains(&field.as_str()));
        }
        for (field, value) in &over.0 {
            match (self.get::<Self>(field), over.get::<Self>(field)) {
                (Some(mut map), Some(more)) if field != "input" => {
                    map.0.extend(more.0);
                    self.set(field, &map);
                }
                _ => self.set(field, value),
            }
        }
    }
}

/// Unlike a plain map, it refuses a field that is given twice.
impl<'de> Deserialize<'de> for Draft {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Draft {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a job, with fields such as command")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some((field, value)) = map.next_entry::<String, _>()? {
            if self.0.insert(field.clone(), value).is_some() {
                return Err(de::Error::custom(format!("{field} is given twice")));
            }
        }
        Ok(self)
    }
}
