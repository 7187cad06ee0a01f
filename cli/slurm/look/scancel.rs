//! `scancel`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fairq_common::State;
use fairq_common::api::op;
use fairq_common::indices::Indices;
use fairq_common::spec::Signal;
use futures_util::{StreamExt, stream};

use super::rows::{self, Element, Row, Wanted};
use super::select::{ASKED_AT_ONCE, Selection};
use super::squeue::{self, ONE_CLUSTER};
use crate::selection::UNFINISHED;
use crate::session::Session;
use crate::slurm::getopt::Fate::Refused;
use crate::slurm::getopt::{Entry, Options, Parser, YES};
use crate::slurm::ids::{self, Name};
use crate::slurm::launch::{KILL, Message, Whom, reach_holder};
use crate::slurm::{hostlist, say};

pub const OPTIONS: &[Entry] = &[
    (
        "-u --user=, --me, -n --name --jobname=, -p --partition=, -t --state=, -A --account=, -q --qos=, -w --nodelist=",
        YES,
    ),
    ("-s --signal=, -b --batch, -f --full, -Q --quiet, -v --verbose, --ctld", YES),
    ONE_CLUSTER,
    ("-i --interactive", Refused("list the jobs with squeue first")),
];
const FILTERS: [&str; 8] = ["user", "me", "name", "partition", "state", "account", "qos", "nodelist"];

pub async fn run(words: &[String], session: &Session<'_>) -> Result<u8> {
    let (options, others) = Parser::new(&[OPTIONS]).all(words)?;
    let ids = ids::list(others.iter().map(String::as_str))?;
    // An empty variable must not choose every job.
    let is_narrow = |name: &&str| options.has(name) && (*name == "me" || !options.list(name).is_empty());
    ensure!(FILTERS.iter().all(|name| !options.has(name) || is_narrow(name)), "an option that chooses jobs is empty");
    ensure!(others.is_empty() || !ids.is_empty(), "Invalid job id: it is empty");
    ensure!(!ids.is_empty() || FILTERS.iter().any(is_narrow), "No job identification provided");
    let signal = options.read("signal", str::parse::<Signal>)?;
    let is_cancel = signal.is_none_or(|signal| signal == KILL);
    let states = UNFINISHED.to_vec();
    let mut selection = Selection { ids: ids.clone(), states, ..squeue::selection(&options, session).await? };
    // Where no identity is required, anybody could cancel everyone's jobs by a slip.
    if ids.is_empty() && selection.users.is_empty() {
        selection.users.push(session.own_name().await?);
    }
    let mut jobs = selection.jobs(session).await?;
    jobs.retain(|job| !job.state.is_final());
    for name in ids.iter().filter(|_| options.has("verbose")).filter(|name| !jobs.iter().any(|job| job.id == name.job))
    {
        say(format_args!("error: Kill job error on job id {}: Invalid job id specified, or it has ended", name.job));
    }
    let is_by_state = options.has("state") || options.has("nodelist");
    let is_whole = |job: &fairq_common::Job| {
        let mut own = ids.iter().filter(|name| name.job == job.id).peekable();
        is_cancel
            && !is_by_state
            && (own.peek().is_none() || own.any(|name| name.elements.is_none() && name.step.is_none()))
    };
    let (whole, parts): (Vec<_>, _) = jobs.into_iter().partition(is_whole);
    let (rows, signal) = (chosen_rows(parts, &ids, &options, session).await?, signal.unwrap_or(KILL));
    let of_whole = stream::iter(whole).map(async |job| (job.id.to_string(), cancel(job.id, None, session).await));
    let of_rows = stream::iter(&rows).map(async |row| (row.name(), act(row, &ids, signal, &options, session).await));
    let mut results =
        std::pin::pin!(of_whole.buffer_unordered(ASKED_AT_ONCE).chain(of_rows.buffer_unordered(ASKED_AT_ONCE)));
    let mut code = 0;
    while let Some((name, result)) = results.next().await {
        if let Err(error) = result {
            say(format_args!("error: Kill job error on job id {name}: {error:#}"));
            code = 1;
        }
    }
    Ok(code)
}

async fn chosen_rows(
    jobs: Vec<fairq_common::Job>,
    ids: &[Name],
    options: &Options,
    session: &Session<'_>,
) -> Result<Vec<Row>> {
    let mut rows = rows::of(jobs, &Wanted { names: ids, ..Wanted::default() }, session).await?;
    let (states, nodes) = (rows::read_states(&options.list("state"))?, options.read("nodelist", hostlist::expand)?);
    if nodes.is_some() {
        rows::add_workers(&mut rows, session).await?;
    }
    rows.retain(|row| !options.has("state") || states.contains(&row.state()));
    rows.retain(|row| nodes.as_ref().is_none_or(|nodes| row.is_on_any(nodes)));
    Ok(rows)
}

async fn cancel(job: u64, tasks: Option<Indices>, session: &Session<'_>) -> Result<()> {
    session.call_patiently(&op::Cancel { job: session.reference(job), tasks }).await?;
    Ok(())
}

async fn act(row: &Row, ids: &[Name], signal: Signal, options: &Options, session: &Session<'_>) -> Result<()> {
    let is_own = |name: &&Name| {
        let elements = name.elements.as_ref().zip(row.index());
        name.job == row.array_id() && elements.is_none_or(|(elements, index)| elements.position_of(index).is_some())
    };
    let mut steps = BTreeSet::from_iter(ids.iter().filter(is_own).map(|name| name.step.as_deref()));
    steps.extend(steps.is_empty().then_some(None));
    for step in steps {
        act_on_step(row, step, signal, options, session).await?;
    }
    Ok(())
}

async fn act_on_step(
    row: &Row,
    step: Option<&str>,
    signal: Signal,
    options: &Options,
    session: &Session<'_>,
) -> Result<()> {
    ensure!(step.is_none() || row.tag("slurm").is_some(), "it has no steps");
    let tasks = match &row.element {
        Element::Waiting(indices) => indices.split('%').next().map(String::from),
        _ => row.task_index().map(|index| index.to_string()),
    };
    let tasks = tasks.map(|text| text.parse::<Indices>()).transpose().map_err(anyhow::Error::msg)?;
    if signal == KILL && step.is_none_or(|step| step == "batch") {
        return cancel(row.job.id, tasks, session).await;
    }
    ensure!(row.native_state() == State::Running, "Job is pending execution");
    if row.tag("slurm").is_none() {
        session.call(&op::Signal { job: session.reference(row.job.id), signal, tasks }).await?;
        return Ok(());
    }
    let whom = match step {
        Some("batch") => Whom::Shell,
        Some(step) => Whom::Step(step.parse().map_err(|_| anyhow::anyhow!("{step:?} is no step"))?),
        None if options.has("full") => Whom::Everyone,
        None if options.has("batch") => Whom::Shell,
        None => Whom::Steps,
    };
    let (mut holder, _) = reach_holder(row.job.id, row.task_index(), session).await?;
    holder.sender.send(Message::Deliver(signal, whom));
    // The signal may end the job before that has answered.
    holder.next().await;
    Ok(())
}
