//! Plain AMQP, as a client library that knows nothing of fairq speaks it.

use std::time::Duration;

use fairq_common::amqp::{Exposure, Link, short};
use futures_util::StreamExt;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{BasicProperties, Confirmation, Consumer};

use super::{Cluster, DEADLINE, Value, block_on};

impl Cluster {
    /// Publishes any bytes to the cluster's exchange, with no property at all.
    #[track_caller]
    pub fn publish(&self, key: &str, body: impl AsRef<[u8]>) {
        self.publish_to(&self.namespace, key, body, BasicProperties::default());
    }

    #[track_caller]
    pub fn publish_to(&self, exchange: &str, key: &str, body: impl AsRef<[u8]>, properties: BasicProperties) {
        let link = self.link();
        publish(&link, exchange, key, body.as_ref(), properties);
        block_on(link.close());
    }

    /// A new reply queue, on a connection of its own.
    pub fn inbox(&self) -> Inbox {
        self.listen("", &[])
    }

    /// A new queue that is bound to `exchange` with each of `keys`.
    pub fn listen(&self, exchange: &str, keys: &[&str]) -> Inbox {
        let link = self.link();
        let replies = block_on(link.listen(&format!("{}.reply.", self.namespace), exchange, keys)).unwrap();
        Inbox { exchange: self.namespace.clone(), replies, link }
    }

    /// A new connection with publisher confirms, for anything else that lapin can do.
    pub fn link(&self) -> Link {
        block_on(async {
            let link = Link::open(&self.endpoint(), "test", Exposure::Clients).await.unwrap();
            link.channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
            link
        })
    }
}

pub struct Inbox {
    exchange: String,
    replies: Consumer,
    link: Link,
}

#[derive(Debug)]
pub struct Reply {
    pub body: Value,
    pub properties: BasicProperties,
}

impl Inbox {
    pub fn queue(&self) -> String {
        self.replies.queue().to_string()
    }

    /// Publishes any bytes to the cluster's exchange, with this queue as `reply_to`.
    #[track_caller]
    pub fn send(&self, key: &str, body: impl AsRef<[u8]>) {
        self.send_with(key, body, BasicProperties::default());
    }

    #[track_caller]
    pub fn send_with(&self, key: &str, body: impl AsRef<[u8]>, properties: BasicProperties) {
        publish(&self.link, &self.exchange, key, body.as_ref(), properties.with_reply_to(short(&self.queue())));
    }

    /// Publishes many messages without waiting between them. Each has its position as correlation id.
    pub fn send_all(&self, key: &str, bodies: impl IntoIterator<Item = Value>) {
        block_on(async {
            for (position, body) in bodies.into_iter().enumerate() {
                let properties = BasicProperties::default()
                    .with_reply_to(short(&self.queue()))
                    .with_correlation_id(short(&position.to_string()));
                self.link.send(&self.exchange, key, body.to_string().as_bytes(), properties).await.unwrap();
            }
            self.link.channel.wait_for_confirms().await.unwrap();
        });
    }

    /// The body of the next message.
    #[track_caller]
    pub fn receive(&mut self) -> Value {
        self.receive_within(DEADLINE).expect("no message came").body
    }

    pub fn receive_within(&mut self, patience: Duration) -> Option<Reply> {
        let next = block_on(async { tokio::time::timeout(patience, self.replies.next()).await }).ok()?;
        let delivery = next.expect("the inbox was closed").unwrap();
        Some(Reply { body: serde_json::from_slice(&delivery.data).unwrap(), properties: delivery.properties })
    }
}

#[track_caller]
fn publish(link: &Link, exchange: &str, key: &str, body: &[u8], properties: BasicProperties) {
    let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
    let publish =
        async { link.channel.basic_publish(short(exchange), short(key), mandatory, body, properties).await?.await };
    let confirmation = block_on(async { tokio::time::timeout(DEADLINE, publish).await });
    assert!(matches!(confirmation, Ok(Ok(Confirmation::Ack(None)))), "no queue took the message: {confirmation:?}");
}
