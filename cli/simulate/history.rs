//! Replays this cluster's finished jobs on today's workers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use fairq_common::api::op;
use fairq_common::config::Config;
use fairq_common::view::Worker;
use fairq_common::{Job, Json, State, Task, text};
use fairq_replay::{Stage, Waits, history};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use super::plans::Plans;
use crate::output::{note, seconds};
use crate::paging::Limit;
use crate::session::Session;
use crate::table::Table;

/// The run times of an array's first tasks stand for the rest, in turn.
const TIMED_TASKS: u64 = 10_000;
const REQUESTS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[command(after_help = "It takes the latest 10,000 jobs, unless --limit or --all says otherwise.\n\n\
    Example: fairq simulate history --add-gpus gpu-1=4")]
pub struct Args {
    /// Add a worker like this one; repeat it for more
    #[arg(long, value_name = "WORKER")]
    add_like: Vec<String>,
    /// Add this many cards to a worker, like its first: gpu-1=4
    #[arg(long, value_name = "WORKER=N", value_parser = cards)]
    add_gpus: Vec<(String, u32)>,
    /// Leave this worker out
    #[arg(long, value_name = "WORKER")]
    without: Vec<String>,
    #[command(flatten)]
    plans: Plans,
    #[command(flatten)]
    limit: Limit,
}

#[derive(Serialize)]
struct Comparison {
    real: Waits,
    simulated: Waits,
}

#[derive(Serialize)]
struct Figures {
    #[serde(flatten)]
    all: Comparison,
    users: BTreeMap<String, Comparison>,
    never_ran: usize,
}

fn cards(text: &str) -> Result<(String, u32), String> {
    let parts = text.rsplit_once('=').and_then(|(worker, count)| Some((worker.to_owned(), count.trim().parse().ok()?)));
    parts
        .filter(|(_, count)| (1..=1024).contains(count))
        .ok_or_else(|| "write a worker's name, =, and 1 to 1024 cards".into())
}

pub async fn run(args: Args, config: Option<Config>, session: &Session<'_>) -> Result<()> {
    let config = match config {
        Some(config) => config,
        None => session.call(&op::Config {}).await?.config,
    };
    let workers = changed_workers(&args, session.client().await?.all(op::Workers::default()).await?)?;
    let jobs = finished_jobs(session, args.limit.or(10_000)).await?;
    let arrivals: Vec<_> = jobs.iter().map(|job| history::arrival(job, &config)).collect();
    let first = arrivals
        .iter()
        .map(|arrival| arrival.at)
        .min()
        .context("the cluster has no finished job that ran, so there is nothing to replay")?;
    let mut stage = Stage::new(config, first);
    workers
        .iter()
        .try_for_each(|worker| stage.add_worker(&worker.name, history::offer(worker)))
        .map_err(anyhow::Error::msg)?;
    args.plans.lay_out(&mut stage)?;
    let visits = stage.play(&arrivals);

    let mut pairs = Vec::new();
    for ((job, arrival), visit) in jobs.iter().zip(&arrivals).zip(&visits) {
        if let (Some(real), Some(simulated)) =
            (job.started_at.zip(job.finished_at), visit.started_at.zip(visit.ended_at))
        {
            pairs.push((&job.user, (arrival.at, real.0.0, real.1.0), (arrival.at, simulated.0, simulated.1)));
        }
    }
    let compare = |user: Option<&String>| {
        let own = || pairs.iter().filter(|pair| user.is_none_or(|user| user == pair.0));
        Comparison { real: Waits::of(own().map(|pair| pair.1)), simulated: Waits::of(own().map(|pair| pair.2)) }
    };
    let users: std::collections::BTreeSet<&String> = pairs.iter().map(|pair| pair.0).collect();
    let users = users.into_iter().map(|user| (user.clone(), compare(Some(user)))).collect();
    let figures = Figures { all: compare(None), users, never_ran: jobs.len() - pairs.len() };
    if figures.never_ran > 0 {
        let cause = visits
            .iter()
            .find_map(|visit| visit.refusal.as_ref())
            .map_or("no worker could hold them".into(), ToString::to_string);
        note(format_args!(
            "{} never ran in the replay, and are left out of both sides: {cause}",
            text::count(figures.never_ran as u64, "job")
        ));
    }
    session.print(Json::of(&figures).text(), || print(&figures))
}

fn changed_workers(args: &Args, mut workers: Vec<Worker>) -> Result<Vec<Worker>> {
    let find = |workers: &[Worker], name: &str| {
        workers.iter().position(|worker| worker.name == name).with_context(|| format!("there is no worker {name:?}"))
    };
    for (name, count) in &args.add_gpus {
        let at = find(&workers, name)?;
        let Some(card) = workers[at].gpus.first().cloned() else { bail!("worker {name:?} has no card to copy") };
        workers[at].gpus.extend(std::iter::repeat_n(card, *count as usize));
    }
    for (number, name) in (1..).zip(&args.add_like) {
        // The name keeps its start, so that host patterns match the copy too.
        workers.push(Worker { name: format!("{name}+{number}"), ..workers[find(&workers, name)?].clone() });
    }
    for name in &args.without {
        workers.remove(find(&workers, name)?);
    }
    Ok(workers)
}

async fn finished_jobs(session: &Session<'_>, limit: Option<u64>) -> Result<Vec<Job>> {
    let client = session.client().await?;
    let mut listed = client.list(op::Jobs::default(), limit).await?.read()?;
    listed.retain(|job| job.state.is_final() && job.started_at.is_some());
    let with_tasks = async |listed: Job| {
        let mut job = client.status(listed.id).await?;
        if job.counts.succeeded + job.counts.failed > job.tasks.len() as u64 {
            job.tasks = client.list(op::Tasks::of(job.id), Some(TIMED_TASKS)).await?.read()?;
        }
        job.tasks.retain(|task: &Task| task.started_at.is_some() && task.state != State::Pending && !task.exec);
        anyhow::Ok(job)
    };
    stream::iter(listed.into_iter().rev()).map(with_tasks).buffered(REQUESTS_AT_ONCE).try_collect().await
}

fn print(figures: &Figures) -> Result<()> {
    let mut table =
        Table::new(&["USER", "JOBS", "MEAN WAIT", "SIMULATED", "LONGEST WAIT", "SIMULATED", "SLOWDOWN", "SIMULATED"]);
    for (user, Comparison { real, simulated }) in
        figures.users.iter().map(|(user, own)| (user.as_str(), own)).chain([("(all)", &figures.all)])
    {
        table.row([
            user.into(),
            real.jobs.to_string(),
            seconds(real.mean_wait),
            seconds(simulated.mean_wait),
            seconds(real.longest_wait),
            seconds(simulated.longest_wait),
            format!("{:.1}", real.mean_bounded_slowdown),
            format!("{:.1}", simulated.mean_bounded_slowdown),
        ]);
    }
    table.print()
}
