//! The second user, who runs `fairq run -- true`, `fairq cancel` and `fairq status` round after round.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::cluster::{Cluster, Launcher};
use crate::figures::percentile;
use crate::rig::ms_since;

/// A command that takes longer has failed.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Timings {
    /// The ms of `run`, `cancel` and `status` in each round, from a process's start to its exit.
    rounds: Vec<[f64; 3]>,
    pub failures: u64,
}

impl Timings {
    pub fn rounds(&self) -> usize {
        self.rounds.len()
    }

    pub fn p99_ms(&self) -> [f64; 3] {
        [0, 1, 2].map(|command| percentile(&Vec::from_iter(self.rounds.iter().map(|round| round[command])), 99))
    }

    /// Gives the command's ms and its output.
    async fn time(&mut self, launcher: &Launcher, arguments: &[&str]) -> Result<(f64, String)> {
        let mut command = Command::from(launcher.command(&[], arguments));
        command.env("USER", "other").stdin(Stdio::null()).kill_on_drop(true);
        let began = Instant::now();
        let cause = match tokio::time::timeout(PATIENCE, command.output()).await.ok().transpose()? {
            Some(output) if output.status.success() => return Ok((ms_since(began), String::from_utf8(output.stdout)?)),
            Some(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
            None => format!("it took over {} s", PATIENCE.as_secs()),
        };
        eprintln!("the other user's `fairq {}` failed: {}", arguments.join(" "), cause.trim());
        self.failures += 1;
        Ok((ms_since(began), String::new()))
    }
}

pub struct OtherUser {
    /// Dropping it makes the present round the last.
    goes_on: watch::Sender<()>,
    rounds: JoinHandle<Result<Timings>>,
}

/// The rounds have a task of their own, so that the careless user's work in this process doesn't
/// count as their time.
pub fn start(cluster: &Cluster<'_>) -> OtherUser {
    let (launcher, (goes_on, stopped)) = (cluster.launcher.clone(), watch::channel(()));
    let rounds = tokio::spawn(async move {
        let mut timings = Timings::default();
        while timings.rounds.is_empty() || stopped.has_changed().is_ok() {
            let (run, _) = timings.time(&launcher, &["run", "--", "true"]).await?;
            let (_, id) = timings.time(&launcher, &["submit", "--queue", "paused", "--", "true"]).await?;
            let (status, _) = timings.time(&launcher, &["status", id.trim()]).await?;
            let (cancel, _) = timings.time(&launcher, &["cancel", id.trim()]).await?;
            timings.rounds.push([run, cancel, status]);
        }
        Ok(timings)
    });
    OtherUser { goes_on, rounds }
}

impl OtherUser {
    pub async fn finish(self) -> Result<Timings> {
        drop(self.goes_on);
        self.rounds.await?
    }
}
