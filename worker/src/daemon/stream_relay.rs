//! Passes the frames of streams between the broker and the keepers. It reads none of them, and drops any that it has no
//! room for, so a stream that stalls holds up no other.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::amqp::{Exposure, Link, Names, STREAMS_KEY, short, streams_key};
use fairq_common::packet::{self, Packet};
use fairq_common::protocol::Token;
use fairq_common::streams::Frame;
use fairq_common::{Endpoint, Error, Refusal};
use futures_util::StreamExt;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;

use super::{Event, Events};
use crate::clock::ms;
use crate::{state, wire};

const FRAMES_WAITING: usize = 256;
/// A client pings every second, so a keeper that gets nothing for this long has no stream.
const QUIET: Duration = ms(30_000);

/// It has no connection until it is needed.
pub struct StreamRelay(Arc<Notify>);

struct Way {
    link: Link,
    exchange: String,
    events: Events,
}

impl StreamRelay {
    pub fn start(endpoint: Endpoint, home: Token, events: Events) -> Self {
        let is_needed = Arc::new(Notify::new());
        let own = is_needed.clone();
        tokio::spawn(async move {
            loop {
                own.notified().await;
                let Err(error) = relay(&endpoint, home, &events).await;
                tracing::debug!("streams are not passed on until the leader next asks for that: {error}");
            }
        });
        Self(is_needed)
    }

    pub fn expect_streams(&self) {
        self.0.notify_one();
    }
}

async fn relay(endpoint: &Endpoint, home: Token, events: &Events) -> Result<Infallible, Error> {
    let (names, link) =
        (Names::new(endpoint.namespace()), Link::open(endpoint, "worker: streams", Exposure::Internal).await?);
    let mut frames = link.listen(&names.worker_queues, &names.orders, &[&streams_key(home)]).await?;
    let way = Arc::new(Way { link, exchange: names.reports, events: events.clone() });
    let (mut keepers, mut carriers) = (HashMap::<Token, mpsc::Sender<Packet>>::new(), JoinSet::new());
    while let Some(delivery) = frames.next().await {
        let delivery = delivery.map_err(Error::from_amqp)?;
        let [name, token] = [delivery.properties.correlation_id(), delivery.properties.message_id()]
            .map(|text| text.as_ref().map_or("", |text| text.as_str()));
        let Some(token) = state::parse_token(token) else { continue };
        while carriers.try_join_next().is_some() {
            keepers.retain(|_, keeper| !keeper.is_closed());
        }
        let keeper = keepers.entry(token).or_insert_with(|| {
            let (keeper, waiting) = mpsc::channel(FRAMES_WAITING);
            carriers.spawn(way.clone().carry(token, waiting));
            keeper
        });
        let _ = keeper.try_send(Packet::new("", name, delivery.data));
    }
    Err(Error::Broker("the broker ended a subscription".into()))
}

impl Way {
    /// It ends at once if the allocation has no keeper that is ready. The leader repeats a stream's first frame.
    async fn carry(self: Arc<Self>, token: Token, mut waiting: mpsc::Receiver<Packet>) -> anyhow::Result<()> {
        let (answer, found) = oneshot::channel();
        let _ = self.events.send(Event::FindKeeper(token, answer)).await;
        let (keeper, is_inherited) = found.await?;
        let door = match packet::connect(&wire::door_of(keeper)).await {
            Err(_) if is_inherited => {
                let refusal = Refusal::new("conflict", "this task was started by a fairq that is too old for streams");
                let name = waiting.recv().await.unwrap_or_default().id;
                return Ok(self.send(&name, &Frame::ending(Err(refusal)).write()).await?);
            }
            door => door?,
        };
        // Anyone could take the name of a keeper that has died.
        anyhow::ensure!(door.peer_cred()?.uid() == rustix::process::getuid().as_raw(), "it is not the keeper's");
        let (reader, mut writer) = door.into_split();
        let to_keeper = async {
            writer.write_all(&Packet::new(wire::DAEMON, "", Vec::new()).to_bytes()).await?;
            while let Some(packet) = tokio::time::timeout(QUIET, waiting.recv()).await? {
                writer.write_all(&packet.to_bytes()).await?;
            }
            Ok(())
        };
        let to_broker = async {
            let mut reader = BufReader::new(reader);
            loop {
                let Packet { id, body, .. } = Packet::read(&mut reader).await?;
                self.send(&id, &body).await?;
            }
        };
        tokio::select! { ended = to_keeper => ended, ended = to_broker => ended }
    }

    async fn send(&self, name: &str, frame: &[u8]) -> Result<(), Error> {
        self.link
            .send(&self.exchange, STREAMS_KEY, frame, self.link.properties().with_correlation_id(short(name)))
            .await
    }
}
