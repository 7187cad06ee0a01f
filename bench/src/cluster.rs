//! fairq as shipped, in a namespace of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fairq_common::view::Summary;
use fairq_common::{Client, Endpoint};
use fairq_services::{Process, log_tail};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::rig::{Rig, python_folder, wait_until};

pub const SLOTS: u64 = 4;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Cluster<'a> {
    rig: &'a Rig,
    pub dir: PathBuf,
    pub endpoint: Endpoint,
    pub client: Client,
    pub launcher: Launcher,
}

/// Makes the commands of one `fairq` program that reach one cluster.
#[derive(Clone)]
pub struct Launcher {
    program: PathBuf,
    dir: PathBuf,
    amqp: String,
    namespace: String,
}

impl Launcher {
    /// `wrapper` is a command that runs the rest of its arguments, or nothing.
    pub fn command(&self, wrapper: &[&str], arguments: &[&str]) -> Command {
        let mut command = Command::new(wrapper.first().map_or(&*self.program, Path::new));
        if let [_, rest @ ..] = wrapper {
            command.args(rest).arg(&self.program);
        }
        command.args(arguments).current_dir(&self.dir).env_remove("RUST_LOG");
        command.env("FAIRQ_AMQP", &self.amqp).env("FAIRQ_NAMESPACE", &self.namespace);
        command
    }
}

impl<'a> Cluster<'a> {
    /// Starts no daemon. `config` is the text of its cluster.toml.
    pub async fn new(rig: &'a Rig, config: &str) -> Result<Self> {
        Self::of(&rig.fairq, rig, config).await
    }

    /// A cluster whose daemons are another `fairq` program.
    pub async fn of(program: &Path, rig: &'a Rig, config: &str) -> Result<Self> {
        rig.reset_redis("always").await?;
        let namespace = format!("bench{:08x}", fastrand::u32(..));
        let dir = rig.dir.join(&namespace);
        fs::create_dir(&dir)?;
        fs::write(dir.join("cluster.toml"), config)?;
        let endpoint = Endpoint::new(&rig.broker.url(), &namespace)?;
        let launcher = Launcher { program: program.into(), dir: dir.clone(), amqp: rig.broker.url(), namespace };
        Ok(Self { rig, dir, client: Client::connect(&endpoint).await?, endpoint, launcher })
    }

    /// Returns once it leads or stands by.
    pub async fn scheduler(&self) -> Result<Process> {
        let mut command = self.launcher.command(&[], &["scheduler", "--http", "0", "--config", "cluster.toml"]);
        // Release 1 passes over a variable that it doesn't know, and would refuse the flag.
        command.env("FAIRQ_FILES", "store");
        self.start(command.env("FAIRQ_REDIS", self.rig.redis.url()), &["leading", "standing by"]).await
    }

    /// Returns once it has joined. It offers the function `python`.
    pub async fn worker(&self) -> Result<Process> {
        let function =
            format!("python='{}' '{}'", self.rig.python.display(), python_folder().join("warm.py").display());
        self.worker_under(&[], "bench", &["--gpu-ids", "none", "--function", &function]).await
    }

    /// Returns once it has joined. `wrapper` is as in [`Launcher::command`].
    pub async fn worker_under(&self, wrapper: &[&str], name: &str, flags: &[&str]) -> Result<Process> {
        let mut command = self.launcher.command(wrapper, &["worker", "--name", name, "--cpus", &SLOTS.to_string()]);
        self.start(command.args(flags).arg("--state-dir").arg(self.state_dir(name)), &["joined the cluster"]).await
    }

    /// Runs a module of `bench/python` that uses fairq's package.
    pub fn python(&self, module: &str) -> Command {
        let mut command = self.rig.python(module);
        command.env("FAIRQ_AMQP", self.rig.broker.url()).env("FAIRQ_NAMESPACE", self.endpoint.namespace());
        command.env("PYTHONPATH", python_folder().join("../../python/src"));
        command
    }

    pub fn state_dir(&self, worker: &str) -> PathBuf {
        self.dir.join(worker)
    }

    async fn start(&self, command: &mut Command, ready: &[&str]) -> Result<Process> {
        let log = self.dir.join(format!("{:08x}.log", fastrand::u32(..)));
        let mut process = Process::spawn_logged(command, &log)?;
        wait_until("a daemon is ready", async || {
            ensure!(process.exit_status().is_none(), "a daemon ended. {}", log_tail(&log));
            let text = fs::read_to_string(&log)?;
            Ok(ready.iter().any(|words| text.contains(words)))
        })
        .await?;
        Ok(process)
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Value) -> Result<T> {
        Ok(self.client.request_within(request, PATIENCE).await?)
    }

    pub async fn summary(&self) -> Result<Summary> {
        self.ask(&json!({"op": "summary"})).await
    }

    /// Goes through every page of a request, whose list is named like its `op`.
    pub async fn each_of(&self, mut request: Value, mut take: impl FnMut(&Value) -> Result<()>) -> Result<()> {
        let op = request["op"].as_str().unwrap_or_default().to_owned();
        loop {
            let page: Value = self.ask(&request).await?;
            page[&op].as_array().into_iter().flatten().try_for_each(&mut take)?;
            if page["next"].is_null() {
                return Ok(());
            }
            request["cursor"] = page["next"].clone();
        }
    }
}

/// Ends a daemon in good order.
pub fn stop(mut daemon: Process) -> Result<()> {
    daemon.signal(Signal::TERM);
    let status = daemon.wait_until(Instant::now() + PATIENCE);
    ensure!(status.is_some_and(|status| status.success()), "a daemon did not stop well: {status:?}");
    Ok(())
}
