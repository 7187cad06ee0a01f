use std::path::PathBuf;

use anyhow::{Context, Result};
use fairq_common::endpoint::Settings;
use fairq_scheduler::{Monitor, Scrape};
use fairq_web::{Address, Listener};

use crate::Globals;

#[derive(clap::Args)]
pub struct Args {
    /// Where the cluster's state is kept, such as redis://:PASSWORD@HOST:6379 [default: the config file]
    #[arg(long, value_name = "URL", env = "FAIRQ_REDIS", hide_env_values = true)]
    redis: Option<String>,
    /// A cluster.toml, applied whenever it has changed
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to serve the dashboard, the API and metrics [default: 127.0.0.1:7470, or another port if that is busy]
    #[arg(long, value_name = "ADDR|off", env = "FAIRQ_HTTP")]
    http: Option<Address>,
    /// The person who runs `fairq dev`
    #[arg(long, hide = true)]
    owner: Option<String>,
}

pub async fn run(Args { redis, config, http, owner }: Args, globals: &Globals) -> Result<()> {
    let redis = match redis {
        Some(url) => url,
        None => (Settings::find(globals.amqp.as_deref())?.redis)
            .context("no Redis is set: name it with --redis, FAIRQ_REDIS or `redis` in the config file")?,
    };
    let (endpoint, monitor) = (globals.endpoint()?, Monitor::default());
    if let Some(listener) = Listener::bind(http)? {
        tracing::info!("serving the dashboard at {}", listener.url());
        monitor.advertise(listener.url());
        fairq_web::spawn(listener, endpoint.clone(), metrics_of(monitor.clone()))?;
    }
    fairq_scheduler::run(fairq_scheduler::Options { endpoint, redis, config, owner, monitor }).await
}

fn metrics_of(monitor: Monitor) -> fairq_web::Metrics {
    Box::new(move || {
        let monitor = monitor.clone();
        Box::pin(async move {
            let Scrape { text, is_private } = monitor.scrape().await;
            (text, is_private)
        })
    })
}
