//! The durable exchanges and queues of a namespace.

use fairq_common::Error;
use fairq_common::amqp::{
    EXPRESS_READ_KEY, EXPRESS_REQUEST_KEY, EXPRESS_SUBMIT_KEY, Link, Names, REQUEST_KEY, SUBMIT_KEY, short, timed,
};
use lapin::ExchangeKind;
use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};

/// Each lost connection counts against every message that it held. No value means "unlimited" on
/// every supported RabbitMQ, and a limit is what keeps redelivered messages at the front.
const DELIVERY_LIMIT: i32 = 10_000;

pub async fn declare(link: &Link, names: &Names) -> Result<(), Error> {
    let exchanges = [
        (&names.intake, ExchangeKind::Direct),
        (&names.orders, ExchangeKind::Direct),
        (&names.reports, ExchangeKind::Direct),
        (&names.events, ExchangeKind::Fanout),
        (&names.dead, ExchangeKind::Fanout),
    ];
    for (name, kind) in exchanges {
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        timed(link.channel.exchange_declare(short(name), kind, durable, FieldTable::default())).await?;
    }
    let dead_letters = [
        ("x-dead-letter-exchange", names.dead.as_str()),
        ("x-dead-letter-strategy", "at-least-once"),
        ("x-overflow", "reject-publish"),
    ];
    quorum_queue(link, &names.dead, &[]).await?;
    bind(link, &names.dead, &names.dead, "").await?;
    quorum_queue(link, &names.express_queue, &dead_letters).await?;
    quorum_queue(link, &names.submit_queue, &dead_letters).await?;
    bind(link, &names.submit_queue, &names.intake, SUBMIT_KEY).await?;
    quorum_queue(link, &names.request_queue, &[]).await?;
    bind(link, &names.request_queue, &names.intake, REQUEST_KEY).await
}

/// Only a leader may do this. Beside a standby, the leader may be of release 1, which would never
/// read the queue. Clients use the other queues for as long as these keys lead nowhere.
pub async fn bind_express_keys(link: &Link, names: &Names) -> Result<(), Error> {
    for key in [EXPRESS_READ_KEY, EXPRESS_SUBMIT_KEY, EXPRESS_REQUEST_KEY] {
        bind(link, &names.express_queue, &names.intake, key).await?;
    }
    Ok(())
}

async fn quorum_queue(link: &Link, name: &str, settings: &[(&str, &str)]) -> Result<(), Error> {
    let mut arguments = FieldTable::default();
    for (name, value) in [("x-queue-type", "quorum")].iter().chain(settings) {
        arguments.insert(short(name), AMQPValue::LongString((*value).into()));
    }
    arguments.insert(short("x-delivery-limit"), AMQPValue::LongInt(DELIVERY_LIMIT));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    timed(link.channel.queue_declare(short(name), durable, arguments)).await.map(drop)
}

async fn bind(link: &Link, queue: &str, exchange: &str, key: &str) -> Result<(), Error> {
    let options = QueueBindOptions::default();
    timed(link.channel.queue_bind(short(queue), short(exchange), short(key), options, FieldTable::default())).await
}
