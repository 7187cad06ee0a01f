//! Replays of public trace formats.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fairq_common::config::Config;
use fairq_common::{Json, text};
use fairq_replay::{Misses, Waits, openb, swf};
use serde::Serialize;

use super::plans::Plans;
use super::read;
use crate::output::note;
use crate::session::Session;
use crate::table::{optional, print_facts};

#[derive(clap::Args)]
pub struct Swf {
    file: PathBuf,
    /// Write each job's times to this CSV file, in seconds
    #[arg(long, value_name = "OUT.csv")]
    schedule: Option<PathBuf>,
    /// The size of the machine [default: MaxProcs of the header]
    #[arg(long, value_name = "N")]
    cpus: Option<u64>,
    /// Don't tell the scheduler the requested times, as if no user had set a limit
    #[arg(long)]
    no_limits: bool,
    /// Multiply the submit times by this, so that below 1 the machine is busier
    #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
    load: Option<swf::LoadFactor>,
    /// Also say how far each job's expected start, as it was told on arrival, was from the real one
    #[arg(long)]
    estimates: bool,
    #[command(flatten)]
    plans: Plans,
}

#[derive(clap::Args)]
pub struct Openb {
    /// The node list, as CSV
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// The pod list, as CSV
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// Decides the order of arrival
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

pub fn swf(args: &Swf, config: Config, session: &Session) -> Result<()> {
    #[derive(Serialize)]
    struct Figures {
        #[serde(flatten)]
        waits: Waits,
        dropped: u64,
        never_ran: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        estimates: Option<Misses>,
    }
    let mut trace = read(&args.file, |bytes| swf::Trace::parse(bytes, args.cpus))?;
    if let Some(factor) = args.load {
        trace.scale_arrivals(factor);
    }
    let mut stage = trace.stage(config).map_err(anyhow::Error::msg)?;
    args.plans.lay_out(&mut stage)?;
    if args.estimates {
        stage.note_estimates();
    }
    let visits = trace.replay(stage, !args.no_limits);
    let estimates = args.estimates.then(|| Misses::of(trace.jobs.iter().map(|job| job.submit_ms).zip(&visits)));
    let ran: Vec<_> = trace
        .jobs
        .iter()
        .zip(&visits)
        .filter_map(|(job, visit)| Some((job, visit.started_at?, visit.ended_at?)))
        .collect();
    let never_ran = trace.jobs.len() - ran.len();
    if never_ran > 0 {
        let cause = visits
            .iter()
            .find_map(|visit| visit.refusal.as_ref())
            .map(|refusal| format!("; the first refusal: {refusal}"));
        note(format_args!(
            "{} never ran under this configuration{}",
            text::count(never_ran as u64, "job"),
            cause.unwrap_or_default()
        ));
    }
    if let Some(path) = &args.schedule {
        let mut csv = String::from("job,user,submit,start,end,cpus\n");
        for (job, start, end) in &ran {
            let [submit, start, end] = [job.submit_ms, *start, *end].map(|ms| ms as f64 / 1000.0);
            writeln!(csv, "{},{},{submit},{start},{end},{}", job.number, job.user, job.cpus)?;
        }
        std::fs::write(path, csv).with_context(|| path.display().to_string())?;
    }
    let waits = Waits::of(ran.iter().map(|(job, start, end)| (job.submit_ms, *start, *end)));
    session.print(Json::of(&Figures { waits, dropped: trace.dropped, never_ran, estimates }).text(), || {
        print_facts(&[
            ("jobs", format!("{} on {} cores, {} dropped", waits.jobs, trace.processors, trace.dropped)),
            ("mean wait", format!("{:.0} s", waits.mean_wait)),
            ("mean bounded slowdown", format!("{:.1}", waits.mean_bounded_slowdown)),
            ("longest wait", format!("{:.0} s", waits.longest_wait)),
            ("estimates", optional(estimates.map(describe))),
        ])
    })
}

fn describe(misses: Misses) -> String {
    let Misses { waited, estimated, median_wait, median_error, p90_error, .. } = misses;
    let [near, sooner, later] = [misses.near, misses.started_sooner, misses.started_later].map(|part| 100.0 * part);
    format!(
        "for {estimated} of the {waited} jobs that waited, half of them over {median_wait:.0} s; off by {median_error:.0} s \
         (median) and {p90_error:.0} s (p90); {near:.0}% near, {sooner:.0}% started sooner, {later:.0}% later"
    )
}

pub fn openb(args: &Openb, config: Config, session: &Session) -> Result<()> {
    let (nodes, pods) = (read(&args.nodes, openb::Nodes::parse)?, read(&args.pods, openb::Pods::parse)?);
    let packing = openb::replay(&nodes, &pods, args.seed, config).map_err(anyhow::Error::msg)?;
    session.print(Json::of(&packing).text(), || {
        print_facts(&[
            ("cluster", format!("{} nodes, {} cards", packing.nodes, packing.cards)),
            ("pods", format!("{} offered, {} placed", packing.pods, packing.placed)),
            ("allocated at 100% of demand", format!("{:.2}%", packing.allocated_at_100)),
            ("allocated at 130% of demand", format!("{:.2}%", packing.allocated_at_130)),
        ])
    })
}
