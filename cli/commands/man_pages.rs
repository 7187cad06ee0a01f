use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::Cli;

#[derive(clap::Args)]
pub struct Args {
    dir: PathBuf,
}

pub fn run(Args { dir }: &Args) -> Result<()> {
    clap_mangen::generate_to(Cli::command(), dir).with_context(|| format!("can't write to {}", dir.display()))
}
