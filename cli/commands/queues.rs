use anyhow::Result;
use fairq_common::Json;
use serde::Deserialize;
use serde_json::json;

use crate::output::{escape, print_line};
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start no more of a queue's tasks; it still takes jobs, and running tasks go on
    Pause { queue: String },
    /// Let a paused queue start tasks again
    Resume { queue: String },
}

#[derive(Deserialize)]
struct Answer {
    queues: Vec<Queue>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Queue {
    name: String,
    policy: String,
    rank: i32,
    paused: bool,
    hosts: Vec<String>,
    users: Vec<String>,
    max_time: Option<String>,
    pending_jobs: u64,
    running_jobs: u64,
}

pub async fn run(Args { action }: Args, session: &Session<'_>) -> Result<()> {
    let (op, queue, state) = match action {
        None => return session.show(&session.ask(&json!({"op": "queues"})).await?, print),
        Some(Action::Pause { queue }) => ("drain", queue, "paused"),
        Some(Action::Resume { queue }) => ("resume", queue, "active"),
    };
    let answer = session.ask(&json!({"op": op, "queue": queue})).await?;
    session.show(&answer, |_: Json| print_line(format_args!("queue {} is {state}", escape(&queue))))
}

/// In the order in which they are served.
fn print(Answer { mut queues }: Answer) -> Result<()> {
    queues.sort_by_key(|queue| std::cmp::Reverse(queue.rank));
    let mut table =
        Table::new(&["QUEUE", "STATE", "POLICY", "RANK", "RUNNING", "PENDING", "MAX TIME", "HOSTS", "USERS"]);
    for queue in queues {
        table.row([
            queue.name,
            if queue.paused { "paused" } else { "active" }.into(),
            queue.policy,
            queue.rank.to_string(),
            queue.running_jobs.to_string(),
            queue.pending_jobs.to_string(),
            optional(queue.max_time),
            queue.hosts.join(", "),
            queue.users.join(", "),
        ]);
    }
    table.print()
}
