//! `drain` and `resume`.

use std::time::Duration;

use anyhow::{Result, bail};
use fairq_common::view::{Worker, WorkerState};
use fairq_common::{Error, Json};
use serde::Deserialize;
use serde_json::json;

use super::workers::state;
use crate::output::{escape, print_line};
use crate::paging::List;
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
    tell("drain", &workers, session).await?;
    while wait && !are_empty(&workers, session).await? {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

pub async fn resume(workers: Workers, session: &Session<'_>) -> Result<()> {
    tell("resume", &workers, session).await
}

async fn tell(op: &str, workers: &Workers, session: &Session<'_>) -> Result<()> {
    #[derive(Deserialize)]
    struct Answer {
        worker: Worker,
    }
    for name in &workers.names {
        let answer: Json = session.ask(&json!({"op": op, "worker": name})).await?;
        session.show(&answer, |Answer { worker }| {
            print_line(format_args!("worker {} is {}", escape(&worker.name), state(&worker)))
        })?;
    }
    Ok(())
}

async fn are_empty(workers: &Workers, session: &Session<'_>) -> Result<bool> {
    let mut all: Vec<Worker> = match List::fetch(session, json!({"op": "workers"}), None).await {
        Err(error) if error.downcast_ref().is_some_and(Error::is_temporary) => return Ok(false),
        list => list?.items()?,
    };
    all.retain(|worker| workers.names.contains(&worker.name));
    if let Some(worker) = all.iter().find(|worker| worker.state == WorkerState::Ready) {
        bail!("worker {} was resumed before it had drained", worker.name);
    }
    Ok(all.iter().all(|worker| worker.allocations == 0))
}
