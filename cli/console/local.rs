//! Joins this process's stdin, stdout and stderr to a task's console.

use std::io::{self, IsTerminal, Read};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use fairq_common::api::op;
use fairq_common::streams::GONE;
use fairq_common::streams::console::{Greeting, Kind, Note, Record};
use fairq_common::{JobId, State, limits};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};

use super::keys::Keys;
use super::terminal::{self, Raw};
use super::{Ending, converse};
use crate::output::{ClosedPipe, escape, local_time, note};
use crate::session::Session;

const WHY_AFTER: Duration = Duration::from_millis(300);
const WHY_EVERY: Duration = Duration::from_secs(2);
/// Ctrl-C also kills the program that writes stdin. The signal must come first, or a cut input would look whole.
const BEFORE_THE_END: Duration = Duration::from_millis(50);
const END_OF_FILE_KEY: u8 = 4;
const END_OF_FILE_EVERY: Duration = Duration::from_secs(1);

pub enum Parting {
    /// The task is over, and all of its output has come. It has the code of one that ended by itself.
    Ended(Option<i32>),
    /// The task was over before it could be joined.
    Missed,
    /// The task is over, or has given this client up, and some of its output may not have come.
    Cut,
    /// The task goes on, and this command exits with that code.
    Left(u8),
}

/// What the thread that reads stdin may end with.
type Typed = io::Result<Option<Parting>>;

/// Waits for the task to start, and says why if that takes a while. It also gives the number of the attempt.
pub async fn join(session: &Session<'_>, job: JobId, task: u64) -> Result<(Parting, u32)> {
    let term = std::env::var("TERM").ok().filter(|term| term.len() < 100 && io::stdin().is_terminal());
    let ((typed, mut input), (output, mut shown)) = (mpsc::channel(1), mpsc::channel(1));
    let (streams, greeting) =
        (session.streams().await?, Greeting { size: terminal::size(), term, ..Greeting::default() });
    let mut conversation = pin!(async move { converse(streams, (job, task), greeting, &mut input, &output).await });
    let (kind, attempt) = tokio::select! {
        biased;
        Some(Record::Note(Note::Begins { kind, attempt, .. })) = shown.recv() => (kind, attempt),
        ended = &mut conversation => match (ended, shown.try_recv()) {
            (ended, Ok(Record::Note(Note::Begins { attempt, .. }))) => return Ok((parting(ended)?, attempt)),
            (Err(refusal), _) if refusal.code != GONE => return Err(refusal.into()),
            _ => return Ok((Parting::Missed, u32::MAX)),
        },
        never = explain_wait(session, job) => never,
    };
    let is_terminal = kind == Kind::Terminal;
    let mut ends = Vec::new();
    for kind in [SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit(), SignalKind::interrupt()] {
        ends.extend(is_terminal.then(|| signal(kind).map(|end| (end, kind))).transpose()?);
    }
    let (mut resizes, mut raw) = (signal(SignalKind::window_change())?, is_terminal.then(Raw::begin).flatten());
    let ((stopped, read_end), own, keys) = (oneshot::channel(), typed.clone(), raw.as_ref().map(|_| Keys::default()));
    std::thread::Builder::new().spawn(move || stopped.send(read_stdin(&own, kind, keys)))?;
    let signalled = std::future::poll_fn(|context| {
        let got = ends.iter_mut().find_map(|(end, kind)| end.poll_recv(context).is_ready().then_some(*kind));
        got.map_or(std::task::Poll::Pending, |kind| std::task::Poll::Ready(128 + kind.as_raw_value() as u8))
    });
    let resize = async {
        loop {
            // The first is for a change while the job waited.
            if let Some(size) = terminal::size().filter(|_| is_terminal) {
                let _ = typed.send(Record::Note(Note::Resize(size))).await;
            }
            resizes.recv().await;
        }
    };
    let left = async {
        match read_end.await? {
            Ok(None) => std::future::pending().await,
            Ok(Some(parting)) => Ok(parting),
            Err(error) => Err(error).context("can't read stdin"),
        }
    };
    let parting = tokio::select! {
        ended = async { tokio::try_join!(async { Ok(conversation.await) }, show(&mut shown)) } => parting(ended?.0)?,
        left = left => left?,
        code = signalled => Parting::Left(code),
        never = resize => never,
    };
    raw.iter_mut().for_each(|raw| raw.is_tidy = matches!(parting, Parting::Ended(Some(0..128))));
    drop(raw);
    if let Parting::Left(_) = parting {
        let task = if task == 0 { String::new() } else { format!(" --task {task}") };
        note(format_args!("left the terminal, which goes on; `fairq attach {job}{task}` returns to it"));
    }
    Ok((parting, attempt))
}

fn parting(ended: Result<Ending, fairq_common::Refusal>) -> Result<Parting> {
    match ended {
        Ok(Ending::Exit(code)) => Ok(Parting::Ended(code)),
        Ok(Ending::Replaced) => Ok(Parting::Left(1)),
        Err(refusal) if refusal.code == GONE => Ok(Parting::Cut),
        Err(refusal) => Err(refusal.into()),
    }
}

/// Each write is done on another thread, so that a reader who stalls doesn't silence the stream.
async fn show(records: &mut mpsc::Receiver<Record>) -> Result<()> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    while let Some(record) = records.recv().await {
        match record {
            Record::Bytes(bytes) => match async { stdout.write_all(&bytes).await.and(stdout.flush().await) }.await {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(ClosedPipe.into()),
                written => written.context("can't write to stdout")?,
            },
            Record::Stderr(bytes) => _ = stderr.write_all(&bytes).await.and(stderr.flush().await),
            Record::Note(_) => {}
        }
    }
    Ok(())
}

fn read_stdin(input: &mpsc::Sender<Record>, kind: Kind, mut keys: Option<Keys>) -> Typed {
    let mut buffer = vec![0; limits::FRAME_BYTES - 5];
    loop {
        let (record, is_last) = match (io::stdin().read(&mut buffer), &mut keys) {
            (Err(error), _) if error.kind() == io::ErrorKind::Interrupted => continue,
            (Err(error), _) => return Err(error),
            (Ok(0), Some(_)) => return Ok(Some(Parting::Left(1))),
            // A terminal forgets that key when its program changes the mode, as a shell does around each command.
            (Ok(0), None) if kind == Kind::Terminal => {
                while input.blocking_send(Record::Bytes(vec![END_OF_FILE_KEY])).is_ok() {
                    std::thread::sleep(END_OF_FILE_EVERY);
                }
                return Ok(None);
            }
            (Ok(0), None) => {
                std::thread::sleep(BEFORE_THE_END);
                (Record::Note(Note::InputEnds), true)
            }
            (Ok(length), None) => (Record::Bytes(buffer[..length].into()), false),
            (Ok(length), Some(keys)) => match keys.take(&buffer[..length]) {
                (bytes, false) => (Record::Bytes(bytes), false),
                (bytes, true) => return Ok(Some((input.try_send(Record::Bytes(bytes)), Parting::Left(0)).1)),
            },
        };
        if input.blocking_send(record).is_err() || is_last {
            return Ok(None);
        }
    }
}

/// Never returns.
async fn explain_wait<T>(session: &Session<'_>, job: JobId) -> T {
    tokio::time::sleep(WHY_AFTER).await;
    let mut said = Vec::new();
    loop {
        if let Ok(why) = session.call(&op::Why { job: job.into() }).await
            && why.state == State::Pending
        {
            let codes = Vec::from_iter(why.reasons.iter().map(|reason| reason.code.clone()));
            if std::mem::replace(&mut said, codes) != said {
                why.reasons
                    .iter()
                    .for_each(|reason| note(format_args!("job {job} waits: {}", escape(&reason.message))));
                why.expected_start
                    .iter()
                    .for_each(|at| note(format_args!("it is expected to start at {}", local_time(*at))));
            }
        }
        tokio::time::sleep(WHY_EVERY).await;
    }
}
