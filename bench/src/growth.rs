//! What pipelines, schedules, tables of results and bulk changes cost at two sizes, ten times apart.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fairq_common::State;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::rig::{Rig, ms_since};
use crate::usage;

const IDLE: Duration = Duration::from_secs(10);

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    for tasks in [100_000, 1_000_000].map(|tasks| rig.sized(tasks)) {
        for on in ["success", "each"] {
            two_arrays(rig, tasks, on, figures).await?;
        }
    }
    let cluster = Cluster::new(rig, "").await?;
    let scheduler = cluster.scheduler().await?;
    for count in [0, rig.sized(10_000)] {
        let add = async |at: u64| {
            let (name, cron, jobs) = (format!("s{at}"), format!("{} 3 29 2 *", at % 60), json!({"command": "true"}));
            cluster.ask::<Value>(&json!({"op": "add_schedule", "name": name, "cron": cron, "jobs": jobs})).await
        };
        stream::iter(0..count).map(add).buffered(64).try_for_each(async |_| Ok(())).await?;
        let before = usage::cpu_micros(scheduler.pid())?;
        tokio::time::sleep(IDLE).await;
        let micros = (usage::cpu_micros(scheduler.pid())? - before) / IDLE.as_secs_f64();
        figures.add(format!("idle leader with {count} schedules, CPU µs/s"), micros);
        figures.add(format!("idle leader with {count} schedules, MiB"), usage::resident_mib(scheduler.pid())?);
    }
    for count in [1000, 10_000].map(|jobs| rig.sized(jobs)) {
        cluster.client.submit(&vec![json!({"command": "true", "user": "many"}); count as usize]).await?;
        let began = Instant::now();
        let said = cluster.launcher.command(&[], &["cancel", "--user", "many"]).output()?.stdout;
        ensure!(said.starts_with(format!("cancelled {count} job").as_bytes()), "wrong: {}", said.escape_ascii());
        figures.add(format!("cancelling {count} jobs, ms"), ms_since(began));
    }
    stop(scheduler)
}

async fn two_arrays(rig: &Rig, tasks: u64, on: &str, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let (scheduler, worker, array) = (cluster.scheduler().await?, cluster.worker().await?, format!("1-{tasks}"));
    let first = json!({"name": "a", "function": "echo", "input": {"lr": 0.1}, "array": array});
    let second = json!({"function": "echo", "array": array, "after": {"name": "a", "on": on}});
    let began = Instant::now();
    let ids = cluster.client.submit(&[first, second]).await?.ids;
    ensure!(cluster.client.wait(ids[1]).await?.state == State::Succeeded, "the second array did not succeed");
    figures.add(format!("two arrays of {tasks} on {on}, ms"), ms_since(began));
    figures.add(format!("two arrays of {tasks} on {on}, leader's peak MiB"), usage::peak_mib(scheduler.pid())?);
    if on == "success" {
        let mut results = cluster.launcher.command(&[], &["results", &ids[0].to_string(), "--csv"]);
        let (began, mut child, mut peak) = (Instant::now(), results.stdout(Stdio::null()).spawn()?, 0.0);
        while let Ok(mib) = usage::peak_mib(child.id()) {
            peak = mib;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        ensure!(child.wait()?.success(), "`results` failed");
        figures.add(format!("results of {tasks} tasks as CSV, ms"), ms_since(began));
        figures.add(format!("results of {tasks} tasks as CSV, peak MiB"), peak);
    }
    stop(worker).and(stop(scheduler))
}
