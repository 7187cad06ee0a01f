//! What the scheduler sends. It is published off the loop, in order, and only a few turns behind.
//!
//! Nothing here waits for a confirm: orders are sent again until a heartbeat shows them obeyed,
//! events stay in the log, and `wait` recovers a lost answer.

use std::sync::Arc;
use std::time::Duration;

use fairq_common::amqp::{ALL_WORKERS_KEY, Link, Names, timed};
use fairq_common::protocol::Orders;
use fairq_common::{Endpoint, Error, limits};
use fairq_core::Caller;
use futures_util::future::try_join_all;
use lapin::Acker;
use lapin::options::BasicAckOptions;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::leftovers::Leftovers;
use super::replier::Replier;

/// How long acknowledgements wait for the answers that should go before them.
const ANSWERS_FIRST: Duration = Duration::from_secs(1);
/// The broker syncs each acknowledgement to its disk. A few that no answer goes with wait this long
/// for one, by when a short job has run.
const ACKS_WAIT: Duration = Duration::from_millis(5);
const FEW_ACKS: usize = 8;

#[derive(Default)]
pub struct Batch {
    pub orders: Vec<Orders>,
    /// One a line.
    pub events: Vec<u8>,
    pub replies: Vec<(Caller, Vec<u8>)>,
    /// Of submissions, with their delivery tags.
    pub acks: Vec<(u64, Acker)>,
    /// No earlier submission is still open, so the last acknowledgement can stand for all.
    pub acks_are_in_order: bool,
}

struct ForClients {
    replies: Vec<(Caller, Vec<u8>)>,
    acks: Vec<(u64, Acker)>,
    acks_are_in_order: bool,
}

#[derive(Clone)]
pub struct Outbox {
    internal: mpsc::Sender<(Vec<Orders>, Vec<u8>)>,
    clients: mpsc::Sender<ForClients>,
}

impl Outbox {
    /// The tasks end when every clone is dropped and all is sent.
    pub fn start(link: Arc<Link>, endpoint: Endpoint, names: Arc<Names>) -> (Self, JoinSet<anyhow::Result<()>>) {
        let ((internal, turns), (clients, answers)) = (mpsc::channel(8), mpsc::channel(64));
        let mut tasks = JoinSet::new();
        tasks.spawn(publish(link, names, turns));
        tasks.spawn(answer(endpoint, answers));
        (Self { internal, clients }, tasks)
    }

    /// If a task has ended, so has the term.
    pub async fn send(&self, batch: Batch) {
        let Batch { orders, events, replies, acks, acks_are_in_order } = batch;
        if !replies.is_empty() || !acks.is_empty() {
            self.clients.send(ForClients { replies, acks, acks_are_in_order }).await.ok();
        }
        if !orders.is_empty() || !events.is_empty() {
            self.internal.send((orders, events)).await.ok();
        }
    }

    pub async fn reply(&self, caller: Caller, body: Vec<u8>) {
        self.send(Batch { replies: vec![(caller, body)], ..Batch::default() }).await;
    }
}

async fn publish(
    link: Arc<Link>,
    names: Arc<Names>,
    mut turns: mpsc::Receiver<(Vec<Orders>, Vec<u8>)>,
) -> anyhow::Result<()> {
    let mut leftovers = Leftovers::default();
    loop {
        let next = match leftovers.due {
            Some(due) if due <= Instant::now() => None,
            Some(due) => timeout_at(due, turns.recv()).await.ok(),
            None => Some(turns.recv().await),
        };
        let is_over = matches!(next, Some(None));
        let (orders, events) = match next.flatten() {
            Some((orders, events)) => (leftovers.sift(orders, &events, Instant::now()), Vec::new()),
            None => leftovers.take(),
        };
        let mut unsent = Unsent::default();
        for orders in &orders {
            let key = orders.to.map_or(ALL_WORKERS_KEY.into(), |incarnation| incarnation.to_string());
            for body in orders.encode() {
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

async fn answer(endpoint: Endpoint, mut batches: mpsc::Receiver<ForClients>) -> anyhow::Result<()> {
    let mut replier = Replier::open(endpoint).await?;
    while let Some(ForClients { mut replies, mut acks, mut acks_are_in_order }) = batches.recv().await {
        let due = Instant::now() + ACKS_WAIT;
        while replies.is_empty()
            && acks.len() < FEW_ACKS
            && let Ok(Some(next)) = timeout_at(due, batches.recv()).await
        {
            acks_are_in_order &= next.acks.is_empty() || next.acks_are_in_order;
            acks.extend(next.acks);
            replies = next.replies;
        }
        let mut send = std::pin::pin!(replier.send(&replies));
        let sent = tokio::time::timeout(ANSWERS_FIRST, &mut send).await;
        acknowledge(&acks, acks_are_in_order).await?;
        if let Err(error) = if let Ok(sent) = sent { sent } else { send.await } {
            tracing::warn!("answers may have been lost: {error}");
        }
    }
    replier.close().await;
    Ok(())
}

async fn acknowledge(acks: &[(u64, Acker)], are_in_order: bool) -> Result<(), Error> {
    match acks.iter().max_by_key(|(tag, _)| *tag) {
        Some((_, last)) if are_in_order => timed(last.ack(BasicAckOptions { multiple: true })).await.map(drop),
        _ => try_join_all(acks.iter().map(|(_, acker)| timed(acker.ack(BasicAckOptions::default())))).await.map(drop),
    }
}
