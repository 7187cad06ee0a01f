//! `fairq simulate`: a workload through the real scheduling core, on virtual time.

mod history;
mod plans;
mod traces;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fairq_common::config::Config;

use crate::session::Session;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq simulate history --config new.toml")]
pub struct Args {
    /// A cluster.toml to try [default: the cluster's own for history, else the defaults]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    workload: Workload,
}

#[derive(clap::Subcommand)]
enum Workload {
    /// Replay this cluster's finished jobs, and compare the waits with the real ones
    History(history::Args),
    /// Replay a log in the Standard Workload Format, which may be gzipped
    #[command(after_help = "Example: fairq simulate swf LOG.swf.gz --load 0.85")]
    Swf(traces::Swf),
    /// Pack the pods of an Alibaba openb trace onto its nodes
    #[command(after_help = "Example: fairq simulate openb --nodes NODES.csv --pods PODS.csv")]
    Openb(traces::Openb),
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let config = args
        .config
        .map(|path| read(&path, |bytes| Config::parse(bytes).map_err(|refusal| refusal.message)))
        .transpose()?;
    match args.workload {
        Workload::History(args) => history::run(args, config, session).await,
        Workload::Swf(args) => traces::swf(&args, config.unwrap_or_default(), session),
        Workload::Openb(args) => traces::openb(&args, config.unwrap_or_default(), session),
    }
}

fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<T> {
    let parsed =
        fs::read(path).map_err(anyhow::Error::from).and_then(|bytes| parse(&bytes).map_err(anyhow::Error::msg));
    parsed.with_context(|| path.display().to_string())
}
