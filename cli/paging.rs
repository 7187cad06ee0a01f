//! The flags and the output of commands that print a list.

use anyhow::Result;
use fairq_common::api::{Paged, answer, op};
use fairq_common::{Job, List, State, Task};
use serde::de::DeserializeOwned;

use crate::output::{note, print_line};
use crate::session::Session;

const TASKS_AT_ONCE: u64 = 4000;

#[derive(clap::Args)]
pub struct Limit {
    /// Most to list
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// List them all
    #[arg(long, short, conflicts_with = "limit")]
    all: bool,
}

impl Limit {
    pub fn or(&self, default: u64) -> Option<u64> {
        (!self.all).then(|| self.limit.unwrap_or(default))
    }
}

/// Prints the first `most` items of a list, and says so if there are more.
pub async fn show_list<O: Paged>(
    session: &Session<'_>,
    request: O,
    most: Option<u64>,
    for_people: impl FnOnce(Vec<O::Item>) -> Result<()>,
) -> Result<()> {
    print_list(session, &session.client().await?.list(request, most).await?, for_people)
}

/// Hands over a job's own tasks a page at a time, through any outage. Those of an endless job that have yet to start
/// are left out.
pub async fn each_task(
    session: &Session<'_>,
    job: &Job,
    state: Option<State>,
    mut take: impl FnMut(Task) -> Result<()>,
) -> Result<()> {
    let mut request = op::Tasks { state, limit: Some(TASKS_AT_ONCE), ..op::Tasks::of(job.id) };
    loop {
        let answer::Tasks { mut tasks, next } = session.call_patiently(&request).await?;
        let had_some = !tasks.is_empty();
        tasks.retain(|task| !(task.exec || job.endless && task.state == State::Pending));
        let is_last = next.is_none() || (job.endless && had_some && tasks.is_empty());
        tasks.into_iter().try_for_each(&mut take)?;
        if is_last {
            return Ok(());
        }
        request.cursor = next;
    }
}

pub fn print_list<T: DeserializeOwned>(
    session: &Session<'_>,
    list: &List<T>,
    for_people: impl FnOnce(Vec<T>) -> Result<()>,
) -> Result<()> {
    match session.wants_json() {
        true => print_line(list.to_json().text())?,
        false => for_people(list.read()?)?,
    }
    if list.next.is_some() {
        note(format_args!("the list stops at {}; use --limit or --all for more", list.items.len()));
    }
    Ok(())
}
