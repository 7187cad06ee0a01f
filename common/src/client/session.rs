//! One connection of a client, with the calls that wait for answers on it.
//!
//! Messages go to the express queue, where the scheduler takes each client's in order and lets the
//! clients take turns. A session keeps only a window of its messages there, so a flood waits in its
//! sender's own process. Where no leader has bound the express keys, it uses the plain ones.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::options::ConfirmSelectOptions;
use lapin::{BasicProperties, Confirmation, PublisherConfirm};
use serde::Deserialize;
use tokio::sync::{Notify, mpsc, oneshot};

use super::wire::{Answers, Outlet, Wire};
use crate::amqp::{
    DIRECT_REPLY_TO, EXPRESS_BACKLOG, EXPRESS_READ_KEY, EXPRESS_REQUEST_KEY, EXPRESS_SUBMIT_KEY, Link, REQUEST_KEY,
    SUBMIT_KEY, express_weight, in_time, short, timed,
};
use crate::{Endpoint, Error};

/// How much of a session's may be on its way to the scheduler, by [`express_weight`].
const WINDOW: u64 = EXPRESS_BACKLOG as u64 / 8;
/// The correlation id of a ping that is sent to move the window is this, and its position.
const WINDOW_PING: &str = "window ";
/// How soon such a ping is repeated, and how soon the express keys are tried again.
const TRY_AGAIN: Duration = Duration::from_secs(1);
/// The scheduler is told how far events have been read whenever this much more has come.
const CONFIRM_EVERY_BYTES: usize = 1 << 20;
/// It isn't told while this much waits for the program to read it, and so it sends less.
const UNREAD_BYTES: usize = 32 << 20;
/// What the scheduler counts for an event besides its body.
const EVENT_OVERHEAD: usize = 512;

pub struct Session {
    wire: Wire,
    exchange: String,
    /// What each of its messages carries.
    properties: BasicProperties,
    inbox: Arc<Inbox>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
}

/// A message that waits for the [`Publisher`].
struct Outgoing {
    id: String,
    /// Its plain key, and its express key.
    keys: (&'static str, &'static str),
    body: Vec<u8>,
    properties: BasicProperties,
    /// This gets the confirm to wait for, unless it has come. Closing it takes the message back.
    published: oneshot::Sender<Result<Option<PublisherConfirm>, Error>>,
}

/// Publishes a session's messages in the order in which they came. It is a task of its own, so that a
/// call which its program has stopped polling holds up no other.
struct Publisher {
    outlet: Outlet,
    properties: BasicProperties,
    inbox: Arc<Inbox>,
    route: Route,
    /// The weight of all that has gone to the express queue. A message's position is this, after it.
    sent: u64,
    /// The position of the last ping that was sent to move the window, and when.
    ping: Option<(u64, Instant)>,
}

#[derive(Clone, Copy)]
enum Route {
    Untried,
    Express,
    /// The express keys led nowhere at that time.
    Plain(Instant),
}

#[derive(Default)]
struct Inbox {
    calls: Mutex<Calls>,
    window_moved: Notify,
}

#[derive(Default)]
struct Calls {
    waiting: HashMap<String, Waiting>,
    last_answer: Option<Instant>,
    /// The scheduler has taken all up to this position, since it has answered the message there.
    taken: u64,
    unread_bytes: usize,
    /// Of the events that have come since the scheduler was last told.
    unconfirmed_bytes: usize,
    /// No queue took a message, and the [`Publisher`] has not acted on that yet.
    was_returned: bool,
    closed: bool,
}

struct Waiting {
    answers: mpsc::UnboundedSender<Vec<u8>>,
    position: u64,
    /// Any further answer is an event.
    is_answered: bool,
}

impl Calls {
    /// Hands an answer to its call. Gives a `seq` when it is time to confirm the events up to it.
    fn deliver(&mut self, id: &str, body: Vec<u8>) -> Option<u64> {
        #[derive(Deserialize)]
        struct Event {
            seq: u64,
        }
        self.last_answer = Some(Instant::now());
        let mut call = self.waiting.get_mut(id);
        let position = call.as_ref().map(|call| call.position).or_else(|| id.strip_prefix(WINDOW_PING)?.parse().ok());
        self.taken = self.taken.max(position.unwrap_or(0));
        // The events of a call that was dropped still count against this session.
        let is_event = call.as_mut().is_none_or(|call| std::mem::replace(&mut call.is_answered, true));
        let mut seq = None;
        if is_event {
            self.unconfirmed_bytes += body.len() + EVENT_OVERHEAD;
            if self.unconfirmed_bytes >= CONFIRM_EVERY_BYTES
                && self.unread_bytes < UNREAD_BYTES
                && let Ok(event) = serde_json::from_slice::<Event>(&body)
            {
                (seq, self.unconfirmed_bytes) = (Some(event.seq), 0);
            }
        }
        if let Some(call) = call {
            self.unread_bytes += body.len();
            call.answers.send(body).ok();
        }
        seq
    }

    fn note_read(&mut self, answer: &[u8]) {
        self.unread_bytes = self.unread_bytes.saturating_sub(answer.len());
    }
}

impl Inbox {
    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn receive(self: Arc<Self>, mut answers: Answers, outlet: Outlet) {
        while let Some((id, answer)) = answers.next().await {
            let read = self.calls().deliver(&id, answer);
            self.window_moved.notify_one();
            if let Some(seq) = read {
                let (body, properties) =
                    (format!(r#"{{"seq":{seq}}}"#), BasicProperties::default().with_reply_to(short(DIRECT_REPLY_TO)));
                // If this one is lost, the next says as much.
                in_time(outlet.publish(EXPRESS_READ_KEY, body.as_bytes(), properties, false)).await.ok();
            }
        }
        *self.calls() = Calls { closed: true, ..Calls::default() };
        self.window_moved.notify_one();
    }
}

impl Session {
    pub async fn open(endpoint: &Endpoint, is_anonymous: bool) -> Result<Self, Error> {
        let (inbox, exchange) = (Arc::new(Inbox::default()), endpoint.namespace().to_owned());
        let (wire, answers) = Wire::open(endpoint, "client", &exchange).await?;
        if let Some(link) = wire.link() {
            timed(link.channel.confirm_select(ConfirmSelectOptions::default())).await?;
        }
        tokio::spawn(inbox.clone().receive(answers, wire.outlet.clone()));
        let anonymous = || BasicProperties::default().with_reply_to(short(DIRECT_REPLY_TO));
        let properties = if is_anonymous { anonymous() } else { wire.properties() };
        let publisher = Publisher {
            outlet: wire.outlet.clone(),
            properties: properties.clone(),
            inbox: inbox.clone(),
            route: Route::Untried,
            sent: 0,
            ping: None,
        };
        let (outgoing, waiting) = mpsc::unbounded_channel();
        tokio::spawn(publisher.run(waiting));
        Ok(Self { wire, exchange, properties, inbox, outgoing })
    }

    pub fn is_open(&self) -> bool {
        self.wire.is_open() && !self.inbox.calls().closed
    }

    pub fn has_heard_lately(&self) -> bool {
        self.inbox.calls().last_answer.is_some_and(|at| at.elapsed() < Duration::from_secs(2))
    }

    /// Says which part is to blame when no answer came.
    pub fn silence(&self, endpoint: &Endpoint, waited: Duration) -> Error {
        if self.wire.link().is_some_and(Link::is_blocked) {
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
            calls.waiting.insert(id.clone(), Waiting { answers: sender, position: 0, is_answered: false });
        }
        drop(calls);
        Call { session: self, id, answers }
    }

    pub async fn close(&self) {
        self.wire.close().await;
    }
}

impl Publisher {
    async fn run(mut self, mut waiting: mpsc::UnboundedReceiver<Outgoing>) {
        while let Some(Outgoing { id, keys, body, properties, mut published }) = waiting.recv().await {
            let result = tokio::select! {
                biased;
                () = published.closed() => continue,
                result = self.send(&id, keys, &body, properties) => result,
            };
            published.send(result).ok();
        }
    }

    async fn send(
        &mut self,
        id: &str,
        (mut key, express_key): (&str, &str),
        body: &[u8],
        properties: BasicProperties,
    ) -> Result<Option<PublisherConfirm>, Error> {
        // A trial goes alone, since lapin gives a returned message to whichever confirm comes next.
        if self.is_trial_due() {
            if is_routed(self.publish(express_key, body, properties.clone()).await?).await? {
                self.route = Route::Express;
                return Ok(None);
            }
            self.route = Route::Plain(Instant::now());
        }
        if let Route::Express = self.route {
            self.wait_for_window().await?;
            self.sent += u64::from(express_weight(body));
            if let Some(waiting) = self.inbox.calls().waiting.get_mut(id) {
                waiting.position = self.sent;
            }
            key = express_key;
        }
        self.publish(key, body, properties).await
    }

    /// Whether the next message should find out if the express keys lead anywhere.
    fn is_trial_due(&mut self) -> bool {
        let mut calls = self.inbox.calls();
        if std::mem::take(&mut calls.was_returned) {
            (self.route, calls.taken) = (Route::Untried, self.sent);
        }
        match self.route {
            Route::Untried => true,
            Route::Express => false,
            // A change of queue must not let this message overtake another.
            Route::Plain(since) => since.elapsed() >= TRY_AGAIN && calls.waiting.len() == 1,
        }
    }

    async fn publish(
        &self,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> Result<Option<PublisherConfirm>, Error> {
        in_time(self.outlet.publish(key, body, properties, true)).await
    }

    /// Waits until the window has room. The messages in it may be answered only much later, as a
    /// `wait` is, so a ping goes behind them, whose answer shows that they have been taken.
    async fn wait_for_window(&mut self) -> Result<(), Error> {
        loop {
            let taken = match &*self.inbox.calls() {
                Calls { closed: true, .. } => return Err(connection_lost()),
                calls => calls.taken,
            };
            if self.sent < taken + WINDOW {
                return Ok(());
            }
            if self.ping.is_none_or(|(position, at)| position <= taken || at.elapsed() >= TRY_AGAIN) {
                self.ping = Some((self.sent, Instant::now()));
                let properties = for_call(&self.properties, &format!("{WINDOW_PING}{}", self.sent), Some(TRY_AGAIN));
                self.publish(EXPRESS_REQUEST_KEY, br#"{"op":"ping"}"#, properties).await?;
            }
            tokio::time::timeout(TRY_AGAIN, self.inbox.window_moved.notified()).await.ok();
        }
    }
}

/// One correlation id, and the answers that carry it.
pub struct Call {
    session: Arc<Session>,
    id: String,
    answers: mpsc::UnboundedReceiver<Vec<u8>>,
}

impl Call {
    /// `key` is the plain key of submissions or of requests. A request expires when its caller stops
    /// waiting, so that it can't take effect much later.
    pub async fn send(&self, key: &str, body: &[u8], expires: Option<Duration>) -> Result<(), Error> {
        let session = &*self.session;
        let mut properties = for_call(&session.properties, &self.id, expires);
        let mut keys = (REQUEST_KEY, EXPRESS_REQUEST_KEY);
        if key == SUBMIT_KEY {
            properties = properties.with_delivery_mode(2).with_message_id(short(&self.id));
            keys = (SUBMIT_KEY, EXPRESS_SUBMIT_KEY);
        }
        let (published, confirm) = oneshot::channel();
        session.outgoing.send(Outgoing { id: self.id.clone(), keys, body: body.into(), properties, published }).ok();
        if is_routed(confirm.await.map_err(|_| connection_lost())??).await? {
            return Ok(());
        }
        // The namespace is not set up, or no longer, so the next message finds its way anew.
        session.inbox.calls().was_returned = true;
        let exchange = &session.exchange;
        Err(Error::NoScheduler(format!("the broker is up, but no scheduler has set up namespace {exchange:?}")))
    }

    pub async fn answer(&mut self) -> Result<Vec<u8>, Error> {
        let answer = self.answers.recv().await.ok_or_else(connection_lost)?;
        self.session.inbox.calls().note_read(&answer);
        Ok(answer)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.session.inbox.calls();
        calls.waiting.remove(&self.id);
        while let Ok(answer) = self.answers.try_recv() {
            calls.note_read(&answer);
        }
    }
}

fn for_call(properties: &BasicProperties, correlation_id: &str, expires: Option<Duration>) -> BasicProperties {
    let properties = properties.clone().with_correlation_id(short(correlation_id));
    match expires {
        Some(expires) => properties.with_expiration(short(&expires.as_millis().to_string())),
        None => properties,
    }
}

/// Whether a queue took the message.
async fn is_routed(confirm: Option<PublisherConfirm>) -> Result<bool, Error> {
    let Some(confirm) = confirm else { return Ok(true) };
    match timed(confirm).await? {
        Confirmation::Ack(returned) => Ok(returned.is_none()),
        _ => Err(Error::Broker("the broker did not take the message".into())),
    }
}

fn connection_lost() -> Error {
    Error::Broker("the connection to the broker was lost".into())
}
