use anyhow::Result;
use fairq_common::api::op;
use fairq_common::view::Resource;
use serde::Serialize;
use serde_json::json;

use crate::output::{escape, print_json, print_line};
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairq resources\n  fairq resources set matlab 6")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Set how much of a resource there is; lowering it stops nothing
    #[command(after_help = "Example: fairq resources set scope 2 --worker gpu-1")]
    Set {
        name: String,
        total: u64,
        /// Count it on this worker [default: across the cluster]
        #[arg(long)]
        worker: Option<String>,
    },
}

#[derive(Serialize)]
struct Row {
    name: String,
    worker: Option<String>,
    #[serde(flatten)]
    amounts: Resource,
}

pub async fn run(Args { action }: Args, session: &Session<'_>) -> Result<()> {
    let Some(Action::Set { name, total, worker }) = action else { return list(session).await };
    let request = op::SetResource { name, total, worker };
    let print = |Resource { total, allocated }| {
        print_line(format_args!("{}: {allocated} of {total} in use", escape(&request.name)))
    };
    session.call_and_show(&request, |answer| print(answer.resource)).await
}

async fn list(session: &Session<'_>) -> Result<()> {
    let resources = session.call(&op::Summary {}).await?.resources;
    let workers = session.client().await?.all(op::Workers::default()).await?;
    let places = workers.into_iter().map(|worker| (Some(worker.name), worker.resources));
    let mut rows = Vec::new();
    for (worker, resources) in std::iter::once((None, resources)).chain(places) {
        rows.extend(resources.into_iter().map(|(name, amounts)| Row { name, worker: worker.clone(), amounts }));
    }
    if session.wants_json() {
        return print_json(&json!({"ok": true, "resources": rows}));
    }
    let mut table = Table::new(&["RESOURCE", "WORKER", "IN USE", "TOTAL"]);
    for Row { name, worker, amounts } in rows {
        table.row([name, optional(worker), amounts.allocated.to_string(), amounts.total.to_string()]);
    }
    table.print()
}
