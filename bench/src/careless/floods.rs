//! Many separate messages of one user.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fairq_common::amqp::{Link, REQUEST_KEY, SUBMIT_KEY, short};
use fairq_common::{Client, State};
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use lapin::BasicProperties;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Scene, Seen};
use crate::rig::rate;

const MESSAGES: u64 = 10_000;

fn job() -> Value {
    json!({"function": "echo", "user": "careless"})
}

pub async fn submissions(scene: &mut Scene<'_>) -> Result<Seen> {
    let (link, count) = (scene.link().await?, scene.sized(MESSAGES));
    pile_up(scene, &link, SUBMIT_KEY, &job(), link.properties().with_delivery_mode(2)).await?;
    scene.watch(until_all_have_run(scene, count, Instant::now())).await
}

pub async fn requests(scene: &mut Scene<'_>) -> Result<Seen> {
    let (link, count) = (scene.link().await?, scene.sized(MESSAGES));
    scene.submit_all(vec![json!({"command": "true", "queue": "paused"}); 20]).await?;
    let mut answers = link.listen(&format!("{}.reply.", scene.cluster.endpoint.namespace()), "", &[]).await?;
    let properties = link.properties().with_reply_to(answers.queue());
    pile_up(scene, &link, REQUEST_KEY, &json!({"op": "jobs", "user": "careless"}), properties).await?;
    let began = Instant::now();
    let read = async {
        for _ in 0..count {
            answers.next().await.context("the broker ended the consumer")??;
        }
        Ok(format!("{count} answers, {:.0} a second", rate(count, began)))
    };
    scene.watch(read).await
}

pub async fn through_the_client(scene: &Scene<'_>) -> Result<Seen> {
    let (client, job, count) = (Client::connect(&scene.cluster.endpoint).await?, job(), scene.sized(MESSAGES));
    let (client, job, began) = (&client, &job, Instant::now());
    client.request::<Value>(&json!({"op": "ping"})).await?;
    let flood = async {
        let submissions = FuturesUnordered::from_iter((0..count).map(|_| client.submit(job)));
        submissions.try_for_each(async |_| Ok(())).await?;
        until_all_have_run(scene, count, began).await
    };
    scene.watch(flood).await
}

/// Stores the whole flood in the broker between one scheduler and the next.
async fn pile_up(
    scene: &mut Scene<'_>,
    link: &Link,
    key: &str,
    body: &Value,
    properties: BasicProperties,
) -> Result<()> {
    scene.scheduler.signal(Signal::TERM);
    scene.scheduler.wait_until(Instant::now() + Duration::from_secs(10)).context("the scheduler did not stop")?;
    link.channel.confirm_select(Default::default()).await?;
    let (exchange, body) = (scene.cluster.endpoint.namespace(), body.to_string());
    let publish = async |_| {
        let options = Default::default();
        link.channel
            .basic_publish(short(exchange), short(key), options, body.as_bytes(), properties.clone())
            .await?
            .await
    };
    for chunk in Vec::from_iter(0..scene.sized(MESSAGES)).chunks(1000) {
        try_join_all(chunk.iter().map(&publish)).await?;
    }
    scene.scheduler = scene.cluster.scheduler().await?;
    Ok(())
}

/// The other user's few successes count too, so this also waits until nothing is left.
async fn until_all_have_run(scene: &Scene<'_>, count: u64, began: Instant) -> Result<String> {
    loop {
        let jobs = scene.cluster.summary().await?.jobs;
        let in_state = |state| jobs.get(&state).copied().unwrap_or(0);
        if in_state(State::Succeeded) >= count && in_state(State::Pending) <= 1 {
            return Ok(format!("{count} jobs ran, {:.0} a second", rate(count, began)));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
