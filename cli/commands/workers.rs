use std::collections::BTreeMap;

use anyhow::Result;
use fairq_common::api::op;
use fairq_common::units::size;
use fairq_common::view::{Card, CardProcess, CardReading, PlannedDrain, Resource, Worker, WorkerState};

use crate::output::{local_time, number, print_line};
use crate::paging::show_list;
use crate::session::Session;
use crate::table::{Table, brief, optional};

#[derive(clap::Args)]
#[command(after_help = "Amounts read booked/total. GPU USE is what the cards were last seen doing.\n\n\
    Example: fairq workers --gpus")]
pub struct Args {
    /// List each card
    #[arg(long)]
    gpus: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Forget a worker that is gone
    #[command(after_help = "Example: fairq workers remove gpu-1")]
    Remove { name: String },
}

pub async fn run(args: Args, session: &Session<'_>) -> Result<()> {
    if let Some(Action::Remove { name }) = args.action {
        return session
            .call_and_show(&op::RemoveWorker { worker: name.clone() }, |_| {
                print_line(format_args!("worker {name} is forgotten"))
            })
            .await;
    }
    let print = if args.gpus { print_cards } else { print_workers };
    show_list(session, op::Workers::default(), None, print).await
}

fn print_workers(workers: Vec<Worker>) -> Result<()> {
    let mut table = Table::new(&[
        "NAME",
        "STATE",
        "CPUS",
        "MEMORY",
        "GPUS",
        "GPU USE",
        "RESOURCES",
        "LABELS",
        "FUNCTIONS",
        "REASON",
    ]);
    for worker in workers {
        table.row([
            worker.name.clone(),
            state(&worker),
            format!("{}/{}", number(worker.cpus_allocated), number(worker.cpus)),
            format!("{}/{}", size(worker.memory_allocated), size(worker.memory)),
            cards(&worker.gpus),
            card_use(&worker.gpus),
            resources(&worker.resources),
            worker.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", "),
            worker.functions.join(", "),
            Vec::from_iter(worker.reason.map(|reason| reason.message).into_iter().chain(worker.drain.map(planned)))
                .join("; "),
        ]);
    }
    table.print()
}

fn planned(PlannedDrain { at, reason }: PlannedDrain) -> String {
    format!("will be drained at {}{}", local_time(at), optional(reason.map(|text| format!(": {text}"))))
}

fn print_cards(workers: Vec<Worker>) -> Result<()> {
    let mut table = Table::new(&[
        "WORKER",
        "GPU",
        "MODEL",
        "MEMORY",
        "USED",
        "OUTSIDE",
        "BUSY",
        "TEMP",
        "POWER",
        "PROCESSES",
        "UUID",
        "WITHDRAWN",
    ]);
    for (worker, card) in workers.iter().flat_map(|worker| worker.gpus.iter().map(move |card| (worker, card))) {
        let reading = card.reading.clone().unwrap_or_default();
        table.row([
            worker.name.clone(),
            card.index.to_string() + &optional(card.instance.map(|instance| format!(":{instance}"))),
            card.shown_model(),
            format!("{}/{}", size(card.memory_allocated), size(card.memory)),
            optional(reading.memory_used.map(size)),
            optional((card.memory_outside > 0).then(|| size(card.memory_outside))),
            optional(reading.utilization.map(|percent| format!("{percent}%"))),
            optional(reading.temperature.map(|degrees| format!("{degrees}C"))),
            optional(reading.power.map(|watts| format!("{watts:.0}W"))),
            brief(card.reading.as_ref().map(processes)),
            card.uuid.clone(),
            optional(card.fault.as_ref()),
        ]);
    }
    table.print()
}

fn processes(reading: &CardReading) -> String {
    let Some(processes) = &reading.processes else { return "can't be attributed".into() };
    let each = processes.iter().map(|CardProcess { pid, memory, job, task, outside }| match job.zip(*task) {
        Some((job, task)) => {
            format!("job {job} task {task} {}{}", size(*memory), if *outside { " (not booked)" } else { "" })
        }
        // Ours is a warm function between calls, or a task that has ended since the sample.
        None => format!("{} {pid} {}", if *outside { "outsider" } else { "ours" }, size(*memory)),
    });
    each.collect::<Vec<_>>().join(", ")
}

/// `35% busy, 20GiB, 1 with outsiders, 1 withdrawn`.
fn card_use(cards: &[Card]) -> String {
    let readings = || cards.iter().filter_map(|card| card.reading.as_ref());
    let busy: Vec<u32> = readings().filter_map(|reading| reading.utilization).collect();
    let count = |what: &str, is_so: fn(&&Card) -> bool| {
        Some(cards.iter().filter(is_so).count()).filter(|count| *count > 0).map(|count| format!("{count} {what}"))
    };
    let parts = [
        busy.iter().sum::<u32>().checked_div(busy.len() as u32).map(|percent| format!("{percent}% busy")),
        readings().filter_map(|reading| reading.memory_used).reduce(u64::saturating_add).map(size),
        count("with outsiders", |card| card.memory_outside > 0),
        count("withdrawn", |card| card.fault.is_some()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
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
        let (booked, total) = models.entry(card.shown_model()).or_default();
        *booked += card.memory_allocated as f64 / card.memory.max(1) as f64;
        *total += 1;
    }
    let each = models.iter().map(|(model, (booked, total))| format!("{}/{total} {model}", number(*booked)));
    each.collect::<Vec<_>>().join(", ")
}
