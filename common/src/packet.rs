//! A message on a Unix socket of a worker's: its length in four bytes, a line of JSON, and its body.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;

use crate::json::{is_default, split_head, to_bytes};
use crate::limits;

/// The key of the one packet that a peer gets who may not use the socket. Its body says why.
pub const REFUSED: &str = "refused";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Packet {
    /// A routing key.
    #[serde(skip_serializing_if = "is_default")]
    pub key: String,
    /// A correlation id.
    pub id: String,
    /// As in AMQP: milliseconds, in digits.
    #[serde(skip_serializing_if = "is_default")]
    pub expiration: Option<String>,
    #[serde(skip)]
    pub body: Vec<u8>,
}

impl Packet {
    pub fn new(key: &str, id: &str, body: Vec<u8>) -> Self {
        Self { key: key.into(), id: id.into(), expiration: None, body }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let head = to_bytes(self);
        [&((head.len() + 1 + self.body.len()) as u32).to_be_bytes()[..], &head, b"\n", &self.body].concat()
    }

    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length = from.read_u32().await? as usize;
        // An answer may be larger than a client's message.
        let mut body =
            if length <= 4 * limits::MESSAGE_BYTES { vec![0; length] } else { Err(io::ErrorKind::InvalidData)? };
        from.read_exact(&mut body).await?;
        let (head, length) = split_head(&body).map_err(io::Error::other)?;
        body.drain(..length);
        Ok(Self { body, ..head })
    }
}

/// A name that starts with `@` is in Linux's abstract namespace, and any other is a path.
pub fn address(name: &str) -> io::Result<SocketAddr> {
    name.strip_prefix('@').map_or_else(|| SocketAddr::from_pathname(name), SocketAddr::from_abstract_name)
}

pub async fn connect(name: &str) -> io::Result<UnixStream> {
    let name = name.strip_prefix('@').map_or_else(|| name.to_owned(), |rest| format!("\0{rest}"));
    UnixStream::connect(name).await
}
