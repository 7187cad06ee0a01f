//! `after`: the jobs that a job waits for, and what each must do.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::fields::{self, Fields};
use crate::json::is_default;
use crate::view::Condition;
use crate::{JobId, limits, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct After {
    #[serde(flatten)]
    pub job: Dependency,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on: Condition,
}

/// An accepted job has an id in place of each name, and of each key whose condition is not success.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dependency {
    Id(JobId),
    Key(String),
    /// A job of the same list.
    Name(String),
}

impl After {
    pub(super) fn read(raw: &RawValue) -> Result<Self, String> {
        if !raw.get().starts_with('{') {
            return Ok(Self { job: id_or_key(raw)?, on: Condition::Success });
        }
        let read = || {
            let fields = Fields::new(raw, "", String::new())?;
            fields.only(&[&["job", "name", "on"]])?;
            fields.one_of(&["job", "name"])?;
            let job = fields.line("name", limits::LABEL_BYTES)?.map(Dependency::Name).or(fields.get("job", any_job)?);
            Ok(Self {
                job: fields.required("job", job)?,
                on: fields.choice("on", &Condition::NAMED)?.unwrap_or_default(),
            })
        };
        read().map_err(|refusal: crate::Refusal| format!("is wrong: {refusal}"))
    }

    pub(super) fn written(&self) -> Value {
        let (field, job) = match &self.job {
            Dependency::Id(id) => ("job", json!(id)),
            Dependency::Key(key) => ("job", json!(key)),
            Dependency::Name(name) => ("name", json!(name)),
        };
        if field == "job" && self.on == Condition::Success { job } else { json!({field: job, "on": self.on}) }
    }
}

pub(super) fn any_job(raw: &RawValue) -> Result<Dependency, String> {
    match fields::entries(raw).as_deref() {
        Ok([(field, name)]) if field == "name" => fields::string(name).map(Dependency::Name),
        _ => id_or_key(raw),
    }
}

fn id_or_key(raw: &RawValue) -> Result<Dependency, String> {
    match fields::string(raw) {
        Ok(key) => text::check_line(&key, limits::LABEL_BYTES).map(|()| Dependency::Key(key)),
        Err(_) => {
            fields::count(raw, 1..=limits::INDEX).map(Dependency::Id).map_err(|_| "is neither an id nor a key".into())
        }
    }
}
