//! Whether memory stays flat under an endless job. The caps are small, so that they are reached early.

use std::time::Duration;

use anyhow::{Result, ensure};
use fairq_common::{Error, State};
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::{Figures, percentile};
use crate::rig::{Rig, wait_until};
use crate::usage;

const CAPS: &str = "event_log_size = \"2MiB\"\nendless_results_size = \"1MiB\"\n";
const DURATION_MS: u64 = 600_000;
const SAMPLES: usize = 100;

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, CAPS).await?;
    let (scheduler, worker, client) = (cluster.scheduler().await?, cluster.worker().await?, &cluster.client);
    let id = client.submit(&json!({"function": "echo", "input": "a result to store", "array": "0-"})).await?.ids[0];
    wait_until("the oldest events and results are dropped", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let tasks: Value = cluster.ask(&json!({"op": "tasks", "job": id, "state": "succeeded", "limit": 1})).await?;
        let events = client.request::<Value>(&json!({"op": "events", "after": 1, "limit": 1})).await;
        let are_gone = matches!(events, Err(Error::Refused(refusal)) if refusal.code == "gone");
        Ok(are_gone && tasks["tasks"][0]["index"].as_u64() > Some(0))
    })
    .await?;

    let (mut samples, before) = (Vec::new(), client.status(id).await?.counts.succeeded);
    for _ in 0..SAMPLES {
        tokio::time::sleep(Duration::from_millis(rig.sized(DURATION_MS) / SAMPLES as u64)).await;
        samples.push([usage::resident_mib(scheduler.pid())?, usage::tree_mib(worker.pid())?, rig.redis_mib().await?]);
    }
    let job = client.status(id).await?;
    ensure!(
        job.state == State::Running && job.counts.failed == 0,
        "the endless job is {}: {:?}",
        job.state,
        job.counts
    );
    figures.add("endless: tasks", (job.counts.succeeded - before) as f64);
    let fifths = Vec::from_iter(samples.chunks(SAMPLES / 5));
    for (column, name) in ["scheduler", "worker", "Redis"].into_iter().enumerate() {
        for (when, fifth) in [("early", fifths[1]), ("late", fifths[4])] {
            let values = Vec::from_iter(fifth.iter().map(|sample| sample[column]));
            figures.add(format!("endless: {name} {when}, MiB"), percentile(&values, 50));
        }
    }
    client.cancel(id).await?;
    client.wait(id).await?;
    stop(worker).and(stop(scheduler))
}
