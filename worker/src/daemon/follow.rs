//! Answers one request for output, waiting for some if the task still runs.

use std::time::Duration;

use fairq_common::protocol::{LogChunk, LogRequest};
use tokio::sync::mpsc;

use super::Live;
use crate::clock::{self, ms};
use crate::logs;
use crate::state::{self, StateDir};

const LONGEST_WAIT_MS: u64 = 60_000;
/// The file is looked at often at first, for a task that is printing, and then this often.
const LONGEST_PAUSE: Duration = ms(50);

pub async fn answer(request: LogRequest, state: StateDir, mut live: Live, answers: mpsc::Sender<LogChunk>) {
    let LogRequest { id, token, job, task, attempt, stream, offset, wait_ms } = request;
    let path = logs::path(&state, &state::attempt_name(job, task, attempt, token), stream);
    let deadline = clock::now() + ms(wait_ms.min(LONGEST_WAIT_MS));
    let mut pause = ms(2);
    loop {
        // Room is taken before reading, which bounds the output in memory. Without a broker the
        // asker gives up, and so does this.
        let Ok(Ok(room)) = tokio::time::timeout(ms(10_000), answers.reserve()).await else { return };
        // Decided before reading, so that the last read sees the last bytes.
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
