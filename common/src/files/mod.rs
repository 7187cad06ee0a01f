//! What clients, workers and the file store agree on. `docs/file-protocol.md` describes it for other clients.
//!
//! The store holds *blobs*, each under the digest of its bytes. A *tree* is a folder's contents: a manifest, which
//! is a blob too, and the blobs that it lists.

mod digest;
mod manifest;
mod message;

pub use self::digest::Digest;
pub use self::manifest::{Entry, Manifest, Name, check_path};
pub use self::message::{Grant, Kind, Op, Reply, Request, Standby};
