use anyhow::Result;
use fairq_common::api::{answer, op};

use crate::output::{escape, print_line};
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairq queues\n  fairq queues pause default")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Start no more of a queue's tasks; it still takes jobs, and running tasks go on
    #[command(after_help = "Example: fairq queues pause default")]
    Pause { queue: String },
    /// Let a paused queue start tasks again
    #[command(after_help = "Example: fairq queues resume default")]
    Resume { queue: String },
}

pub async fn run(Args { action }: Args, session: &Session<'_>) -> Result<()> {
    let say = |queue: &str, state| print_line(format_args!("queue {} is {state}", escape(queue)));
    match action {
        None => session.call_and_show(&op::Queues {}, print).await,
        Some(Action::Pause { queue }) => {
            let request = op::Drain { queue: Some(queue.clone()), ..op::Drain::default() };
            session.call_and_show(&request, |_| say(&queue, "paused")).await
        }
        Some(Action::Resume { queue }) => {
            let request = op::Resume { worker: None, queue: Some(queue.clone()) };
            session.call_and_show(&request, |_| say(&queue, "active")).await
        }
    }
}

/// Prints the queues in the order in which they are served.
fn print(answer::Queues { mut queues }: answer::Queues) -> Result<()> {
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
