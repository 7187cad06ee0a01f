//! The Python package, beside Ray, Dask and a plain pool of processes.

use anyhow::{Result, bail};

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::rig::{Rig, numbers_from};

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let (scheduler, worker) = (cluster.scheduler().await?, cluster.worker().await?);
    let ours = |module: &str, words: &[&str], count: u64| {
        numbers_from(cluster.python(module).args(words).arg(rig.sized(count).to_string()))
    };
    figures.add("Python submit, calls/s", ours("calls", &["fairq", "submit"], 20_000)?[0]);
    figures.add("Python map, calls/s", ours("calls", &["fairq", "map"], 100_000)?[0]);
    let [early, late] = ours("long_map", &[], 1_000_000)?[..] else { bail!("long_map gave no two figures") };
    figures.add("long map: client early, MiB", early);
    figures.add("long map: client late, MiB", late);
    let [plain, remote] = ours("embedding", &[], 5000)?[..] else { bail!("embedding gave no two figures") };
    figures.add("model in a plain pool, sentences/s", plain);
    figures.add("model as a warm class, sentences/s", remote);
    stop(worker).and_then(|()| stop(scheduler))?;

    for (name, words, count) in [("Ray tasks", ["ray", "submit"], 20_000), ("Dask map", ["dask", "map"], 5000)] {
        let mut command = rig.cut_off_python("calls");
        command.args(words).arg(rig.sized(count).to_string()).env("RAY_USAGE_STATS_ENABLED", "0");
        figures.add(format!("{name}, calls/s"), numbers_from(&mut command)?[0]);
    }
    Ok(())
}
