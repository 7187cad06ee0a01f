//! Reads one stream of a task's output through the scheduler.

use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::view::Log;
use fairq_common::{Client, Error, JobId, Json, units};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::output::{eprint_bytes, note, print_bytes};
use crate::session::Session;

const LONG_POLL: Duration = Duration::from_secs(3);
/// For the scheduler to hear from the worker, on top of the long poll.
const PATIENCE: Duration = Duration::from_secs(7);
/// The least time between two answers that bring nothing.
const IDLE_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    /// Writes to our own stream of the same name.
    pub fn print(self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Stdout => print_bytes(bytes)?,
            Self::Stderr => eprint_bytes(bytes),
        }
        Ok(())
    }
}

/// Which attempts to follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Attempts {
    All,
    FromLatest,
    Only(u32),
}

pub struct Reader {
    pub job: JobId,
    pub task: Option<u64>,
    /// The latest if `None`.
    pub attempt: Option<u32>,
    pub stream: Stream,
    pub offset: u64,
    /// It doesn't announce further attempts.
    pub is_quiet: bool,
}

pub struct Chunk {
    pub answer: Json,
    pub bytes: Vec<u8>,
    /// What is missing before these bytes, and why.
    pub gap: Option<String>,
    log: Log,
}

impl Reader {
    pub fn new(job: JobId, task: Option<u64>, stream: Stream) -> Self {
        Self { job, task, attempt: None, stream, offset: 0, is_quiet: false }
    }

    /// Passes on what there is now.
    pub async fn read_all(&mut self, client: &Client, mut take: impl FnMut(&Chunk) -> Result<()>) -> Result<()> {
        loop {
            let chunk = self.read(client, Duration::ZERO).await?;
            take(&chunk)?;
            self.pass(&chunk);
            if chunk.log.eof || chunk.bytes.is_empty() {
                return Ok(());
            }
        }
    }

    /// Passes on output as it comes, through any outage, until the last attempt has ended.
    pub async fn follow(
        &mut self,
        session: &Session<'_>,
        attempts: Attempts,
        mut take: impl FnMut(&Chunk) -> Result<()>,
    ) -> Result<()> {
        let mut last_gap = None;
        loop {
            let asked = Instant::now();
            let mut chunk = session.persist(async |client| self.read_or_give_up(client).await).await?;
            if attempts == Attempts::All && self.attempt.is_none() && chunk.log.attempt > 1 {
                self.attempt = Some(1);
                continue;
            }
            chunk.gap = chunk.gap.take().filter(|gap| last_gap.replace(gap.clone()).as_ref() != Some(gap));
            take(&chunk)?;
            self.pass(&chunk);
            let Log { eof, attempt, attempts: latest, state, .. } = chunk.log;
            let is_last = matches!(attempts, Attempts::Only(_)) || (state.is_final() && latest <= attempt);
            if (eof && is_last) || (attempt == 0 && state.is_final()) {
                return Ok(());
            } else if eof && latest > attempt {
                (self.attempt, self.offset) = (Some(attempt + 1), 0);
                if self.stream == Stream::Stderr && !self.is_quiet {
                    note(format_args!("attempt {} of job {} starts", attempt + 1, self.job));
                }
            } else if chunk.bytes.is_empty() {
                sleep_until(asked + IDLE_PAUSE).await;
            }
        }
    }

    pub async fn read(&self, client: &Client, wait: Duration) -> Result<Chunk, Error> {
        let Self { job, task, attempt, stream, offset, .. } = self;
        let request = json!({
            "op": "logs", "job": job, "task": task, "attempt": attempt, "stream": stream, "offset": offset,
            "wait": wait.as_secs(),
        });
        self.chunk(client.request_within(&request, wait + PATIENCE).await?)
    }

    /// A worker that is gone for good must not hold us up once its attempt has ended.
    async fn read_or_give_up(&self, client: &Client) -> Result<Chunk, Error> {
        let refusal = match self.read(client, LONG_POLL).await {
            Err(Error::Refused(refusal)) if refusal.is_temporary() => refusal,
            other => return other,
        };
        let job = client.status(self.job).await?;
        let task = job.tasks.iter().find(|task| self.task.is_none_or(|index| index == task.index));
        let (state, latest) = task.map_or((job.state, 0), |task| (task.state, task.attempt));
        let attempt = self.attempt.unwrap_or(latest);
        if !state.is_final() && attempt >= latest {
            return Err(refusal.into());
        }
        // The worker may have come back, and reported the end, while we were asking.
        match self.read(client, LONG_POLL).await {
            Err(Error::Refused(again)) if again.is_temporary() => {}
            other => return other,
        }
        let (offset, note) = (self.offset, Some(format!("output may be missing: {refusal}")));
        let end =
            Log { offset, next_offset: offset, attempt, eof: true, state, attempts: latest, note, ..Log::default() };
        self.chunk(Json::of(&end))
    }

    fn chunk(&self, answer: Json) -> Result<Chunk, Error> {
        let unreadable = |cause: String| Error::Settings(format!("the answer to logs is unreadable: {cause}"));
        let log: Log = answer.parse().map_err(|error| unreadable(error.to_string()))?;
        let bytes = BASE64_STANDARD.decode(&log.base64).map_err(|error| unreadable(error.to_string()))?;
        let skipped = log.offset.saturating_sub(self.offset);
        let gap =
            log.note.clone().or_else(|| (skipped > 0).then(|| format!("{} of output is gone", units::size(skipped))));
        Ok(Chunk { answer, bytes, gap, log })
    }

    fn pass(&mut self, Chunk { log, .. }: &Chunk) {
        if log.attempt > 0 {
            (self.attempt, self.offset) = (Some(log.attempt), log.next_offset.max(self.offset));
        }
    }
}

impl Chunk {
    /// It ends its attempt's output.
    pub fn is_last(&self) -> bool {
        self.log.eof
    }

    pub fn print(&self, to: Stream) -> Result<()> {
        self.gap.iter().for_each(note);
        to.print(&self.bytes)
    }
}
