//! `fairq dev`: RabbitMQ, Redis, a scheduler and workers, as children of one process.
//!
//! A process that ends before the cluster is ready is an error. Later it is started again.

mod announcement;
mod processes;
mod tls_port;
mod worker_flags;

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fairq_common::api::{answer, op};
use fairq_common::config::Config;
use fairq_common::view::{Worker, WorkerState};
use fairq_common::{Client, Endpoint, endpoint};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::sleep;
use tracing::{info, warn};

use self::announcement::Announcement;
use self::processes::Processes;
use self::worker_flags::WorkerFlags;
use crate::Globals;
use crate::secrets::Address;

const POLL: Duration = Duration::from_millis(50);
const SUPERVISION_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "Ctrl-C stops everything. Tasks that were running start again with the next `fairq dev`.\n\n\
    Examples:\n  fairq dev --fake-gpus 2x24GiB\n  fairq dev --listen head.example.org")]
pub struct Args {
    /// Where its data and logs are kept [default: ~/.local/state/fairq/dev]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Workers to start, for trials: each offers the whole machine, and only the first its real cards
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    workers: u16,
    /// A cluster.toml, applied whenever it has changed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Open it to other hosts, through TLS, at this name or address of this one [default port: 5671]
    #[arg(long, value_name = "HOST[:PORT]")]
    listen: Option<Address>,
    /// Where to serve the dashboard [default: 127.0.0.1:7470, or another port if that is busy]
    #[arg(long, value_name = "ADDR|off", env = "FAIRQ_HTTP")]
    http: Option<fairq_web::Address>,
    #[command(flatten, next_help_heading = "For each worker")]
    worker: WorkerFlags,
}

pub async fn run(args: Args, globals: &Globals) -> Result<()> {
    ensure!(globals.amqp.is_none(), "fairq dev starts a broker of its own, so it takes no --amqp");
    if let Some(path) = &args.config {
        // The scheduler would say so too, but only after the broker's slow start.
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        Config::parse(&bytes).with_context(|| path.display().to_string())?;
    }
    let dir = std::path::absolute(args.dir.clone().unwrap_or_else(|| endpoint::state_dir().join("dev")))?;
    let _lock = lock(&dir)?;
    let mut stop = Stop::listen()?;
    let mut processes = Processes::new(&dir, &args, globals)?;
    let result = tokio::select! {
        result = serve(&mut processes, &dir) => result,
        () = stop.asked() => Ok(()),
    };
    info!("stopping; Ctrl-C again kills the tasks at once");
    processes.stop(stop.asked()).await;
    result
}

async fn serve(processes: &mut Processes, dir: &Path) -> Result<()> {
    info!("starting RabbitMQ and Redis in {}", dir.display());
    processes.start_servers()?;
    while !processes.servers_are_ready()? {
        sleep(POLL).await;
    }
    processes.start_daemons().await?;
    while !workers_are_ready(&processes.endpoint, &processes.worker_names).await {
        processes.check_daemons()?;
        sleep(POLL).await;
    }
    processes.check_daemons()?;
    let ping = ping(&processes.endpoint).await?;
    if processes.settings.public_amqp.is_some() && !ping.require_identity {
        warn!("the configuration doesn't set require_identity, so everyone whom you add is an admin");
    }
    let _announcement = Announcement::publish(dir, processes, ping.http)?;
    loop {
        sleep(SUPERVISION_PERIOD).await;
        processes.restart_the_dead();
    }
}

async fn workers_are_ready(endpoint: &Endpoint, names: &[String]) -> bool {
    let Ok(client) = Client::connect(endpoint).await else { return false };
    let request = op::Workers { cursor: None, limit: Some(1000) };
    let answer = client.request_within(&request, Duration::from_secs(1)).await;
    client.close().await;
    // One that was drained in an earlier run stays so, and must not hold up the start.
    let is_there = |worker: &Worker, name: &String| worker.name == *name && worker.state != WorkerState::Lost;
    answer.is_ok_and(|answer::Workers { workers, .. }| {
        names.iter().all(|name| workers.iter().any(|worker| is_there(worker, name)))
    })
}

async fn ping(endpoint: &Endpoint) -> Result<answer::Ping> {
    let client = Client::connect(endpoint).await?;
    let ping = client.call(&op::Ping {}).await?;
    client.close().await;
    Ok(ping)
}

fn lock(dir: &Path) -> Result<File> {
    let open =
        || DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| File::create(dir.join("lock")));
    let file = open().with_context(|| format!("can't write to {}", dir.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another fairq dev is running in {}", dir.display()),
        other => other.map(|()| file).with_context(|| format!("can't lock {}", dir.display())),
    }
}

/// Ctrl-C, `kill`, or a closed terminal.
struct Stop([Signal; 3]);

impl Stop {
    fn listen() -> Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?]))
    }

    async fn asked(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
