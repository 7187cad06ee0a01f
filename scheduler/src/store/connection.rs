//! Reaching Redis, and checking that it is fit to hold a cluster.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use anyhow::{anyhow, bail};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, Pipeline, RedisError, RedisResult, ScriptInvocation};
use tokio::sync::Mutex;

use super::Store;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A call that timed out may still have run, so every call is safe to repeat.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// Where Redis is. Printing it never shows a password.
#[derive(Clone)]
pub struct Address(Client);

impl Address {
    pub fn parse(url: &str) -> anyhow::Result<Self> {
        // The library's error may quote the URL.
        Client::open(url.trim()).map(Self).map_err(|_| {
            anyhow!("the Redis URL is not of the form redis://:PASSWORD@HOST:PORT/DB; percent-encode any of / ? # @ in the password")
        })
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(ANSWER_TIMEOUT));
        self.0.get_multiplexed_async_connection_with_config(&config).await
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get_connection_info().addr().fmt(f)
    }
}

pub(super) struct Connection {
    address: Address,
    open: Mutex<Option<MultiplexedConnection>>,
}

/// Whether the same call may succeed once Redis is back.
pub(super) fn is_outage(error: &RedisError) -> bool {
    let passing = ["LOADING", "BUSY", "READONLY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "UNBLOCKED"];
    error.is_io_error() || error.is_unrecoverable_error() || error.code().is_some_and(|code| passing.contains(&code))
}

impl Connection {
    pub fn new(address: Address) -> Self {
        Self { address, open: Mutex::new(None) }
    }

    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.check(command.query_async(&mut self.get().await?).await).await
    }

    pub async fn pipeline<T: FromRedisValue>(&self, pipeline: &Pipeline) -> RedisResult<T> {
        self.check(pipeline.query_async(&mut self.get().await?).await).await
    }

    pub async fn script<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.check(call.invoke_async(&mut self.get().await?).await).await
    }

    async fn get(&self) -> RedisResult<MultiplexedConnection> {
        let mut open = self.open.lock().await;
        match &*open {
            Some(connection) => Ok(connection.clone()),
            None => Ok(open.insert(self.address.connect().await?).clone()),
        }
    }

    async fn check<T>(&self, result: RedisResult<T>) -> RedisResult<T> {
        if result.as_ref().is_err_and(is_outage) {
            *self.open.lock().await = None;
        }
        result
    }
}

pub struct Info(HashMap<String, String>);

impl Info {
    fn text(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn number(&self, name: &str) -> i64 {
        self.text(name).parse().unwrap_or(0)
    }

    /// The bytes that new jobs may still take. A tenth of `maxmemory` is kept for their results.
    pub fn room(&self) -> i64 {
        match self.number("maxmemory") {
            0 => i64::MAX,
            most => most / 10 * 9 - self.number("used_memory"),
        }
    }
}

impl Store {
    pub async fn info(&self, sections: &[&str]) -> RedisResult<Info> {
        let text: String = self.connection.command(redis::cmd("INFO").arg(sections)).await?;
        Ok(Info(
            text.lines()
                .filter_map(|line| line.split_once(':'))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        ))
    }

    /// Refuses a Redis that would lose jobs in normal use, and warns of one that would in a crash.
    pub async fn check_fitness(&self) -> anyhow::Result<()> {
        let address = &self.connection.address;
        let info = super::persist(|| self.info(&[])).await.map_err(|error| anyhow!("Redis at {address}: {error}"))?;
        let (version, policy) = (info.text("redis_version"), info.text("maxmemory_policy"));
        if version.split('.').next().and_then(|major| major.parse().ok()).is_some_and(|major: u32| major < 7) {
            bail!("Redis at {address} is version {version}, and fairq needs 7.0 or later");
        }
        if policy != "noeviction" {
            bail!("Redis at {address} has maxmemory-policy {policy}, so it would evict jobs; set it to noeviction");
        }
        let fsync =
            self.connection.command::<(String, String)>(redis::cmd("CONFIG").arg(&["GET", "appendfsync"])).await;
        match fsync.map(|(_, value)| value) {
            _ if info.number("aof_enabled") == 0 => {
                tracing::warn!(
                    "Redis at {address} is not durable: a restart loses jobs; set appendonly yes and appendfsync always"
                );
            }
            Ok(fsync) if fsync != "always" => {
                tracing::warn!(
                    "Redis at {address} is not fully durable with appendfsync {fsync}: a crash can lose accepted jobs; set it to always"
                );
            }
            _ => {}
        }
        Ok(())
    }
}
