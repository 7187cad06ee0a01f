//! Celery, Dramatiq and HyperQueue with their fastest known settings, which are here and in `bench/python`.
//!
//! Each of the first two drains a preloaded queue. The time runs from when a tenth of the results are in Redis until
//! all are, so that starting up costs them nothing.

use std::time::Instant;

use anyhow::{Result, ensure};
use fairq_services::{Process, log_tail};

use crate::figures::Figures;
use crate::rig::{Rig, numbers_from, rate, wait_until};
use crate::speed::ROUND_TRIPS;
use crate::usage;

struct Peer {
    /// In `bench/python`. It loads the queue and checks the results.
    module: &'static str,
    /// The module and arguments that start a worker.
    worker: &'static str,
}

const CELERY: Peer = Peer {
    module: "with_celery",
    worker: "celery --app with_celery worker --pool solo --without-gossip --without-mingle --without-heartbeat",
};
const DRAMATIQ: Peer = Peer { module: "with_dramatiq", worker: "dramatiq with_dramatiq --processes 2 --threads 2" };

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    figures.add("Celery echo, tasks/s", drain(rig, &CELERY, 2, "echo", rig.sized(8000)).await?);
    figures.add("Celery /bin/true, tasks/s", drain(rig, &CELERY, 4, "true", rig.sized(4000)).await?);
    figures.add("Dramatiq echo, tasks/s", drain(rig, &DRAMATIQ, 1, "echo", rig.sized(10_000)).await?);
    let hyperqueue = numbers_from(rig.cut_off_python("with_hyperqueue").arg(rig.sized(4000).to_string()))?;
    figures.add("HyperQueue /bin/true, tasks/s", hyperqueue[0]);

    let queue = new_queue();
    let worker = start(rig, &CELERY, &queue)?;
    let count = rig.sized(ROUND_TRIPS).to_string();
    let trips = numbers_from(rig.python(CELERY.module).env("BENCH_QUEUE", &queue).args(["trips", "echo", &count]))?;
    figures.add_latencies("Celery round trip", &trips);
    figures.add("Celery solo worker, MiB", usage::tree_mib(worker.pid())?);
    Ok(())
}

async fn drain(rig: &Rig, peer: &Peer, workers: usize, task: &str, count: u64) -> Result<f64> {
    rig.reset_redis("everysec").await?;
    let queue = new_queue();
    let step =
        |step| numbers_from(rig.python(peer.module).env("BENCH_QUEUE", &queue).args([step, task, &count.to_string()]));
    step("load")?;
    let mut workers: Vec<Process> = (0..workers).map(|_| start(rig, peer, &queue)).collect::<Result<_>>()?;
    let mut steady_from = None;
    wait_until("every result is stored", async || {
        let are_alive = workers.iter_mut().all(|worker| worker.exit_status().is_none());
        ensure!(are_alive, "a worker ended. {}", log_tail(&rig.dir.join(&queue)));
        let stored: u64 = rig.ask_redis(&["DBSIZE"]).await?;
        if stored > count / 10 {
            steady_from.get_or_insert((stored, Instant::now()));
        }
        Ok(stored >= count)
    })
    .await?;
    let rate = steady_from.map_or(0.0, |(stored, since)| rate(count - stored, since));
    drop(workers);
    step("check")?;
    Ok(rate)
}

fn start(rig: &Rig, peer: &Peer, queue: &str) -> Result<Process> {
    let (module, arguments) = peer.worker.split_once(' ').expect("a worker has arguments");
    let mut command = rig.python(module);
    command.args(arguments.split(' ')).env("BENCH_QUEUE", queue).env("dramatiq_queue_prefetch", "64");
    Ok(Process::spawn_logged(&mut command, &rig.dir.join(queue))?)
}

/// A killed worker's unacknowledged messages must not reach the next measurement.
fn new_queue() -> String {
    format!("peer{:08x}", fastrand::u32(..))
}
