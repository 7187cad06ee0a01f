//! The way to Redis: one connection, or a pool. A connection that fails is opened anew when it is
//! next needed.

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, ScriptInvocation};
use tokio::sync::Mutex;

use super::address::{Address, Standing};
use super::pool::Pool;

pub(super) struct Connection {
    pub address: Address,
    kind: Kind,
}

enum Kind {
    /// The server's host and port, and the connection to it while that is open.
    Single(Mutex<Option<(String, MultiplexedConnection)>>),
    Pooled(Pool),
}

/// Whether the same call may succeed once Redis is back.
pub(super) fn is_outage(error: &RedisError) -> bool {
    let passing = ["LOADING", "BUSY", "READONLY", "MASTERDOWN", "MISCONF", "NOREPLICAS", "UNBLOCKED"];
    error.is_io_error() || error.is_unrecoverable_error() || error.code().is_some_and(|code| passing.contains(&code))
}

impl Connection {
    pub fn single(address: Address) -> Self {
        Self { address, kind: Kind::Single(Mutex::new(None)) }
    }

    pub fn pooled(address: Address) -> Self {
        Self { kind: Kind::Pooled(Pool::new(address.clone())), address }
    }

    pub async fn command<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        self.call(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    pub async fn script<T: FromRedisValue>(&self, call: &ScriptInvocation<'_>) -> RedisResult<T> {
        self.call(|mut connection| async move { call.invoke_async(&mut connection).await }).await
    }

    /// What the Sentinels think of the server at the other end of a single connection. The
    /// connection is closed if they have replaced that server.
    pub async fn standing(&self) -> Standing {
        let Kind::Single(open) = &self.kind else { return Standing::InDoubt };
        let Some((host, _)) = open.lock().await.clone() else { return Standing::InDoubt };
        let standing = self.address.standing(&host).await;
        if standing == Standing::Replaced {
            self.close().await;
        }
        standing
    }

    pub async fn close(&self) {
        match &self.kind {
            Kind::Single(open) => *open.lock().await = None,
            Kind::Pooled(pool) => pool.close_idle(),
        }
    }

    async fn call<T, F: Future<Output = RedisResult<T>>>(
        &self,
        call: impl FnOnce(MultiplexedConnection) -> F,
    ) -> RedisResult<T> {
        let result = match &self.kind {
            Kind::Single(open) => {
                let mut open = open.lock().await;
                let connection = match &*open {
                    Some((_, connection)) => connection.clone(),
                    None => open.insert(self.address.connect().await?).1.clone(),
                };
                drop(open);
                call(connection).await
            }
            Kind::Pooled(pool) => {
                let borrowed = pool.get().await?;
                call(MultiplexedConnection::clone(&borrowed)).await
            }
        };
        // A pool has its connection back by now, and the others have most likely failed with it.
        if result.as_ref().is_err_and(is_outage) {
            self.close().await;
        }
        result
    }
}
