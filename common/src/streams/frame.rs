//! A frame is a line of JSON, and then some of the stream's bytes. Its message's correlation id names the stream.

use serde::{Deserialize, Serialize};

use super::console::Greeting;
use crate::json::{is_default, split_head, to_bytes};
use crate::{JobId, Refusal};

/// The code of the error for a stream that its keeper no longer has.
pub const GONE: &str = "gone";

#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub head: Head,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// How many bytes the sender has sent before this frame's.
    pub at: u64,
    /// How many of the receiver's bytes the sender has consumed. Their end counts as one more.
    pub got: u64,
    /// The sender's bytes end with this frame's.
    #[serde(skip_serializing_if = "is_default")]
    pub is_last: bool,
    /// How often the sender has gone back.
    #[serde(skip_serializing_if = "is_default")]
    pub round: u32,
    /// Bytes of that round were lost, so the receiver must go back to `got`.
    #[serde(skip_serializing_if = "is_default")]
    pub again: Option<u32>,
    /// The client wants an answer.
    #[serde(skip_serializing_if = "is_default")]
    pub is_ping: bool,
    /// A client sends this until it hears the keeper, and again after any silence.
    #[serde(skip_serializing_if = "is_default")]
    pub open: Option<Box<Open>>,
    /// The stream is over, and all of the sender's bytes have arrived.
    #[serde(skip_serializing_if = "is_default")]
    pub is_closed: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub job: JobId,
    pub task: u64,
    pub to: Target,
    /// The keeper must have the stream already.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resumes: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A number, or one of the task's `ports`.
    Port(String),
    /// The task's terminal, or its stdin and its output.
    Console(Greeting),
}

impl Frame {
    pub fn ending(result: Result<(), Refusal>) -> Self {
        Self { head: Head { is_closed: result.is_ok(), error: result.err(), ..Head::default() }, bytes: Vec::new() }
    }

    pub fn write(&self) -> Vec<u8> {
        [&to_bytes(&self.head), &b"\n"[..], &self.bytes].concat()
    }

    pub fn read(mut message: Vec<u8>) -> Result<Self, Refusal> {
        let (head, length) = Head::of(&message)?;
        message.drain(..length);
        Ok(Self { head, bytes: message })
    }
}

impl Head {
    /// Also gives its length in the message.
    pub fn of(message: &[u8]) -> Result<(Self, usize), Refusal> {
        split_head(message)
            .map_err(|cause| Refusal::new("invalid_request", format!("the frame can't be read: {cause}")))
    }

    pub fn is_final(&self) -> bool {
        self.is_closed || self.error.is_some()
    }
}
