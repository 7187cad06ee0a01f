use std::path::PathBuf;

use anyhow::{Context, Result};
use fairq_common::endpoint::{self, Settings};
use fairq_scheduler::{Monitor, Scrape};
use fairq_web::{Address, Listener};

use crate::Globals;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq scheduler --redis redis://localhost --config cluster.toml")]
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
    /// Where to keep uploads, collected files and checkpoints; all schedulers need the same [default: the config file]
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX", env = "FAIRQ_FILES", hide_env_values = true)]
    files: Option<String>,
    /// A file whose text seals users' secrets; all schedulers need the same [default: the config file]
    #[arg(long, value_name = "FILE")]
    secret_key: Option<PathBuf>,
    /// The person who runs `fairq dev`
    #[arg(long, hide = true)]
    owner: Option<String>,
}

pub async fn run(Args { redis, config, http, files, secret_key, owner }: Args, globals: &Globals) -> Result<()> {
    let settings = Settings::find(globals.amqp.as_deref())?;
    let redis = redis
        .or(settings.redis)
        .context("no Redis is set: name it with --redis, FAIRQ_REDIS or `redis` in the config file")?;
    let beside_settings = |path: String| endpoint::config_file().with_file_name("").join(path);
    let place =
        |place: String| if place.contains("://") { place } else { beside_settings(place).display().to_string() };
    let (files, secret_key) =
        (files.or(settings.files.map(place)), secret_key.or(settings.secret_key.map(beside_settings)));
    let (endpoint, monitor) = (globals.endpoint()?.without_socket()?, Monitor::default());
    if let Some(listener) = Listener::bind(http)? {
        tracing::info!("serving the dashboard at {}", listener.url());
        monitor.advertise(listener.url());
        fairq_web::spawn(listener, endpoint.clone(), metrics_of(monitor.clone()))?;
    }
    fairq_scheduler::run(fairq_scheduler::Options { endpoint, redis, config, owner, monitor, files, secret_key }).await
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
