//! Leadership.
//!
//! The lease only decides when a standby may take over. Safety comes from the epoch, which every
//! commit and every worker checks: a leader that was paused past its lease changes nothing.

use std::time::{Duration, Instant};

use anyhow::bail;
use fairq_common::time::Millis;
use fairq_core::store::FORMAT;
use tokio::time::{sleep, timeout};

use super::{ACQUIRE, RENEW, Store, persist};

const LEASE: Duration = Duration::from_secs(3);
const RENEW_EVERY: Duration = Duration::from_millis(400);
const WATCH_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub epoch: u64,
    /// The time is by Redis's clock, which all schedulers share.
    pub acquired_at: Millis,
}

/// Waits until this scheduler leads. An error is one that waiting won't mend.
pub async fn campaign(store: &Store, name: &str) -> anyhow::Result<Lease> {
    let (mut watched, mut since, mut leader) = (String::new(), Instant::now(), String::new());
    loop {
        let asked = Instant::now();
        let mut call = store.call(&ACQUIRE);
        call.arg(name).arg(if since.elapsed() >= LEASE { watched.as_str() } else { "" }).arg(FORMAT);
        let (outcome, first, second): (String, String, String) = match store.connection.script(&call).await {
            Ok(answer) => answer,
            Err(error) if super::connection::is_outage(&error) => {
                persist(|| store.info(&["server"])).await?;
                watched.clear();
                sleep(WATCH_EVERY).await;
                continue;
            }
            Err(error) => bail!("Redis refused the lease: {error}"),
        };
        match outcome.as_str() {
            "leading" => return Ok(Lease { epoch: first.parse()?, acquired_at: second.parse()? }),
            "newer_format" => {
                bail!("Redis holds data of format {first}, and this fairq reads up to format {FORMAT}; upgrade fairq")
            }
            // While Redis was slow, the leader could not renew either.
            _ if first != watched || asked.elapsed() > LEASE / 3 => (watched, since) = (first, Instant::now()),
            _ => {}
        }
        if second != leader {
            leader = second;
            tracing::info!(%leader, "standing by");
        }
        sleep(WATCH_EVERY).await;
    }
}

/// Renews the lease until it is lost.
pub async fn keep(store: &Store, lease: Lease) -> anyhow::Result<()> {
    let mut call = store.call(&RENEW);
    call.arg(lease.epoch).arg("renew");
    while persist(|| store.connection.script::<String>(&call)).await? == "ok" {
        sleep(RENEW_EVERY).await;
    }
    bail!("another scheduler has taken over")
}

/// Lets a standby take over at once. If Redis is away, the lease simply runs out.
pub async fn resign(store: &Store, lease: Lease) {
    let mut call = store.call(&RENEW);
    call.arg(lease.epoch).arg("resign");
    if !matches!(timeout(Duration::from_secs(1), store.connection.script::<String>(&call)).await, Ok(Ok(_))) {
        tracing::debug!("could not resign the lease");
    }
    // The next term may be on another primary.
    store.connection.close().await;
}
