//! Many jobs that can't start, no two of which ask for the same. The other user is measured once all wait.

use anyhow::{Result, ensure};
use fairq_common::{JobId, State};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{Scene, Seen};
use crate::rig::wait_until;

const JOBS: u64 = 10_000;

pub async fn capped(scene: &Scene<'_>) -> Result<Seen> {
    let holder = scene.submit(json!({"command": "sleep 600", "gpus": 1, "cpus": 0.001})).await?;
    let is_running = async || Ok(scene.cluster.client.status(holder).await?.state == State::Running);
    wait_until("the user holds a card", is_running).await?;
    let job = |number| json!({"command": "true", "gpus": 1, "memory": memory(number)});
    let seen = watch(scene, &scene.submit_all((0..scene.sized(JOBS)).map(job)).await?).await;
    // They would all start once the card is given back.
    scene.cluster.ask::<Value>(&json!({"op": "drain", "queue": "default"})).await?;
    seen
}

pub async fn held(scene: &Scene<'_>) -> Result<Seen> {
    // A job can't be submitted as held, so each first waits in the paused queue.
    let job = |number| json!({"command": "true", "queue": "paused", "memory": memory(number)});
    let ids = scene.submit_all((0..scene.sized(JOBS)).map(job)).await?;
    let hold =
        async |id| scene.cluster.ask(&json!({"op": "update", "job": id, "hold": true, "queue": "default"})).await;
    stream::iter(&ids).map(hold).buffer_unordered(256).try_for_each(async |_: Value| Ok(())).await?;
    watch(scene, &ids).await
}

pub async fn unfit(scene: &Scene<'_>) -> Result<Seen> {
    let job = |number: u64| json!({"command": "true", "labels": {"rack": number.to_string()}});
    watch(scene, &scene.submit_all((0..scene.sized(JOBS)).map(job)).await?).await
}

fn memory(number: u64) -> String {
    format!("{}KiB", 65_536 + number)
}

async fn watch(scene: &Scene<'_>, ids: &[JobId]) -> Result<Seen> {
    let first = scene.cluster.client.status(ids[0]).await?;
    ensure!(first.state == State::Pending, "a job that should wait is {}", first.state);
    let outcome = format!("{} jobs wait: {}", ids.len(), first.reason.map(|reason| reason.code).unwrap_or_default());
    scene.watch(async { Ok(outcome) }).await
}
