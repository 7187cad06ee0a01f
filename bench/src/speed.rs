//! fairq's rates, round trip and idle memory, with one worker of four slots.

use std::path::Path;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use fairq_common::amqp::{Exposure, Link, SUBMIT_KEY};
use fairq_common::{Job, JobId, State};
use fairq_services::Process;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::rig::{Rig, ms_since, numbers_from, rate, wait_until};
use crate::{floors, usage};

pub const ROUND_TRIPS: u64 = 1000;

pub async fn run(rig: &Rig, program: &Path, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::of(program, rig, "").await?;
    let (first_scheduler, worker) = (cluster.scheduler().await?, cluster.worker().await?);
    figures.add("idle worker, MiB", usage::tree_mib(worker.pid())?);

    stop(first_scheduler)?;
    let scheduler = separate_jobs(&cluster, rig.sized(30_000), figures).await?;
    let calls = |function, count| (json!({"function": function, "each": Vec::from_iter(0..count)}), count);
    let commands = |count| (json!({"command": ["/bin/true"], "array": format!("0-{}", count - 1)}), count);
    for (name, (job, count)) in [
        ("echo array", calls("echo", rig.sized(200_000))),
        ("Python function", calls("python", rig.sized(50_000))),
        ("/bin/true", commands(rig.sized(10_000))),
    ] {
        let (began, cpu) = (Instant::now(), usage::cpu_micros(scheduler.pid())?);
        let id = cluster.client.submit(&job).await?.ids[0];
        cluster.client.wait(id).await?;
        figures.add(format!("{name}, tasks/s"), rate(count, began));
        figures.add(format!("{name}, scheduler CPU µs"), (usage::cpu_micros(scheduler.pid())? - cpu) / count as f64);
        check_tasks(&cluster, id, count, job.get("function").is_some()).await?;
    }

    let count = rig.sized(ROUND_TRIPS).to_string();
    let trips = numbers_from(rig.python("with_fairq").args([cluster.endpoint.namespace(), &count]))?;
    figures.add_latencies("round trip", &trips);
    let run_true = |_| {
        let began = Instant::now();
        numbers_from(&mut cluster.launcher.command(&[], &["run", "--", "true"])).map(|_| ms_since(began))
    };
    figures.add_latencies("fairq run -- true", &(0..rig.sized(100)).map(run_true).collect::<Result<Vec<_>>>()?);
    // The package needs a scheduler and a worker of its own release.
    for way in ["stored", "held"].into_iter().filter(|_| program == rig.fairq) {
        figures
            .add_latencies(&format!("{way} call"), &numbers_from(cluster.python("package_trips").args([way, &count]))?);
    }
    figures.add("worker after the work, MiB", usage::resident_mib(worker.pid())?);
    figures.add("the same with its idle keepers, MiB", usage::tree_mib(worker.pid())?);
    stop(worker).and(stop(scheduler))
}

/// Fills the submit queue and starts a scheduler. The time runs from the first admission until
/// `summary` shows the last success.
async fn separate_jobs(cluster: &Cluster<'_>, count: u64, figures: &mut Figures) -> Result<Process> {
    let link = Link::open(&cluster.endpoint, "benchmark", Exposure::Internal).await?;
    floors::preload(&link, cluster.endpoint.namespace(), SUBMIT_KEY, count).await?;
    link.close().await;
    let scheduler = cluster.scheduler().await?;
    wait_until("every job has ended", async || {
        let jobs = cluster.summary().await?.jobs;
        Ok(jobs.iter().filter(|(state, _)| state.is_final()).map(|(_, jobs)| jobs).sum::<u64>() >= count)
    })
    .await?;
    let (ended_at, cpu) = (SystemTime::now().duration_since(UNIX_EPOCH)?, usage::cpu_micros(scheduler.pid())?);

    let mut ids = Vec::new();
    let collect = |job: &Value| {
        ids.extend(job["id"].as_u64());
        Ok(())
    };
    cluster.each_of(json!({"op": "jobs", "limit": 2000}), collect).await?;
    let jobs: Vec<Job> = stream::iter(ids).map(|id| cluster.client.status(id)).buffered(200).try_collect().await?;
    let mut results: Vec<u64> = Vec::new();
    for job in &jobs {
        let task = &job.tasks[0];
        ensure!(job.state == State::Succeeded && task.attempt == 1 && task.result == task.input, "wrong: {job:?}");
        results.extend(task.result.as_ref().and_then(|result| result.parse::<u64>().ok()));
    }
    results.sort_unstable();
    ensure!(results.into_iter().eq(0..count), "the jobs' results are not the {count} inputs, once each");

    let began_ms = jobs.iter().map(|job| job.submitted_at.0).min().unwrap_or_default();
    figures.add("echo jobs, tasks/s", count as f64 / (ended_at.as_secs_f64() - began_ms as f64 / 1000.0));
    figures.add("echo jobs, scheduler CPU µs", cpu / count as f64);
    Ok(scheduler)
}

async fn check_tasks(cluster: &Cluster<'_>, job: JobId, count: u64, is_function: bool) -> Result<()> {
    let mut next = 0;
    let check = |task: &Value| {
        let is_right = if is_function { task["result"] == next } else { task["exit_code"] == 0 };
        ensure!(
            is_right && task["index"] == next && task["state"] == "succeeded" && task["attempt"] == 1,
            "wrong: {task}"
        );
        next += 1;
        Ok(())
    };
    cluster.each_of(json!({"op": "tasks", "job": job, "limit": 10_000}), check).await?;
    ensure!(next == count, "job {job} has {next} results, and not {count}");
    Ok(())
}
