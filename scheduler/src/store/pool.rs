//! The connections of the reads beside the loop.

use std::time::Duration;

use deadpool::Runtime;
use deadpool::managed::{self, Metrics, Object, PoolError, QueueMode, RecycleResult};
use redis::aio::MultiplexedConnection;
use redis::{RedisError, RedisResult};

use super::Address;

/// One client's lists can take only a quarter of these at once.
const CONNECTIONS: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Pool(managed::Pool<Connector>);

pub(super) struct Connector(Address);

impl managed::Manager for Connector {
    type Type = MultiplexedConnection;
    type Error = RedisError;

    async fn create(&self) -> RedisResult<MultiplexedConnection> {
        Ok(self.0.connect().await?.1)
    }

    /// A ping here would double each read's round trips. A read that fails closes the idle
    /// connections instead.
    async fn recycle(&self, _: &mut MultiplexedConnection, _: &Metrics) -> RecycleResult<RedisError> {
        Ok(())
    }
}

impl Pool {
    /// Connections are opened as they are needed.
    pub fn new(address: Address) -> Self {
        let pool = managed::Pool::builder(Connector(address))
            .max_size(CONNECTIONS)
            .queue_mode(QueueMode::Lifo)
            .wait_timeout(Some(LONGEST_WAIT))
            .runtime(Runtime::Tokio1);
        Self(pool.build().expect("the pool has the runtime that its timeout needs"))
    }

    /// A pool that stays exhausted counts as an outage.
    pub async fn get(&self) -> RedisResult<Object<Connector>> {
        self.0.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            error => std::io::Error::other(format!("no connection is free: {error}")).into(),
        })
    }

    pub fn close_idle(&self) {
        self.0.retain(|_, _| false);
    }
}
