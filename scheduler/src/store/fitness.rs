//! Whether a Redis is fit to hold a cluster.

use anyhow::{anyhow, bail};
use fairq_common::units;
use redis::RedisResult;

use super::{Memory, Store, persist};

pub struct Finding {
    /// Redis would lose jobs in normal use, so a scheduler refuses it.
    pub is_fatal: bool,
    /// It follows "Redis at ADDRESS".
    pub problem: String,
    pub remedy: &'static str,
}

impl Store {
    /// Tries once.
    pub async fn findings(&self) -> RedisResult<Vec<Finding>> {
        let info = self.info(&[]).await?;
        let mut findings = Vec::new();
        let mut found = |is_fatal, problem: String, remedy| findings.push(Finding { is_fatal, problem, remedy });
        let (version, policy) = (info.text("redis_version"), info.text("maxmemory_policy"));
        if version.split('.').next().and_then(|major| major.parse().ok()).is_some_and(|major: u32| major < 7) {
            found(true, format!("is version {version}"), "fairq needs 7.0 or later");
        }
        if policy != "noeviction" {
            found(true, format!("has maxmemory-policy {policy}, so it would evict jobs"), "set it to noeviction");
        }
        // A managed Redis may hide its settings.
        let fsync =
            self.connection.command::<(String, String)>(redis::cmd("CONFIG").arg(&["GET", "appendfsync"])).await;
        if info.number("aof_enabled") == 0 {
            found(false, "is not durable: a restart loses jobs".into(), "set appendonly yes and appendfsync always");
        } else if let Some((_, fsync)) = fsync.ok().filter(|(_, fsync)| fsync != "always") {
            let problem = format!("is not fully durable with appendfsync {fsync}: a crash can lose accepted jobs");
            found(false, problem, "set it to always");
        }
        if let Some((problem, remedy)) = memory_problem(info.memory()) {
            found(false, problem, remedy);
        }
        if info.text("role") != "master" {
            found(false, "is a replica".into(), "name the primary, or its Sentinels with redis+sentinel://");
        } else if self.connection.address.has_sentinels() && !info.has_live_replica() {
            found(false, "has no replica that is keeping up".into(), "start the replica, or read its log");
        }
        Ok(findings)
    }

    /// Waits for Redis, refuses one that would lose jobs in normal use, and warns of the rest.
    pub async fn check_fitness(&self) -> anyhow::Result<()> {
        let address = &self.connection.address;
        let findings = persist(|| self.findings()).await.map_err(|error| anyhow!("Redis at {address}: {error}"))?;
        for Finding { is_fatal, problem, remedy } in findings {
            if is_fatal {
                bail!("Redis at {address} {problem}; {remedy}");
            }
            tracing::warn!("Redis at {address} {problem}; {remedy}");
        }
        Ok(())
    }
}

fn memory_problem(memory: Memory) -> Option<(String, &'static str)> {
    let used = units::size(memory.used);
    let Some((percent, most)) = memory.percent_used().zip(memory.most) else {
        let problem = format!("has no maxmemory, so it can grow until its host runs out of memory; it uses {used}");
        return Some((problem, "set maxmemory to at most half of the memory that Redis can have, such as 2gb"));
    };
    let state = match percent {
        _ if memory.is_nearly_full() => "is nearly full, so new jobs are refused",
        80.. => "is filling up, so the job that fills it is held back",
        70.. => "is filling up, so finished jobs leave before their retention ends",
        _ => return None,
    };
    let problem = format!("{state}: it uses {used} of {} ({percent}%)", units::size(most.get()));
    Some((problem, "raise maxmemory, or lower history_size or the retention"))
}
