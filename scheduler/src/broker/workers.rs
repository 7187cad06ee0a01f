//! What workers send, and the probe that tells whether they can be heard.
//!
//! The queues belong to one term. A report that nobody was there for is asked for again, so they
//! need no acknowledgements and take the broker's fastest path.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use anyhow::bail;
use fairq_common::Error;
use fairq_common::amqp::{LOG_KEY, Names, REPORT_KEY};
use futures_util::StreamExt;
use lapin::message::Delivery;
use serde::de::DeserializeOwned;

use super::Links;
use crate::handle::{Handle, Work, lock};

const PROBE_EVERY: Duration = Duration::from_millis(200);
/// A probe that takes longer shows an outage, after which silence starts anew.
const OUTAGE: Duration = Duration::from_secs(2);
/// After an outage, workers need this long to notice it and reconnect.
const RECONNECTING: Duration = Duration::from_secs(2);
const PROBE_LOST: Duration = Duration::from_secs(30);

pub async fn hear_workers(
    links: &Links,
    names: &Names,
    handle: Handle,
) -> Result<impl Future<Output = anyhow::Result<()>> + use<>, Error> {
    // Nobody else knows this key, so nobody else can make time pass.
    let probe_key = format!("probe.{:016x}", RandomState::new().hash_one("probe"));
    let mut reports = links.reports.listen(&names.leader_queues, &names.reports, &[REPORT_KEY, &probe_key]).await?;
    let mut logs = links.reports.listen(&names.leader_queues, &names.reports, &[LOG_KEY]).await?;
    let (out, exchange) = (links.out.clone(), names.reports.clone());
    Ok(async move {
        // One probe is on its way at a time. It queues behind the heartbeats sent before it.
        let (mut sent_at, mut is_out, mut counts_from) = (Instant::now(), false, Instant::now() + RECONNECTING);
        loop {
            tokio::select! {
                delivery = reports.next() => {
                    let Some(delivery) = delivery.transpose().map_err(Error::from_amqp)? else { return Ok(()) };
                    if delivery.routing_key.as_str() != probe_key {
                        read(&delivery, &exchange).into_iter().for_each(|(message, login)| handle.send(Work::Worker(message, login)));
                    } else if std::mem::take(&mut is_out) && sent_at.elapsed() > OUTAGE {
                        counts_from = Instant::now() + RECONNECTING;
                        handle.tell(fairq_core::Cluster::hear_anew);
                    } else if Instant::now() > counts_from {
                        handle.tell(|cluster| cluster.listened(PROBE_EVERY.as_millis() as u64));
                    }
                }
                delivery = logs.next() => {
                    let Some(delivery) = delivery.transpose().map_err(Error::from_amqp)? else { return Ok(()) };
                    read(&delivery, &exchange).into_iter().for_each(|(chunk, login)| lock(&handle.log_reads).deliver(chunk, &login));
                }
                () = tokio::time::sleep_until((sent_at + if is_out { PROBE_LOST } else { PROBE_EVERY }).into()) => {
                    if is_out && !out.is_blocked() {
                        bail!("the probe did not come back through the broker");
                    }
                    sent_at = Instant::now();
                    if !std::mem::replace(&mut is_out, true) {
                        out.send(&exchange, &probe_key, b"", out.properties()).await?;
                    }
                }
            }
        }
    })
}

/// A message counts only from the workers' exchange, and with a `user_id`, which it gives too.
fn read<T: DeserializeOwned>(delivery: &Delivery, exchange: &str) -> Option<(T, String)> {
    let login = delivery.properties.user_id().as_ref().filter(|_| delivery.exchange.as_str() == exchange)?;
    let unreadable = |error: &serde_json::Error| tracing::warn!(%login, line = error.line(), column = error.column(), "ignored an unreadable worker message");
    Some((serde_json::from_slice(&delivery.data).inspect_err(unreadable).ok()?, login.to_string()))
}
