use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why the scheduler turned a message down: the `error` of an answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Error")]
#[non_exhaustive]
pub struct Refusal {
    /// For programs to branch on. Only `busy` and `unavailable` are worth a resend.
    pub code: String,
    /// The field at fault, when there is one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    /// In a list of jobs, the position of the one at fault, from 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// For people to read.
    pub message: String,
}

#[doc(hidden)]
impl Refusal {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), field: None, index: None, message: message.into() }
    }

    pub fn no_job(id: crate::JobId) -> Self {
        Self::new("not_found", format!("there is no job {id}; it never existed, or is past its retention")).at("job")
    }

    #[must_use]
    pub fn at(mut self, field: &str) -> Self {
        self.field = Some(field.into());
        self
    }

    /// Names the job's place when it came in a list.
    #[must_use]
    pub fn in_list(mut self, index: Option<usize>) -> Self {
        if let Some(index) = index {
            self.index = Some(index);
            self.message = format!("job [{index}] of the list: {}", self.message);
        }
        self
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self.code.as_str(), "busy" | "unavailable")
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}
