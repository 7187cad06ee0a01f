//! One careless user does each of many harmful things, while another runs small jobs.
//!
//! Each case has a cluster of its own. The other user's failures are counted and end nothing.

mod backlogs;
mod floods;
mod hosts;
mod large_jobs;
mod readers;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::ValueEnum;
use comfy_table::Table;
use fairq_common::JobId;
use fairq_common::amqp::{Exposure, Link, Names, short};
use fairq_services::Process;
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::{markdown, rounded};
use crate::other_user::{self, Timings};
use crate::rig::Rig;
use crate::usage;

const CONFIG: &str = "[users.careless]\nmax_gpus = 1\n[queues.paused]\npaused = true\n";
/// The other user goes on for at least this long, and the careless one for at most this long.
const SHORTEST: Duration = Duration::from_secs(3);
const LONGEST: Duration = Duration::from_secs(20);
const SAMPLE_EVERY: Duration = Duration::from_millis(100);

/// The amounts are those of the usual size.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Case {
    /// A gang of 100 named members with a script of 60 KiB
    Gang,
    /// 10,000 jobs beyond the user's `max_gpus`, each of another shape
    Capped,
    /// 10,000 held jobs, each of another shape
    Held,
    /// 10,000 jobs that fit nowhere, each of another shape
    Unfit,
    /// 10,000 separate jobs that wait at the routing key `submit`
    Flood,
    /// 10,000 requests for a list that wait at the routing key `request`
    Requests,
    /// 10,000 separate jobs, all at once through the Rust client
    Client,
    /// 1.5 s of reading 500 events a second of an endless job
    Follower,
    /// 40 results of 1 MB, with a `maxmemory` of 100 MiB
    Results,
    /// An array with 1,000 cancelled holes, and one with 999 jobs in `after`
    Holes,
    /// 400 callers who wait for one job
    Waiters,
    /// A task that fills its worker's disk of 16 MiB
    Disk,
    /// A task that takes all of its worker's 150 processes
    Processes,
}

/// One case's cluster.
struct Scene<'a> {
    rig: &'a Rig,
    cluster: Cluster<'a>,
    scheduler: Process,
    workers: Vec<Process>,
    /// The multiple of the usual size.
    size: u64,
}

/// What was seen while the careless user acted.
struct Seen {
    timings: Timings,
    /// The peak MiB of the scheduler, the workers with their keepers and tasks, RabbitMQ and Redis.
    peaks: [f64; 4],
    /// What became of the careless user's work.
    outcome: String,
}

pub async fn run(rig: &Rig, cases: &[Case], sizes: &[u64]) -> Result<Table> {
    let mut table = markdown([
        "Case",
        "Size",
        "Rounds",
        "run, p99 ms",
        "cancel, p99 ms",
        "status, p99 ms",
        "run ÷ idle",
        "Failures",
        "Scheduler, MiB",
        "Workers, MiB",
        "RabbitMQ, MiB",
        "Redis, MiB",
        "The careless user's work",
    ]);
    let chosen = Case::value_variants().iter().filter(|case| cases.is_empty() || cases.contains(case));
    let runs = chosen.flat_map(|case| sizes.iter().map(|size| (Some(*case), *size)));
    let mut idle_ms = None;
    for (case, size) in std::iter::once((None, 1)).chain(runs) {
        let name = case.map_or("idle".into(), |case| format!("{case:?}").to_lowercase());
        let Seen { timings, peaks, outcome } = play(rig, case, size).await.context(format!("{name} at {size}x"))?;
        let p99 = timings.p99_ms();
        let ratio = p99[0] / *idle_ms.get_or_insert(p99[0]);
        let mut row = vec![name, format!("{size}x"), timings.rounds().to_string()];
        row.extend(p99.into_iter().chain([ratio]).map(rounded));
        row.push(timings.failures.to_string());
        row.extend(peaks.map(rounded).into_iter().chain([outcome]));
        eprintln!("{}", row.join(" | "));
        table.add_row(row);
    }
    Ok(table)
}

async fn play(rig: &Rig, case: Option<Case>, size: u64) -> Result<Seen> {
    let cluster = Cluster::new(rig, CONFIG).await?;
    // Both servers outlive the case, and the kernel remembers their peaks.
    rig.ask_redis::<()>(&["MEMORY", "PURGE"]).await?;
    usage::forget_peak(rig.broker.pid()?)?;
    usage::forget_peak(rig.redis.pid()?)?;
    let scheduler = cluster.scheduler().await?;
    let workers = vec![cluster.worker_under(&[], "bench", &["--fake-gpus", "2x24GiB"]).await?];
    let mut scene = Scene { rig, cluster, scheduler, workers, size };
    let seen = match case {
        None => scene.watch(async { Ok(String::new()) }).await,
        Some(Case::Gang) => large_jobs::gang(&scene).await,
        Some(Case::Capped) => backlogs::capped(&scene).await,
        Some(Case::Held) => backlogs::held(&scene).await,
        Some(Case::Unfit) => backlogs::unfit(&scene).await,
        Some(Case::Flood) => floods::submissions(&mut scene).await,
        Some(Case::Requests) => floods::requests(&mut scene).await,
        Some(Case::Client) => floods::through_the_client(&scene).await,
        Some(Case::Follower) => readers::slow_follower(&scene).await,
        Some(Case::Results) => large_jobs::results(&scene).await,
        Some(Case::Holes) => large_jobs::holes(&scene).await,
        Some(Case::Waiters) => readers::waiters(&scene).await,
        Some(Case::Disk) => hosts::full_disk(&mut scene).await,
        Some(Case::Processes) => hosts::no_processes(&mut scene).await,
    }?;
    scene.clear().await?;
    Ok(seen)
}

impl Scene<'_> {
    /// An amount of the usual size, at the size of this run.
    fn sized(&self, usual: u64) -> u64 {
        self.rig.sized(usual * self.size)
    }

    /// Submits a job of the careless user's.
    async fn submit(&self, job: Value) -> Result<JobId> {
        Ok(self.submit_all([job]).await?[0])
    }

    async fn submit_all(&self, jobs: impl IntoIterator<Item = Value>) -> Result<Vec<JobId>> {
        let (mut jobs, mut ids) = (Vec::from_iter(jobs), Vec::new());
        for job in &mut jobs {
            job["user"] = json!("careless");
        }
        for list in jobs.chunks(5000) {
            ids.extend(self.cluster.client.submit(&list).await?.ids);
        }
        Ok(ids)
    }

    async fn link(&self) -> Result<Link> {
        Ok(Link::open(&self.cluster.endpoint, "benchmark", Exposure::Internal).await?)
    }

    /// Measures the other user for as long as the careless one acts. `act` gives its outcome.
    async fn watch(&self, act: impl Future<Output = Result<String>>) -> Result<Seen> {
        let (other_user, began, mut workers_mib) = (other_user::start(&self.cluster), Instant::now(), 0.0);
        let act = async {
            let outcome = tokio::time::timeout(LONGEST, act).await;
            tokio::time::sleep_until((began + SHORTEST).into()).await;
            outcome.unwrap_or_else(|_| Ok(format!("unfinished after {} s", LONGEST.as_secs())))
        };
        let sample = async {
            loop {
                let trees = self.workers.iter().map(|worker| usage::tree_mib(worker.pid()));
                workers_mib = trees.sum::<Result<f64>>()?.max(workers_mib);
                tokio::time::sleep(SAMPLE_EVERY).await;
            }
        };
        let outcome = tokio::select! {
            outcome = act => outcome,
            failed = sample => failed,
        };
        let timings = other_user.finish().await?;
        let [scheduler, broker, redis] =
            [self.scheduler.pid(), self.rig.broker.pid()?, self.rig.redis.pid()?].map(usage::peak_mib);
        Ok(Seen { timings, peaks: [scheduler?, workers_mib, broker?, redis?], outcome: outcome? })
    }

    /// Leaves no process and no message for the next case.
    async fn clear(self) -> Result<()> {
        let (link, names) = (self.link().await?, Names::new(self.cluster.endpoint.namespace()));
        for queue in [&names.submit_queue, &names.request_queue] {
            link.channel.queue_purge(short(queue), Default::default()).await?;
        }
        let running: Value = self.cluster.ask(&json!({"op": "jobs", "state": "running"})).await?;
        for job in running["jobs"].as_array().into_iter().flatten() {
            self.cluster.ask::<Value>(&json!({"op": "cancel", "job": job["id"]})).await?;
        }
        self.workers.into_iter().try_for_each(stop)?;
        stop(self.scheduler)?;
        for queue in [&names.submit_queue, &names.request_queue, &names.express_queue, &names.dead] {
            link.channel.queue_delete(short(queue), Default::default()).await?;
        }
        link.close().await;
        Ok(())
    }
}
