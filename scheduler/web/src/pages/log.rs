//! A task's output: followed from near its end, or downloaded whole.

use std::convert::Infallible;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::view::Log;
use fairq_common::{Client, Refusal};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

use super::live::UNBUFFERED;
use super::{Problem, Visit, given};
use crate::ask::{self, PATIENCE};

/// A page shows about this much of the end.
const SHOWN_BYTES: u64 = 128 << 10;
const WAIT: Duration = Duration::from_secs(10);
/// Between two reads, so that a talkative task costs the leader a few requests a second.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Source {
    client: Client,
    request: Value,
}

/// Each event is JSON: the `stream`, its new `text`, whether bytes were `skipped` before it, and any `note`.
/// The last is `end`.
pub(super) async fn follow(Extension(visit): Extension<Visit>, Path(job): Path<String>) -> impl IntoResponse {
    let [out, err] = ["stdout", "stderr"].map(|stream| Box::pin(Source::new(&visit, &job, stream).follow()));
    let all = stream::select(out, err).chain(stream::iter([json!("end")]));
    let events = all.map(|data| Ok::<_, Infallible>(Event::default().data(data.to_string())));
    ([UNBUFFERED], Sse::new(events).keep_alive(KeepAlive::default()))
}

/// What there is now.
pub(super) async fn download(Extension(visit): Extension<Visit>, Path(job): Path<String>) -> Result<Response, Problem> {
    let mut source = Source::new(&visit, &job, given(&visit.params.stream).unwrap_or("stdout"));
    let first = source.read(0, Duration::ZERO).await?;
    source.request["attempt"] = json!(Some(first.attempt).filter(|attempt| *attempt > 0));
    let chunks = stream::try_unfold((source, Some(first)), async |(source, log)| {
        let Some(log) = log else { return Ok::<_, Refusal>(None) };
        let has_more = !log.eof && log.next_offset > log.offset;
        let next = if has_more { Some(source.read(log.next_offset, Duration::ZERO).await?) } else { None };
        let mut bytes = log.note.map(|note| format!("[fairq: {note}]\n").into_bytes()).unwrap_or_default();
        bytes.extend(BASE64_STANDARD.decode(log.base64).unwrap_or_default());
        Ok(Some((bytes, (source, next))))
    });
    Ok(([("content-type", "text/plain; charset=utf-8")], Body::from_stream(chunks)).into_response())
}

impl Source {
    fn new(visit: &Visit, job: &str, stream: &str) -> Self {
        let (task, attempt) = (given(&visit.params.task), given(&visit.params.attempt));
        let request = json!({"op": "logs", "job": job, "task": task, "attempt": attempt, "stream": stream});
        Self { client: visit.visitor.client.clone(), request }
    }

    async fn read(&self, offset: u64, wait: Duration) -> Result<Log, Refusal> {
        let mut request = self.request.clone();
        (request["offset"], request["wait"]) = (offset.into(), wait.as_secs().into());
        self.client.request_within(&request, PATIENCE + wait).await.map_err(ask::refusal)
    }

    fn follow(self) -> impl Stream<Item = Value> {
        stream::unfold((self, Some(0), Duration::ZERO), async |(source, offset, pause)| {
            let offset = offset?;
            tokio::time::sleep(pause).await;
            let stream = source.request["stream"].clone();
            Some(match source.read_latest(offset).await {
                Ok(log) => {
                    let event =
                        json!({"stream": stream, "text": log.text, "skipped": log.offset > offset, "note": log.note});
                    (event, (source, (!log.eof).then_some(log.next_offset), PAUSE))
                }
                Err(refusal) => {
                    let event = json!({"stream": stream, "text": "", "note": refusal.message});
                    (event, (source, refusal.is_temporary().then_some(offset), PAUSE_AFTER_FAULT))
                }
            })
        })
    }

    /// The bytes from `offset` on, or from near the end if that is far off. No answer gives the size
    /// of the output, so the end is searched for: in strides that double, and then halve.
    async fn read_latest(&self, offset: u64) -> Result<Log, Refusal> {
        let is_full = |log: &Log| !log.eof && log.next_offset - log.offset > 3 * SHOWN_BYTES;
        let log = self.read(offset, WAIT).await?;
        if !is_full(&log) {
            return Ok(log);
        }
        // The output has `reached` bytes or more, and `beyond` or fewer.
        let (mut reached, mut beyond) = (log.next_offset, u64::MAX);
        while beyond.saturating_sub(reached) > SHOWN_BYTES {
            let probe = reached + (reached - offset).min((beyond - reached) / 2);
            match self.read(probe, Duration::ZERO).await? {
                log if log.text.is_empty() => beyond = probe,
                log if is_full(&log) => reached = log.next_offset,
                log => (reached, beyond) = (log.next_offset, log.next_offset),
            }
        }
        self.read(reached - SHOWN_BYTES, Duration::ZERO).await
    }
}
