//! `drain` and `resume`.

use std::time::Duration;

use anyhow::{Result, bail};
use fairq_common::api::{answer, op};
use fairq_common::time::When;
use fairq_common::view::WorkerState;

use super::workers::state;
use crate::output::{escape, local_time, note, print_line};
use crate::session::Session;
use crate::when;

const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, clap::Args)]
pub struct Workers {
    /// As `fairq workers` names them
    #[arg(required = true, value_name = "WORKER")]
    names: Vec<String>,
}

#[derive(Clone, clap::Args)]
pub struct Drains {
    #[command(flatten)]
    workers: Workers,
    /// Begin then; until then they take only work whose time limit ends in time
    #[arg(long, value_name = "TIME", value_parser = when::parse)]
    at: Option<When>,
    /// What users are told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = format!("{}\n\nExample: fairq drain gpu-1 --at 18:00 --reason 'new disks'", when::HELP))]
pub struct Args {
    #[command(flatten)]
    drains: Drains,
    /// Return only when their tasks have ended
    #[arg(long)]
    wait: bool,
}

impl Drains {
    pub fn requests(&self) -> impl Iterator<Item = op::Drain> {
        let request = |name: &String| op::Drain {
            worker: Some(name.clone()),
            queue: None,
            at: self.at,
            reason: self.reason.clone(),
        };
        self.workers.names.iter().map(request)
    }
}

pub async fn drain(Args { drains, wait }: Args, session: &Session<'_>) -> Result<()> {
    for (name, request) in drains.workers.names.iter().zip(drains.requests()) {
        session.call_and_show(&request, |it| print_state(name, it)).await?;
    }
    while wait && !are_empty(&drains.workers, session).await? {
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
    answer.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    if let Some(drain) = answer.worker.as_ref().and_then(|worker| worker.drain.as_ref()) {
        return print_line(format_args!("worker {} will be drained at {}", escape(name), local_time(drain.at)));
    }
    let state =
        answer.worker.map_or("not running; this holds when it is back".into(), |worker| state(&worker).to_string());
    print_line(format_args!("worker {} is {state}", escape(name)))
}

async fn are_empty(workers: &Workers, session: &Session<'_>) -> Result<bool> {
    let client = session.client().await?;
    let mut all = client.outlast(|| client.all(op::Workers::default())).await?;
    all.retain(|worker| workers.names.contains(&worker.name));
    if let Some(worker) = all.iter().find(|worker| worker.state == WorkerState::Ready && worker.drain.is_none()) {
        bail!("worker {} was resumed before it had drained", worker.name);
    }
    Ok(all.iter().all(|worker| worker.allocations == 0 && worker.drain.is_none()))
}
