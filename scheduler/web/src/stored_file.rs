//! A task's collected files, as the API and the pages read them. They need a login, even on loopback.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use fairq_common::api::op;
use fairq_common::files::Manifest;
use fairq_common::{FileChannel, JobId, Refusal, text};
use futures_util::{Stream, StreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::bounds::Place;
use crate::login::Visitor;

const IN_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
const IN_PATH: &AsciiSet = &IN_NAME.remove(b'/');
/// How many blobs of a download are on their way at once.
const WINDOW: usize = 2;
const PICTURES: [(&str, &str); 6] = [
    ("png", "image/png"),
    ("jpg", "image/jpeg"),
    ("jpeg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
    ("svg", "image/svg+xml"),
];

pub struct StoredTree {
    channel: Arc<FileChannel>,
    user: Arc<str>,
    pub attempt: u32,
    pub manifest: Manifest,
}

impl StoredTree {
    pub async fn of(visitor: &Visitor, job: JobId, task: u64) -> Result<Option<Self>, Refusal> {
        let channel = visitor.account()?.files().clone();
        let request = op::Files { job: job.into(), cursor: Some(task.to_string()), limit: Some(1), checkpoint: None };
        let (status, trees) = tokio::try_join!(visitor.call(op::Status { job: job.into() }), visitor.call(request))?;
        let Some(tree) = trees.files.first().filter(|tree| tree.task == task) else { return Ok(None) };
        let manifest = channel.manifest(Some(&status.job.user), tree.digest).await?;
        Ok(Some(Self { channel, user: status.job.user.into(), attempt: tree.attempt, manifest }))
    }

    /// A file's size, and its bytes in pieces.
    pub fn read(&self, path: &Path) -> Result<(u64, impl Stream<Item = Result<Vec<u8>, Refusal>> + use<>), Refusal> {
        let missing = || {
            Refusal::new(
                "not_found",
                format!("the task collected no file {:?}", text::excerpt(&path.to_string_lossy())),
            )
        };
        let ((size, pieces), channel, user) =
            (self.manifest.locate(path).ok_or_else(missing)?, self.channel.clone(), self.user.clone());
        let pieces = stream::iter(pieces).map(move |(digest, range)| {
            let (channel, user) = (channel.clone(), user.clone());
            let short = || Refusal::new("damaged", "a blob is shorter than its manifest says");
            async move { channel.get(Some(&user), digest).await?.get(range).map(Vec::from).ok_or_else(short) }
        });
        Ok((size, pieces.buffered(WINDOW)))
    }

    /// A job may have written anything, so a browser saves the file, or at most shows it as a picture.
    pub async fn download(&self, path: &Path, place: Place) -> Result<Response, Refusal> {
        let (size, pieces) = self.read(path)?;
        let mut pieces = Box::pin(pieces);
        // The first piece decides the status of the response.
        let first = pieces.next().await.transpose()?;
        let name = percent_encode(path.file_name().unwrap_or_default().as_bytes(), IN_NAME);
        let headers = [
            ("content-type", picture_type(path).unwrap_or("application/octet-stream").into()),
            ("content-length", size.to_string()),
            ("content-disposition", format!("attachment; filename*=UTF-8''{name}")),
            ("content-security-policy", "sandbox; default-src 'none'; style-src 'unsafe-inline'".into()),
        ];
        Ok((headers, Body::from_stream(place.held_by(stream::iter(first.map(Ok)).chain(pieces)))).into_response())
    }
}

pub fn picture_type(path: &Path) -> Option<&'static str> {
    PICTURES
        .iter()
        .find(|(end, _)| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(end)))
        .map(|(_, kind)| *kind)
}

/// A path as a part of a URL. It need not be UTF-8.
pub fn encode_path(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), IN_PATH).to_string()
}

pub fn decode_path(text: &str) -> PathBuf {
    OsString::from_vec(percent_decode_str(text).collect()).into()
}
