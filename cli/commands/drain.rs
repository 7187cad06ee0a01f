//! `drain` and `resume`.

use std::time::Duration;

use anyhow::{Result, bail};
use fairq_common::api::{answer, op};
use fairq_common::view::WorkerState;

use super::workers::state;
use crate::output::{escape, print_line};
use crate::session::Session;

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Workers {
    /// As `fairq workers` names them
    #[arg(required = true, value_name = "WORKER")]
    names: Vec<String>,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    workers: Workers,
    /// Return only when their tasks have ended
    #[arg(long)]
    wait: bool,
}

pub async fn drain(Args { workers, wait }: Args, session: &Session<'_>) -> Result<()> {
    for name in &workers.names {
        session
            .call_and_show(&op::Drain { worker: Some(name.clone()), queue: None }, |it| print_state(name, it))
            .await?;
    }
    while wait && !are_empty(&workers, session).await? {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

pub async fn resume(workers: Workers, session: &Session<'_>) -> Result<()> {
    for name in &workers.names {
        session
            .call_and_show(&op::Resume { worker: Some(name.clone()), queue: None }, |it| print_state(name, it))
            .await?;
    }
    Ok(())
}

fn print_state(name: &str, answer: answer::OneWorker) -> Result<()> {
    let state =
        answer.worker.map_or("not running; this holds when it is back".into(), |worker| state(&worker).to_string());
    print_line(format_args!("worker {} is {state}", escape(name)))
}

async fn are_empty(workers: &Workers, session: &Session<'_>) -> Result<bool> {
    let client = session.client().await?;
    let mut all = client.outlast(|| client.all(op::Workers::default())).await?;
    all.retain(|worker| workers.names.contains(&worker.name));
    if let Some(worker) = all.iter().find(|worker| worker.state == WorkerState::Ready) {
        bail!("worker {} was resumed before it had drained", worker.name);
    }
    Ok(all.iter().all(|worker| worker.allocations == 0))
}
