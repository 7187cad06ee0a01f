//! What clients send. Messages are parsed here, off the loop, and acknowledged only once what they
//! changed is stored.

use std::sync::Arc;

use fairq_common::amqp::{Link, Names, correlation_of, short, timed};
use fairq_common::request::{self, JobOp, Request};
use fairq_common::spec::{self, Submission};
use fairq_common::{Error, Refusal, text};
use fairq_core::jobs::receipts;
use fairq_core::{Caller, Sender};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Acker, Consumer};
use tokio::sync::mpsc;

use super::Links;
use crate::answers;
use crate::handle::Handle;

/// Bounds a turn's batch, and so what receipts must cover.
const SUBMISSIONS_PREFETCH: u16 = 2000;
const REQUESTS_PREFETCH: u16 = 256;
const _: () = assert!(4 * SUBMISSIONS_PREFETCH as usize <= receipts::KEPT);

pub struct Intake {
    pub submission: Result<Submission, Refusal>,
    pub sender: Sender,
    /// If it has a `message_id`.
    pub delivery: Option<receipts::Delivery>,
    pub is_redelivered: bool,
    pub body: Vec<u8>,
    /// Its delivery tag, and the means to acknowledge it.
    pub ack: (u64, Acker),
}

/// A leader that has frozen, or whose machine has died, stays subscribed until the broker misses its
/// heartbeats. With the epoch as the consumer's priority, it gets nothing once it has a successor.
async fn subscribe(link: &Link, queue: &str, prefetch: u16, epoch: u64) -> Result<Consumer, Error> {
    timed(link.channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
    let mut arguments = FieldTable::default();
    arguments.insert(short("x-priority"), AMQPValue::LongLongInt(epoch.cast_signed()));
    timed(link.channel.basic_consume(short(queue), short(""), BasicConsumeOptions::default(), arguments)).await
}

/// The broker lets a client name any queue in `reply_to`, ours included.
fn sender_of(delivery: &Delivery, names: &Names) -> (Sender, Result<(), Refusal>) {
    let properties = &delivery.properties;
    let reply_to = properties.reply_to().as_ref().map(|queue| queue.as_str()).filter(|queue| !queue.is_empty());
    let is_internal = reply_to.is_some_and(|queue| names.is_internal(queue));
    let sender = Sender {
        login: properties.user_id().as_ref().map(ToString::to_string),
        caller: reply_to
            .filter(|_| !is_internal)
            .map(|queue| Caller { reply_to: queue.into(), correlation: correlation_of(properties) }),
    };
    let refusal = || Refusal::new("forbidden", "reply_to names one of fairq's own queues").at("reply_to");
    (sender, if is_internal { Err(refusal()) } else { Ok(()) })
}

pub async fn take_submissions(
    links: &Links,
    names: Arc<Names>,
    intake: mpsc::UnboundedSender<Intake>,
    epoch: u64,
) -> Result<impl Future<Output = anyhow::Result<()>> + use<>, Error> {
    let mut deliveries = subscribe(&links.submissions, &names.submit_queue, SUBMISSIONS_PREFETCH, epoch).await?;
    Ok(async move {
        while let Some(delivery) = deliveries.next().await {
            let delivery = delivery.map_err(Error::from_amqp)?;
            let (sender, allowed) = sender_of(&delivery, &names);
            let receipt = delivery.properties.message_id().as_ref().map(|id| {
                let parts =
                    [id.as_str(), sender.login.as_deref().unwrap_or_default(), &text::fingerprint(&delivery.data)];
                receipts::Delivery {
                    fingerprint: text::fingerprint(parts.join("\n").as_bytes()),
                    is_redelivered: delivery.redelivered,
                }
            });
            let submission = allowed.and_then(|()| spec::parse(&delivery.data));
            let Delivery { delivery_tag, acker, data: body, redelivered: is_redelivered, .. } = delivery;
            intake
                .send(Intake {
                    submission,
                    sender,
                    delivery: receipt,
                    is_redelivered,
                    body,
                    ack: (delivery_tag, acker),
                })
                .ok();
        }
        Ok(())
    })
}

pub async fn take_requests(
    links: &Links,
    names: Arc<Names>,
    handle: Handle,
) -> Result<impl Future<Output = anyhow::Result<()>> + use<>, Error> {
    let mut requests = subscribe(&links.requests, &names.request_queue, REQUESTS_PREFETCH, handle.epoch).await?;
    let mut dead_letters = subscribe(&links.requests, &names.dead, REQUESTS_PREFETCH, handle.epoch).await?;
    Ok(async move {
        // These are first polled in the order of their arrival, and so reach the loop in it.
        let (mut answering, mut burying) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            tokio::select! {
                delivery = requests.next() => match delivery {
                    Some(delivery) => answering.push(answer(delivery.map_err(Error::from_amqp)?, &names, &handle)),
                    None => return Ok(()),
                },
                delivery = dead_letters.next() => match delivery {
                    Some(delivery) => burying.push(bury(delivery.map_err(Error::from_amqp)?, &names, &handle)),
                    None => return Ok(()),
                },
                Some(()) = answering.next() => {}
                Some(()) = burying.next() => {}
            }
        }
    })
}

async fn answer(delivery: Delivery, names: &Names, handle: &Handle) {
    let (sender, allowed) = sender_of(&delivery, names);
    let request = allowed.and_then(|()| request::parse(&delivery.data));
    // A long poll must not use up the prefetch.
    let is_slow = matches!(request, Ok(Request::Job(_, JobOp::Logs(_))));
    if is_slow {
        acknowledge(&delivery).await;
    }
    let answer = match request {
        Ok(Request::Job(_, JobOp::Exec { .. })) if delivery.redelivered => Err(Refusal::new(
            "conflict",
            "the scheduler changed while this was on its way; the job's tasks show whether it started",
        )),
        Ok(request) => answers::answer(handle, &sender, request).await,
        Err(refusal) => Err(refusal),
    };
    // Left unacknowledged, it goes to the next leader.
    if answer.is_err() && handle.has_ended() && !is_slow {
        return;
    }
    if let Some((caller, body)) = sender.caller.zip(answer.unwrap_or_else(|refusal| Some(answers::refusal(&refusal)))) {
        handle.outbox.reply(caller, body).await;
    }
    if !is_slow {
        acknowledge(&delivery).await;
    }
}

/// Lists a submission that the broker gave up on as rejected.
async fn bury(delivery: Delivery, names: &Names, handle: &Handle) {
    let (sender, _) = sender_of(&delivery, names);
    let refusal =
        Refusal::new("undeliverable", "the broker gave up on this message: it expired, or was delivered too often");
    let (caller, answer, body) = (sender.caller.clone(), answers::refusal(&refusal), delivery.data.clone());
    let kept = handle.change(move |cluster| {
        cluster.reject(&sender, &refusal, &body);
        Ok(())
    });
    if kept.await.is_ok() {
        if let Some(caller) = caller {
            handle.outbox.reply(caller, answer).await;
        }
        acknowledge(&delivery).await;
    }
}

/// If this fails the link is gone, and the term is ending.
async fn acknowledge(delivery: &Delivery) {
    timed(delivery.acker.ack(BasicAckOptions::default())).await.ok();
}
