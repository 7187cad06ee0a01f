//! How long one user's job waits while another's endless job fills every slot with tiny tasks.
//!
//! The time runs until the job's result is back, so it is an upper bound on the time to its start.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::rig::{Rig, ms_since, rate, wait_until};

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let (scheduler, worker, client) = (cluster.scheduler().await?, cluster.worker().await?, &cluster.client);
    for (name, kind) in [("echo", "function"), ("/bin/true", "command")] {
        let flood = client.submit(&json!({kind: name, "array": "0-", "user": "flooder"})).await?.ids[0];
        let done = async || anyhow::Ok(client.status(flood).await?.counts.succeeded);
        wait_until("the flood's runs have grown", async || Ok(done().await? > 2000)).await?;

        let (mut times, before, since) = (Vec::new(), done().await?, Instant::now());
        for _ in 0..rig.sized(200) {
            // Without a pause, each job would take the slot that the one before has just left.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(10..50))).await;
            let began = Instant::now();
            let accepted =
                client.submit(&json!({"command": ["/bin/true"], "user": "other", "reply": "finished"})).await?;
            times.push(ms_since(began));
            ensure!(accepted.answer.parse::<Value>()?["job"]["state"] == "succeeded", "wrong: {accepted:?}");
        }
        figures.add_latencies(&format!("job in a flood of {name}"), &times);
        figures.add(format!("flood of {name}, tasks/s"), rate(done().await? - before, since));
        client.cancel(flood).await?;
        client.wait(flood).await?;
    }
    stop(worker).and(stop(scheduler))
}
