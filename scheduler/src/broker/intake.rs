//! The queues that clients send to. A message is acknowledged only once what it changed is stored.
//!
//! The submit queue and the request queue are first come, first served, and keep whatever is sent to
//! them. The express queue is kept empty: its messages wait in the scheduler, each in its own
//! [client's line](super::clients), and those of a client who sends too many are refused. The direct
//! queue feeds the same lines. It is this leader's own, and the broker doesn't store it.

use std::time::Duration;

use fairq_common::amqp::{DIRECT_SUBMIT_KEY, EXPRESS_READ_KEY, EXPRESS_REQUEST_KEY, Link, short, timed};
use fairq_common::{Error, Refusal};
use fairq_core::{Command, RECEIPTS_KEPT};
use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use lapin::Consumer;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable};
use serde::Deserialize;
use tokio::sync::mpsc;

use super::clients::Clients;
use super::{Intake, Links, Senders, topology};
use crate::answers;
use crate::handle::Handle;

/// How many messages of each queue the scheduler holds at once.
const SUBMISSIONS_PREFETCH: u16 = 1024;
const REQUESTS_PREFETCH: u16 = 256;
const EXPRESS_PREFETCH: u16 = 8192;
const DIRECT_PREFETCH: u16 = 4096;
// Any of those submissions can be delivered again, so receipts must cover them all.
const _: () = assert!((SUBMISSIONS_PREFETCH + EXPRESS_PREFETCH) as usize <= RECEIPTS_KEPT);
const PRUNE_EVERY: Duration = Duration::from_secs(1);

/// Reads the submit queue.
pub async fn take_submissions(
    links: &Links,
    senders: Senders,
    intake: mpsc::UnboundedSender<Intake>,
    epoch: u64,
) -> Result<impl Future<Output = anyhow::Result<()>> + use<>, Error> {
    let mut deliveries =
        subscribe(&links.submissions, &senders.names.submit_queue, SUBMISSIONS_PREFETCH, epoch).await?;
    Ok(async move {
        while let Some(delivery) = deliveries.next().await {
            intake.send(Intake::read(delivery.map_err(Error::from_amqp)?, &senders, None)).ok();
        }
        Ok(())
    })
}

/// Reads the express queue, the request queue and the dead letters.
pub async fn take_clients_messages(
    links: &Links,
    senders: Senders,
    handle: Handle,
    intake: mpsc::UnboundedSender<Intake>,
) -> Result<impl Future<Output = anyhow::Result<()>> + use<>, Error> {
    let names = &senders.names;
    // It is there before the first `ping` is answered, which tells clients to send again.
    let direct = links.express.declare_own(&names.leader_queues, &names.intake, &[DIRECT_SUBMIT_KEY]).await?;
    let direct = subscribe(&links.express, direct.as_str(), DIRECT_PREFETCH, handle.epoch).await?;
    topology::bind_express_keys(&links.express, names).await?;
    let express = subscribe(&links.express, &names.express_queue, EXPRESS_PREFETCH, handle.epoch).await?;
    // Either's end is the end of both.
    let until_end = |consumer: Consumer| consumer.map(Some).chain(stream::iter([None]));
    let mut express = stream::select(until_end(express), until_end(direct));
    let mut requests = subscribe(&links.requests, &names.request_queue, REQUESTS_PREFETCH, handle.epoch).await?;
    let mut dead_letters = subscribe(&links.requests, &names.dead, REQUESTS_PREFETCH, handle.epoch).await?;
    Ok(async move {
        let mut clients = Clients::new(senders.clone(), handle.clone(), intake);
        let (mut listing, mut confirming) = (FuturesUnordered::new(), FuturesUnordered::new());
        let mut prunings = tokio::time::interval(PRUNE_EVERY);
        loop {
            tokio::select! {
                delivery = express.next() => match delivery.flatten().transpose().map_err(Error::from_amqp)? {
                    Some(delivery) if delivery.routing_key.as_str() == EXPRESS_READ_KEY => {
                        confirming.push(confirm_read(delivery, &handle));
                    }
                    Some(delivery) => clients.take_express(delivery).await,
                    None => return Ok(()),
                },
                delivery = requests.next() => match delivery.transpose().map_err(Error::from_amqp)? {
                    Some(delivery) => clients.take_request(delivery),
                    None => return Ok(()),
                },
                delivery = dead_letters.next() => match delivery.transpose().map_err(Error::from_amqp)? {
                    Some(delivery) => listing.push(list_as_rejected(delivery, &senders, &handle)),
                    None => return Ok(()),
                },
                Some(()) = listing.next() => {}
                Some(()) = confirming.next() => {}
                _ = prunings.tick() => clients.prune()?,
            }
        }
    })
}

/// A leader that has frozen, or whose machine has died, stays subscribed until the broker misses its
/// heartbeats. With the epoch as the consumer's priority, it gets nothing once it has a successor.
async fn subscribe(link: &Link, queue: &str, prefetch: u16, epoch: u64) -> Result<Consumer, Error> {
    timed(link.channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
    let mut arguments = FieldTable::default();
    arguments.insert(short("x-priority"), AMQPValue::LongLongInt(epoch.cast_signed()));
    timed(link.channel.basic_consume(short(queue), short(""), BasicConsumeOptions::default(), arguments)).await
}

/// Takes a follower's word of how far it has read. Such a message is never answered.
async fn confirm_read(delivery: Delivery, handle: &Handle) {
    #[derive(Deserialize)]
    struct Read {
        seq: u64,
    }
    match (delivery.properties.reply_to(), serde_json::from_slice(&delivery.data)) {
        (Some(reply_to), Ok(Read { seq })) => handle.outbox.confirm_read(reply_to.as_str(), seq),
        _ => tracing::debug!("ignored a message for {EXPRESS_READ_KEY} that lacks its reply_to or its seq"),
    }
    acknowledge(&delivery).await;
}

/// Lists a submission that the broker gave up on as rejected.
async fn list_as_rejected(delivery: Delivery, senders: &Senders, handle: &Handle) {
    // A request expires when its caller has stopped waiting.
    if [EXPRESS_REQUEST_KEY, EXPRESS_READ_KEY].contains(&delivery.routing_key.as_str()) {
        return acknowledge(&delivery).await;
    }
    let (sender, _) = senders.of(&delivery);
    let refusal =
        Refusal::new("undeliverable", "the broker gave up on this message: it expired, or was delivered too often");
    let (caller, answer, body) = (sender.caller.clone(), answers::refusal(&refusal), delivery.data.clone());
    let kept = handle.change(Command::Reject { sender, error: refusal, body });
    if kept.await.is_ok() {
        if let Some(caller) = caller {
            handle.outbox.reply(caller, answer).await;
        }
        acknowledge(&delivery).await;
    }
}

/// A failure is ignored here: it means that the link is gone, which ends the term.
pub(super) async fn acknowledge(delivery: &Delivery) {
    timed(delivery.acker.ack(BasicAckOptions::default())).await.ok();
}
