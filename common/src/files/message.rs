//! The file store's requests and answers. A message is a JSON object, a line break, and a blob's bytes if it has any.
//!
//! Every request is safe to repeat.

use serde::{Deserialize, Serialize};

use super::Digest;
use crate::json::{is_default, split_head, to_bytes};
use crate::protocol::Token;
use crate::{JobId, Refusal, api};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    #[serde(flatten)]
    pub op: Op,
    /// Whose files they are. A grant says that itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grant: Option<Grant>,
}

/// The task for which a worker asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub token: Token,
    pub job: JobId,
    pub task: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Op {
    /// Which of these blobs must be sent? The others are kept for a while longer.
    Missing { blobs: Vec<Digest> },
    /// Stores the message's bytes, if they have this digest.
    Put { digest: Option<Digest> },
    /// A worker must name the tree that it needs the blob for.
    Get { digest: Digest, tree: Option<Digest> },
    /// A worker asks for a task's inputs and its checkpoint.
    Plan,
    /// A worker makes a whole tree its task's. Within an attempt, the highest `serial` stands.
    Keep { kind: Kind, tree: Digest, serial: u64 },
    /// Is the request with this correlation id still being worked on? If not, it or its answer was lost.
    Check { of: String },
    /// The request of that name, which is the whole message. It comes this way, since the broker stores none of these.
    SetSecret,
    /// A standby says what it would lead with. It gets no answer.
    Standby(Standby),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Collected,
    Checkpoint,
    /// A job's own snapshot, which its owner has given up.
    #[serde(skip)]
    Removed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    pub name: String,
    /// The random name that its store has.
    pub store: Option<String>,
    /// It tells secret keys apart, and reveals nothing of them.
    pub key: Option<Digest>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    #[serde(skip_serializing_if = "is_default")]
    pub digest: Option<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub missing: Option<Vec<Digest>>,
    /// For how many seconds the blobs that were named or sent are safe from cleaning.
    #[serde(skip_serializing_if = "is_default")]
    pub kept_for: Option<f64>,
    /// How many bytes the user may store in all.
    #[serde(skip_serializing_if = "is_default")]
    pub quota: Option<u64>,
    /// The folders that a task's `inputs` name.
    #[serde(skip_serializing_if = "is_default")]
    pub input_folders: Vec<String>,
    /// The trees of a task's inputs, each with the folder that it goes to.
    #[serde(skip_serializing_if = "is_default")]
    pub inputs: Vec<(String, Digest)>,
    #[serde(skip_serializing_if = "is_default")]
    pub checkpoint: Option<Digest>,
    #[serde(skip_serializing_if = "is_default")]
    pub in_hand: bool,
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

impl Request {
    pub fn new(op: Op, user: Option<String>) -> Self {
        Self { op, user, grant: None }
    }

    pub fn write(&self, bytes: &[u8]) -> Vec<u8> {
        [&to_bytes(self), &b"\n"[..], bytes].concat()
    }

    pub fn read(mut message: Vec<u8>) -> Result<(Self, Vec<u8>), Refusal> {
        let unreadable = |cause| Refusal::new("invalid_request", format!("the request can't be read: {cause}"));
        let (request, length) = split_head::<Self>(&message).map_err(unreadable)?;
        message.drain(..if matches!(request.op, Op::SetSecret) { 0 } else { length });
        Ok((request, message))
    }
}

impl Reply {
    pub fn write(answer: &Result<Self, Refusal>) -> Vec<u8> {
        match answer {
            Ok(reply) => [&api::success(reply), &b"\n"[..], &reply.bytes].concat(),
            Err(refusal) => [api::failure(refusal), b"\n".into()].concat(),
        }
    }

    pub fn read(mut message: Vec<u8>) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct Answer {
            error: Option<Refusal>,
            #[serde(flatten)]
            reply: Reply,
        }
        let unreadable = |cause| Refusal::new("internal", format!("the file store's answer can't be read: {cause}"));
        let (Answer { error, reply }, length) = split_head(&message).map_err(unreadable)?;
        message.drain(..length);
        error.map_or(Ok(Self { bytes: message, ..reply }), Err)
    }
}

#[test]
fn the_bytes_after_one_line_break_are_kept_as_they_are() {
    let bytes = |message: &[u8]| Request::read(message.into()).map(|(_, bytes)| bytes);
    assert_eq!(bytes(b"{\n \"op\": \"put\"\n}\n\n{\xff").unwrap(), b"\n{\xff");
    assert_eq!(bytes(b"{\"op\": \"put\"}\r\n\r\n").unwrap(), b"\r\n");
    assert!(bytes(b"{\"op\": \"put\"} x").unwrap_err().message.contains("no line break"));
}
