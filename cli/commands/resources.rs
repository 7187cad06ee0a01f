use anyhow::Result;
use fairq_common::view::{Resource, Summary, Worker};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::output::{escape, print_json, print_line};
use crate::paging::List;
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Set how much of a resource there is; lowering it stops nothing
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
    #[derive(Deserialize)]
    struct Answer {
        resource: Resource,
    }
    let Some(Action::Set { name, total, worker }) = action else { return list(session).await };
    let answer = session.ask(&json!({"op": "set_resource", "name": name, "total": total, "worker": worker})).await?;
    session.show(&answer, |Answer { resource: Resource { total, allocated } }| {
        print_line(format_args!("{}: {allocated} of {total} in use", escape(&name)))
    })
}

async fn list(session: &Session<'_>) -> Result<()> {
    let Summary { resources, .. } = session.ask(&json!({"op": "summary"})).await?;
    let workers: Vec<Worker> = List::fetch(session, json!({"op": "workers"}), None).await?.items()?;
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
