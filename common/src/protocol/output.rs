//! A task's output: its tail in a report, and chunks on request.

use serde::{Deserialize, Serialize};

use super::Token;
use crate::JobId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    #[default]
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogRequest {
    /// The answer repeats this, so that it can be matched with its request.
    pub id: Token,
    pub token: Token,
    pub job: JobId,
    pub task: u64,
    pub attempt: u32,
    pub stream: Stream,
    pub offset: u64,
    /// With nothing to give yet, wait this long for output or for the attempt's end.
    pub wait_ms: u64,
}

/// The end of one stream of output.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tail {
    /// The offset of the end of the stream, as `logs` counts it.
    pub size: u64,
    /// Its last bytes, at most `limits::TAIL_BYTES`.
    #[serde(with = "base64_text")]
    pub bytes: Vec<u8>,
}

/// The answer to a [`LogRequest`]. It travels apart from reports, so that it never delays one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogChunk {
    pub id: Token,
    /// Where `bytes` start: past the offset that was asked for, if the bytes between are gone.
    pub offset: u64,
    /// At most `limits::LOG_CHUNK_BYTES`. Empty if there is no file.
    #[serde(with = "base64_text")]
    pub bytes: Vec<u8>,
    /// The file could not be read.
    pub error: Option<String>,
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
