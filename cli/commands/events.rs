//! Reads the event log by `seq`. The live exchange would drop events during an outage, and needs a
//! permission that clients don't have.

use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use fairq_common::api::event::Event;
use fairq_common::api::{Raw, answer, op};
use fairq_common::{Error, limits};

use crate::output::{escape, local_time, print_bytes};
use crate::paging::show_list;
use crate::session::Session;

const RECENT: u64 = 50;
const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(after_help = "Example: fairq events -f --json")]
pub struct Args {
    /// Go on printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Start after the event with this number [default: print the latest 50]
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
}

pub async fn run(Args { follow, after }: Args, session: &Session<'_>) -> Result<()> {
    let mut after = match after {
        Some(after) => after,
        None => recent(session).await?,
    };
    let request = |after| op::Events { after: Some(after), cursor: None, limit: Some(limits::PAGE_ITEMS) };
    if session.wants_json() && !follow {
        return show_list(session, request(after), None, print).await;
    }
    let client = session.client().await?;
    let mut page = client.call_raw(&request(after)).await?;
    loop {
        let answer::Events { events, seq, next } = page.read()?;
        if !events.is_empty() {
            session.print(page.text(), || print(events.iter().map(Raw::read).collect::<Result<_, _>>()?))?;
        }
        after = seq;
        match next {
            Some(_) => {}
            None if follow => tokio::time::sleep(POLL).await,
            None => return Ok(()),
        }
        let request = request(after);
        page = client.outlast(|| client.call_raw(&request)).await?;
    }
}

/// Where the latest events start, as far as the log still holds them.
async fn recent(session: &Session<'_>) -> Result<u64> {
    let seq = session.call(&op::Snapshot { cursor: None, limit: Some(1) }).await?.seq;
    let mut back = RECENT.min(seq);
    loop {
        match session.call(&op::Events { after: Some(seq - back), cursor: None, limit: Some(1) }).await {
            Err(Error::Refused(refusal)) if refusal.code == "gone" && back > 0 => back /= 2,
            page => return Ok(page.map(|_| seq - back)?),
        }
    }
}

fn print(events: Vec<Event>) -> Result<()> {
    print_bytes(events.into_iter().map(|event| escape(&line(event)) + "\n").collect::<String>().as_bytes())
}

/// The main fields of an event. `--json` has them all.
fn line(event: Event) -> String {
    fn field(name: &str, value: Option<impl Display>) -> Option<String> {
        value.map(|value| format!("{name}={value}"))
    }
    let words = [
        Some(format!("{} {} {}", event.seq, local_time(event.time), event.kind)),
        field("job", event.job),
        field("task", event.task),
        field("attempt", event.attempt),
        field("worker", event.worker),
        field("index", event.index),
        field("resource", event.resource),
        field("user", event.user),
        field("queue", event.queue),
        field("state", event.state),
        field("exit_code", event.exit_code),
        field("allocated", event.allocated),
        field("total", event.total),
        event.reason.map(|reason| format!("({reason})")),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
