//! `fairq doctor`: checks the cluster and this host, changes nothing, and says how to mend what it finds.

mod broker;
mod cluster;
mod gpus;
mod host;
mod redis;

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use serde_json::json;

use crate::Globals;
use crate::output::{escape, print_json, print_line};

#[derive(clap::Args)]
#[command(after_help = "Redis is checked if FAIRQ_REDIS or the config file names it. It exits 1 if a check fails.\n\n\
    Examples:\n  fairq doctor\n  fairq doctor --gpus")]
pub struct Args {
    /// The Docker engine that a worker here is to use; it is then a failure if it can't be
    #[arg(long, value_name = "SOCKET")]
    containers: Option<String>,
    /// Only try this host's cards, with small CUDA programs; it needs no cluster
    #[arg(long, conflicts_with = "containers")]
    gpus: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    /// It could not be checked from here, or is not in use.
    Skipped,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    message: String,
    fix: Option<String>,
}

/// Makes the checks of one name.
#[derive(Clone, Copy)]
struct Topic(&'static str);

impl Topic {
    fn ok(self, message: impl Display) -> Check {
        self.check(Status::Ok, message, None)
    }

    fn skipped(self, why: impl Display) -> Check {
        self.check(Status::Skipped, why, None)
    }

    fn warning(self, message: impl Display, fix: impl Display) -> Check {
        self.check(Status::Warning, message, Some(fix.to_string()))
    }

    fn failed(self, message: impl Display, fix: impl Display) -> Check {
        self.check(Status::Failed, message, Some(fix.to_string()))
    }

    fn check(self, status: Status, message: impl Display, fix: Option<String>) -> Check {
        Check { name: self.0, status, message: message.to_string(), fix }
    }
}

pub async fn run(Args { containers, gpus }: Args, globals: &Globals) -> Result<ExitCode> {
    let checks = if gpus {
        tokio::task::spawn_blocking(gpus::check).await?
    } else {
        let (cluster, redis, host) = tokio::join!(of_cluster(globals), redis::check(globals), host::check(containers));
        [cluster, redis, host].into_iter().flatten().collect()
    };
    let is_well = checks.iter().all(|check| check.status != Status::Failed);
    if globals.json {
        print_json(&json!({"ok": is_well, "checks": checks}))?;
    } else {
        checks.iter().try_for_each(print)?;
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each step needs the one before.
async fn of_cluster(globals: &Globals) -> Vec<Check> {
    let mut checks = Vec::from_iter(host::config_file());
    let endpoint = match globals.endpoint() {
        Ok(endpoint) => endpoint,
        Err(error) => {
            let fix = "an admin gets settings for you with `fairq accounts add-user NAME`";
            checks.push(Topic("settings").failed(error, fix));
            return checks;
        }
    };
    if let Some(endpoint) = broker::reach(&endpoint, &mut checks).await
        && let Some(role) = broker::find_role(&endpoint, &mut checks).await
    {
        checks.extend(cluster::check(&endpoint, role).await);
    }
    checks
}

fn print(Check { name, status, message, fix }: &Check) -> Result<()> {
    let status = ["ok", "skipped", "WARNING", "FAILED"][*status as usize];
    print_line(format_args!("{status:8} {name:12} {}", escape(message)))?;
    fix.iter().try_for_each(|fix| print_line(format_args!("{:21} fix: {}", "", escape(fix))))
}
