//! What the leader passes on between clients and workers, whose accounts can't reach one another.
//!
//! It has connections of its own, and none of it passes through a turn. Trouble here doesn't end the term.

mod streams;
mod tasks;

use std::convert::Infallible;
use std::sync::Arc;

use fairq_common::amqp::{Backoff, Exposure, Link};
use fairq_common::{Endpoint, Error};
use fairq_core::Caller;
use futures_util::{Stream, StreamExt, stream};
use lapin::message::Delivery;
use tokio::sync::Mutex;

use crate::broker::{Replier, Senders};
use crate::handle::Handle;

struct Ways {
    link: Link,
    replier: Mutex<Replier>,
    senders: Senders,
    handle: Handle,
}

pub async fn serve(endpoint: Endpoint, senders: Senders, handle: Handle) -> anyhow::Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let Err(error) = relay(&endpoint, &senders, &handle).await;
        if backoff.is_worth_logging() {
            tracing::warn!("streams and tasks' messages are not passed on for the moment: {error}");
        }
        backoff.wait().await;
    }
}

async fn relay(endpoint: &Endpoint, senders: &Senders, handle: &Handle) -> Result<Infallible, Error> {
    let (link, replier) = tokio::try_join!(
        Link::open(endpoint, "scheduler: streams", Exposure::Clients),
        Replier::open(endpoint.clone())
    )?;
    let ways = Arc::new(Ways { link, replier: replier.into(), senders: senders.clone(), handle: handle.clone() });
    tokio::select! {
        failed = streams::relay(&ways, endpoint) => failed,
        failed = tasks::relay(&ways) => failed,
    }
}

impl Ways {
    /// The stream ends with an error.
    async fn listen(
        &self,
        exchange: &str,
        key: &str,
    ) -> Result<impl Stream<Item = Result<Delivery, Error>> + use<>, Error> {
        let deliveries = self.link.listen(&self.senders.names.leader_queues, exchange, &[key]).await?;
        let ended = stream::repeat(()).map(|()| Err(Error::Broker("the broker ended a subscription".into())));
        Ok(deliveries.map(|delivery| delivery.map_err(Error::from_amqp)).chain(ended))
    }

    async fn answer(&self, caller: &Caller, body: &[u8]) {
        if let Err(error) = self.replier.lock().await.send_one(caller, body).await {
            tracing::debug!("a message to a client may have been lost: {error}");
        }
    }
}
