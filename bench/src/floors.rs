//! What the machine and the services can do without any scheduler.

use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use fairq_common::Endpoint;
use fairq_common::amqp::{Exposure, Link, short};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};

use crate::cluster::SLOTS;
use crate::figures::Figures;
use crate::rig::{Rig, ms_since, rate};

const QUEUE: &str = "floor";

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    figures.add("bare /bin/true, spawns/s", spawning(rig.sized(10_000) / SLOTS)?);
    figures.add("bare quorum queue, messages/s", draining(rig, rig.sized(30_000)).await?);
    rig.reset_redis("always").await?;
    let mut writes = Vec::new();
    for _ in 0..rig.sized(1000) {
        let began = Instant::now();
        rig.ask_redis::<u64>(&["INCR", "floor"]).await?;
        writes.push(ms_since(began));
    }
    figures.add_latencies("bare synced Redis write", &writes);
    Ok(())
}

fn spawning(each: u64) -> Result<f64> {
    let spawn = move || {
        (0..each).try_for_each(|_| {
            ensure!(Command::new("/bin/true").env_clear().status()?.success(), "/bin/true failed");
            Ok(())
        })
    };
    let began = Instant::now();
    for thread in Vec::from_iter((0..SLOTS).map(|_| thread::spawn(spawn))) {
        thread.join().expect("spawning doesn't panic")?;
    }
    Ok(rate(each * SLOTS, began))
}

/// Takes the messages of `echo jobs` from a queue like the submit queue, and does nothing with them.
async fn draining(rig: &Rig, count: u64) -> Result<f64> {
    let link = Link::open(&Endpoint::new(&rig.broker.url(), QUEUE)?, "benchmark", Exposure::Internal).await?;
    let mut arguments = FieldTable::default();
    arguments.insert(short("x-queue-type"), AMQPValue::LongString("quorum".into()));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    link.channel.queue_declare(short(QUEUE), durable, arguments).await?;
    preload(&link, "", QUEUE, count).await?;
    link.channel.basic_qos(2000, Default::default()).await?;
    let began = Instant::now();
    let mut deliveries = link.consume(QUEUE, Default::default()).await?;
    for number in 1..=count {
        let delivery = deliveries.next().await.context("the broker ended the consumer")??;
        if number % 100 == 0 {
            delivery.acker.ack(BasicAckOptions { multiple: true }).await?;
        }
    }
    let rate = rate(count, began);
    link.channel.queue_delete(short(QUEUE), Default::default()).await?;
    link.close().await;
    Ok(rate)
}

/// Publishes `echo` jobs with the inputs `0..count`, and waits until the broker has stored them.
pub async fn preload(link: &Link, exchange: &str, key: &str, count: u64) -> Result<()> {
    link.channel.confirm_select(Default::default()).await?;
    let publish = async |input: &u64| {
        let body = format!(r#"{{"function":"echo","input":{input}}}"#);
        let properties = link.properties().with_delivery_mode(2);
        let sent =
            link.channel.basic_publish(short(exchange), short(key), Default::default(), body.as_bytes(), properties);
        ensure!(sent.await?.await?.is_ack(), "the broker refused a message");
        Ok(())
    };
    for inputs in Vec::from_iter(0..count).chunks(1000) {
        try_join_all(inputs.iter().map(&publish)).await?;
    }
    Ok(())
}
