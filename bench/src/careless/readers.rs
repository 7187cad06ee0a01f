//! Callers who make the scheduler send much.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use fairq_common::amqp::{Exposure, Link, REQUEST_KEY, SUBMIT_KEY, short};
use fairq_common::{Endpoint, JobId};
use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use lapin::{BasicProperties, Consumer};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{Scene, Seen};

const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";
/// About 500 events a second, with their frames.
const BYTES_EVERY_10_MS: usize = 1500;

pub async fn slow_follower(scene: &Scene<'_>) -> Result<Seen> {
    // lapin reads its socket as fast as it can, so the slowness is put in between.
    let (listener, mut tasks) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, JoinSet::new());
    let namespace = scene.cluster.endpoint.namespace();
    let endpoint = Endpoint::new(&scene.rig.broker.url_at(listener.local_addr()?.port()), namespace)?;
    tasks.spawn(pass_slowly(listener, scene.rig.broker.port()));
    let link = Link::open(&endpoint, "benchmark", Exposure::Internal).await?;
    let (mut events, properties) = direct_replies(&link).await?;
    let follow = async {
        let job = json!({"function": "echo", "array": "0-", "reply": "events", "user": "careless"});
        link.send(namespace, SUBMIT_KEY, job.to_string().as_bytes(), properties).await?;
        let id: JobId = next_answer(&mut events).await?["id"].as_u64().context("the endless job was refused")?;
        let read = events.take_until(tokio::time::sleep(Duration::from_millis(scene.sized(1500)))).count().await;
        let done = scene.cluster.client.cancel(id).await?.counts.succeeded;
        Ok(format!("{read} events read of {done} tasks"))
    };
    scene.watch(follow).await
}

pub async fn waiters(scene: &Scene<'_>) -> Result<Seen> {
    let (link, count) = (scene.link().await?, scene.sized(400));
    let (mut answers, properties) = direct_replies(&link).await?;
    let wait = async {
        let id = scene.submit(json!({"command": "sleep 2", "cpus": 0.001})).await?;
        let request = json!({"op": "wait", "job": id}).to_string();
        for number in 0..count {
            let properties = properties.clone().with_correlation_id(short(&number.to_string()));
            link.send(scene.cluster.endpoint.namespace(), REQUEST_KEY, request.as_bytes(), properties).await?;
        }
        let mut ends = 0;
        for _ in 0..count {
            ends += u64::from(next_answer(&mut answers).await?["ok"] == true);
        }
        Ok(format!("{ends} heard the end, and {} were refused", count - ends))
    };
    scene.watch(wait).await
}

/// Gives the answers, and the properties that ask for them.
async fn direct_replies(link: &Link) -> Result<(Consumer, BasicProperties)> {
    let answers = link.consume(DIRECT_REPLY_TO, BasicConsumeOptions { no_ack: true, ..Default::default() }).await?;
    Ok((answers, link.properties().with_reply_to(short(DIRECT_REPLY_TO))))
}

async fn next_answer(answers: &mut Consumer) -> Result<Value> {
    Ok(serde_json::from_slice(&answers.next().await.context("the broker ended the consumer")??.data)?)
}

/// Connects one client with the broker, whose bytes it passes on slowly.
async fn pass_slowly(listener: TcpListener, broker_port: u16) -> Result<()> {
    let (mut from_client, mut to_client) = listener.accept().await?.0.into_split();
    let (mut from_broker, mut to_broker) = TcpStream::connect((Ipv4Addr::LOCALHOST, broker_port)).await?.into_split();
    let down = async {
        let mut buffer = [0; BYTES_EVERY_10_MS];
        while let length @ 1.. = from_broker.read(&mut buffer).await? {
            to_client.write_all(&buffer[..length]).await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    tokio::try_join!(tokio::io::copy(&mut from_client, &mut to_broker), down)?;
    Ok(())
}
