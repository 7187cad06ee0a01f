//! The `fairq` binary.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use fairq_common::Endpoint;
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[arg(long, global = true)]
    amqp: Option<String>,
    #[arg(long, global = true)]
    namespace: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Scheduler {
        #[arg(long, env = "FAIRQ_REDIS", hide_env_values = true)]
        redis: String,
        #[arg(long)]
        config: Option<PathBuf>,
    },
    Worker(Box<fairq_worker::Options>),
}

fn main() -> ExitCode {
    let worker = fairq_worker::Worker::new();
    worker.serve_if_helper();
    let cli = Cli::parse();
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,lapin=off".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    let run = || {
        let endpoint = Endpoint::find(cli.amqp.as_deref(), cli.namespace.as_deref())?;
        match cli.command {
            Command::Worker(options) => worker.run(*options, endpoint),
            Command::Scheduler { redis, config } => tokio::runtime::Builder::new_multi_thread()
                .worker_threads(2)
                .enable_all()
                .build()?
                .block_on(fairq_scheduler::run(fairq_scheduler::Options { endpoint, redis, config })),
        }
    };
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("fairq: {error:#}");
            ExitCode::FAILURE
        }
    }
}
