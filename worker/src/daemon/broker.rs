//! The task that talks to RabbitMQ, and reconnects for as long as it takes.
//!
//! It takes one report message at a time. While it is busy, changes gather in [`Reconciler`], so
//! batches grow under load and nothing piles up during an outage.

use fairq_common::amqp::{ALL_WORKERS_KEY, Backoff, Exposure, LOG_KEY, Link, Names, REPORT_KEY};
use fairq_common::protocol::{Decoder, FromWorker, LogChunk, Orders, Token};
use fairq_common::{Endpoint, Error, json};
use futures_util::{FutureExt, StreamExt};
use lapin::Consumer;
use lapin::message::Delivery;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::spans::Spans;
use super::{Event, Events};
use crate::clock::{self, ms};
use crate::reconciler::Reconciler;

/// The loop gets at most this many messages of orders in one event.
const LARGEST_BATCH: usize = 64;

pub struct Broker {
    reports: mpsc::Sender<FromWorker>,
    logs: mpsc::Sender<LogChunk>,
    task: JoinHandle<()>,
}

struct Task {
    endpoint: Endpoint,
    names: Names,
    purpose: String,
    key: String,
    events: Events,
}

struct Outgoing {
    reports: mpsc::Receiver<FromWorker>,
    logs: mpsc::Receiver<LogChunk>,
}

impl Broker {
    pub fn start(endpoint: Endpoint, worker: &str, incarnation: Token, events: Events) -> Self {
        let ((reports, report_queue), (logs, log_queue)) = (mpsc::channel(1), mpsc::channel(4));
        let names = Names::new(endpoint.namespace());
        let task = Task { endpoint, names, purpose: format!("worker {worker}"), key: incarnation.to_string(), events };
        Self { reports, logs, task: tokio::spawn(task.run(Outgoing { reports: report_queue, logs: log_queue })) }
    }

    /// Never waits. [`Event::Sent`] says when to call it again.
    pub fn send_from(&self, reconciler: &mut Reconciler, spans: &mut Spans) {
        if let Ok(room) = self.reports.try_reserve()
            && let Some(message) = reconciler.next_message()
        {
            spans.note_sent(&message);
            room.send(message);
        }
    }

    pub fn logs(&self) -> mpsc::Sender<LogChunk> {
        self.logs.clone()
    }

    /// Sends a last message and closes in good order, if the broker answers soon.
    pub async fn close(self, last: Option<FromWorker>) {
        let close = async {
            if let Some(message) = last {
                let _ = self.reports.send(message).await;
            }
            drop(self.reports);
            self.task.await
        };
        let _ = tokio::time::timeout(ms(2000), close).await;
    }
}

impl Task {
    async fn run(self, mut outgoing: Outgoing) {
        let (mut backoff, mut decoder) = (Backoff::default(), Decoder::default());
        loop {
            let began_at = clock::now();
            let error = match self.connect().await {
                Ok((link, consumer)) => {
                    let _ = self.events.send(Event::Connected(true)).await;
                    let ended = tokio::select! {
                        error = self.receive(consumer, &mut decoder) => Err(error),
                        ended = self.publish(&link, &mut outgoing) => ended,
                    };
                    let Err(error) = ended else { return link.close().await };
                    let _ = self.events.send(Event::Connected(false)).await;
                    // A link that fails at once, as without a permission, is not worth hurrying for.
                    if clock::now() > began_at + ms(1000) {
                        backoff.reset();
                    }
                    error
                }
                Err(error) => error,
            };
            if backoff.is_worth_logging() {
                tracing::warn!("{error}; trying again");
            }
            backoff.wait().await;
        }
    }

    async fn connect(&self) -> Result<(Link, Consumer), Error> {
        let link = Link::open(&self.endpoint, &self.purpose, Exposure::Internal).await?;
        let consumer =
            link.listen(&self.names.worker_queues, &self.names.orders, &[&self.key, ALL_WORKERS_KEY]).await?;
        Ok((link, consumer))
    }

    async fn receive(&self, mut consumer: Consumer, decoder: &mut Decoder) -> Error {
        loop {
            let mut batch = Vec::new();
            let mut next = Some(consumer.next().await);
            while let Some(Some(Ok(delivery))) = &next {
                batch.extend(self.read(delivery, decoder));
                next = (batch.len() < LARGEST_BATCH).then(|| consumer.next().now_or_never()).flatten();
            }
            let _ = self.events.send(Event::Orders(batch)).await;
            match next {
                Some(Some(Err(error))) => return Error::from_amqp(error),
                Some(_) => return Error::Broker("the broker ended this worker's consumer".into()),
                None => {}
            }
        }
    }

    /// Only schedulers may write to the exchange. Anything else reached the queue by its name.
    fn read(&self, delivery: &Delivery, decoder: &mut Decoder) -> Option<Orders> {
        if delivery.exchange.as_str() != self.names.orders || delivery.properties.user_id().is_none() {
            tracing::debug!("ignoring a message that is not from a scheduler");
            return None;
        }
        let unreadable = |error: &_| tracing::warn!("ignoring orders that this version can't read: {error}");
        decoder.decode(&delivery.data).inspect_err(unreadable).ok()
    }

    /// Returns `Ok` when the daemon has no more to say.
    async fn publish(&self, link: &Link, outgoing: &mut Outgoing) -> Result<(), Error> {
        loop {
            let (key, body) = tokio::select! {
                biased;
                message = outgoing.reports.recv() => match message {
                    Some(message) => (REPORT_KEY, json::to_bytes(&message)),
                    None => return Ok(()),
                },
                Some(chunk) = outgoing.logs.recv() => (LOG_KEY, json::to_bytes(&chunk)),
            };
            link.send(&self.names.reports, key, &body, link.properties()).await?;
            // A full inbox wakes the loop anyway.
            let _ = self.events.try_send(Event::Sent);
        }
    }
}
