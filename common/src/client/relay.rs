//! Passes on other people's messages as they are, and gives the answers as they come, `ok` or not.

use std::time::Duration;

use tokio::time::timeout;

use super::outage::Retries;
use super::{ANSWER_TIMEOUT, Client, SLOW_TIMEOUT, check};
use crate::amqp::REQUEST_KEY;
use crate::api::op::LONGEST_LOG_WAIT_MS;
use crate::api::{self, Description, Operation, Timing, op};
use crate::fields::check_size;
use crate::{Endpoint, Error};

/// The longest that the scheduler waits for output, and then for the worker that has it.
const LONGEST_POLL: Duration = Duration::from_millis(LONGEST_LOG_WAIT_MS + 3000);
/// An answer can be lost, so a long wait asks again.
const ASK_AGAIN: Duration = Duration::from_secs(10);

#[doc(hidden)]
impl Client {
    /// A client whose messages name no account, so a cluster that requires identity refuses them.
    pub async fn connect_anonymously(endpoint: &Endpoint) -> Result<Self, Error> {
        Self::open(endpoint, true).await
    }

    /// Closes the connection in good order, unless a clone is still using it.
    pub async fn release(self) {
        if std::sync::Arc::strong_count(&self.session) == 1 {
            self.close().await;
        }
    }

    /// Sends a request of this operation, and waits as long as its timing calls for.
    pub async fn relay(&self, operation: &Description, body: &[u8]) -> Result<Vec<u8>, Error> {
        match operation.timing {
            _ if operation.name == op::SetSecret::DESCRIPTION.name && !self.is_anonymous => {
                let stored = self.files.relay(body).await;
                Ok(stored.map_or_else(|refusal| api::failure(&refusal), |done| api::success(&done)))
            }
            Timing::AtOnce => self.relay_request(body, ANSWER_TIMEOUT).await,
            Timing::LongPoll => self.relay_request(body, ANSWER_TIMEOUT + LONGEST_POLL).await,
            Timing::AtTheEnd => self.wait_for_end(body).await,
            Timing::Unrepeatable => self.relay_once(REQUEST_KEY, body, SLOW_TIMEOUT).await,
        }
    }

    /// Waits for the answer to `wait`. It asks again after an outage, and after a `busy` from a scheduler
    /// that keeps too many callers for the job.
    async fn wait_for_end(&self, body: &[u8]) -> Result<Vec<u8>, Error> {
        self.find_scheduler().await?;
        let attempt = || async {
            let mut call = self.session().await?.call();
            loop {
                call.send(REQUEST_KEY, body, Some(ASK_AGAIN)).await?;
                if let Ok(answer) = timeout(ASK_AGAIN, call.answer()).await {
                    return answer.and_then(|answer| check(&answer).map(|()| answer));
                }
            }
        };
        Retries::silent().repeat(attempt).await
    }

    /// Sends a request that is safe to repeat.
    pub async fn relay_request(&self, body: &[u8], patience: Duration) -> Result<Vec<u8>, Error> {
        check_size(body)?;
        let exchange = async {
            let mut call = self.session().await?.call();
            call.send(REQUEST_KEY, body, Some(patience)).await?;
            call.answer().await
        };
        match timeout(patience, exchange).await {
            Ok(answer) => answer,
            Err(_) => Err(self.session.lock().await.silence(&self.endpoint, patience)),
        }
    }

    /// Sends a message that is not safe to repeat, and gives its first answer.
    pub async fn relay_once(&self, key: &str, body: &[u8], patience: Duration) -> Result<Vec<u8>, Error> {
        check_size(body)?;
        Ok(self.send_once(key, body, patience).await?.0)
    }
}
