//! What the leader needs to know of the Redis server itself: its room, its replicas, and whether it
//! is still the primary.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use anyhow::bail;
use redis::RedisResult;

use super::Store;
use super::address::Standing;

const LOOK_EVERY: Duration = Duration::from_millis(400);
/// A replica reports every second.
const MOST_LAG_SECONDS: u64 = 2;
/// A replica that has left may have been promoted. Sentinels tell each other within two seconds.
const NEWS_SPREADS: Duration = Duration::from_secs(3);

pub struct Info(HashMap<String, String>);

impl Info {
    pub(super) fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub(super) fn number(&self, name: &str) -> i64 {
        self.text(name).parse().unwrap_or(0)
    }

    /// The bytes that new jobs may still take. A tenth of `maxmemory` is kept for their results.
    pub(super) fn room(&self) -> i64 {
        match self.number("maxmemory") {
            0 => i64::MAX,
            most => most / 10 * 9 - self.number("used_memory"),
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

/// Kept up to date by [`Store::watch`].
pub struct Vitals {
    /// The bytes that Redis can still take for new jobs.
    pub room: AtomicI64,
    /// Whether a commit counts only once a replica has it.
    pub(super) needs_replica: AtomicBool,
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
        Ok((Vitals { room: info.room().into(), needs_replica: needs_replica.into() }, self.lineage(&info)))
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
            if let Ok(info) = self.info(&["memory", "replication"]).await {
                vitals.room.store(info.room(), Ordering::Relaxed);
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
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}
