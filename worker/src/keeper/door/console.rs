//! Stands between a task that has `pty` or `stdin`, its one client, and its logs.
//!
//! A client that reads slowly slows the task, as a pipe would. A terminal goes on without one.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::reason::Code;
use fairq_common::streams::console::{Greeting, Kind, Note, Record};
use fairq_common::streams::{GONE, Line, Side};
use fairq_common::{Reason, Refusal, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::task::JoinSet;

use super::streams::PATIENCE;
use super::terminal::Terminal;
use super::{Place, Task, idleness};
use crate::clock::ms;

/// What a terminal keeps for the next client.
const RECENT_BYTES: usize = 256 << 10;
/// A terminal whose client has been silent for this long no longer waits for it.
const TERMINALS_PATIENCE: Duration = ms(10_000);
/// How long a task that must stop waits for its client, and one that has ended for more output.
const HASTE: Duration = ms(1000);

pub struct Client {
    pub greeting: Greeting,
    stream: DuplexStream,
    /// The console answers with its kind, or refuses. The first client has had its answer before the task starts.
    pub accepted: Option<oneshot::Sender<Kind>>,
    /// It says whether all was delivered.
    closed: oneshot::Receiver<bool>,
}

/// How the task stands, as the main thread tells it.
#[derive(Clone, Copy, Default)]
pub struct Standing {
    pub is_stopping: bool,
    /// Its processes are gone. It has the code of one that ended by itself.
    pub end: Option<Option<i32>>,
}

/// The keeper's ends of the task's descriptors.
pub struct Ends {
    pub input: OwnedFd,
    /// Stdout or the terminal, and perhaps stderr.
    pub outputs: Vec<OwnedFd>,
    /// An exec task's stdout is for its client alone, unless it is a terminal.
    pub logs: [Option<OwnedFd>; 2],
    pub terminal: Option<Terminal>,
    pub max_idle: Option<Duration>,
}

/// What each client's input goes to.
struct Input {
    task: Arc<Task>,
    /// It is closed at the end of stdin.
    pipe: Mutex<Option<pipe::Sender>>,
    terminal: Option<Terminal>,
}

struct Attached {
    writer: WriteHalf<DuplexStream>,
    closed: oneshot::Receiver<bool>,
    _reading: JoinSet<io::Result<()>>,
}

struct Console {
    input: Arc<Input>,
    kind: Kind,
    /// Nothing is lost if the client leaves once it has sent all.
    is_logged: bool,
    client: Option<Attached>,
    /// The client was given up for one that has arrived since.
    is_ousted: bool,
    arrivals: mpsc::Receiver<Client>,
    standing: watch::Receiver<Standing>,
    recent: VecDeque<u8>,
    written: u64,
}

/// Joins a stream to the task's console.
pub async fn attach(place: &Place, greeting: Greeting, line: &mut Line) -> Result<(), Refusal> {
    let none = || {
        Refusal::new("conflict", "the task has neither a terminal nor stdin; `fairq exec --pty` gives one beside it")
    };
    let (arrivals, (own, stream)) = (place.console.as_ref().ok_or_else(none)?, tokio::io::duplex(limits::FRAME_BYTES));
    let ((accepted, kind), (closing, closed)) = (oneshot::channel(), oneshot::channel());
    let _ = arrivals.send(Client { greeting, stream, accepted: Some(accepted), closed }).await;
    let refused = || match arrivals.is_closed() {
        true => Refusal::new(GONE, "the task has ended"),
        false => Refusal::new("conflict", "the task's stdin has a client already"),
    };
    let when_held_up = if kind.await.map_err(|_| refused())? == Kind::Terminal { TERMINALS_PATIENCE } else { PATIENCE };
    let carried = line.carry(own, Side::Keeper { patience: [PATIENCE, when_held_up], ends_with_output: true }).await;
    let _ = closing.send(carried.is_ok());
    carried
}

/// Returns when the task has ended, and its client has all of its output or is gone.
pub async fn serve(
    task: Arc<Task>,
    ends: Ends,
    (first, arrivals): (Option<Client>, mpsc::Receiver<Client>),
    standing: watch::Receiver<Standing>,
) -> io::Result<()> {
    let Ends { input, outputs, logs, terminal, max_idle } = ends;
    let (mut helpers, (output, mut records)) = (JoinSet::new(), mpsc::channel(1));
    if let Some(limit) = max_idle {
        helpers.spawn(idleness::watch(task.clone(), limit, output.downgrade()));
    }
    for (own, record) in outputs.into_iter().zip([Record::Bytes, Record::Stderr]) {
        helpers.spawn(read_output(
            pipe::Receiver::from_owned_fd_unchecked(non_blocking(own)?)?,
            record,
            output.clone(),
        ));
    }
    drop(output);
    let sender = |own| pipe::Sender::from_owned_fd_unchecked(non_blocking(own)?);
    let [stdout, stderr] = logs.map(|log| log.map(sender).transpose());
    let (mut logs, kind) = ([stdout?, stderr?], if terminal.is_some() { Kind::Terminal } else { Kind::Stdin });
    let input = Arc::new(Input { task, pipe: Mutex::new(Some(sender(input)?)), terminal });
    let is_logged = logs[0].is_some();
    let mut console = Console {
        input,
        kind,
        is_logged,
        client: None,
        is_ousted: false,
        arrivals,
        standing,
        recent: VecDeque::new(),
        written: 0,
    };
    if let Some(first) = first {
        console.take(first).await;
    }
    while let Some(record) = console.next_output(&mut records).await {
        if let (Record::Bytes(bytes), [Some(log), _]) | (Record::Stderr(bytes), [_, Some(log)]) = (&record, &mut logs) {
            log.write_all(bytes).await?;
        }
        console.pass_on(record).await;
    }
    console.finish().await;
    Ok(())
}

fn non_blocking(file: OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::ioctl_fionbio(&file, true).map(|()| file)?)
}

/// A terminal's end comes as an error.
async fn read_output(mut from: pipe::Receiver, record: fn(Vec<u8>) -> Record, output: mpsc::Sender<Record>) {
    let mut buffer = vec![0; limits::FRAME_BYTES / 2];
    while let Ok(length @ 1..) = from.read(&mut buffer).await
        && output.send(record(buffer[..length].into())).await.is_ok()
    {}
}

impl Console {
    /// Looks after the clients meanwhile. Gives `None` once the task has ended, and has no more.
    async fn next_output(&mut self, records: &mut mpsc::Receiver<Record>) -> Option<Record> {
        let mut is_open = true;
        loop {
            let (has_ended, mut standing) = (self.standing.borrow().end.is_some(), self.standing.clone());
            let left = async {
                match &mut self.client {
                    Some(client) => _ = (&mut client.closed).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                Some(client) = self.arrivals.recv() => self.take(client).await,
                () = left => self.lose_client(),
                record = records.recv(), if is_open => match record {
                    Some(record) => return Some(record),
                    None => is_open = false,
                },
                // A process outside the task may still hold its terminal.
                () = tokio::time::sleep(HASTE), if has_ended && is_open => return None,
                () = async {}, if has_ended && !is_open => return None,
                ended = async { standing.wait_for(|it| it.end.is_some()).await.map(drop) }, if !has_ended => ended.ok()?,
            }
        }
    }

    async fn take(&mut self, Client { greeting, mut stream, accepted, closed }: Client) {
        let is_late = accepted.is_some();
        if let Some(accepted) = accepted {
            if self.kind == Kind::Stdin {
                return;
            }
            let _ = accepted.send(self.kind);
        }
        if (std::mem::take(&mut self.is_ousted) || self.client.is_some()) && greeting.rejoins.is_some() {
            let _ = Record::Note(Note::Replaced).write(&mut stream).await;
            return;
        }
        if let Some(mut earlier) = self.client.take() {
            tokio::spawn(async move { Record::Note(Note::Replaced).write(&mut earlier.writer).await });
        }
        let ((reader, writer), mut reading) = (tokio::io::split(stream), JoinSet::new());
        reading.spawn(self.input.clone().read(reader, greeting.size.filter(|_| is_late)));
        self.client = Some(Attached { writer, closed, _reading: reading });
        let missed = self.written.checked_sub(greeting.from).unwrap_or(self.written).min(self.recent.len() as u64);
        let replay = Vec::from_iter(self.recent.range(self.recent.len() - missed as usize..).copied());
        self.send(&Record::Note(Note::Begins {
            at: self.written - missed,
            kind: self.kind,
            attempt: self.input.task.attempt,
        }))
        .await;
        self.send(&Record::Bytes(replay)).await;
    }

    async fn pass_on(&mut self, record: Record) {
        // The container's helper writes its notes to stderr, and a terminal has one output.
        let record = match record {
            Record::Stderr(text) if self.kind == Kind::Terminal => {
                Record::Bytes(String::from_utf8_lossy(&text).replace('\n', "\r\n").into())
            }
            record => record,
        };
        if let (Record::Bytes(bytes), Kind::Terminal) = (&record, self.kind) {
            self.recent.extend(bytes);
            self.recent.drain(..self.recent.len().saturating_sub(RECENT_BYTES));
            self.written += bytes.len() as u64;
        }
        self.send(&record).await;
    }

    /// A client that doesn't take it is given up when the task must stop, or when a terminal has a new one.
    async fn send(&mut self, record: &Record) {
        let Some(client) = &mut self.client else { return };
        let (arrivals, is_terminal) = (&self.arrivals, self.kind == Kind::Terminal);
        let is_replaced = async {
            while arrivals.is_empty() || !is_terminal {
                tokio::time::sleep(HASTE / 4).await;
            }
        };
        let is_sent = tokio::select! {
            biased;
            sent = record.write(&mut client.writer) => sent.is_ok(),
            () = haste(self.standing.clone()) => false,
            () = is_replaced => {
                self.is_ousted = true;
                false
            }
        };
        if !is_sent {
            self.lose_client();
        }
    }

    /// Stdin stays open, so that the task never takes a part of its input for the whole.
    fn lose_client(&mut self) {
        let has_all = self.input.pipe.try_lock().is_ok_and(|pipe| pipe.is_none());
        if self.client.take().is_some() && self.kind == Kind::Stdin && !(has_all && self.is_logged) {
            let _ = self.input.task.failure.set(Reason::new(Code::StdinLost, "the client that sent its stdin is gone"));
        }
    }

    async fn finish(mut self) {
        self.arrivals.close();
        let code = self.standing.borrow().end.flatten();
        self.send(&Record::Note(Note::Exit(code))).await;
        let Some(Attached { mut writer, closed, _reading }) = self.client else { return };
        let _ = writer.shutdown().await;
        tokio::select! { _ = closed => {}, () = haste(self.standing) => {} }
    }
}

async fn haste(mut standing: watch::Receiver<Standing>) {
    let _ = standing.wait_for(|it| it.is_stopping).await.map(drop);
    tokio::time::sleep(HASTE).await;
}

impl Input {
    /// `size` is that of a client who comes late.
    async fn read(self: Arc<Self>, mut reader: ReadHalf<DuplexStream>, size: Option<(u16, u16)>) -> io::Result<()> {
        if let Some((terminal, (columns, rows))) = self.terminal.as_ref().zip(size) {
            // Only a change of size makes a full-screen program draw itself anew.
            terminal.resize((columns, rows.saturating_add(1)));
            tokio::time::sleep(ms(50)).await;
            terminal.resize((columns, rows));
        }
        loop {
            match (Record::read(&mut reader).await?, &self.terminal) {
                (Record::Bytes(bytes), _) => {
                    self.task.note_use();
                    if let Some(pipe) = &mut *self.pipe.lock().await {
                        pipe.write_all(&bytes).await?;
                    }
                }
                (Record::Note(Note::Resize(size)), Some(terminal)) => terminal.resize(size),
                (Record::Note(Note::InputEnds), None) => *self.pipe.lock().await = None,
                _ => {}
            }
        }
    }
}
