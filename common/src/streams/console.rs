//! What a stream to a task's console carries: records, each a byte for its kind, four for its length, and its bytes.

use serde::{Deserialize, Serialize};

/// What a task has in place of an empty stdin.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Terminal,
    Stdin,
}

/// A terminal's columns and rows.
pub type Size = (u16, u16);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Greeting {
    pub size: Option<Size>,
    /// The value for `TERM`, if the task has yet to start.
    pub term: Option<String>,
    /// How much of the terminal's output the client has already.
    pub from: u64,
    /// The attempt whose terminal has given this client up. It enters no other, and replaces nobody.
    pub rejoins: Option<u32>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// Stdin, stdout, or a terminal's input or output.
    Bytes(Vec<u8>),
    Stderr(Vec<u8>),
    Note(Note),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// The keeper's first record. So much output came before what follows.
    Begins {
        at: u64,
        kind: Kind,
        attempt: u32,
    },
    Resize(Size),
    /// Stdin has no more. A stream that closes without this was cut.
    InputEnds,
    /// The keeper's last record, with the code of a task that has ended by itself.
    Exit(Option<i32>),
    /// Another client has the terminal now.
    Replaced,
}

#[cfg(feature = "client")]
mod io {
    use std::io::{ErrorKind, Result};

    use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

    use super::Record;
    use crate::{json, limits};

    impl Record {
        pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
            let (kind, length) = (from.read_u8().await?, from.read_u32().await? as usize);
            let mut bytes =
                if length <= limits::STREAM_WINDOW { vec![0; length] } else { Err(ErrorKind::InvalidData)? };
            from.read_exact(&mut bytes).await?;
            Ok(match kind {
                0 => Self::Bytes(bytes),
                1 => Self::Stderr(bytes),
                // A note of a later release is passed over.
                _ => serde_json::from_slice(&bytes).map_or(Self::Bytes(Vec::new()), Self::Note),
            })
        }

        pub async fn write(&self, to: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
            let (kind, bytes) = match self {
                Self::Bytes(bytes) => (0, bytes),
                Self::Stderr(bytes) => (1, bytes),
                Self::Note(note) => (2, &json::to_bytes(note)),
            };
            to.write_all(&[&[kind][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()).await
        }
    }
}
