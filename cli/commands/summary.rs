use anyhow::Result;
use fairq_common::api::op;
use fairq_common::view::Summary;

use super::workers::resources;
use crate::output::{number, tally};
use crate::session::Session;
use crate::table::{optional, print_facts};

pub async fn run(session: &Session<'_>) -> Result<()> {
    session.call_and_show(&op::Summary {}, print).await
}

fn print(summary: Summary) -> Result<()> {
    let Summary { gpus, cpus, workers, .. } = summary;
    let fake = optional((gpus.fake > 0).then(|| format!(" ({} fake)", gpus.fake)));
    let count = |count: u64, what| optional((count > 0).then(|| format!(", {count} {what}")));
    let barred = count(gpus.outside, "with outsiders") + &count(gpus.withdrawn, "withdrawn");
    print_facts(&[
        ("Cluster", optional(summary.name)),
        ("Leader", summary.leader),
        ("Workers", tally([(workers.ready, "ready"), (workers.draining, "draining"), (workers.lost, "lost")])),
        ("GPUs", format!("{}{fake}: {} in use, {} free{barred}", gpus.total, gpus.in_use, gpus.free)),
        ("CPUs", format!("{}: {} in use, {} free", number(cpus.total), number(cpus.in_use), number(cpus.free))),
        ("Resources", resources(&summary.resources)),
        ("Jobs", tally(summary.jobs.into_iter().map(|(state, count)| (count, state)))),
    ])
}
