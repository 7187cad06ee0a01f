//! Copies a task's output to this process's own.

use anyhow::Result;
use fairq_common::JobId;
use fairq_common::logs::{Attempts, Chunk, Reader, Stream};

use crate::output::{eprint_bytes, note, print_bytes};
use crate::session::Session;

/// Passes on one stream of every attempt of a task, until the last has ended.
pub async fn copy(
    session: &Session<'_>,
    job: JobId,
    task: Option<u64>,
    stream: Stream,
    mut take: impl FnMut(&Chunk) -> Result<()>,
) -> Result<()> {
    let mut reader = Reader::new(session.client().await?, job, task, stream);
    while let Some(chunk) = reader.follow(Attempts::All).await? {
        take(&chunk)?;
        // A gang's tasks start their attempts together, so only the first task says so.
        if task.unwrap_or(0) == 0 {
            note_next_attempt(job, stream, &chunk);
        }
    }
    Ok(())
}

/// Only the reader of stderr announces an attempt, so that it is said once.
pub fn note_next_attempt(job: JobId, stream: Stream, chunk: &Chunk) {
    if let (Stream::Stderr, Some(attempt)) = (stream, chunk.next_attempt) {
        note(format_args!("attempt {attempt} of job {job} starts"));
    }
}

/// Prints a chunk's bytes, after a note on anything that is missing before them.
pub fn print_chunk(to: Stream, chunk: &Chunk) -> Result<()> {
    if let Some(gap) = &chunk.gap {
        note(gap);
    }
    print_to(to, &chunk.bytes)
}

pub fn print_to(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Stdout => print_bytes(bytes)?,
        Stream::Stderr => eprint_bytes(bytes),
    }
    Ok(())
}
