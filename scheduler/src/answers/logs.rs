//! `logs`: output is read from the worker that holds it, or from the tail that is stored with the
//! result when that is enough, or all that is left.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::protocol::{LogChunk, LogRequest, Order, Orders, Stream, Tail};
use fairq_common::request::LogQuery;
use fairq_common::{JobId, Refusal, State, text, view};
use fairq_core::Sender;
use fairq_core::jobs::peek::{From, Window};
use fairq_core::jobs::task::{AttemptRecord, TaskRecord};
use tokio::time::{Instant, timeout, timeout_at};

use super::job::peek;
use crate::broker::Batch;
use crate::handle::{Handle, lock};

const WORKER_PATIENCE: Duration = Duration::from_secs(3);
/// A worker that has nothing more, before the wait is over, is about to report the attempt's end.
const END_PATIENCE: Duration = Duration::from_millis(200);

pub async fn read(handle: &Handle, sender: &Sender, job: JobId, query: LogQuery) -> Result<view::Log, Refusal> {
    let deadline = Instant::now() + Duration::from_millis(query.wait_ms);
    loop {
        let mut changes = handle.watch_job(job);
        let (index, task) = find_task(handle, sender, job, query.task).await?;
        let mut log = view::Log { state: task.state, attempts: task.attempts_made(), ..view::Log::default() };
        (log.offset, log.next_offset) = (query.offset, query.offset);
        let attempt = task.attempts.iter().rfind(|attempt| query.attempt.is_none_or(|number| number == attempt.number));
        log.attempt = attempt.map_or(0, |attempt| attempt.number);
        let source = |attempt| Source { handle, job, index, attempt, query: &query };
        let mut until = deadline;
        match attempt {
            Some(attempt) if attempt.state.is_final() => return Ok(source(attempt).read_ended(log).await),
            Some(attempt) if attempt.state == State::Running => {
                let chunk = source(attempt).ask(deadline.saturating_duration_since(Instant::now())).await;
                let chunk = chunk.map_err(|cause| Refusal::new("unavailable", cause))?;
                if !chunk.bytes.is_empty() {
                    return Ok(fill(log, chunk.offset, &chunk.bytes));
                }
                until = until.min(Instant::now() + END_PATIENCE);
            }
            None if query.attempt.is_some() && task.state.is_final() => {
                let made = text::count(task.attempts_made().into(), "attempt");
                return Err(
                    Refusal::new("not_found", format!("task {index} of job {job} has had {made}")).at("attempt")
                );
            }
            None if task.state.is_final() => return Ok(view::Log { eof: true, ..log }),
            _ => {}
        }
        if timeout_at(until, changes.changed()).await.is_err() && Instant::now() >= deadline {
            return Ok(log);
        }
    }
}

async fn find_task(
    handle: &Handle,
    sender: &Sender,
    job: JobId,
    index: Option<u64>,
) -> Result<(u64, TaskRecord), Refusal> {
    let mut peek =
        peek(handle, sender, job, Window { from: index.map_or(From::Start, From::Index), limit: 1, state: None })
            .await?;
    let found = peek.tasks.pop_first().map(|(position, task)| (peek.spec.index_at(position), task));
    found.filter(|(found, _)| index.is_none_or(|index| index == *found)).ok_or_else(|| {
        let message = format!(
            "job {job} has no record of task {}; its tasks are {}",
            index.unwrap_or(0),
            text::excerpt(&peek.spec.indices().to_string())
        );
        Refusal::new("not_found", message).at("task")
    })
}

struct Source<'a> {
    handle: &'a Handle,
    job: JobId,
    index: u64,
    attempt: &'a AttemptRecord,
    query: &'a LogQuery,
}

impl Source<'_> {
    async fn read_ended(&self, log: view::Log) -> view::Log {
        let (outcome, offset) = (&self.attempt.outcome, self.query.offset);
        let Tail { size, bytes } = if self.query.stream == Stream::Stdout { &outcome.stdout } else { &outcome.stderr };
        let tail_start = size.saturating_sub(bytes.len() as u64);
        let from_tail = |log| {
            fill(
                view::Log { eof: true, ..log },
                offset.max(tail_start),
                bytes.get(offset.saturating_sub(tail_start) as usize..).unwrap_or_default(),
            )
        };
        if offset >= tail_start && !self.attempt.is_lost {
            return from_tail(log);
        }
        let note = match self.ask(Duration::ZERO).await {
            Ok(chunk) if !chunk.bytes.is_empty() => {
                let eof = !self.attempt.is_lost && chunk.offset + chunk.bytes.len() as u64 >= *size;
                return fill(view::Log { eof, ..log }, chunk.offset, &chunk.bytes);
            }
            Ok(_) if self.attempt.is_lost => None,
            Ok(_) => Some(format!("worker {} no longer has this output", self.attempt.site.worker)),
            Err(cause) => Some(cause),
        };
        let kept = if bytes.is_empty() { "" } else { "; only its end was stored" };
        from_tail(view::Log { note: note.map(|note| note + kept), ..log })
    }

    async fn ask(&self, wait: Duration) -> Result<LogChunk, String> {
        let (handle, site) = (self.handle, &self.attempt.site);
        let (worker, name) = (&site.worker, site.worker.clone());
        let found = handle
            .inspect(move |cluster| {
                Ok(cluster.contact_of(&name).map(|(to, login)| (to, login.to_owned(), cluster.now())))
            })
            .await;
        let (to, login, sent_at) = found
            .map_err(|refusal| refusal.message)?
            .ok_or_else(|| format!("worker {worker}, which has the output, is gone"))?;
        let (id, answer) = lock(&handle.log_reads).expect(login);
        let request = LogRequest {
            id,
            token: site.token,
            job: self.job,
            task: self.index,
            attempt: self.attempt.number,
            stream: self.query.stream,
            offset: self.query.offset,
            wait_ms: wait.as_millis() as u64,
        };
        let orders = Orders::new(handle.epoch, Some(to), sent_at, vec![Order::ReadLog(request)]);
        handle.outbox.send(Batch { orders: vec![orders], ..Batch::default() }).await;
        match timeout(wait + WORKER_PATIENCE, answer).await {
            Ok(Ok(LogChunk { error: Some(error), .. })) => {
                Err(format!("worker {worker} can't read the output: {error}"))
            }
            Ok(Ok(chunk)) => Ok(chunk),
            _ => Err(format!("worker {worker}, which has the output, does not answer")),
        }
    }
}

fn fill(log: view::Log, offset: u64, bytes: &[u8]) -> view::Log {
    // A character that is cut in two waits for the next answer, so that `text` can be joined.
    let cut = bytes
        .utf8_chunks()
        .last()
        .map(|chunk| chunk.invalid())
        .filter(|rest| str::from_utf8(rest).is_err_and(|error| error.error_len().is_none()));
    let bytes = &bytes[..bytes.len() - cut.filter(|cut| !log.eof && cut.len() < bytes.len()).map_or(0, <[u8]>::len)];
    let (text, base64) = (String::from_utf8_lossy(bytes).into_owned(), BASE64_STANDARD.encode(bytes));
    view::Log { text, base64, offset, next_offset: offset + bytes.len() as u64, ..log }
}
