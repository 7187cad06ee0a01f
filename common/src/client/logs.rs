//! Reads one stream of a task's output through the scheduler.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::time::{Instant, sleep_until};

use super::{Client, unreadable};
use crate::api::{Raw, op};
pub use crate::protocol::Stream;
use crate::view::Log;
use crate::{Error, JobId, limits, units};

const LONG_POLL: Duration = Duration::from_secs(3);
/// The time for the scheduler to hear from the worker, on top of the long poll.
const PATIENCE: Duration = Duration::from_secs(7);
/// The least time between two answers that bring nothing.
const IDLE_PAUSE: Duration = Duration::from_millis(200);
/// An answer with this many bytes was probably cut, so more is waiting.
const FULL_CHUNK_BYTES: u64 = limits::LOG_CHUNK_BYTES / 4 * 3;

/// Which attempts to follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Attempts {
    /// Every attempt, from the first.
    All,
    /// The reader's attempt, and those after it.
    Onwards,
    /// The reader's attempt alone.
    One,
}

#[derive(Clone)]
pub struct Reader {
    client: Client,
    job: JobId,
    task: Option<u64>,
    stream: Stream,
    /// The attempt to read, which is the latest if `None`.
    pub attempt: Option<u32>,
    pub offset: u64,
    /// How long the scheduler holds a follower's request while there is no output.
    pub long_poll: Duration,
    /// If set, a follower that is far behind skips to this many bytes before the end.
    pub tail_bytes: Option<u64>,
    has_ended: bool,
    paused_until: Option<Instant>,
    last_gap: Option<String>,
}

pub struct Chunk {
    pub answer: Raw<Log>,
    pub log: Log,
    pub bytes: Vec<u8>,
    /// How many bytes before these were passed over, or are gone.
    pub skipped: u64,
    /// What is missing before these bytes, and why.
    pub gap: Option<String>,
    /// The attempt that a follower goes on with, when these bytes end theirs.
    pub next_attempt: Option<u32>,
}

impl Reader {
    /// Without a `task` it reads the job's first.
    pub fn new(client: &Client, job: JobId, task: Option<u64>, stream: Stream) -> Self {
        Self {
            client: client.clone(),
            job,
            task,
            stream,
            attempt: None,
            offset: 0,
            long_poll: LONG_POLL,
            tail_bytes: None,
            has_ended: false,
            paused_until: None,
            last_gap: None,
        }
    }

    /// The next of the output that there is now, or `None` after its end.
    pub async fn next_written(&mut self) -> Result<Option<Chunk>, Error> {
        if self.has_ended {
            return Ok(None);
        }
        let chunk = self.read(self.offset, Duration::ZERO).await?;
        self.move_past(&chunk.log);
        self.has_ended = chunk.log.eof || chunk.bytes.is_empty();
        Ok(Some(chunk))
    }

    /// Moves on to where about `bytes` of the output that there is now are left.
    pub async fn skip_to_last(&mut self, bytes: u64) -> Result<(), Error> {
        let first = self.read(self.offset, Duration::ZERO).await?;
        if first.is_full() {
            self.offset = self.read_tail(first.log.next_offset, bytes).await?.log.offset;
        }
        Ok(())
    }

    /// The next output as it comes, through any outage, or `None` once the last attempt has ended.
    pub async fn follow(&mut self, attempts: Attempts) -> Result<Option<Chunk>, Error> {
        let mut retries = self.client.retries();
        loop {
            if let Some(result) = retries.settle(self.try_follow(attempts).await).await {
                return result;
            }
        }
    }

    /// Like [`Reader::follow`], but an outage is an error, after which it can be called again.
    pub async fn try_follow(&mut self, attempts: Attempts) -> Result<Option<Chunk>, Error> {
        if self.has_ended {
            return Ok(None);
        }
        if let Some(until) = self.paused_until.take() {
            sleep_until(until).await;
        }
        let asked = Instant::now();
        let mut chunk = self.poll().await?;
        if attempts == Attempts::All && self.attempt.is_none() && chunk.log.attempt > 1 {
            self.attempt = Some(1);
            chunk = self.poll().await?;
        }
        if let Some(bytes) = self.tail_bytes.filter(|_| chunk.is_full()) {
            chunk = self.read_tail(chunk.log.next_offset, bytes).await?;
        }
        chunk.gap = chunk.gap.take().filter(|gap| self.last_gap.replace(gap.clone()).as_ref() != Some(gap));
        self.move_past(&chunk.log);
        let Log { eof, attempt, attempts: latest, state, .. } = chunk.log;
        let is_last = attempts == Attempts::One || (state.is_final() && latest <= attempt);
        if (eof && is_last) || (attempt == 0 && state.is_final()) {
            self.has_ended = true;
        } else if eof && latest > attempt {
            (self.attempt, self.offset) = (Some(attempt + 1), 0);
            chunk.next_attempt = self.attempt;
        } else if chunk.bytes.is_empty() {
            self.paused_until = Some(asked + IDLE_PAUSE);
        }
        Ok(Some(chunk))
    }

    /// Waits for output. A worker that is gone for good ends the output once its attempt has ended.
    async fn poll(&self) -> Result<Chunk, Error> {
        let refusal = match self.read(self.offset, self.long_poll).await {
            // `busy` is about the scheduler's load, and says nothing of the worker.
            Err(Error::Refused(refusal)) if refusal.code == "unavailable" => refusal,
            other => return other,
        };
        let job = self.client.status(self.job).await?;
        let task = job.tasks.iter().find(|task| self.task.is_none_or(|index| index == task.index));
        let (state, latest) = task.map_or((job.state, 0), |task| (task.state, task.attempt));
        let attempt = self.attempt.unwrap_or(latest);
        if !state.is_final() && attempt >= latest {
            return Err(refusal.into());
        }
        // The worker may have come back, and reported the end, while the status was read.
        match self.read(self.offset, self.long_poll).await {
            Err(Error::Refused(again)) if again.code == "unavailable" => {}
            other => return other,
        }
        let (offset, note) = (self.offset, Some(format!("output may be missing: {refusal}")));
        let end =
            Log { offset, next_offset: offset, attempt, eof: true, state, attempts: latest, note, ..Log::default() };
        self.chunk(Raw::of(&end))
    }

    /// Reads the last `bytes` of output that has `reached` bytes or more. No answer gives its size, so
    /// the end is searched for, in strides that double and then halve.
    async fn read_tail(&self, mut reached: u64, bytes: u64) -> Result<Chunk, Error> {
        let mut beyond = u64::MAX;
        while beyond.saturating_sub(reached) > bytes {
            let probe = reached + (reached - self.offset).min((beyond - reached) / 2);
            match self.read(probe, Duration::ZERO).await? {
                chunk if chunk.bytes.is_empty() => beyond = probe,
                chunk if chunk.is_full() => reached = chunk.log.next_offset,
                chunk => (reached, beyond) = (chunk.log.next_offset, chunk.log.next_offset),
            }
        }
        self.read(reached.saturating_sub(bytes).max(self.offset), Duration::ZERO).await
    }

    async fn read(&self, offset: u64, wait: Duration) -> Result<Chunk, Error> {
        let request = op::Logs {
            job: self.job.into(),
            task: self.task,
            attempt: self.attempt,
            stream: Some(self.stream),
            offset: Some(offset),
            wait: Some(wait.as_millis() as u64),
        };
        self.chunk(self.client.request_within(&request, wait + PATIENCE).await?)
    }

    fn chunk(&self, answer: Raw<Log>) -> Result<Chunk, Error> {
        let log = answer.read()?;
        let bytes = BASE64_STANDARD.decode(&log.base64).map_err(unreadable)?;
        let skipped = log.offset.saturating_sub(self.offset);
        let gap =
            log.note.clone().or_else(|| (skipped > 0).then(|| format!("{} of output is gone", units::size(skipped))));
        Ok(Chunk { answer, log, bytes, skipped, gap, next_attempt: None })
    }

    fn move_past(&mut self, log: &Log) {
        if log.attempt > 0 {
            (self.attempt, self.offset) = (Some(log.attempt), log.next_offset.max(self.offset));
        }
    }
}

impl Chunk {
    fn is_full(&self) -> bool {
        !self.log.eof && self.bytes.len() as u64 > FULL_CHUNK_BYTES
    }
}
