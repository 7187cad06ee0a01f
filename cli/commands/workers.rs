use std::collections::BTreeMap;

use anyhow::Result;
use fairq_common::units::size;
use fairq_common::view::{Card, Resource, Worker, WorkerState};
use serde_json::json;

use crate::output::number;
use crate::paging::List;
use crate::session::Session;
use crate::table::{Table, optional};

#[derive(clap::Args)]
#[command(after_help = "Amounts read booked/total.")]
pub struct Args {
    /// List each card
    #[arg(long)]
    gpus: bool,
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    let print = if args.gpus { print_cards } else { print_workers };
    List::fetch(session, json!({"op": "workers"}), None).await?.show(session, print)
}

fn print_workers(workers: Vec<Worker>) -> Result<()> {
    let mut table =
        Table::new(&["NAME", "STATE", "CPUS", "MEMORY", "GPUS", "RESOURCES", "LABELS", "FUNCTIONS", "REASON"]);
    for worker in workers {
        table.row([
            worker.name.clone(),
            state(&worker),
            format!("{}/{}", number(worker.cpus_allocated), number(worker.cpus)),
            format!("{}/{}", size(worker.memory_allocated), size(worker.memory)),
            cards(&worker.gpus),
            resources(&worker.resources),
            worker.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", "),
            worker.functions.join(", "),
            optional(worker.reason),
        ]);
    }
    table.print()
}

fn print_cards(workers: Vec<Worker>) -> Result<()> {
    let mut table = Table::new(&["WORKER", "GPU", "MODEL", "MEMORY", "UUID"]);
    for (worker, card) in workers.iter().flat_map(|worker| worker.gpus.iter().map(move |card| (worker, card))) {
        let memory = format!("{}/{}", size(card.memory_allocated), size(card.memory));
        table.row([worker.name.clone(), card.index.to_string(), model(card), memory, card.uuid.clone()]);
    }
    table.print()
}

pub fn state(worker: &Worker) -> String {
    match worker.state {
        WorkerState::Draining if worker.allocations == 0 => "drained".into(),
        state => state.to_string(),
    }
}

pub fn resources(resources: &BTreeMap<String, Resource>) -> String {
    let each = resources.iter().map(|(name, Resource { total, allocated })| format!("{name} {allocated}/{total}"));
    each.collect::<Vec<_>>().join(", ")
}

/// `1.5/4 A100` for each model. A share of a card counts by its memory.
fn cards(cards: &[Card]) -> String {
    let mut models: BTreeMap<String, (f64, u32)> = BTreeMap::new();
    for card in cards {
        let (booked, total) = models.entry(model(card)).or_default();
        *booked += card.memory_allocated as f64 / card.memory.max(1) as f64;
        *total += 1;
    }
    let each = models.iter().map(|(model, (booked, total))| format!("{}/{total} {model}", number(*booked)));
    each.collect::<Vec<_>>().join(", ")
}

fn model(card: &Card) -> String {
    if card.fake && !card.model.starts_with("Fake") { format!("{} (fake)", card.model) } else { card.model.clone() }
}
