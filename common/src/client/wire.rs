//! A client's connection: to the broker, or inside a task to its worker.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use lapin::options::{BasicConsumeOptions, BasicPublishOptions};
use lapin::{BasicProperties, Channel, PublisherConfirm};
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::amqp::{DIRECT_REPLY_TO, Exposure, Link, short};
use crate::packet::{self, Packet, REFUSED};
use crate::{Endpoint, Error};

const PACKETS_WAITING: usize = 4;

/// Dropping it closes the connection.
pub struct Wire {
    ends: Ends,
    pub outlet: Outlet,
}

enum Ends {
    Broker(Box<Link>),
    Socket { _carrier: JoinSet<()> },
}

/// It publishes, and doesn't keep the connection open.
#[derive(Clone)]
pub enum Outlet {
    Broker {
        channel: Channel,
        exchange: String,
    },
    /// Nothing asks the writer to close the connection.
    Socket(mpsc::Sender<Option<Vec<u8>>>),
}

/// Each with its correlation id.
pub type Answers = BoxStream<'static, (String, Vec<u8>)>;

impl Wire {
    pub async fn open(endpoint: &Endpoint, purpose: &str, exchange: &str) -> Result<(Self, Answers), Error> {
        if let Some(name) = &endpoint.socket {
            return Self::open_socket(name).await;
        }
        let link = Link::open(endpoint, purpose, Exposure::Internal).await?;
        let answers = link.consume(DIRECT_REPLY_TO, BasicConsumeOptions { no_ack: true, ..Default::default() }).await?;
        let answers = answers.scan((), |(), answer| {
            let id = |properties: &BasicProperties| properties.correlation_id().as_ref().map(ToString::to_string);
            future::ready(answer.ok().map(|answer| (id(&answer.properties).unwrap_or_default(), answer.data)))
        });
        let outlet = Outlet::Broker { channel: link.channel.clone(), exchange: exchange.into() };
        Ok((Self { ends: Ends::Broker(Box::new(link)), outlet }, answers.boxed()))
    }

    /// The worker's first packet says whether it takes this process's messages.
    async fn open_socket(name: &str) -> Result<(Self, Answers), Error> {
        let ended = |error| Error::Settings(format!("FAIRQ_SOCKET leads nowhere, as after its task's end: {error}"));
        let (reader, mut writer) = packet::connect(name).await.map_err(ended)?.into_split();
        let mut reader = BufReader::new(reader);
        let first = Packet::read(&mut reader).await;
        let first = first.map_err(|_| Error::Broker("the task's worker is away, or can't reach the broker".into()))?;
        if first.key == REFUSED {
            return Err(Error::Settings(String::from_utf8_lossy(&first.body).into_owned()));
        }
        let ((sender, mut packets), (answered, mut answers)) =
            (mpsc::channel::<Option<Vec<u8>>>(PACKETS_WAITING), mpsc::channel(PACKETS_WAITING));
        let mut carrier = JoinSet::new();
        carrier.spawn(async move {
            let write = async {
                while let Some(Some(packet)) = packets.recv().await
                    && writer.write_all(&packet).await.is_ok()
                {}
            };
            let read = async {
                while let Ok(Packet { id, body, .. }) = Packet::read(&mut reader).await
                    && answered.send((id, body)).await.is_ok()
                {}
            };
            tokio::select! { () = write => {}, () = read => {} }
        });
        let wire = Self { ends: Ends::Socket { _carrier: carrier }, outlet: Outlet::Socket(sender) };
        Ok((wire, stream::poll_fn(move |context| answers.poll_recv(context)).boxed()))
    }

    pub fn link(&self) -> Option<&Link> {
        if let Ends::Broker(link) = &self.ends { Some(link) } else { None }
    }

    pub fn is_open(&self) -> bool {
        match &self.outlet {
            Outlet::Broker { .. } => self.link().is_some_and(Link::is_open),
            Outlet::Socket(packets) => !packets.is_closed(),
        }
    }

    /// Those of a message that wants an answer.
    pub fn properties(&self) -> BasicProperties {
        self.link().map(Link::properties).unwrap_or_default().with_reply_to(short(DIRECT_REPLY_TO))
    }

    /// Sends a line of JSON with bytes after it.
    pub async fn send_bytes(&self, key: &str, id: &str, body: &[u8]) -> Result<(), Error> {
        let properties = self.properties().with_content_type(short("application/octet-stream"));
        self.outlet.publish(key, body, properties.with_correlation_id(short(id)), false).await.map(drop)
    }

    /// Closes in good order, so that what was sent has left this process.
    pub async fn close(&self) {
        match (&self.outlet, self.link()) {
            (_, Some(link)) => link.close().await,
            (Outlet::Socket(packets), _) => {
                let close = async { tokio::join!(packets.send(None), packets.closed()) };
                let _ = tokio::time::timeout(std::time::Duration::from_secs(1), close).await;
            }
            _ => {}
        }
    }
}

impl Outlet {
    /// A socket confirms nothing.
    pub async fn publish(
        &self,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
        mandatory: bool,
    ) -> Result<Option<PublisherConfirm>, Error> {
        match self {
            Self::Broker { channel, exchange } => {
                let options = BasicPublishOptions { mandatory, ..Default::default() };
                let sent = channel.basic_publish(short(exchange), short(key), options, body, properties).await;
                sent.map(Some).map_err(Error::from_amqp)
            }
            Self::Socket(packets) => {
                let [id, expiration] = [properties.correlation_id(), properties.expiration()]
                    .map(|text| text.as_ref().map(ToString::to_string));
                let packet = Packet { key: key.into(), id: id.unwrap_or_default(), expiration, body: body.into() };
                let sent = packets.send(Some(packet.to_bytes())).await;
                sent.map(|()| None).map_err(|_| Error::Broker("the connection to the task's worker was lost".into()))
            }
        }
    }
}
