//! What the scheduler sends. It is published off the loop. Workers get their orders in order, and
//! so does each reply address its answers, while the addresses take turns.
//!
//! Nothing here waits for a confirm: orders are sent again until a heartbeat shows them obeyed,
//! events stay in the log, and `wait` recovers a lost answer.

use std::sync::{Arc, Mutex};

use fairq_common::amqp::{ALL_WORKERS_KEY, Link, Names};
use fairq_common::protocol::{Encoder, Orders};
use fairq_common::{Endpoint, Error, limits};
use fairq_core::Caller;
use futures_util::future::try_join_all;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::acks::{self, Ack, Acks};
use super::delayed::Delayed;
use super::followers::{Followers, MESSAGE_OVERHEAD};
use super::replier::Replier;
use crate::fair_queue::FairQueue;
use crate::handle::lock;

/// When this much waits to go to clients, whoever has more to send waits too.
const UNSENT_BYTES: usize = 256 << 20;
/// When this much waits, the outbox [is behind](Outbox::is_behind).
const BEHIND_BYTES: usize = 4 << 20;
/// How much goes to the connection at once, before the replies that have come since get their turn.
const BURST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Batch {
    pub orders: Vec<Orders>,
    /// One event on each line.
    pub events: Vec<u8>,
    pub replies: Vec<(Caller, Reply)>,
    /// The submissions to acknowledge once the answers have gone.
    pub acks: Vec<Ack>,
    /// No earlier message of the submit queue is still open, so its last acknowledgement can stand for all.
    pub acks_are_in_order: bool,
}

pub enum Reply {
    /// Callers that get the same answer share its body.
    Answer(Arc<Vec<u8>>),
    /// An event of a job that the caller follows, which may be [left out](super::followers).
    Event(Arc<Vec<u8>>),
}

/// A reply that waits for its turn.
pub(super) struct Outgoing {
    pub caller: Caller,
    pub body: Arc<Vec<u8>>,
    _room: OwnedSemaphorePermit,
    /// The last of these to be dropped ends the wait of a [`Sent`].
    _sent: Option<Arc<oneshot::Sender<()>>>,
}

/// Tells when answers have been handed to the connection, or given up.
pub struct Sent(oneshot::Receiver<()>);

impl Sent {
    pub async fn wait(self) {
        self.0.await.ok();
    }
}

#[derive(Clone)]
pub struct Outbox {
    internal: mpsc::Sender<(Vec<Orders>, Vec<u8>)>,
    /// `room` bounds it.
    replies: mpsc::UnboundedSender<Outgoing>,
    room: Arc<Semaphore>,
    /// The consumers' prefetch bounds it.
    acks: mpsc::UnboundedSender<Acks>,
    followers: Arc<Mutex<Followers>>,
}

impl Outbox {
    /// The tasks end when every clone is dropped and all is sent.
    pub fn start(link: Arc<Link>, endpoint: Endpoint, names: Arc<Names>) -> (Self, JoinSet<anyhow::Result<()>>) {
        let (internal, turns) = mpsc::channel(8);
        let ((replies, outgoing), (acks, pending)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (answered, room) = (Arc::new(Notify::new()), Arc::new(Semaphore::new(UNSENT_BYTES)));
        let mut tasks = JoinSet::new();
        tasks.spawn(publish(link, names, turns));
        tasks.spawn(answer(endpoint, outgoing, answered.clone()));
        tasks.spawn(acks::acknowledge(pending, answered));
        (Self { internal, replies, room, acks, followers: Arc::default() }, tasks)
    }

    /// A failure to send is ignored here: it means that a task has ended, which ends the term.
    pub async fn send(&self, batch: Batch) {
        let Batch { orders, events, replies, acks, acks_are_in_order } = batch;
        if !orders.is_empty() || !events.is_empty() {
            self.internal.send((orders, events)).await.ok();
        }
        let has_answers = replies.iter().any(|(_, reply)| matches!(reply, Reply::Answer(_)));
        let sent = self.post(replies).await;
        if !acks.is_empty() {
            self.acks.send(Acks::new(acks, acks_are_in_order, has_answers.then_some(sent))).ok();
        }
    }

    pub async fn reply(&self, caller: Caller, body: impl Into<Arc<Vec<u8>>>) -> Sent {
        self.post(vec![(caller, Reply::Answer(body.into()))]).await
    }

    /// Notes that the follower at this address has read its events up to `seq`.
    pub fn confirm_read(&self, reply_to: &str, seq: u64) {
        lock(&self.followers).confirm(reply_to, seq);
    }

    /// Whether replies are being made faster than the broker takes them.
    pub fn is_behind(&self) -> bool {
        self.room.available_permits() < UNSENT_BYTES - BEHIND_BYTES
    }

    async fn post(&self, replies: Vec<(Caller, Reply)>) -> Sent {
        let ((signal, sent), now) = (oneshot::channel(), std::time::Instant::now());
        let signal = Arc::new(signal);
        for (caller, reply) in replies {
            match reply {
                Reply::Answer(body) => self.enqueue(caller, body, Some(signal.clone())).await,
                Reply::Event(event) => {
                    let bodies = lock(&self.followers).pass(&caller, event, now);
                    for body in bodies {
                        self.enqueue(caller.clone(), body, None).await;
                    }
                }
            }
        }
        Sent(sent)
    }

    async fn enqueue(&self, caller: Caller, body: Arc<Vec<u8>>, sent: Option<Arc<oneshot::Sender<()>>>) {
        let bytes = MESSAGE_OVERHEAD + body.len() / Arc::strong_count(&body);
        if let Ok(room) = self.room.clone().acquire_many_owned(bytes.min(UNSENT_BYTES) as u32).await {
            self.replies.send(Outgoing { caller, body, _room: room, _sent: sent }).ok();
        }
    }
}

async fn publish(
    link: Arc<Link>,
    names: Arc<Names>,
    mut turns: mpsc::Receiver<(Vec<Orders>, Vec<u8>)>,
) -> anyhow::Result<()> {
    let mut delayed = Delayed::default();
    let mut encoder = Encoder::new(fastrand::u64(..));
    loop {
        let next = match delayed.due {
            Some(due) if due <= Instant::now() => None,
            Some(due) => timeout_at(due, turns.recv()).await.ok(),
            None => Some(turns.recv().await),
        };
        let is_over = matches!(next, Some(None));
        let (orders, events) = match next.flatten() {
            Some((orders, events)) => (delayed.split_off_urgent(orders, &events, Instant::now()), Vec::new()),
            None => delayed.take(),
        };
        let mut unsent = Unsent::default();
        for orders in &orders {
            let key = orders.to.map_or(ALL_WORKERS_KEY.into(), |incarnation| incarnation.to_string());
            for body in encoder.encode(orders) {
                unsent.add(&link, &names.orders, key.clone(), body).await?;
            }
        }
        for body in event_messages(&events) {
            unsent.add(&link, &names.events, String::new(), body).await?;
        }
        unsent.send(&link).await?;
        if is_over {
            return Ok(());
        }
    }
}

/// Messages that go to the connection together. Only a few MiB of them exist at once, even when a
/// gang's script goes to each of a thousand workers.
#[derive(Default)]
struct Unsent<'a> {
    messages: Vec<(&'a str, String, Vec<u8>)>,
    bytes: usize,
}

impl<'a> Unsent<'a> {
    async fn add(&mut self, link: &Link, exchange: &'a str, key: String, body: Vec<u8>) -> Result<(), Error> {
        self.bytes += body.len();
        self.messages.push((exchange, key, body));
        if self.bytes > limits::MESSAGE_BYTES { self.send(link).await } else { Ok(()) }
    }

    async fn send(&mut self, link: &Link) -> Result<(), Error> {
        let Self { messages, .. } = std::mem::take(self);
        let sends = messages.iter().map(|(exchange, key, body)| link.send(exchange, key, body, link.properties()));
        try_join_all(sends).await.map(drop)
    }
}

/// Lines of events as `{"events": […]}`, in messages of at most about a page.
fn event_messages(mut lines: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    std::iter::from_fn(move || {
        let least = lines.len().min(limits::PAGE_BYTES).checked_sub(1)?;
        let end = least + lines[least..].iter().position(|byte| *byte == b'\n')?;
        let mut body = br#"{"events":["#.to_vec();
        body.extend(lines[..end].iter().map(|byte| if *byte == b'\n' { b',' } else { *byte }));
        body.extend(b"]}");
        lines = &lines[end + 1..];
        Some(body)
    })
}

async fn answer(
    endpoint: Endpoint,
    mut outgoing: mpsc::UnboundedReceiver<Outgoing>,
    answered: Arc<Notify>,
) -> anyhow::Result<()> {
    let (mut replier, mut waiting) = (Replier::open(endpoint).await?, FairQueue::default());
    loop {
        let first = if waiting.is_empty() { outgoing.recv().await } else { None };
        for reply in first.into_iter().chain(std::iter::from_fn(|| outgoing.try_recv().ok())) {
            waiting.push(reply.caller.reply_to.clone(), reply);
        }
        let (mut burst, mut bytes) = (Vec::new(), 0);
        while bytes < BURST_BYTES
            && let Some(reply) = waiting.pop()
        {
            bytes += MESSAGE_OVERHEAD + reply.body.len();
            burst.push(reply);
        }
        if burst.is_empty() {
            replier.close().await;
            return Ok(());
        }
        if let Err(error) = replier.send(&burst).await {
            tracing::warn!("answers may have been lost: {error}");
        }
        answered.notify_waiters();
    }
}
