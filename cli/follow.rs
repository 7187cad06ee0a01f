//! Copies a task's output to this process's own.

use anyhow::Result;
use fairq_common::JobId;
use fairq_common::logs::{Attempts, Chunk, Reader, Stream};

use crate::output::{eprint_bytes, note, note_once, print_bytes};
use crate::session::Session;

/// A first guess at the length of a line.
const LINE_BYTES: u64 = 4096;
const LONGEST_TAIL_BYTES: u64 = 16 << 20;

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

/// The last lines of the output that there is now. The reader is left after them.
pub async fn last_lines(reader: &mut Reader, lines: usize) -> Result<Vec<u8>> {
    let (start, mut bytes) = (reader.offset, LINE_BYTES.saturating_mul(lines as u64 + 1));
    loop {
        let (mut attempt, mut end) = (reader.clone(), Vec::new());
        attempt.skip_to_last(bytes).await?;
        let has_all = attempt.offset == start;
        while let Some(chunk) = attempt.next_written().await? {
            chunk.gap.iter().for_each(note_once);
            end.extend(chunk.bytes);
        }
        let first = start_of_last(&end, lines);
        if first > 0 || has_all || bytes >= LONGEST_TAIL_BYTES {
            (reader.attempt, reader.offset) = (attempt.attempt, attempt.offset);
            return Ok(end.split_off(first));
        }
        bytes *= 16;
    }
}

/// Where the last `lines` start.
pub fn start_of_last(text: &[u8], lines: usize) -> usize {
    let ends = text.iter().enumerate().rev().filter(|(at, byte)| **byte == b'\n' || at + 1 == text.len());
    ends.map(|(at, _)| at + 1).nth(lines).unwrap_or(0)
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
