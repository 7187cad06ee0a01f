//! fairq as shipped, in a namespace of its own.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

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
    dir: PathBuf,
    pub endpoint: Endpoint,
    pub client: Client,
}

impl<'a> Cluster<'a> {
    /// Starts no daemon. `config` is the text of its cluster.toml.
    pub async fn new(rig: &'a Rig, config: &str) -> Result<Self> {
        rig.reset_redis("always").await?;
        let namespace = format!("bench{:08x}", fastrand::u32(..));
        let dir = rig.dir.join(&namespace);
        fs::create_dir(&dir)?;
        fs::write(dir.join("cluster.toml"), config)?;
        let endpoint = Endpoint::new(&rig.broker.url(), &namespace)?;
        Ok(Self { rig, dir, client: Client::connect(&endpoint).await?, endpoint })
    }

    /// Returns once it leads or stands by.
    pub async fn scheduler(&self) -> Result<Process> {
        let mut command = self.fairq("scheduler")?;
        command.args(["--http", "0", "--config", "cluster.toml"]).env("FAIRQ_REDIS", self.rig.redis.url());
        self.start(&mut command, &["leading", "standing by"]).await
    }

    /// Returns once it has joined. It offers the function `python`.
    pub async fn worker(&self) -> Result<Process> {
        let function =
            format!("python='{}' '{}'", self.rig.python.display(), python_folder().join("warm.py").display());
        let mut command = self.fairq("worker")?;
        command.args(["--name", "bench", "--gpu-ids", "none", "--cpus", &SLOTS.to_string(), "--function", &function]);
        self.start(command.arg("--state-dir").arg(self.dir.join("worker")), &["joined the cluster"]).await
    }

    fn fairq(&self, subcommand: &str) -> Result<Command> {
        let mut command = Command::new(env::current_exe()?.with_file_name("fairq"));
        command.arg(subcommand).current_dir(&self.dir).env_remove("RUST_LOG");
        command.env("FAIRQ_AMQP", self.rig.broker.url()).env("FAIRQ_NAMESPACE", self.endpoint.namespace());
        Ok(command)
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
