//! Single jobs that are large in some way.

use std::time::{Duration, Instant};

use anyhow::Result;
use fairq_common::{Job, JobId};
use serde_json::{Value, json};

use super::{Scene, Seen};

/// A job that has made no progress for this long is taken to be held back.
const STANDSTILL: Duration = Duration::from_secs(2);

pub async fn gang(scene: &Scene<'_>) -> Result<Seen> {
    let script = format!("#!/bin/sh\nexit 0\n{}", "#".repeat(scene.sized(60 << 10) as usize));
    let members = Value::from_iter((0..scene.sized(100)).map(|number| json!({"name": format!("m{number}")})));
    let run = async {
        let id = scene.submit(json!({"script": script, "gang": members, "cpus": 0.001})).await?;
        Ok(outcome(&scene.cluster.client.wait(id).await?))
    };
    scene.watch(run).await
}

pub async fn results(scene: &Scene<'_>) -> Result<Seen> {
    let (_, usual): (String, String) = scene.rig.ask_redis(&["CONFIG", "GET", "maxmemory"]).await?;
    scene.rig.ask_redis::<()>(&["CONFIG", "SET", "maxmemory", "100mb"]).await?;
    let job = json!({"function": "echo", "input": "x".repeat(1_000_000), "array": format!("1-{}", scene.sized(40))});
    let seen = scene.watch(async { until_it_stands_still(scene, scene.submit(job).await?).await }).await;
    scene.rig.ask_redis::<()>(&["CONFIG", "SET", "maxmemory", &usual]).await?;
    seen
}

/// Both arrays run 500 commands one at a time, so that each of their ends is a write of its own.
pub async fn holes(scene: &Scene<'_>) -> Result<Seen> {
    let (cluster, holes, tasks) = (&scene.cluster, scene.sized(1000), scene.rig.sized(500));
    // The holes come last, so that they are all still there when those commands end.
    let array = format!("0-{}", tasks + 2 * holes);
    let holed =
        scene.submit(json!({"command": ["true"], "array": array, "max_parallel": 1, "queue": "paused"})).await?;
    let cancelled = Vec::from_iter((0..holes).map(|hole| (tasks + 2 * hole).to_string())).join(",");
    let earlier = scene.submit_all(vec![json!({"function": "echo"}); scene.sized(999) as usize]).await?;
    let run = async {
        cluster.ask::<Value>(&json!({"op": "cancel", "job": holed, "tasks": cancelled})).await?;
        cluster.ask::<Value>(&json!({"op": "update", "job": holed, "queue": "default"})).await?;
        let late = json!({"command": ["true"], "array": format!("1-{tasks}"), "max_parallel": 1, "after": earlier});
        let late = cluster.client.wait(scene.submit(late).await?).await?;
        let holed = cluster.client.cancel(holed).await?.counts.succeeded;
        Ok(format!("{holed} tasks ran beside {holes} holes; after {} jobs: {}", earlier.len(), outcome(&late)))
    };
    scene.watch(run).await
}

async fn until_it_stands_still(scene: &Scene<'_>, id: JobId) -> Result<String> {
    let (mut done, mut since) = (0, Instant::now());
    loop {
        // `status` would carry megabytes of results each time.
        let list: Value = scene.cluster.ask(&json!({"op": "jobs", "user": "careless"})).await?;
        let listed = list["jobs"].as_array().and_then(|jobs| jobs.iter().find(|job| job["id"] == id));
        let Some(listed) = listed else { return Ok("it ended, and has left the history".into()) };
        let job: Job = serde_json::from_str(&listed.to_string())?;
        if job.counts.succeeded > done {
            (done, since) = (job.counts.succeeded, Instant::now());
        }
        if job.state.is_final() || since.elapsed() > STANDSTILL {
            return Ok(outcome(&job));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

pub fn outcome(job: &Job) -> String {
    let reason = job.reason.as_ref().map(|reason| format!(" ({})", reason.code)).unwrap_or_default();
    format!("{}{reason}, {} tasks succeeded", job.state, job.counts.succeeded)
}
