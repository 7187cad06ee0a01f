//! Outlasts outages, by repeating a call for as long as its error is temporary.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::Client;
use crate::Error;
use crate::amqp::Backoff;

/// A shorter outage is not reported.
const NOTABLE: Duration = Duration::from_secs(2);

/// What a client tells its owner about an outage that it waits out.
pub enum Outage<'a> {
    Began(&'a Error),
    Ended,
}

/// Reports each outage once, however many calls wait for its end.
pub(super) struct Reporter {
    report: fn(Outage<'_>),
    has_begun: AtomicBool,
}

/// The tries of one call.
pub(super) struct Retries {
    reporter: Option<Arc<Reporter>>,
    backoff: Backoff,
    failing_since: Option<Instant>,
}

#[doc(hidden)]
impl Client {
    #[must_use]
    pub fn reporting_outages(self, report: fn(Outage<'_>)) -> Self {
        Self { outages: Some(Arc::new(Reporter { report, has_begun: AtomicBool::new(false) })), ..self }
    }

    /// Repeats a call that is safe to repeat for as long as the broker or the scheduler is away or busy.
    pub async fn outlast<T, F>(&self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.retries().repeat(call).await
    }

    pub(super) fn retries(&self) -> Retries {
        Retries { reporter: self.outages.clone(), ..Retries::silent() }
    }
}

impl Retries {
    pub fn silent() -> Self {
        Self { reporter: None, backoff: Backoff::default(), failing_since: None }
    }

    pub async fn repeat<T, F>(mut self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            if let Some(result) = self.settle(call().await).await {
                return result;
            }
        }
    }

    /// Gives back the result of a try if it is final. Otherwise it pauses, and the caller tries again.
    pub async fn settle<T>(&mut self, result: Result<T, Error>) -> Option<Result<T, Error>> {
        match result {
            Err(error) if error.is_temporary() => {
                if self.failing_since.get_or_insert_with(Instant::now).elapsed() > NOTABLE {
                    self.report(Outage::Began(&error));
                }
                self.backoff.wait().await;
                None
            }
            result => {
                if self.failing_since.is_some() {
                    self.report(Outage::Ended);
                }
                Some(result)
            }
        }
    }

    fn report(&self, outage: Outage<'_>) {
        let begins = matches!(outage, Outage::Began(_));
        if let Some(reporter) = &self.reporter
            && reporter.has_begun.swap(begins, Ordering::Relaxed) != begins
        {
            (reporter.report)(outage);
        }
    }
}
