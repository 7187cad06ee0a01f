//! The scheduler's side of RabbitMQ.

mod acks;
mod bodies;
mod clients;
mod delayed;
mod direct;
mod followers;
mod intake;
mod outbox;
mod replier;
mod requests;
mod senders;
mod submission;
mod topology;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use fairq_common::amqp::{Backoff, Exposure, Link, Names};
use fairq_common::{Endpoint, Error};

pub use self::bodies::unwrap as unwrap_body;
pub use self::intake::{take_clients_messages, take_submissions};
pub use self::outbox::{Batch, Outbox, Reply};
pub use self::replier::Replier;
pub use self::senders::{Senders, TASK_MARK};
pub use self::submission::Intake;
pub use self::workers::{Heard, Probe, hear_workers};

/// A connection for each direction and audience. An alarm in the broker blocks only those that
/// publish, and a flood of submissions delays no report or request.
pub struct Links {
    submissions: Link,
    requests: Link,
    express: Link,
    reports: Link,
    pub out: Arc<Link>,
}

impl Links {
    /// Tries for as long as it takes, and declares the namespace's exchanges and queues.
    pub async fn open(endpoint: &Endpoint) -> Self {
        let mut backoff = Backoff::default();
        loop {
            match Self::try_open(endpoint).await {
                Ok(links) => return links,
                Err(error) if backoff.is_worth_logging() => tracing::warn!("waiting for the broker: {error}"),
                Err(_) => {}
            }
            backoff.wait().await;
        }
    }

    async fn try_open(endpoint: &Endpoint) -> Result<Self, Error> {
        let out = Link::open(endpoint, "scheduler: orders and events", Exposure::Internal).await?;
        topology::declare(&out, &Names::new(endpoint.namespace())).await?;
        let (submissions, requests, express, reports) = tokio::try_join!(
            Link::open(endpoint, "scheduler: submissions", Exposure::Clients),
            Link::open(endpoint, "scheduler: requests", Exposure::Clients),
            Link::open(endpoint, "scheduler: express", Exposure::Clients),
            Link::open(endpoint, "scheduler: reports", Exposure::Clients),
        )?;
        Ok(Self { submissions, requests, express, reports, out: Arc::new(out) })
    }

    fn all(&self) -> [&Link; 5] {
        [&self.submissions, &self.requests, &self.express, &self.reports, &self.out]
    }

    /// Returns when one has failed. A scheduler that can't reach the broker must not take the lease.
    pub async fn failed(&self) {
        while self.all().iter().all(|link| link.is_open()) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn close(self) {
        futures_util::future::join_all(self.all().map(Link::close)).await;
    }
}
