use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use fairq_common::api::op;
use fairq_common::view::Rejected;
use fairq_common::{Job, List, text};

use super::status::needs;
use crate::output::{elapsed, ended, local_time, print_bytes, print_line, task_count};
use crate::paging::{Limit, print_list, show_list};
use crate::selection::Selection;
use crate::session::Session;
use crate::table::{Table, brief, optional};

const DEFAULT_LIMIT: u64 = 50;
const WATCH_PERIOD: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &[u8] = b"\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "Example: fairq jobs --mine --state pending,running --watch")]
pub struct Args {
    /// Print only the ids, and without --limit all of them
    #[arg(long)]
    ids: bool,
    /// Print the list again whenever it changes, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// List refused submissions instead, with the reasons
    #[arg(long, conflicts_with_all = ["jobs", "mine", "user", "state", "name", "queue", "search", "ids", "watch"])]
    rejected: bool,
    #[command(flatten)]
    limit: Limit,
    #[command(flatten)]
    selection: Selection,
    /// Those with this text in their name or key
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

pub async fn run(Args { ids, watch, rejected, limit, selection, search }: Args, session: &Session<'_>) -> Result<()> {
    let limit = limit.or(if ids { u64::MAX } else { DEFAULT_LIMIT });
    if rejected {
        return show_list(session, op::Rejected::default(), limit, print_rejected).await;
    }
    let (request, client) = (op::Jobs { search, ..selection.filter(session).await? }, session.client().await?);
    let ranges = selection.ids(session).await?;
    let fetch = || async {
        let mut lists = Vec::new();
        for ids in ranges.iter().map(|(ids, _)| Some(ids.clone())).chain(ranges.is_empty().then_some(None)) {
            lists.push(client.list(op::Jobs { ids, ..request.clone() }, limit).await?);
        }
        newest_first(lists)
    };
    let print =
        |jobs: Vec<Job>| if ids { jobs.iter().try_for_each(|job| print_line(job.id)) } else { print_jobs(jobs) };
    let (mut list, redraws) = (fetch().await?, watch && !session.wants_json() && std::io::stdout().is_terminal());
    loop {
        print_bytes(if redraws { CLEAR_SCREEN } else { b"" })?;
        print_list(session, &list, print)?;
        if !watch {
            return Ok(());
        }
        // A terminal is drawn anew each time, since the elapsed times go on.
        let shown = without_estimates(&list)?;
        loop {
            tokio::time::sleep(WATCH_PERIOD).await;
            list = client.outlast(fetch).await?;
            if redraws || without_estimates(&list)? != shown {
                break;
            }
        }
    }
}

/// Estimates move with the clock, which is no change of a job.
fn without_estimates(list: &List<Job>) -> Result<Vec<Job>> {
    let mut jobs = list.read()?;
    jobs.iter_mut().for_each(|job| job.expected_start = None);
    Ok(jobs)
}

/// Joins lists, of which there is at least one.
fn newest_first(mut lists: Vec<List<Job>>) -> Result<List<Job>, fairq_common::Error> {
    let mut jobs = BTreeMap::new();
    for job in lists.iter_mut().flat_map(|list| list.items.drain(..)) {
        jobs.insert(job.read()?.id, job);
    }
    let mut list = lists.swap_remove(lists.iter().position(|list| list.next.is_some()).unwrap_or(0));
    list.items = jobs.into_values().rev().collect();
    Ok(list)
}

fn print_jobs(jobs: Vec<Job>) -> Result<()> {
    let mut table = Table::new(&[
        "ID",
        "NAME",
        "USER",
        "QUEUE",
        "STATE",
        "TASKS",
        "NEEDS",
        "SUBMITTED",
        "ELAPSED",
        "EXPECTED START",
        "REASON",
    ]);
    for job in jobs {
        let tasks = match task_count(&job) {
            Some(1) => String::new(),
            Some(count) => format!("{}/{count}", ended(&job.counts)),
            None => format!("{}/∞", ended(&job.counts)),
        };
        table.row([
            job.id.to_string(),
            text::excerpt(&job.name),
            job.user.clone(),
            job.queue.clone(),
            job.state.to_string(),
            tasks,
            needs(&job),
            local_time(job.submitted_at),
            optional(elapsed(job.started_at, job.finished_at)),
            optional(job.expected_start.map(local_time)),
            brief(job.reason.map(crate::output::with_local_times)),
        ]);
    }
    table.print()
}

fn print_rejected(messages: Vec<Rejected>) -> Result<()> {
    let mut table = Table::new(&["TIME", "USER", "MESSAGE", "REASON"]);
    for Rejected { time, user, error, body, .. } in messages {
        table.row([local_time(time), optional(user), text::excerpt(&body), error.message]);
    }
    table.print()
}
