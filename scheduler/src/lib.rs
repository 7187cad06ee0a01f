//! The scheduler daemon: the I/O around [`fairq_core`].

use std::path::PathBuf;

use fairq_common::Endpoint;

pub struct Options {
    pub endpoint: Endpoint,
    /// The URL of Redis.
    pub redis: String,
    /// A cluster.toml, applied whenever it has changed.
    pub config: Option<PathBuf>,
}

/// Leads or stands by until SIGTERM or SIGINT.
pub async fn run(options: Options) -> anyhow::Result<()> {
    anyhow::bail!("the scheduler of {:?} is not built yet", options.endpoint)
}
