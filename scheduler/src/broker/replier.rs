//! Answers have a link of their own, which is simply reopened, since a client's `reply_to` can make
//! the broker close it.

use fairq_common::amqp::{Exposure, Link, short, timed, with_correlation};
use fairq_common::{Endpoint, Error};
use fairq_core::Caller;
use futures_util::future::try_join_all;
use lapin::BasicProperties;
use lapin::options::BasicQosOptions;

use super::direct::Proven;
use super::outbox::Outgoing;

pub struct Replier {
    endpoint: Endpoint,
    link: Link,
    proven: Proven,
}

impl Replier {
    pub async fn open(endpoint: Endpoint) -> Result<Self, Error> {
        Ok(Self { link: open_link(&endpoint).await?, endpoint, proven: Proven::default() })
    }

    /// Nothing follows a doubtful answer until the link is known to have outlived it.
    pub(super) async fn send(&mut self, mut replies: &[Outgoing]) -> Result<(), Error> {
        while !replies.is_empty() {
            self.reopen_if_closed().await?;
            let doubtful = replies.iter().position(|reply| !self.proven.covers(&reply.caller.reply_to));
            let (now, later) = replies.split_at(doubtful.map_or(replies.len(), |at| at + 1));
            let sends = now
                .iter()
                .map(|Outgoing { caller, body, .. }| self.link.send("", &caller.reply_to, body, properties(caller)));
            try_join_all(sends).await?;
            if let Some(at) = doubtful {
                self.prove(&now[at].caller.reply_to).await?;
            }
            replies = later;
        }
        Ok(())
    }

    /// Sends an answer of the file store, which is not all JSON.
    pub async fn send_one(&mut self, caller: &Caller, body: &[u8]) -> Result<(), Error> {
        self.reopen_if_closed().await?;
        self.link
            .send("", &caller.reply_to, body, properties(caller).with_content_type(short("application/octet-stream")))
            .await?;
        if self.proven.covers(&caller.reply_to) { Ok(()) } else { self.prove(&caller.reply_to).await }
    }

    async fn reopen_if_closed(&mut self) -> Result<(), Error> {
        if !self.link.is_open() {
            // The node of a proven address may be down by now.
            (self.link, self.proven) = (open_link(&self.endpoint).await?, Proven::default());
        }
        Ok(())
    }

    /// The broker takes a channel's frames in order, so any call that it answers will do.
    async fn prove(&mut self, reply_to: &str) -> Result<(), Error> {
        match timed(self.link.channel.basic_qos(0, BasicQosOptions::default())).await {
            Ok(()) => self.proven.add(reply_to),
            Err(_) => self.link = open_link(&self.endpoint).await?,
        }
        Ok(())
    }

    pub async fn close(self) {
        self.link.close().await;
    }
}

async fn open_link(endpoint: &Endpoint) -> Result<Link, Error> {
    Link::open(endpoint, "scheduler: answers", Exposure::Clients).await
}

fn properties(caller: &Caller) -> BasicProperties {
    let properties = BasicProperties::default().with_content_type(short("application/json"));
    caller.correlation.iter().fold(properties, |properties, id| with_correlation(properties, id))
}
