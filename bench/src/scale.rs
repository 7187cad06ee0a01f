//! A large, full cluster with a long backlog: what it costs, how that grows, and a takeover.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fairq_common::JobId;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::fleet::{CARDS, Fleet};
use crate::rig::{Rig, ms_since, rate, wait_until};
use crate::usage;

const JOBS_PER_MESSAGE: usize = 1000;
const SAMPLES: u64 = 200;
/// Longer than `worker_timeout`, so that the successor has the time to lose a worker.
const WATCH_MS: u64 = 40_000;

pub struct Site<'a> {
    rig: &'a Rig,
    pub cluster: Cluster<'a>,
    pub fleet: Fleet,
    pub jobs: Vec<JobId>,
    tasks_per_job: u64,
}

pub async fn run(rig: &Rig, workers: u64, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let (leader, standby) = (cluster.scheduler().await?, cluster.scheduler().await?);
    let workers = rig.sized(workers);
    let mut site = Site::start(rig, cluster, workers, 1).await?;

    for (label, pending, users) in [("1x", 100_000, 100), ("10x", 1_000_000, 1000)] {
        eprintln!("filling the backlog to {pending}");
        site.fill_backlog(rig.sized(pending), users).await?;
        site.measure_slots(label, leader.pid(), figures).await?;
        site.measure_requests(label, figures).await?;
    }
    site.fill_backlog(rig.sized(1_000_000), 1000).await?;
    let name = site.cluster.summary().await?.leader;
    ensure!(name.ends_with(&format!(":{}", leader.pid())), "the leader has lost its lease");
    figures.add("leader's peak, MiB", usage::peak_mib(leader.pid())?);
    figures.add("Redis with the backlog, MiB", rig.redis_mib().await?);

    let killed = Instant::now();
    drop(leader);
    site.fleet.turn_over(1).await?;
    figures.add("takeover, s", killed.elapsed().as_secs_f64());
    site.fleet.turn_over(workers).await?;

    let (began, cpu) = (Instant::now(), usage::cpu_micros(standby.pid())?);
    tokio::time::sleep(Duration::from_millis(rig.sized(WATCH_MS))).await;
    let cpu_ms = (usage::cpu_micros(standby.pid())? - cpu) / 1000.0;
    figures.add("heartbeats alone, % of a core", 100.0 * cpu_ms / ms_since(began));
    figures.add("successor's peak, MiB", usage::peak_mib(standby.pid())?);
    let lost = workers - site.cluster.summary().await?.workers.ready;
    figures.add("lost workers and stopped tasks", (lost + site.fleet.tally().stopped) as f64);
    site.check_counts().await?;
    stop(standby)
}

impl<'a> Site<'a> {
    /// Starts the fleet of a cluster that has a scheduler.
    pub async fn start(rig: &'a Rig, cluster: Cluster<'a>, workers: u64, tasks_per_job: u64) -> Result<Self> {
        let fleet = Fleet::start(&cluster.endpoint, workers).await?;
        wait_until("every worker has joined", async || Ok(cluster.summary().await?.workers.ready == workers)).await?;
        Ok(Self { rig, cluster, fleet, jobs: Vec::new(), tasks_per_job })
    }

    /// Submits jobs of six shapes, for each user in turn, until so many tasks wait beside a full fleet.
    pub async fn fill_backlog(&mut self, pending: u64, users: u64) -> Result<()> {
        let (users, starts) = (self.rig.sized(users), self.fleet.slots() + self.fleet.tally().ended);
        let job = |number: &u64| {
            json!({
                "command": ["python", "train.py", "--seed", number.to_string()],
                "user": format!("user-{}", number % users),
                "array": (self.tasks_per_job > 1).then(|| format!("1-{}", self.tasks_per_job)),
                "gpus": 1,
                "cpus": 1 << (number % 3),
                "memory": if number % 7 < 3 { "16GiB" } else { "32GiB" },
            })
        };
        let numbers = Vec::from_iter(self.jobs.len() as u64..(pending + starts).div_ceil(self.tasks_per_job));
        for numbers in numbers.chunks(JOBS_PER_MESSAGE) {
            self.jobs.extend(self.cluster.client.submit(&Vec::from_iter(numbers.iter().map(job))).await?.ids);
        }
        self.fleet.wait_for_starts(starts).await
    }

    async fn measure_slots(&mut self, label: &str, scheduler: u32, figures: &mut Figures) -> Result<()> {
        let (slots, began, cpu) = (self.fleet.slots(), Instant::now(), usage::cpu_micros(scheduler)?);
        self.fleet.turn_over(slots).await?;
        figures.add(format!("{label}: all slots freed at once, slots/s"), rate(slots, began));
        let cpu = usage::cpu_micros(scheduler)? - cpu;
        figures.add(format!("{label}: all slots freed at once, scheduler CPU µs"), cpu / slots as f64);

        // These queue behind the reports of all those starts, so the samples below don't.
        for _ in 0..10 {
            self.fleet.turn_over(1).await?;
        }
        let (mut times, cpu) = (Vec::new(), usage::cpu_micros(scheduler)?);
        for _ in 0..self.rig.sized(SAMPLES) {
            let began = Instant::now();
            self.fleet.turn_over(1).await?;
            times.push(ms_since(began));
        }
        let cpu = usage::cpu_micros(scheduler)? - cpu;
        figures.add_latencies(&format!("{label}: freed slot"), &times);
        figures.add(format!("{label}: freed slot, scheduler CPU µs"), cpu / times.len() as f64);
        Ok(())
    }

    async fn measure_requests(&self, label: &str, figures: &mut Figures) -> Result<()> {
        for op in ["status", "summary", "jobs"] {
            let mut times = Vec::new();
            for _ in 0..self.rig.sized(SAMPLES) {
                let request = match op {
                    "status" => json!({"op": op, "job": fastrand::choice(&self.jobs)}),
                    _ => json!({"op": op}),
                };
                let began = Instant::now();
                self.cluster.ask::<IgnoredAny>(&request).await?;
                times.push(ms_since(began));
            }
            figures.add_latencies(&format!("{label}: {op}"), &times);
        }
        Ok(())
    }

    /// The scheduler's count of every job's tasks must agree with what the workers did.
    async fn check_counts(&self) -> Result<()> {
        let mut counted = [0; 3];
        let count = |job: &Value| {
            for (sum, state) in counted.iter_mut().zip(["pending", "running", "succeeded"]) {
                *sum += job["counts"][state].as_u64().unwrap_or(0);
            }
            Ok(())
        };
        self.cluster.each_of(json!({"op": "jobs", "limit": 2000}), count).await?;
        let (mut request, mut workers) = (json!({"op": "snapshot"}), 0);
        loop {
            let page: Value = self.cluster.ask(&request).await?;
            workers += page["workers"].as_array().map_or(0, Vec::len) as u64;
            if page["jobs"] != json!([]) || page["next"].is_null() {
                break;
            }
            request["cursor"] = page["next"].clone();
        }
        ensure!(workers * CARDS == self.fleet.slots(), "the snapshot has {workers} workers");
        let tally = self.fleet.tally();
        let expected = [self.jobs.len() as u64 * self.tasks_per_job - tally.started, self.fleet.slots(), tally.ended];
        ensure!(counted == expected, "pending, running and succeeded tasks are {counted:?}, and not {expected:?}");
        Ok(())
    }
}
