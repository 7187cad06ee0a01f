//! What the leader needs to know of the Redis server itself: its memory, its replicas, and whether it
//! is still the primary.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::bail;
use redis::RedisResult;
use tokio::sync::Notify;

use super::Store;
use super::address::Standing;

const LOOK_EVERY: Duration = Duration::from_millis(400);
/// The next look comes early once commits have written one part in this many of `maxmemory`.
const LOOK_AFTER_PART: u64 = 200;
/// A replica reports every second.
const MOST_LAG_SECONDS: u64 = 2;
/// A replica that has left may have been promoted. Sentinels tell each other within two seconds.
const NEWS_SPREADS: Duration = Duration::from_secs(3);

pub struct Info(HashMap<String, String>);

impl Info {
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn number(&self, name: &str) -> u64 {
        self.text(name).parse().unwrap_or(0)
    }

    /// Redis doesn't count the buffers of its log and its replicas against `maxmemory`.
    pub(super) fn memory(&self) -> Memory {
        Memory {
            used: self.number("used_memory").saturating_sub(self.number("mem_not_counted_for_evict")),
            most: NonZeroU64::new(self.number("maxmemory")),
        }
    }

    pub(super) fn has_live_replica(&self) -> bool {
        (0..self.number("connected_slaves")).any(|number| {
            let field = |name| self.text(&format!("slave{number}")).split(',').find_map(|pair| pair.strip_prefix(name));
            let lag = field("lag=").and_then(|lag| lag.parse::<u64>().ok());
            field("state=") == Some("online") && lag.is_some_and(|lag| lag <= MOST_LAG_SECONDS)
        })
    }
}

/// The memory of the whole Redis server, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Memory {
    pub used: u64,
    /// Its `maxmemory`, if it has one.
    pub most: Option<NonZeroU64>,
}

impl Memory {
    pub fn percent_used(self) -> Option<u64> {
        self.most.map(|most| self.used.saturating_mul(100) / most)
    }

    /// No new job is taken then. The last tenth is kept for the results of those that run.
    pub fn is_nearly_full(self) -> bool {
        self.percent_used().is_some_and(|percent| percent >= 90)
    }
}

/// Kept up to date by [`Store::watch`].
#[derive(Default)]
pub struct Vitals {
    used: AtomicU64,
    most: AtomicU64,
    /// The bytes that commits have written since the last look.
    written: AtomicU64,
    look_now: Notify,
    /// Redis has been asked since [`Vitals::take_reading`] last gave something.
    is_fresh: AtomicBool,
    /// Whether a commit counts only once a replica has it.
    pub(super) needs_replica: AtomicBool,
}

impl Vitals {
    /// As Redis last gave it, plus what has been [expected](Self::expect) since.
    pub fn memory(&self) -> Memory {
        Memory { used: self.used.load(Ordering::Relaxed), most: NonZeroU64::new(self.most.load(Ordering::Relaxed)) }
    }

    /// Gives each reading once.
    pub fn take_reading(&self) -> Option<Memory> {
        self.is_fresh.swap(false, Ordering::Relaxed).then(|| self.memory())
    }

    /// Counts bytes that are about to be written as used, until the next look.
    pub fn expect(&self, bytes: usize) {
        self.used.fetch_add(bytes as u64, Ordering::Relaxed);
    }

    /// Brings the next look forward under heavy writing.
    pub fn note_written(&self, bytes: usize) {
        let written = self.written.fetch_add(bytes as u64, Ordering::Relaxed) + bytes as u64;
        if self.memory().most.is_some_and(|most| written > most.get() / LOOK_AFTER_PART) {
            self.written.store(0, Ordering::Relaxed);
            self.look_now.notify_one();
        }
    }

    fn set_memory(&self, Memory { used, most }: Memory) {
        self.used.store(used, Ordering::Relaxed);
        self.most.store(most.map_or(0, NonZeroU64::get), Ordering::Relaxed);
        self.is_fresh.store(true, Ordering::Relaxed);
    }
}

impl Store {
    pub async fn info(&self, sections: &[&str]) -> RedisResult<Info> {
        let text: String = self.connection.command(redis::cmd("INFO").arg(sections)).await?;
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(Info(fields.map(|(name, value)| (name.into(), value.into())).collect()))
    }

    /// Gives the vitals, and the server's lineage.
    pub async fn examine(&self) -> RedisResult<(Vitals, String)> {
        let info = self.info(&["memory", "replication"]).await?;
        let needs_replica = info.has_live_replica() || self.connection.address.has_sentinels();
        let vitals = Vitals { needs_replica: needs_replica.into(), ..Vitals::default() };
        vitals.set_memory(info.memory());
        Ok((vitals, self.lineage(&info)))
    }

    /// Changes when another server has become the primary, which may lack the latest commits. It is
    /// empty for a server that stands alone, so that a plain restart is no such change.
    fn lineage(&self, info: &Info) -> String {
        let was_promoted = info.text("master_replid2").bytes().any(|digit| digit != b'0');
        if was_promoted || self.connection.address.has_sentinels() {
            info.text("master_replid").into()
        } else {
            String::new()
        }
    }

    /// Ends when the server of this `lineage` is no longer the primary.
    pub async fn watch(&self, vitals: &Vitals, lineage: &str) -> anyhow::Result<()> {
        let mut replica_seen: Option<Instant> = None;
        loop {
            vitals.written.store(0, Ordering::Relaxed);
            if let Ok(info) = self.info(&["memory", "replication"]).await {
                vitals.set_memory(info.memory());
                let standing = if info.has_live_replica() {
                    replica_seen = Some(Instant::now());
                    Standing::Primary
                } else {
                    self.connection.standing().await
                };
                if standing == Standing::Replaced || info.text("role") != "master" || self.lineage(&info) != lineage {
                    bail!("Redis has a new primary");
                }
                let is_expected = replica_seen.is_some_and(|at| at.elapsed() < NEWS_SPREADS);
                let needs_replica = is_expected || standing == Standing::InDoubt;
                if vitals.needs_replica.swap(needs_replica, Ordering::Relaxed) && !needs_replica {
                    tracing::warn!("no replica of Redis is keeping up, so changes are stored on the primary alone");
                }
            }
            tokio::time::timeout(LOOK_EVERY, vitals.look_now.notified()).await.ok();
        }
    }
}
