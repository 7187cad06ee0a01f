//! A task's output: followed from near its end, or downloaded whole.

use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::Path;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use fairq_common::Refusal;
use fairq_common::api::argument::{Argument, AttemptNumber, Number, StreamName};
use fairq_common::logs::{self, Attempts, Chunk, Reader};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;

use super::live::UNBUFFERED;
use super::{Problem, Visit, argument};
use crate::bounds::Place;
use crate::errors;

/// A page shows about this much of the end.
const SHOWN_BYTES: u64 = 128 << 10;
const LONG_POLL: Duration = Duration::from_secs(10);
/// The pause between two reads, so that a talkative task costs the leader a few requests a second.
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(2);

/// What one event tells the page's script.
#[derive(Serialize)]
struct Update {
    stream: logs::Stream,
    text: String,
    /// Bytes are missing before `text`.
    skipped: bool,
    note: Option<String>,
}

/// Sends each [`Update`] as JSON, and then the string `end`.
pub(super) async fn follow(Extension(visit): Extension<Visit>, Path(job): Path<String>) -> Result<Response, Problem> {
    let updates_of = |stream| open(&visit, &job, stream).map(|reader| Box::pin(updates(reader, stream)));
    let all = stream::select(updates_of(logs::Stream::Stdout)?, updates_of(logs::Stream::Stderr)?);
    let events = all.map(|update| Event::default().json_data(update));
    let events = events.chain(stream::iter([Event::default().json_data("end")]));
    Ok(([UNBUFFERED], Sse::new(take_place(&visit)?.held_by(events)).keep_alive(KeepAlive::default())).into_response())
}

/// Sends all that has been written so far.
pub(super) async fn download(Extension(visit): Extension<Visit>, Path(job): Path<String>) -> Result<Response, Problem> {
    let mut reader = open(&visit, &job, argument::<StreamName>("stream", &visit.params.stream)?.unwrap_or_default())?;
    let place = take_place(&visit)?;
    // The first read decides the status of the response.
    let first = reader.next_written().await.map_err(errors::refusal)?;
    let rest = stream::try_unfold(reader, async |mut reader| {
        Ok::<_, fairq_common::Error>(reader.next_written().await?.map(|chunk| (chunk, reader)))
    });
    let bytes = stream::iter(first.map(Ok)).chain(rest).map(|chunk| chunk.map(with_note));
    Ok(([("content-type", "text/plain; charset=utf-8")], Body::from_stream(place.held_by(bytes))).into_response())
}

fn open(visit: &Visit, job: &str, stream: logs::Stream) -> Result<Reader, Refusal> {
    let (job, task) = (Number::parse("job", job)?, argument::<Number>("task", &visit.params.task)?);
    let mut reader = visit.visitor.output(job, task, stream);
    reader.attempt = argument::<AttemptNumber>("attempt", &visit.params.attempt)?;
    Ok(reader)
}

fn take_place(visit: &Visit) -> Result<Place, Refusal> {
    visit.app.bounds.long_calls.take(visit.visitor.login.as_deref())
}

fn with_note(chunk: Chunk) -> Vec<u8> {
    let note = chunk.log.note.map(|note| format!("[fairq: {note}]\n")).unwrap_or_default();
    [note.into_bytes(), chunk.bytes].concat()
}

fn updates(mut reader: Reader, stream: logs::Stream) -> impl Stream<Item = Update> {
    (reader.long_poll, reader.tail_bytes) = (LONG_POLL, Some(SHOWN_BYTES));
    stream::unfold((reader, Some(Duration::ZERO)), move |(mut reader, pause)| async move {
        tokio::time::sleep(pause?).await;
        let (update, pause) = match reader.try_follow(Attempts::One).await.transpose()? {
            Ok(Chunk { log, skipped, .. }) => {
                (Update { stream, text: log.text, skipped: skipped > 0, note: log.note }, (!log.eof).then_some(PAUSE))
            }
            Err(error) => {
                let update = Update { stream, text: String::new(), skipped: false, note: Some(error.to_string()) };
                (update, error.is_temporary().then_some(PAUSE_AFTER_FAULT))
            }
        };
        Some((update, (reader, pause)))
    })
}
