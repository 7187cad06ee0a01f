//! Answers requests for output, waiting for some if the task still runs.

use std::time::Duration;

use fairq_common::protocol::{LogChunk, LogRequest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::Live;
use crate::clock::{self, ms};
use crate::logs;
use crate::state::{self, StateDir};

const LONGEST_WAIT_MS: u64 = 60_000;
/// The file is looked at often at first, for a task that is printing, and then this often.
const LONGEST_PAUSE: Duration = ms(50);
/// With this many requests in hand, further ones wait for output only briefly.
const MOST_WAITING: usize = 1024;
const BRIEF_WAIT_MS: u64 = 250;
/// With this many in hand, further ones are refused.
const MOST_IN_HAND: usize = 4096;

pub struct LogRequests {
    state: StateDir,
    live: Live,
    answers: mpsc::Sender<LogChunk>,
    in_hand: JoinSet<()>,
    refusals: JoinSet<()>,
}

impl LogRequests {
    pub fn new(state: StateDir, live: Live, answers: mpsc::Sender<LogChunk>) -> Self {
        Self { state, live, answers, in_hand: JoinSet::new(), refusals: JoinSet::new() }
    }

    pub fn take(&mut self, mut request: LogRequest) {
        while self.in_hand.try_join_next().or_else(|| self.refusals.try_join_next()).is_some() {}
        let answers = self.answers.clone();
        if self.in_hand.len() < MOST_IN_HAND {
            if self.in_hand.len() >= MOST_WAITING {
                request.wait_ms = request.wait_ms.min(BRIEF_WAIT_MS);
            }
            self.in_hand.spawn(answer(request, self.state.clone(), self.live.clone(), answers));
        } else if self.refusals.len() < MOST_IN_HAND {
            // Where even the refusals pile up, the scheduler tells the caller that the worker didn't answer.
            let error = Some(format!("the worker has {MOST_IN_HAND} requests for output in hand; try again"));
            let refusal = LogChunk { id: request.id, offset: request.offset, bytes: Vec::new(), error };
            self.refusals.spawn(async move { _ = answers.send(refusal).await });
        }
    }
}

async fn answer(request: LogRequest, state: StateDir, mut live: Live, answers: mpsc::Sender<LogChunk>) {
    let LogRequest { id, token, job, task, attempt, stream, offset, wait_ms } = request;
    let path = logs::path(&state, &state::attempt_name(job, task, attempt, token), stream);
    let deadline = clock::now() + ms(wait_ms.min(LONGEST_WAIT_MS));
    let mut pause = ms(2);
    loop {
        // Room is taken before reading, which bounds the output in memory. Without a broker the
        // asker gives up, and so does this.
        let Ok(Ok(room)) = tokio::time::timeout(ms(10_000), answers.reserve()).await else { return };
        // This is decided before reading, so that the last read sees the last bytes.
        let is_last = !live.borrow().contains(&token) || clock::now() >= deadline;
        let file = path.clone();
        let Ok(read) = tokio::task::spawn_blocking(move || logs::read(&file, offset)).await else { return };
        match read {
            Ok((_, bytes)) if bytes.is_empty() && !is_last => drop(room),
            Ok((offset, bytes)) => return room.send(LogChunk { id, offset, bytes, error: None }),
            Err(error) => {
                let error = Some(format!("can't read {}: {error}", path.display()));
                return room.send(LogChunk { id, offset, bytes: Vec::new(), error });
            }
        }
        let ended = async { live.wait_for(|live| !live.contains(&token)).await.is_ok() };
        let _ = tokio::time::timeout(pause, ended).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

#[tokio::test]
async fn beyond_their_bounds_requests_wait_less_and_are_then_refused() {
    use fairq_common::protocol::Token;

    let dir = tempfile::tempdir().unwrap();
    let (_running, live) = tokio::sync::watch::channel([Token(0)].into());
    let (answers, mut answered) = mpsc::channel(4);
    let mut requests = LogRequests::new(StateDir(dir.path().into()), live, answers);
    for id in (0..3 * MOST_IN_HAND as u64).map(Token) {
        let (token, stream, wait_ms) = (Token(0), Default::default(), LONGEST_WAIT_MS);
        requests.take(LogRequest { id, token, job: 1, task: 0, attempt: 1, stream, offset: 0, wait_ms });
    }
    assert_eq!((requests.in_hand.len(), requests.refusals.len()), (MOST_IN_HAND, MOST_IN_HAND));
    for _ in MOST_WAITING..2 * MOST_IN_HAND {
        let chunk = tokio::time::timeout(ms(50_000), answered.recv()).await.unwrap().unwrap();
        let id = chunk.id.0 as usize;
        assert!(id >= MOST_WAITING && chunk.error.is_some() == (id >= MOST_IN_HAND), "{chunk:?}");
    }
}
