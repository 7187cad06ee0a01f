//! The operations of the request queue, each declared once in [`op`] with its arguments and its answer.
//!
//! The parser, the client's typed calls, the HTTP routes and the OpenAPI document all follow from
//! those declarations. Nothing here does I/O.

pub mod answer;
pub mod argument;
pub mod event;
pub mod op;
mod raw;
mod schema;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::argument::Parameter;
pub use self::op::OPERATIONS;
pub use self::raw::Raw;
use crate::fields::{self, Fields};
use crate::json::to_bytes;
use crate::request::{CODE, Request};
use crate::{Refusal, text};

/// A request as a client sends it. It serialises to the whole message, `op` included.
pub trait Operation: Serialize {
    type Answer: Serialize + DeserializeOwned + JsonSchema;
    const DESCRIPTION: &'static Description;

    /// The body of the message that answers this operation.
    fn reply(answer: &Self::Answer) -> Vec<u8> {
        success(answer)
    }
}

/// An operation whose answer is one page of a list. The items are in the field named like the operation.
pub trait Paged: Operation {
    type Item: DeserializeOwned;

    /// The request's `cursor` and `limit`.
    fn page(&mut self) -> (&mut Option<String>, &mut Option<u64>);
}

/// An operation as data, for code that handles any of them.
#[derive(Debug)]
pub struct Description {
    /// The value of `op`.
    pub name: &'static str,
    pub summary: &'static str,
    pub parameters: &'static [Parameter],
    pub answer: AnswerSchema,
    pub timing: Timing,
    parse: fn(&Fields) -> Result<Request, Refusal>,
}

/// The schema of an answer's fields, `ok` aside, with its name in the OpenAPI document.
#[derive(Clone, Copy, Debug)]
pub struct AnswerSchema {
    pub name: &'static str,
    pub fields: fn(&mut SchemaGenerator) -> Schema,
}

impl AnswerSchema {
    pub const fn of<T: JsonSchema>(name: &'static str) -> Self {
        Self { name, fields: T::json_schema }
    }
}

/// When an operation's answer comes, which tells a client how long to wait and whether to ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// The answer comes at once, and the request is safe to repeat.
    AtOnce,
    /// The scheduler may hold the request for some seconds, until it has something to say.
    LongPoll,
    /// The answer comes when the job ends.
    AtTheEnd,
    /// The answer comes at once, but a repeated request would take effect twice.
    Unrepeatable,
}

/// Checks a message of the request queue.
pub fn parse(body: &[u8]) -> Result<Request, Refusal> {
    fields::document(body, CODE, |raw| {
        let fields = Fields::new(raw, CODE, String::new())?;
        let name = fields.required("op", fields.get("op", fields::string)?)?;
        let Some(operation) = OPERATIONS.iter().find(|operation| operation.name == name) else {
            let hint = text::suggestion(&name, OPERATIONS.iter().map(|operation| operation.name)).unwrap_or_default();
            return Err(Refusal::new("unknown_op", format!("unknown op {:?}{hint}", text::excerpt(&name))).at("op"));
        };
        let names: Vec<_> = operation.parameters.iter().map(|parameter| parameter.name).collect();
        fields.only(&[&["op"], &names])?;
        (operation.parse)(&fields)
    })
}

/// The body of an answer: `"ok": true`, followed by the fields of `answer`.
pub fn success(answer: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Success<'a, T> {
        ok: bool,
        #[serde(flatten)]
        answer: &'a T,
    }
    to_bytes(&Success { ok: true, answer })
}

/// The body of a refusal.
pub fn failure(error: &Refusal) -> Vec<u8> {
    #[derive(Serialize)]
    struct Failure<'a> {
        ok: bool,
        error: &'a Refusal,
    }
    to_bytes(&Failure { ok: false, error })
}

/// The refusal in the body of an answer, if it is one.
pub fn refusal_in(body: &[u8]) -> serde_json::Result<Option<Refusal>> {
    #[derive(serde::Deserialize)]
    struct Envelope {
        error: Option<Refusal>,
    }
    serde_json::from_slice(body).map(|Envelope { error }| error)
}
