//! One connection of a client, with the calls that wait for answers on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, BasicPublishOptions, ConfirmSelectOptions};
use lapin::{BasicProperties, Confirmation, Consumer};
use tokio::sync::mpsc;

use crate::amqp::{Exposure, Link, SUBMIT_KEY, short, timed};
use crate::{Endpoint, Error};

const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

pub struct Session {
    link: Link,
    exchange: String,
    /// Its messages carry no `user_id`.
    is_anonymous: bool,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
struct Inbox(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    waiting: HashMap<String, mpsc::UnboundedSender<Vec<u8>>>,
    last_answer: Option<Instant>,
    closed: bool,
}

impl Inbox {
    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn receive(self: Arc<Self>, mut answers: Consumer) {
        while let Some(Ok(delivery)) = answers.next().await {
            let mut calls = self.calls();
            calls.last_answer = Some(Instant::now());
            if let Some(call) =
                delivery.properties.correlation_id().as_ref().and_then(|id| calls.waiting.get(id.as_str()))
            {
                call.send(delivery.data).ok();
            }
        }
        *self.calls() = Calls { closed: true, ..Calls::default() };
    }
}

impl Session {
    pub async fn open(endpoint: &Endpoint, is_anonymous: bool) -> Result<Self, Error> {
        let link = Link::open(endpoint, "client", Exposure::Internal).await?;
        timed(link.channel.confirm_select(ConfirmSelectOptions::default())).await?;
        let answers = link.consume(DIRECT_REPLY_TO, BasicConsumeOptions { no_ack: true, ..Default::default() }).await?;
        let inbox = Arc::new(Inbox::default());
        tokio::spawn(inbox.clone().receive(answers));
        Ok(Self { link, exchange: endpoint.namespace().into(), is_anonymous, inbox })
    }

    pub fn is_open(&self) -> bool {
        self.link.is_open() && !self.inbox.calls().closed
    }

    pub fn has_heard_lately(&self) -> bool {
        self.inbox.calls().last_answer.is_some_and(|at| at.elapsed() < Duration::from_secs(2))
    }

    /// Says which part is to blame when no answer came.
    pub fn silence(&self, endpoint: &Endpoint, waited: Duration) -> Error {
        if self.link.is_blocked() {
            return Error::Broker(format!(
                "the broker at {endpoint} takes no messages: it has raised a memory or disk alarm"
            ));
        }
        Error::NoScheduler(format!(
            "the broker at {endpoint} is up, but no scheduler answered in namespace {:?} within {} s; \
             check that `fairq scheduler` runs and reaches Redis",
            self.exchange,
            waited.as_secs()
        ))
    }

    pub fn call(self: Arc<Self>) -> Call {
        let id = format!("{:032x}", fastrand::u128(..));
        let (sender, answers) = mpsc::unbounded_channel();
        let mut calls = self.inbox.calls();
        if !calls.closed {
            calls.waiting.insert(id.clone(), sender);
        }
        drop(calls);
        Call { session: self, id, answers }
    }

    pub async fn close(&self) {
        self.link.close().await;
    }
}

/// One correlation id, and the answers that carry it.
pub struct Call {
    session: Arc<Session>,
    id: String,
    answers: mpsc::UnboundedReceiver<Vec<u8>>,
}

impl Call {
    /// A request expires when its caller stops waiting, so that it can't take effect much later.
    pub async fn send(&self, key: &str, body: &[u8], expires: Option<Duration>) -> Result<(), Error> {
        let Session { link, exchange, is_anonymous, .. } = &*self.session;
        let properties = if *is_anonymous { BasicProperties::default() } else { link.properties() };
        let mut properties = properties.with_reply_to(short(DIRECT_REPLY_TO)).with_correlation_id(short(&self.id));
        if key == SUBMIT_KEY {
            properties = properties.with_delivery_mode(2).with_message_id(short(&self.id));
        }
        if let Some(expires) = expires {
            properties = properties.with_expiration(short(&expires.as_millis().to_string()));
        }
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let confirm =
            timed(link.channel.basic_publish(short(exchange), short(key), mandatory, body, properties)).await?;
        match timed(confirm).await? {
            Confirmation::Ack(None) => Ok(()),
            Confirmation::Ack(Some(_)) => {
                Err(Error::NoScheduler(format!("the broker is up, but no scheduler has set up namespace {exchange:?}")))
            }
            _ => Err(Error::Broker("the broker did not take the message".into())),
        }
    }

    pub async fn answer(&mut self) -> Result<Vec<u8>, Error> {
        self.answers.recv().await.ok_or_else(|| Error::Broker("the connection to the broker was lost".into()))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.session.inbox.calls().waiting.remove(&self.id);
    }
}
