//! AMQP plumbing for the client, the scheduler and the worker.
//!
//! Nothing here reconnects by itself. Each owner has a loop that opens a [`Link`], uses it until
//! it fails, and waits with a [`Backoff`].

mod frames;
mod names;
mod transport;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, Consumer};

pub use self::frames::{correlation_of, with_correlation};
pub use self::names::*;
use crate::{Endpoint, Error};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// A silent broker holds up the others no longer than this.
const NEXT_BROKER_AFTER: Duration = Duration::from_secs(1);
/// A blocked or cut connection answers nothing, so every operation has a deadline.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(10);
/// The `reply_to` by which a channel gets its answers without a queue.
pub const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
const HEARTBEAT_SECONDS: u16 = 5;
/// Beyond this, a queue of [`Link::listen`] loses its oldest messages. Orders and reports are sent again.
const LISTENING_QUEUE_BYTES: i64 = 256 << 20;

/// How far the peers on a connection are trusted to write well-formed properties.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    Internal,
    /// It carries messages from or to any client library. See [`frames`].
    Clients,
}

/// A connection with one channel. Dropping it closes both, even when the broker is not answering.
pub struct Link {
    _cut: CutOnDrop,
    pub channel: Channel,
    connection: Connection,
    login: ShortString,
}

impl Link {
    /// Connects to the first broker that answers, starting from the one that last did. `purpose`
    /// names the connection in the broker's tools.
    pub async fn open(endpoint: &Endpoint, purpose: &str, exposure: Exposure) -> Result<Self, Error> {
        if endpoint.brokers.is_empty() {
            return Err(Error::Settings(
                "this needs an account at the broker, and a task has only FAIRQ_SOCKET".into(),
            ));
        }
        static PREFERRED: AtomicUsize = AtomicUsize::new(0);
        let (first, count) = (PREFERRED.load(Ordering::Relaxed), endpoint.brokers.len());
        let mut untried = (first..first + count).map(|n| n % count);
        let (mut attempts, mut causes) = (FuturesUnordered::new(), Vec::new());
        let attempt = async |at: usize| (at, Self::open_one(endpoint, at, purpose, exposure).await);
        while causes.len() < count {
            attempts.extend(untried.next().map(attempt));
            match tokio::time::timeout(NEXT_BROKER_AFTER, attempts.next()).await {
                Ok(Some((at, Ok(link)))) => {
                    PREFERRED.store(at, Ordering::Relaxed);
                    return Ok(link);
                }
                Ok(Some((at, Err(cause)))) => causes.push(format!("{} ({cause})", endpoint.brokers[at])),
                Ok(None) | Err(_) => {}
            }
        }
        Err(Error::Broker(format!("can't connect to the RabbitMQ broker at {}", causes.join(" or "))))
    }

    async fn open_one(endpoint: &Endpoint, at: usize, purpose: &str, exposure: Exposure) -> Result<Self, String> {
        let cut = CutOnDrop(Arc::default());
        let open = async {
            let mut broker = endpoint.brokers[at].clone();
            broker.uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
            let name = format!("{} {purpose}", endpoint.namespace());
            let properties = ConnectionProperties::default().with_connection_name(name.into());
            let connection = transport::connect(broker, properties, exposure, cut.0.clone()).await?;
            Ok::<_, lapin::Error>((connection.create_channel().await?, connection))
        };
        match tokio::time::timeout(CONNECT_TIMEOUT, open).await {
            Ok(Ok((channel, connection))) => {
                Ok(Self { _cut: cut, channel, connection, login: short(endpoint.login()) })
            }
            Ok(Err(error)) => Err(describe(&error)),
            Err(_) => Err(format!("no answer in {} s", CONNECT_TIMEOUT.as_secs())),
        }
    }

    pub fn is_open(&self) -> bool {
        self.connection.status().connected() && self.channel.status().connected()
    }

    /// The broker has stopped reading from this connection, under a memory or disk alarm.
    pub fn is_blocked(&self) -> bool {
        self.connection.status().blocked()
    }

    /// The properties of our JSON messages. The broker checks `user_id` against the login.
    pub fn properties(&self) -> BasicProperties {
        BasicProperties::default().with_content_type(short("application/json")).with_user_id(self.login.clone())
    }

    /// Hands a message to the connection, without waiting for the broker to confirm it.
    pub async fn send(&self, exchange: &str, key: &str, body: &[u8], properties: BasicProperties) -> Result<(), Error> {
        let publish =
            self.channel.basic_publish(short(exchange), short(key), BasicPublishOptions::default(), body, properties);
        timed(publish).await.map(drop)
    }

    /// Consumes, without acknowledgements, from a new queue that lives as long as this link. Its
    /// name starts with `prefix`, and it is bound to `exchange` with each of `keys`.
    pub async fn listen(&self, prefix: &str, exchange: &str, keys: &[&str]) -> Result<Consumer, Error> {
        let queue = self.declare_own(prefix, exchange, keys).await?;
        self.consume(queue.as_str(), BasicConsumeOptions { no_ack: true, ..Default::default() }).await
    }

    /// Makes the queue for [`Link::listen`], and gives its name.
    pub async fn declare_own(&self, prefix: &str, exchange: &str, keys: &[&str]) -> Result<ShortString, Error> {
        let queue = short(&format!("{prefix}{:016x}", fastrand::u64(..)));
        let exclusive = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
        let mut bound = FieldTable::default();
        bound.insert(short("x-max-length-bytes"), AMQPValue::LongLongInt(LISTENING_QUEUE_BYTES));
        timed(self.channel.queue_declare(queue.clone(), exclusive, bound)).await?;
        for key in keys {
            let options = QueueBindOptions::default();
            timed(self.channel.queue_bind(queue.clone(), short(exchange), short(key), options, FieldTable::default()))
                .await?;
        }
        Ok(queue)
    }

    pub async fn consume(&self, queue: &str, options: BasicConsumeOptions) -> Result<Consumer, Error> {
        timed(self.channel.basic_consume(short(queue), short(""), options, FieldTable::default())).await
    }

    /// Closes in good order, so that what was sent has reached the broker.
    pub async fn close(&self) {
        let close = async {
            self.channel.close(200, short("done")).await?;
            self.connection.close(200, short("done")).await
        };
        if !matches!(tokio::time::timeout(Duration::from_secs(1), close).await, Ok(Ok(()))) {
            tracing::debug!("the broker did not confirm a close");
        }
    }
}

struct CutOnDrop(Arc<transport::Cutter>);

impl Drop for CutOnDrop {
    fn drop(&mut self) {
        self.0.cut();
    }
}

/// Runs one AMQP operation under a deadline.
pub async fn timed<T>(operation: impl Future<Output = lapin::Result<T>>) -> Result<T, Error> {
    in_time(async { operation.await.map_err(Error::from_amqp) }).await
}

pub async fn in_time<T>(operation: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    match tokio::time::timeout(OPERATION_TIMEOUT, operation).await {
        Ok(result) => result,
        Err(_) => Err(Error::Broker("the broker does not answer; it may have raised a memory or disk alarm".into())),
    }
}

impl Error {
    #[doc(hidden)]
    pub fn from_amqp(error: lapin::Error) -> Self {
        let cause = describe(&error);
        match error.kind() {
            lapin::ErrorKind::ProtocolError(amqp) if amqp.get_id() == 404 => {
                Self::NoScheduler(format!("the broker is up, but no scheduler has set up this namespace ({cause})"))
            }
            lapin::ErrorKind::ProtocolError(amqp) if amqp.get_id() == 403 => {
                Self::Settings(format!("the broker account lacks a permission: {cause}"))
            }
            _ => Self::Broker(format!("the connection to the broker failed: {cause}")),
        }
    }
}

fn describe(error: &lapin::Error) -> String {
    match error.kind() {
        lapin::ErrorKind::IOError(io) => io.to_string(),
        lapin::ErrorKind::ProtocolError(amqp) => amqp.get_message().to_string(),
        _ => error.to_string(),
    }
}

/// An AMQP short string. Our names are bounded, and others' arrive as short strings, so the cut
/// only guards against a panic.
pub fn short(text: &str) -> ShortString {
    text[..text.floor_char_boundary(255)].into()
}

/// Waits between tries: from 50 ms, doubling up to a second, with jitter.
#[derive(Default)]
pub struct Backoff {
    tries: u32,
}

impl Backoff {
    pub async fn wait(&mut self) {
        let ms = (50u64 << self.tries.min(5)).min(1000);
        self.tries = self.tries.saturating_add(1);
        tokio::time::sleep(Duration::from_millis(fastrand::u64(ms / 2..=ms))).await;
    }

    /// True for the first failure and then about every half minute, so that logs stay readable.
    pub fn is_worth_logging(&self) -> bool {
        self.tries.is_multiple_of(40)
    }

    pub fn reset(&mut self) {
        self.tries = 0;
    }
}
