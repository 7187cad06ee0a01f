use std::path::PathBuf;

use anyhow::{Context, Result};
use fairq_common::endpoint::Settings;

use crate::Globals;

#[derive(clap::Args)]
pub struct Args {
    /// Where the cluster's state is kept, such as redis://:PASSWORD@HOST:6379 [default: the config file]
    #[arg(long, value_name = "URL", env = "FAIRQ_REDIS", hide_env_values = true)]
    redis: Option<String>,
    /// A cluster.toml, applied whenever it has changed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// This version serves no HTTP
    #[arg(long, value_name = "off", value_parser = http)]
    http: Option<()>,
}

pub async fn run(Args { redis, config, http: _ }: Args, globals: &Globals) -> Result<()> {
    let redis = match redis {
        Some(url) => url,
        None => (Settings::find(globals.amqp.as_deref())?.redis)
            .context("no Redis is set: name it with --redis, FAIRQ_REDIS or `redis` in the config file")?,
    };
    fairq_scheduler::run(fairq_scheduler::Options { endpoint: globals.endpoint()?, redis, config }).await
}

fn http(address: &str) -> Result<(), &'static str> {
    if address == "off" { Ok(()) } else { Err("this version of fairq serves no HTTP, so only `off` is allowed") }
}
