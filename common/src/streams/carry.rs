//! Joins a stream to a local reader and writer. A client and a keeper do that alike.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior};

use super::{Flow, Frame, Open};
use crate::{Refusal, limits, units};

const PING_EVERY: Duration = Duration::from_secs(1);
/// After this a client opens its stream anew, since the leader or the worker's daemon may be another.
const SILENCE: Duration = Duration::from_millis(1500);
const NOTABLE_SILENCE: Duration = Duration::from_secs(5);
const FRAMES_WAITING: usize = 8;
const FRAMES_UNTAKEN: usize = 256;

/// The streams that share one connection. It may be replaced under them.
#[derive(Clone)]
pub struct Lines {
    inboxes: Arc<Mutex<HashMap<String, mpsc::Sender<Frame>>>>,
    outgoing: mpsc::Sender<(String, Vec<u8>)>,
}

/// Dropping it tells the other end.
pub struct Line {
    lines: Lines,
    id: String,
    inbox: mpsc::Receiver<Frame>,
    last_word: Option<Result<(), Refusal>>,
}

pub enum Side {
    /// It waits for the keeper for as long as it takes. `report` is told when a silence begins to be long, and ends.
    Client { open: Open, report: fn(bool) },
    Keeper {
        /// For a silent client: usually, and while that holds up the local writer.
        patience: [Duration; 2],
        /// It is over once the keeper's own bytes are delivered.
        ends_with_output: bool,
    },
}

impl Lines {
    /// Also gives the messages to send, each with its stream's id.
    pub fn new() -> (Self, mpsc::Receiver<(String, Vec<u8>)>) {
        let (outgoing, to_send) = mpsc::channel(FRAMES_WAITING);
        (Self { inboxes: Arc::default(), outgoing }, to_send)
    }

    pub fn add(&self, id: String) -> Line {
        let (sender, inbox) = mpsc::channel(FRAMES_UNTAKEN);
        self.inboxes().insert(id.clone(), sender);
        Line { lines: self.clone(), id, inbox, last_word: Some(Err(Refusal::new("cut", "the other end has left"))) }
    }

    pub fn count(&self) -> usize {
        self.inboxes().len()
    }

    /// Gives the frame back if there is no such stream.
    pub fn deliver(&self, id: &str, frame: Frame) -> Option<Frame> {
        match self.inboxes().get(id) {
            Some(inbox) => inbox.try_send(frame).ok().and(None),
            None => Some(frame),
        }
    }

    fn inboxes(&self) -> MutexGuard<'_, HashMap<String, mpsc::Sender<Frame>>> {
        self.inboxes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Line {
    pub fn refuse(&mut self, refusal: Refusal) {
        self.last_word = Some(Err(refusal));
    }

    /// Succeeds only if no byte that either end could still take was lost.
    pub async fn carry(&mut self, local: impl AsyncRead + AsyncWrite, mut side: Side) -> Result<(), Refusal> {
        let (mut reader, mut writer) = tokio::io::split(local);
        let (mut flow, mut buffer, mut heard_at) = (Flow::default(), Vec::new(), Instant::now());
        let (mut is_deaf, mut is_ping_due, mut is_reported) = (false, false, false);
        let mut ticks = tokio::time::interval(PING_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let outgoing = self.lines.outgoing.clone();
        loop {
            let (is_open, ends_with_output) = match &side {
                Side::Client { open, .. } => (open.resumes, false),
                Side::Keeper { ends_with_output, .. } => (true, *ends_with_output),
            };
            // The other end may be deaf too, and wait to hear that its bytes have gone somewhere.
            if is_deaf {
                flow.discard();
            }
            if flow.is_delivered() && (flow.is_consumed() || is_deaf || ends_with_output) {
                self.last_word = Some(Ok(()));
                return Ok(());
            }
            // The buffer grows with the traffic, so that a quiet stream costs little.
            buffer.clear();
            buffer.reserve(4096);
            let mut limited = (&mut reader).take(flow.room().min(limits::FRAME_BYTES) as u64);
            let deliver = async {
                match flow.unread() {
                    [] => writer.shutdown().await.map(|()| None),
                    bytes => writer.write(bytes).await.map(Some),
                }
            };
            tokio::select! {
                biased;
                _ = ticks.tick() => match &side {
                    Side::Client { report, .. } => {
                        is_ping_due = true;
                        if is_open && heard_at.elapsed() > NOTABLE_SILENCE && !std::mem::replace(&mut is_reported, true) {
                            report(true);
                        }
                    }
                    Side::Keeper { patience, .. } => {
                        let patience = patience[usize::from(flow.room() == 0)];
                        if heard_at.elapsed() > patience {
                            let waited = units::duration(patience.as_millis() as u64);
                            return Err(self.fail(super::GONE, format!("the client was silent for {waited}")));
                        }
                    }
                },
                Some(frame) = self.inbox.recv() => match frame.head.error {
                    Some(error) if error.code == "unavailable" => {}
                    error if frame.head.is_closed || error.is_some() => {
                        self.last_word = None;
                        return error.filter(|_| !flow.is_consumed()).map_or(Ok(()), Err);
                    }
                    _ => {
                        heard_at = Instant::now();
                        flow.take(frame);
                        if let Side::Client { open, report } = &mut side {
                            open.resumes = true;
                            if std::mem::take(&mut is_reported) {
                                report(false);
                            }
                        }
                    }
                },
                written = deliver, if !is_deaf && (!flow.unread().is_empty() || flow.is_at_end()) => match written {
                    Ok(Some(length @ 1..)) => flow.consume(length),
                    Ok(None) => flow.consume_end(),
                    _ => is_deaf = true,
                },
                Ok(place) = outgoing.reserve(), if is_ping_due || (is_open && flow.has_frame()) => {
                    let mut frame = flow.next_frame(if is_ping_due { 0 } else { limits::FRAME_BYTES });
                    if let (Side::Client { open, .. }, true) = (&side, std::mem::take(&mut is_ping_due)) {
                        frame.head.is_ping = true;
                        frame.head.open = (!is_open || heard_at.elapsed() > SILENCE).then(|| Box::new(open.clone()));
                    }
                    place.send((self.id.clone(), frame.write()));
                }
                read = limited.read_buf(&mut buffer), if is_open && flow.room() > 0 => match read {
                    Ok(0) => flow.end(),
                    Ok(length) => {
                        flow.write(&buffer);
                        buffer.reserve(if length == buffer.capacity() && length < limits::FRAME_BYTES { 3 * length } else { 0 });
                    }
                    Err(error) => return Err(self.fail("cut", error.to_string())),
                },
            }
        }
    }

    fn fail(&mut self, code: &str, message: String) -> Refusal {
        let refusal = Refusal::new(code, message);
        self.refuse(refusal.clone());
        refusal
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.lines.inboxes().remove(&self.id);
        let Some(word) = self.last_word.take() else { return };
        if let Err(unsent) = self.lines.outgoing.try_send((std::mem::take(&mut self.id), Frame::ending(word).write()))
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let outgoing = self.lines.outgoing.clone();
            runtime.spawn(async move { outgoing.send(unsent.into_inner()).await });
        }
    }
}

#[cfg(all(test, feature = "client"))]
#[tokio::test]
async fn a_stream_ends_when_both_of_its_ends_close_while_bytes_cross() {
    let open = Open { job: 1, task: 0, to: super::Target::Port("80".into()), resumes: true };
    let sides =
        [Side::Client { open, report: drop }, Side::Keeper { patience: [Duration::MAX; 2], ends_with_output: false }];
    let ((near, from_near), (far, from_far)) = (Lines::new(), Lines::new());
    let mut ends = Vec::new();
    for (side, (own, other, mut sent)) in sides.into_iter().zip([(&near, &far, from_near), (&far, &near, from_far)]) {
        let ((mut program, local), mut line, other) = (tokio::io::duplex(64), own.add("id".into()), other.clone());
        program.write_all(b"unread").await.unwrap();
        tokio::spawn(async move {
            while let Some((id, frame)) = sent.recv().await {
                other.deliver(&id, Frame::read(frame).unwrap());
            }
        });
        ends.push(async move { line.carry(local, side).await });
    }
    let ended = tokio::time::timeout(Duration::from_secs(60), futures_util::future::try_join_all(ends)).await;
    assert!(matches!(ended, Ok(Ok(_))), "{ended:?}");
}
