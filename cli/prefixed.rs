//! Shows the output of several tasks at once, with each line marked by where it came from.

use std::time::Duration;

use anyhow::Result;
use fairq_common::logs::Stream;
use fairq_common::{Error, JobId};
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

use crate::follow::{self, print_to};
use crate::output::note;
use crate::session::Session;

/// A longer line is broken, so that a task that never ends one is still shown.
const LINE_BYTES: usize = 64 << 10;
const ASKING_PAUSE: Duration = Duration::from_millis(250);

/// Prints both streams of a task until it has ended. An empty prefix leaves the bytes as they are.
pub async fn follow(session: &Session<'_>, job: JobId, task: u64, prefix: &str) -> Result<()> {
    let copy = async |stream: Stream| {
        let mut lines = Lines { prefix, rest: Vec::new() };
        let followed = follow::copy(session, job, Some(task), stream, |chunk| {
            if let Some(gap) = &chunk.gap {
                note(format_args!("{prefix}{gap}"));
            }
            match prefix {
                "" => print_to(stream, &chunk.bytes),
                _ => print_to(stream, &lines.take(&chunk.bytes, chunk.log.eof)),
            }
        });
        followed.await
    };
    tokio::try_join!(copy(Stream::Stdout), copy(Stream::Stderr)).map(drop)
}

/// Follows each rank that a gang can have. A launch may leave out those from `least` on, and a later one have them.
pub async fn follow_gang(session: &Session<'_>, job: JobId, [least, most]: [u32; 2], name: &str) -> Result<()> {
    let is_missing =
        |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Refused(it)) if it.code == "not_found");
    // The ranks that are left out ask one at a time, however many they are.
    let asking = Mutex::new(());
    let show = async |rank: u32| loop {
        match follow(session, job, rank.into(), &format!("[{name}{rank}] ")).await {
            Err(error) if rank >= least && is_missing(&error) => {}
            result => return result,
        }
        loop {
            let _turn = asking.lock().await;
            let status = session.status(job).await?;
            if status.nodes > Some(rank) {
                break;
            } else if status.state.is_final() {
                return Ok(());
            }
            tokio::time::sleep(ASKING_PAUSE).await;
        }
    };
    try_join_all((0..most).map(show)).await.map(drop)
}

struct Lines<'a> {
    prefix: &'a str,
    /// The start of a line whose end has not come.
    rest: Vec<u8>,
}

impl Lines<'_> {
    /// The lines that these bytes complete. A carriage return ends one too, for progress bars.
    fn take(&mut self, bytes: &[u8], is_last: bool) -> Vec<u8> {
        let mut whole = Vec::new();
        for (at, byte) in bytes.iter().enumerate() {
            self.rest.push(*byte);
            if *byte == b'\n' || (*byte == b'\r' && bytes.get(at + 1) != Some(&b'\n')) || self.rest.len() >= LINE_BYTES
            {
                self.end_line(&mut whole);
            }
        }
        if is_last && !self.rest.is_empty() {
            self.end_line(&mut whole);
        }
        whole
    }

    fn end_line(&mut self, whole: &mut Vec<u8>) {
        whole.extend(self.prefix.as_bytes());
        whole.append(&mut self.rest);
        whole.extend((!matches!(whole.last(), Some(b'\n' | b'\r'))).then_some(b'\n'));
    }
}

#[test]
fn only_whole_lines_are_given_out() {
    let mut lines = Lines { prefix: "[a] ", rest: Vec::new() };
    assert_eq!(lines.take(b"one\r\ntw", false), b"[a] one\r\n");
    assert_eq!(lines.take(b"o\n\n5%\r\xff", false), b"[a] two\n[a] \n[a] 5%\r");
    assert_eq!(lines.take(b"", true), b"[a] \xff\n");
    assert_eq!(lines.take(&[b'x'; LINE_BYTES + 1], false).len(), LINE_BYTES + 5);
}
