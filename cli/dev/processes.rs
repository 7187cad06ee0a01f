//! Starting, restarting and stopping the processes of `fairq dev`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use fairq_common::api::{answer, op};
use fairq_common::config::Config;
use fairq_common::endpoint::Settings;
use fairq_common::{Client, Endpoint, Error};
use fairq_services::{Kind, Process, Server, log_tail};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};
use tokio::time::sleep;
use tracing::{info, warn};

use super::tls_port::TlsPort;
use super::{Args, POLL};

/// A process that keeps failing is started no more often than this.
const RESTART_PAUSE: Duration = Duration::from_secs(2);
/// More than a task's default grace.
const WORKER_STOP_TIMEOUT: Duration = Duration::from_secs(40);
const SCHEDULER_STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Processes {
    pub endpoint: Endpoint,
    /// What other commands need to reach it, and to manage it.
    pub settings: Settings,
    pub worker_names: Vec<String>,
    broker: Server,
    redis: Server,
    scheduler: Daemon,
    workers: Vec<Daemon>,
    /// Where the first `--listen` must write its cluster.toml.
    unwritten_config: Option<PathBuf>,
    last_restart: Instant,
}

impl Processes {
    pub fn new(dir: &Path, args: &Args, globals: &crate::Globals) -> Result<Self> {
        let namespace = globals.namespace.as_deref();
        let tls_port = args.listen.as_ref().map(|address| TlsPort::prepare(dir, address)).transpose()?;
        let broker_config = tls_port.as_ref().map_or("", |tls_port| &tls_port.broker_config);
        let mut broker = Server::new(Kind::RabbitMq, &dir.join("rabbitmq"), broker_config)?;
        let redis = Server::new(Kind::Redis, &dir.join("redis"), "")?;
        let endpoint = Endpoint::find(Some(&broker.url()), namespace)?;
        let settings = Settings {
            amqp: Some(broker.url()),
            namespace: Some(endpoint.namespace().into()),
            redis: Some(redis.url()),
            management: tls_port.as_ref().map(|_| broker.enable_management()),
            public_amqp: tls_port.as_ref().map(|tls_port| tls_port.url.clone()),
            ..Settings::default()
        };
        let own_config = tls_port.map(|_| dir.join("cluster.toml")).filter(|_| args.config.is_none());
        let config = args.config.clone().or(own_config.clone().filter(|path| path.exists()));
        let unwritten_config = own_config.filter(|_| config.is_none());
        let program = env::current_exe().context("can't find the fairq program")?;
        // Passwords go in variables, since anyone can read a process's arguments.
        let daemon = |role: &str, name: String, log: String| {
            let mut command = Command::new(&program);
            command.arg(role).env("FAIRQ_AMQP", broker.url()).env("FAIRQ_NAMESPACE", endpoint.namespace());
            command.envs((globals.log_format == crate::logging::Format::Json).then_some(("FAIRQ_LOG_FORMAT", "json")));
            Daemon { name, command, log: dir.join(log), process: None }
        };
        let mut scheduler = daemon("scheduler", "the scheduler".into(), "scheduler.log".into());
        scheduler.command.env("FAIRQ_REDIS", redis.url());
        let secret_key = dir.join("secret.key");
        crate::secrets::secret_key(&secret_key)?;
        scheduler.command.arg("--files").arg(dir.join("files")).arg("--secret-key").arg(secret_key);
        scheduler.command.envs(args.http.map(|address| ("FAIRQ_HTTP", address.to_string())));
        scheduler.command.args(config.iter().flat_map(|file| [Path::new("--config"), file]));
        scheduler.command.args(crate::job::login_name().map(|name| format!("--owner={name}")));
        let (worker_names, workers) = (1..=args.workers)
            .map(|number| {
                let (name, flags) = args.worker.for_worker(number, args.workers, dir);
                let mut worker = daemon("worker", format!("worker {name}"), format!("worker-{number}.log"));
                worker.command.args(flags);
                (name, worker)
            })
            .unzip();
        Ok(Self {
            endpoint,
            settings,
            worker_names,
            broker,
            redis,
            scheduler,
            workers,
            unwritten_config,
            last_restart: Instant::now(),
        })
    }

    pub fn amqp_url(&self) -> String {
        self.broker.url()
    }

    pub fn start_servers(&mut self) -> Result<()> {
        self.broker.spawn()?;
        self.redis.spawn()
    }

    pub fn servers_are_ready(&mut self) -> Result<bool> {
        Ok(self.redis.is_ready()? && self.broker.is_ready()?)
    }

    pub async fn start_daemons(&mut self) -> Result<()> {
        if let Some(path) = self.unwritten_config.take() {
            self.scheduler.start()?;
            let config = loop {
                self.scheduler.check()?;
                match config_of(&self.endpoint).await {
                    Err(error) if error.is_temporary() => sleep(POLL).await,
                    config => break config?,
                }
            };
            TlsPort::write_config(&path, config, self.endpoint.login())?;
            self.stop_scheduler();
            self.scheduler.command.arg("--config").arg(path);
        }
        self.daemons().try_for_each(Daemon::start)
    }

    pub fn check_daemons(&mut self) -> Result<()> {
        self.daemons().try_for_each(Daemon::check)
    }

    pub fn restart_the_dead(&mut self) {
        if self.last_restart.elapsed() < RESTART_PAUSE {
            return;
        }
        let mut restarts = Vec::new();
        for server in [&mut self.broker, &mut self.redis] {
            if !server.is_running() {
                restarts.push((server.name().to_owned(), server.log_file(), server.spawn()));
            }
        }
        for daemon in self.daemons() {
            if !daemon.is_running() {
                restarts.push((daemon.name.clone(), daemon.log.clone(), daemon.start()));
            }
        }
        for (name, log, result) in restarts {
            self.last_restart = Instant::now();
            match result {
                Ok(()) => warn!("{name} stopped, and is started again; see {}", log.display()),
                Err(error) => warn!("{name} stopped: {error:#}"),
            }
        }
    }

    /// Stops the workers first, so that the others can still record what became of their tasks.
    pub async fn stop(mut self, hurry: impl Future<Output = ()>) {
        // The keepers of a worker that has to be killed then fall to us, and not to init.
        set_child_subreaper(Some(getpid())).ok();
        tokio::select! {
            () = stop_workers(&mut self.workers) => {}
            () = sleep(WORKER_STOP_TIMEOUT) => {}
            () = hurry => {}
        }
        self.workers.clear();
        self.stop_scheduler();
        self.broker.stop();
        self.redis.stop();
        kill_orphans();
        info!("stopped");
    }

    fn stop_scheduler(&mut self) {
        if let Some(mut scheduler) = self.scheduler.process.take() {
            scheduler.signal(Signal::TERM);
            scheduler.wait_until(Instant::now() + SCHEDULER_STOP_TIMEOUT);
        }
    }

    fn daemons(&mut self) -> impl Iterator<Item = &mut Daemon> {
        std::iter::once(&mut self.scheduler).chain(&mut self.workers)
    }
}

async fn config_of(endpoint: &Endpoint) -> Result<Config, Error> {
    let client = Client::connect(endpoint).await?;
    let answer = client.request_within(&op::Config {}, Duration::from_secs(1)).await;
    client.close().await;
    answer.map(|answer::Config { config }| config)
}

struct Daemon {
    name: String,
    command: Command,
    log: PathBuf,
    process: Option<Process>,
}

impl Daemon {
    fn start(&mut self) -> Result<()> {
        let process = Process::spawn_logged(&mut self.command, &self.log);
        self.process = Some(process.with_context(|| format!("can't start {}", self.name))?);
        Ok(())
    }

    fn check(&mut self) -> Result<()> {
        if !self.is_running() {
            bail!("{} stopped. {}", self.name, log_tail(&self.log));
        }
        Ok(())
    }

    fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.exit_status().is_none())
    }
}

/// The first SIGTERM drains a worker, and the second stops its tasks. Two that are sent at once
/// can arrive as one, so they are repeated.
async fn stop_workers(workers: &mut [Daemon]) {
    while workers.iter_mut().any(Daemon::is_running) {
        workers
            .iter_mut()
            .filter_map(|worker| worker.process.as_mut())
            .for_each(|process| process.signal(Signal::TERM));
        sleep(2 * POLL).await;
    }
}

/// Kills our remaining children, and then theirs, which fall to us in turn.
fn kill_orphans() {
    let is_child = |pid: &Pid| {
        let status = fs::read(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap_or_default();
        String::from_utf8_lossy(&status).contains(&format!("\nPPid:\t{}\n", std::process::id()))
    };
    let deadline = Instant::now() + SCHEDULER_STOP_TIMEOUT;
    while Instant::now() < deadline {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
        let children: Vec<Pid> = pids.filter(is_child).collect();
        if children.is_empty() {
            return;
        }
        for child in children {
            kill_process(child, Signal::KILL).ok();
            waitpid(Some(child), WaitOptions::NOHANG).ok();
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    warn!("some processes of a task could not be killed");
}
