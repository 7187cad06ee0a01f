//! Passes on other people's messages as they are, and gives the answers as they come, `ok` or not.

use std::time::Duration;

use tokio::time::timeout;

use super::Client;
use crate::amqp::REQUEST_KEY;
use crate::fields::check_size;
use crate::{Endpoint, Error};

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

    /// For a request that is safe to repeat.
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

    /// For a message that is not. It gives the first answer.
    pub async fn relay_once(&self, key: &str, body: &[u8], patience: Duration) -> Result<Vec<u8>, Error> {
        check_size(body)?;
        Ok(self.send_once(key, body, patience).await?.0)
    }
}
