//! What workers send, and the probe that tells whether they can be heard.
//!
//! The queues belong to one term. A report that nobody was there for is asked for again, so they
//! need no acknowledgements and take the broker's fastest path.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use fairq_common::Error;
use fairq_common::amqp::{LOG_KEY, Names, REPORT_KEY};
use fairq_common::protocol::{FromWorker, Phase};
use futures_util::StreamExt;
use lapin::message::Delivery;
use serde::de::DeserializeOwned;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Links;
use crate::handle::{Handle, Work, lock};

const PROBE_EVERY: Duration = Duration::from_millis(200);
/// A probe that takes longer shows an outage, after which silence starts anew.
const OUTAGE: Duration = Duration::from_secs(2);
/// After an outage, workers need this long to notice it and reconnect.
const RECONNECTING: Duration = Duration::from_secs(2);
const PROBE_LOST: Duration = Duration::from_secs(30);
/// The bound on the workers' messages that wait for the loop.
const WAITING_BYTES: usize = 128 << 20;
/// Roughly what a parsed message takes besides its text.
const MESSAGE_OVERHEAD: usize = 1024;
/// When this many probes wait for the loop, it is stalled.
const WAITING_PROBES: usize = 10;

/// A worker's message on its way to the loop.
pub struct Heard {
    pub message: Box<FromWorker>,
    pub login: String,
    _room: OwnedSemaphorePermit,
}

/// A probe that has come back, on its way to the loop.
pub struct Probe {
    /// For how long workers could be heard since the last one. `None` means that messages may have
    /// been lost, so silence starts anew and every worker is asked how it stands.
    pub listened_ms: Option<u64>,
    _room: OwnedSemaphorePermit,
}

/// Bounds what waits for the loop, which stands still while Redis is away.
struct Backlog {
    handle: Handle,
    bytes: Arc<Semaphore>,
    probes: Arc<Semaphore>,
    has_missed_messages: bool,
}

impl Backlog {
    fn new(handle: Handle) -> Self {
        let [bytes, probes] = [WAITING_BYTES, WAITING_PROBES].map(|size| Arc::new(Semaphore::new(size)));
        Self { handle, bytes, probes, has_missed_messages: false }
    }

    fn add_message(&mut self, delivery: &Delivery, exchange: &str) {
        let Some((message, login)) = read::<Box<FromWorker>>(delivery, exchange) else { return };
        let is_leaving = message.heartbeat.as_ref().is_some_and(|heartbeat| heartbeat.phase == Phase::Leaving);
        // The next heartbeat will say all that this one does.
        let is_needless = self.probes.available_permits() == 0 && message.reports.is_empty() && !is_leaving;
        match self.bytes.clone().try_acquire_many_owned((delivery.data.len() + MESSAGE_OVERHEAD) as u32) {
            Ok(room) if !is_needless => self.handle.send(Work::Worker(Heard { message, login, _room: room })),
            _ if self.has_missed_messages => {}
            _ => {
                tracing::warn!("the scheduler is behind, so workers' messages are dropped and will be asked for again");
                self.has_missed_messages = true;
            }
        }
    }

    fn add_probe(&mut self) {
        if let Ok(room) = self.probes.clone().try_acquire_owned() {
            let listened_ms =
                (!std::mem::take(&mut self.has_missed_messages)).then_some(PROBE_EVERY.as_millis() as u64);
            self.handle.send(Work::Probe(Probe { listened_ms, _room: room }));
        }
    }
}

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
        let mut backlog = Backlog::new(handle.clone());
        loop {
            tokio::select! {
                delivery = reports.next() => {
                    let Some(delivery) = delivery.transpose().map_err(Error::from_amqp)? else { return Ok(()) };
                    if delivery.routing_key.as_str() != probe_key {
                        backlog.add_message(&delivery, &exchange);
                    } else if std::mem::take(&mut is_out) && sent_at.elapsed() > OUTAGE {
                        counts_from = Instant::now() + RECONNECTING;
                        backlog.has_missed_messages = true;
                        backlog.add_probe();
                    } else if Instant::now() > counts_from {
                        backlog.add_probe();
                    }
                }
                delivery = logs.next() => {
                    let Some(delivery) = delivery.transpose().map_err(Error::from_amqp)? else { return Ok(()) };
                    if let Some((chunk, login)) = read(&delivery, &exchange) {
                        lock(&handle.log_reads).deliver(chunk, &login);
                    }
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

/// Gives the message and its sender's login. A message counts only if it came through the workers'
/// exchange and has a `user_id`.
fn read<T: DeserializeOwned>(delivery: &Delivery, exchange: &str) -> Option<(T, String)> {
    let login = delivery.properties.user_id().as_ref().filter(|_| delivery.exchange.as_str() == exchange)?;
    let unreadable = |error: &serde_json::Error| tracing::warn!(%login, line = error.line(), column = error.column(), "ignored an unreadable worker message");
    Some((serde_json::from_slice(&delivery.data).inspect_err(unreadable).ok()?, login.to_string()))
}
