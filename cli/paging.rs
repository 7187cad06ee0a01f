//! The flags and the output of commands that print a list.

use anyhow::Result;
use fairq_common::api::Paged;

use crate::output::{note, print_line};
use crate::session::Session;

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
    let list = session.client().await?.list(request, most).await?;
    match session.wants_json() {
        true => print_line(list.to_json().text())?,
        false => for_people(list.read()?)?,
    }
    if list.next.is_some() {
        note(format_args!("the list stops at {}; use --limit or --all for more", list.items.len()));
    }
    Ok(())
}
