//! One connection to Redis, which is reopened when it is next needed.

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, ScriptInvocation};
use tokio::sync::Mutex;

use super::address::{Address, Standing};

pub(super) struct Connection {
    pub address: Address,
    /// With the server's host and port.
    open: Mutex<Option<(String, MultiplexedConnection)>>,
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

    pub async fn script<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.check(call.invoke_async(&mut self.get().await?).await).await
    }

    /// What the Sentinels think of the server at the other end. One that they replaced is left.
    pub async fn standing(&self) -> Standing {
        let Some((host, _)) = self.open.lock().await.clone() else { return Standing::InDoubt };
        let standing = self.address.standing(&host).await;
        if standing == Standing::Replaced {
            self.close().await;
        }
        standing
    }

    pub async fn close(&self) {
        *self.open.lock().await = None;
    }

    async fn get(&self) -> RedisResult<MultiplexedConnection> {
        let mut open = self.open.lock().await;
        match &*open {
            Some((_, connection)) => Ok(connection.clone()),
            None => Ok(open.insert(self.address.connect().await?).1.clone()),
        }
    }

    async fn check<T>(&self, result: RedisResult<T>) -> RedisResult<T> {
        if result.as_ref().is_err_and(is_outage) {
            self.close().await;
        }
        result
    }
}
