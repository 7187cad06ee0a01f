//! Reads the event log by `seq`. The live exchange would drop events during an outage, and needs a
//! permission that clients don't have.

use std::time::Duration;

use anyhow::Result;
use fairq_common::{Error, Json, Timestamp, limits};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::output::{escape, local_time, print_bytes};
use crate::paging::List;
use crate::session::Session;

const RECENT: u64 = 50;
const POLL: Duration = Duration::from_millis(200);
/// The fields that a line shows. `--json` has them all.
const SHOWN: [&str; 12] = [
    "job",
    "task",
    "attempt",
    "worker",
    "index",
    "resource",
    "user",
    "queue",
    "state",
    "exit_code",
    "allocated",
    "total",
];

#[derive(clap::Args)]
pub struct Args {
    /// Go on printing events as they happen
    #[arg(long, short)]
    follow: bool,
    /// Start after the event with this number [default: print the latest 50]
    #[arg(long, value_name = "SEQ")]
    after: Option<u64>,
}

#[derive(Deserialize)]
struct Page {
    events: Vec<Value>,
    seq: u64,
    next: Option<String>,
}

pub async fn run(Args { follow, after }: Args, session: &Session<'_>) -> Result<()> {
    let mut after = match after {
        Some(after) => after,
        None => recent(session).await?,
    };
    let request = |after: u64| json!({"op": "events", "after": after, "limit": limits::PAGE_ITEMS});
    if session.wants_json() && !follow {
        return List::fetch(session, request(after), None).await?.show(session, print);
    }
    let mut answer: Json = session.ask(&request(after)).await?;
    loop {
        let Page { events, seq, next } = answer.parse()?;
        if !events.is_empty() {
            session.show(&answer, |_: Json| print(events))?;
        }
        after = seq;
        match next {
            Some(_) => {}
            None if follow => tokio::time::sleep(POLL).await,
            None => return Ok(()),
        }
        answer = session.persist(async |client| client.request(&request(after)).await).await?;
    }
}

/// Where the latest events start, as far as the log still holds them.
async fn recent(session: &Session<'_>) -> Result<u64> {
    #[derive(Deserialize)]
    struct Snapshot {
        seq: u64,
    }
    let Snapshot { seq } = session.ask(&json!({"op": "snapshot", "limit": 1})).await?;
    let mut back = RECENT.min(seq);
    loop {
        match session.ask::<Page>(&json!({"op": "events", "after": seq - back, "limit": 1})).await {
            Err(Error::Refused(refusal)) if refusal.code == "gone" && back > 0 => back /= 2,
            page => return Ok(page.map(|_| seq - back)?),
        }
    }
}

fn print(events: Vec<Value>) -> Result<()> {
    print_bytes(events.iter().map(|event| escape(&line(event)) + "\n").collect::<String>().as_bytes())
}

fn line(event: &Value) -> String {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let time = Timestamp::deserialize(&event["time"]).map(local_time).unwrap_or_default();
    let mut words = vec![text(&event["seq"]), time, text(&event["type"])];
    words.extend(
        SHOWN.iter().filter(|name| !event[name].is_null()).map(|name| format!("{name}={}", text(&event[name]))),
    );
    words.extend(event["reason"]["message"].as_str().map(|message| format!("({message})")));
    words.join(" ")
}
