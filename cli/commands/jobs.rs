use anyhow::Result;
use clap::builder::PossibleValuesParser;
use fairq_common::api::argument::{Argument, StateName};
use fairq_common::api::op;
use fairq_common::view::Rejected;
use fairq_common::{Job, State, text};

use super::status::needs;
use crate::output::{elapsed, ended, local_time, task_count};
use crate::paging::{Limit, show_list};
use crate::session::Session;
use crate::table::{Table, brief, optional};

const DEFAULT_LIMIT: u64 = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Only this user's
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Only those in this state
    #[arg(long, short, value_parser = states(), ignore_case = true)]
    state: Option<String>,
    /// Only this queue's
    #[arg(long, short, value_name = "NAME")]
    queue: Option<String>,
    /// Only those with this text in their name or key
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// List refused submissions instead, with the reasons
    #[arg(long, conflicts_with_all = ["user", "state", "queue", "search"])]
    rejected: bool,
    #[command(flatten)]
    limit: Limit,
}

pub fn states() -> PossibleValuesParser {
    State::NAMED.map(|(name, _)| name).into()
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let Args { user, state, queue, search, rejected, limit } = args;
    let limit = limit.or(DEFAULT_LIMIT);
    if rejected {
        return show_list(session, op::Rejected::default(), limit, print_rejected).await;
    }
    let state = <Option<StateName>>::parse("state", &state)?;
    show_list(session, op::Jobs { user, state, queue, search, ..op::Jobs::default() }, limit, print_jobs).await
}

fn print_jobs(jobs: Vec<Job>) -> Result<()> {
    let mut table =
        Table::new(&["ID", "NAME", "USER", "QUEUE", "STATE", "TASKS", "NEEDS", "SUBMITTED", "ELAPSED", "REASON"]);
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
            brief(job.reason),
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
