//! The dashboard of a large, full cluster: how quick its pages are, and what open ones cost scheduling.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::cluster::{Cluster, stop};
use crate::figures::{Figures, percentile};
use crate::rig::{Rig, ms_since};
use crate::scale::Site;

const OPEN_PAGES: usize = 50;
/// As the pages' script does.
const REFRESH: Duration = Duration::from_secs(2);
const WATCH_MS: u64 = 20_000;

pub async fn run(rig: &Rig, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let scheduler = cluster.scheduler().await?;
    let mut site = Site::start(rig, cluster, rig.sized(1000), 10).await?;
    site.fill_backlog(rig.sized(1_000_000), 1000).await?;
    let ping: Value = site.cluster.ask(&json!({"op": "ping"})).await?;
    let address = ping["http"].as_str().and_then(|url| url.strip_prefix("http://")).context("no dashboard")?.to_owned();
    eprintln!("the dashboard is at http://{address}");
    let waiting = format!("/jobs/{}", site.jobs.last().context("no job")?);
    let paths = ["/", "/jobs", &waiting, "/workers", "/users", "/metrics"].map(String::from);

    // These queue behind the reports of all the first starts, so the samples below don't.
    for _ in 0..10 {
        site.fleet.turn_over(1).await?;
    }
    figures.add_latencies("no page open: freed slot", &free_slots(&mut site, rig).await?);
    let mut pages = JoinSet::<Result<()>>::new();
    for path in paths.iter().cycle().take(OPEN_PAGES) {
        let (address, path) = (address.clone(), path.clone());
        pages.spawn(async move {
            sleep(REFRESH.mul_f64(fastrand::f64())).await;
            loop {
                get(&address, &path, "fairq-refresh: new\r\n").await?;
                sleep(REFRESH).await;
            }
        });
    }
    figures.add_latencies(&format!("{OPEN_PAGES} pages open: freed slot"), &free_slots(&mut site, rig).await?);
    pages.try_join_next().transpose()?.transpose()?;
    pages.shutdown().await;

    for path in paths.iter().map(String::as_str).chain(["/jobs?search=absent"]) {
        let mut times = Vec::new();
        for _ in 0..3 {
            // So that what pages share has to be fetched anew.
            sleep(REFRESH).await;
            let began = Instant::now();
            get(&address, path, "").await?;
            times.push(ms_since(began));
        }
        figures.add(format!("GET {}, ms", path.replace(&waiting, "/jobs/ID")), percentile(&times, 50));
    }
    stop(scheduler)
}

async fn free_slots(site: &mut Site<'_>, rig: &Rig) -> Result<Vec<f64>> {
    let (mut times, end) = (Vec::new(), Instant::now() + Duration::from_millis(rig.sized(WATCH_MS)));
    while Instant::now() < end {
        let began = Instant::now();
        site.fleet.turn_over(1).await?;
        times.push(ms_since(began));
        sleep(Duration::from_millis(10)).await;
    }
    Ok(times)
}

async fn get(address: &str, path: &str, headers: &str) -> Result<()> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.starts_with("HTTP/1.0 200"), "{path} gave {answer:.40}");
    Ok(())
}
