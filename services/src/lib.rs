//! Private RabbitMQ and Redis servers, for `fairq dev` and for tests.
//!
//! A server listens on loopback only, unless its further configuration says otherwise, behind a
//! generated password. Its directory holds the data, the password and the ports, so that it comes
//! back at the same URL. It never outlives the process that started it.

mod find;
mod identity;
mod process;
mod rabbitmq;
mod redis;

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::Signal;

pub use self::find::{PATH_VARIABLE, search_path};
use self::identity::Identity;
pub use self::process::{Lifeline, Process};

const START_TIMEOUT: Duration = Duration::from_secs(180);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    RabbitMq,
    Redis,
}

pub struct Server {
    kind: Kind,
    program: PathBuf,
    dir: PathBuf,
    identity: Identity,
    extra_config: String,
    is_managed: bool,
    /// The server itself comes last, after any helper that it needs.
    processes: Vec<Process>,
}

impl Server {
    /// Finds the program and prepares `dir`, but starts nothing. `extra_config` is appended to the
    /// server's own configuration file.
    pub fn new(kind: Kind, dir: &Path, extra_config: &str) -> Result<Self> {
        let (programs, ports): (&[&str], _) = match kind {
            Kind::RabbitMq => (&["rabbitmq-server"], rabbitmq::PORTS),
            Kind::Redis => (&["redis-server", "valkey-server"], 1),
        };
        let program = find::program(programs)?;
        let dir = std::path::absolute(dir)?;
        let prepare = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
            Identity::load_or_make(&dir, ports)
        };
        let identity = prepare().with_context(|| format!("can't prepare {}", dir.display()))?;
        Ok(Self {
            kind,
            program,
            dir,
            identity,
            extra_config: extra_config.into(),
            is_managed: false,
            processes: Vec::new(),
        })
    }

    /// Makes a broker serve its HTTP API on loopback from its next start, and gives that URL.
    pub fn enable_management(&mut self) -> String {
        self.is_managed = true;
        format!("http://{}:{}@127.0.0.1:{}", rabbitmq::LOGIN, self.identity.password, self.identity.ports[3])
    }

    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::RabbitMq => "RabbitMQ",
            Kind::Redis => "Redis",
        }
    }

    pub fn port(&self) -> u16 {
        self.identity.ports[0]
    }

    /// It holds the password.
    pub fn url(&self) -> String {
        self.url_at(self.port())
    }

    /// The URL by way of another port on loopback, such as a proxy's.
    pub fn url_at(&self, port: u16) -> String {
        let password = &self.identity.password;
        match self.kind {
            Kind::RabbitMq => format!("amqp://{}:{password}@127.0.0.1:{port}", rabbitmq::LOGIN),
            Kind::Redis => format!("redis://:{password}@127.0.0.1:{port}"),
        }
    }

    pub fn log_file(&self) -> PathBuf {
        self.dir.join("server.log")
    }

    /// Starts the server, and waits until it serves.
    pub fn start(&mut self) -> Result<()> {
        self.spawn()?;
        while !self.is_ready()? {
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// Starts the server without waiting. One that still runs is killed first.
    pub fn spawn(&mut self) -> Result<()> {
        self.kill();
        let spawned = match self.kind {
            Kind::RabbitMq => rabbitmq::spawn(self),
            Kind::Redis => redis::spawn(self),
        };
        self.processes = spawned.with_context(|| format!("can't start {}", self.program.display()))?;
        Ok(())
    }

    /// Whether it serves yet. It is an error if it has exited, or has taken too long.
    pub fn is_ready(&mut self) -> Result<bool> {
        if let Some(status) = self.processes.last_mut().and_then(Process::exit_status) {
            bail!("{} stopped ({status}). {}", self.name(), self.last_words());
        }
        let ready = match self.kind {
            Kind::RabbitMq => identity::is_listening(self.port()),
            Kind::Redis => redis::answers(&self.identity),
        };
        if !ready && self.processes.last().is_none_or(|process| process.age() > START_TIMEOUT) {
            bail!("{} did not start in {} s. {}", self.name(), START_TIMEOUT.as_secs(), self.last_words());
        }
        Ok(ready)
    }

    pub fn pid(&self) -> Result<u32> {
        self.processes.last().map(Process::pid).with_context(|| format!("{} is not started", self.name()))
    }

    pub fn is_running(&mut self) -> bool {
        self.processes.last_mut().is_some_and(|process| process.exit_status().is_none())
    }

    pub fn signal(&mut self, signal: Signal) {
        if let Some(process) = self.processes.last_mut() {
            process.signal(signal);
        }
    }

    /// Shuts it down in good order.
    pub fn stop(&mut self) {
        if let Some(process) = self.processes.last_mut() {
            process.signal(Signal::TERM);
            process.signal(Signal::CONT);
            process.wait_until(Instant::now() + STOP_TIMEOUT);
        }
        self.kill();
    }

    /// Ends it as a crash would.
    pub fn kill(&mut self) {
        while self.processes.pop().is_some() {}
    }

    /// `rabbitmqctl`, set up to reach this broker.
    pub fn rabbitmqctl(&self) -> Command {
        rabbitmq::command(self, &self.program.with_file_name("rabbitmqctl"))
    }

    fn last_words(&self) -> String {
        log_tail(&self.log_file()).replace(&self.identity.password, "(password)")
    }
}

/// The end of a log, for an error message.
pub fn log_tail(file: &Path) -> String {
    let log = fs::read(file).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let lines: Vec<&str> = log.lines().filter(|line| !line.trim().is_empty()).collect();
    format!("{} ends with:\n{}", file.display(), lines[lines.len().saturating_sub(30)..].join("\n"))
}
