//! The benchmark. `bench/run` starts it, and `docs/performance.md` says what it measures.
//!
//! A wrong or missing result ends the run with an error. A missed target only shows in the table.

mod careless;
mod cluster;
mod endless;
mod figures;
mod files;
mod fleet;
mod flood;
mod floors;
mod growth;
mod other_user;
mod pages;
mod peers;
mod python;
mod rig;
mod scale;
mod speed;
mod streams;
mod targets;
mod usage;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use self::figures::Figures;
use self::rig::Rig;

/// Measures fairq on private services, and compares it with its peers and its targets
#[derive(Parser)]
#[command(name = "bench/run")]
struct Args {
    /// What to run [default: all, which takes about 40 minutes]
    parts: Vec<Part>,
    /// Shrinks every count and duration to this percentage, for a smoke run
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..=100))]
    percent: u64,
    /// How often to run speed, peers, floors, files, streams and python; the table has the medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,
    /// Another fairq program, whose speed is measured by turns with this one's
    #[arg(long, value_name = "PROGRAM")]
    against: Option<PathBuf>,
    /// The cases of `careless` to run [default: all]
    #[arg(long, value_delimiter = ',')]
    cases: Vec<careless::Case>,
    /// The multiples of the usual size at which to run each of them
    #[arg(long, value_delimiter = ',', default_value = "1,10", value_parser = clap::value_parser!(u64).range(1..=10))]
    sizes: Vec<u64>,
    /// The multiple of the usual size at which to run `files` and `streams`
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10))]
    times: u64,
    /// The simulated workers of `scale`
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u64).range(1..))]
    workers: u64,
    /// A Python that has the peers
    #[arg(long, hide = true)]
    python: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// fairq's rates, round trip and idle memory
    Speed,
    /// The same of Celery, Dramatiq and HyperQueue
    Peers,
    /// Bare spawning, a bare quorum queue and a bare synced write
    Floors,
    /// Uploads and downloads, beside rsync
    Files,
    /// A terminal, stdin and a forwarded port, beside OpenSSH
    Streams,
    /// The Python package, beside Ray and Dask
    Python,
    /// Thousands of simulated workers and a million waiting jobs
    Scale,
    /// The dashboard of a thousand such workers, and what open pages cost
    Pages,
    /// One user's job during another's flood
    Flood,
    /// Memory during ten minutes of an endless job
    Endless,
    /// Pipelines, schedules, results and bulk changes at two sizes
    Growth,
    /// One user's small jobs while another does each of many harmful things
    Careless,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Args { parts, percent, runs, against, cases, sizes, times, workers, python } = Args::parse();
    let against = against.map(|path| path.canonicalize().context(path.display().to_string())).transpose()?;
    let load = std::fs::read_to_string("/proc/loadavg")?;
    let (rig, mut figures) = (Rig::start(python, percent).await?, Figures::default());
    // The contenders take turns, so that a slow minute doesn't fall on one alone.
    let repeated =
        [Part::Speed, Part::Peers, Part::Floors, Part::Files, Part::Streams, Part::Python].repeat(runs.into());
    let all = repeated.into_iter().chain([
        Part::Scale,
        Part::Pages,
        Part::Flood,
        Part::Endless,
        Part::Growth,
        Part::Careless,
    ]);
    let (mut others, mut is_other_first, mut tables) = (Figures::default(), false, Vec::new());
    for part in all.filter(|part| parts.is_empty() || parts.contains(part)) {
        let measured = match part {
            Part::Speed => {
                let mut contenders = vec![(&rig.fairq, &mut figures)];
                contenders.extend(against.as_ref().map(|program| (program, &mut others)));
                // Whichever goes second finds the broker warm.
                if is_other_first {
                    contenders.reverse();
                }
                is_other_first = !is_other_first;
                for (program, figures) in contenders {
                    eprintln!("measuring {}", program.display());
                    speed::run(&rig, program, figures).await.context("the part Speed failed")?;
                }
                Ok(())
            }
            Part::Peers => peers::run(&rig, &mut figures).await,
            Part::Floors => floors::run(&rig, &mut figures).await,
            Part::Files => files::run(&rig, times, &mut figures).await,
            Part::Streams => streams::run(&rig, times, &mut figures).await,
            Part::Python => python::run(&rig, &mut figures).await,
            Part::Scale => scale::run(&rig, workers, &mut figures).await,
            Part::Pages => pages::run(&rig, &mut figures).await,
            Part::Flood => flood::run(&rig, &mut figures).await,
            Part::Endless => endless::run(&rig, &mut figures).await,
            Part::Growth => growth::run(&rig, &mut figures).await,
            Part::Careless => careless::run(&rig, &cases, &sizes).await.map(|table| tables.push(table)),
        };
        measured.with_context(|| format!("the part {part:?} failed"))?;
    }
    let (cores, load) = (std::thread::available_parallelism()?, load.split(' ').next().unwrap_or_default());
    println!("{percent}% of the full size, on {cores} cores with a load of {load} beforehand");
    if !figures.is_empty() {
        tables.splice(..0, [figures.table(), targets::table(&figures)]);
    }
    if !others.is_empty() {
        tables.push(figures.table_against(&others));
    }
    for table in tables {
        println!("\n{table}");
    }
    Ok(())
}
