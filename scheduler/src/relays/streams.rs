//! Passes on the frames of streams. It keeps no byte, only where each stream leads.
//!
//! A worker knows a stream by a digest of its client's login and id. The broker vouches for that login in every frame,
//! so knowing an id gets nobody else into a stream, and the name is the same under the next leader.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fairq_common::amqp::{STREAMS_KEY, short, streams_key};
use fairq_common::files::Digest;
use fairq_common::protocol::{Order, Orders, Token};
use fairq_common::streams::{Frame, Head, Open, Target};
use fairq_common::{Endpoint, Error, JobId, Refusal, json, limits};
use fairq_core::streams::{self, Route};
use fairq_core::{Caller, Command, JobChange, Sender};
use futures_util::StreamExt;
use lapin::BasicProperties;
use lapin::message::Delivery;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::Ways;
use crate::broker::{Batch, Replier};
use crate::handle::lock;

/// A client pings every second.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(10);
/// How long one `open` is worked on. Its client sends the next a second after it.
const OPENING: Duration = Duration::from_millis(5000);
const FIRST_REPEAT: Duration = Duration::from_millis(4);
const LONGEST_REPEAT: Duration = Duration::from_millis(250);
/// The streams of one login that are open or being opened.
const OF_A_LOGIN: usize = 2 * limits::STREAMS_OF_A_USER;
const LARGEST_FRAME: usize = limits::FRAME_BYTES + 4096;
const LARGEST_OPEN: usize = 1024;
const REFUSALS_WAITING: usize = 1024;

struct Relay {
    ways: Arc<Ways>,
    refusals: mpsc::Sender<(Caller, Refusal)>,
    /// By their names.
    streams: Mutex<HashMap<String, Stream>>,
}

struct Stream {
    login: Option<String>,
    caller: Caller,
    heard_at: Instant,
    /// It is there once the opening is allowed.
    way: Option<(JobId, Arc<Route>)>,
    /// The opening that `stream.opened` has told of.
    recorded: Option<(Token, Open)>,
    is_opening: bool,
    /// The keeper has answered since the last `open`.
    is_answered: bool,
}

pub async fn relay(ways: &Arc<Ways>, endpoint: &Endpoint) -> Result<Infallible, Error> {
    let (refusals, mut refused) = mpsc::channel(REFUSALS_WAITING);
    let (names, relay) =
        (&ways.senders.names, Arc::new(Relay { ways: ways.clone(), refusals, streams: Mutex::default() }));
    let mut of_workers = ways.listen(&names.reports, STREAMS_KEY).await?;
    let mut of_clients = ways.listen(&names.intake, STREAMS_KEY).await?;
    let to_clients = async {
        loop {
            relay.take_of_worker(of_workers.next().await.expect("it is endless")?).await;
        }
    };
    let to_workers = async {
        let (mut openings, mut prunings) = (JoinSet::new(), tokio::time::interval(Duration::from_secs(1)));
        loop {
            tokio::select! {
                Some(delivery) = of_clients.next() => relay.take_of_client(delivery?, &mut openings).await?,
                Some(_) = openings.join_next() => {}
                _ = prunings.tick() => lock(&relay.streams).retain(|_, it| it.heard_at.elapsed() < FORGOTTEN_AFTER),
            }
        }
    };
    // Anyone can earn refusals, at addresses that cost a link each. So they have their own, and hold up no stream.
    let to_refused = async {
        let mut replier = None;
        loop {
            let (caller, refusal) = refused.recv().await.expect("the relay has the sender");
            if replier.is_none() {
                replier = Replier::open(endpoint.clone()).await.ok();
            }
            if let Some(replier) = &mut replier {
                let _ = replier.send_one(&caller, &Frame::ending(Err(refusal)).write()).await;
            }
        }
    };
    tokio::select! { failed = to_clients => failed, failed = to_workers => failed, never = to_refused => never }
}

impl Relay {
    async fn take_of_worker(&self, Delivery { properties, data, .. }: Delivery) {
        let [name, login] =
            [properties.correlation_id(), properties.user_id()].map(|it| it.as_ref().map_or("", |it| it.as_str()));
        let caller = {
            let mut streams = lock(&self.streams);
            let is_own = |stream: &&mut Stream| stream.way.as_ref().is_some_and(|(_, route)| route.login == login);
            let Some(stream) = streams.get_mut(name).filter(is_own) else { return };
            stream.is_answered = true;
            let caller = stream.caller.clone();
            if Head::of(&data).is_ok_and(|(head, _)| head.is_final()) {
                streams.remove(name);
            }
            caller
        };
        self.ways.answer(&caller, &data).await;
    }

    async fn take_of_client(self: &Arc<Self>, delivery: Delivery, openings: &mut JoinSet<()>) -> Result<(), Error> {
        let (sender, allowed) = self.ways.senders.of(&delivery);
        let (Some(caller), Some(id)) = (sender.caller.clone(), delivery.properties.correlation_id()) else {
            return Ok(());
        };
        let name = Digest::of(&json::to_bytes(&(&sender.login, id.as_str()))).to_string();
        let head = allowed.and_then(|()| Head::of(&delivery.data)).and_then(|(head, _)| {
            let most = if head.open.is_some() { LARGEST_OPEN } else { LARGEST_FRAME };
            let too_large = || Refusal::new("too_large", format!("this frame may have {most} bytes at most"));
            (delivery.data.len() <= most).then_some(head).ok_or_else(too_large)
        });
        match head.and_then(|head| Ok((self.note(&name, &sender, &caller, &head)?, head.open))) {
            Err(refusal) => self.refuse(caller, refusal),
            Ok((Next::Pass(route), _)) => self.pass(&name, &route, &delivery.data).await?,
            Ok((Next::Open, Some(open))) => _ = openings.spawn(self.clone().open(name, sender, *open, delivery.data)),
            Ok(_) => {}
        }
        Ok(())
    }

    /// A client whose refusal finds no room asks again in a second.
    fn refuse(&self, caller: Caller, refusal: Refusal) {
        let _ = self.refusals.try_send((caller, refusal));
    }

    fn note(&self, name: &str, sender: &Sender, caller: &Caller, head: &Head) -> Result<Next, Refusal> {
        let (mut streams, heard_at) = (lock(&self.streams), Instant::now());
        if head.open.is_some() && !streams.contains_key(name) {
            if streams.values().filter(|stream| stream.login == sender.login).count() >= OF_A_LOGIN {
                return Err(Refusal::new("busy", "this account has too many streams open, or being opened"));
            }
            let (login, caller) = (sender.login.clone(), caller.clone());
            streams.insert(
                name.into(),
                Stream { login, caller, heard_at, way: None, recorded: None, is_opening: false, is_answered: false },
            );
        }
        let Some(stream) = streams.get_mut(name) else { return Ok(Next::Nothing) };
        (stream.caller, stream.heard_at) = (caller.clone(), heard_at);
        if head.open.is_some() {
            stream.is_answered &= stream.is_opening;
            return Ok(if std::mem::replace(&mut stream.is_opening, true) { Next::Nothing } else { Next::Open });
        }
        let route = stream.way.as_ref().map(|(_, route)| route.clone());
        if head.is_final() {
            streams.remove(name);
        }
        Ok(route.map_or(Next::Nothing, Next::Pass))
    }

    async fn pass(&self, name: &str, route: &Route, frame: &[u8]) -> Result<(), Error> {
        let properties = BasicProperties::default()
            .with_correlation_id(short(name))
            .with_message_id(short(&route.token.to_string()));
        self.ways.link.send(&self.ways.senders.names.orders, &streams_key(route.worker.home), frame, properties).await
    }

    async fn open(self: Arc<Self>, name: String, sender: Sender, open: Open, frame: Vec<u8>) {
        let opened = timeout_at(Instant::now() + OPENING, self.reach_keeper(&name, &sender, &open, &frame)).await;
        let caller = {
            let mut streams = lock(&self.streams);
            let Some(stream) = streams.get_mut(&name) else { return };
            stream.is_opening = false;
            opened.as_ref().is_ok_and(Result::is_err).then(|| streams.remove(&name)).flatten().map(|it| it.caller)
        };
        if let (Some(caller), Ok(Err(refusal))) = (caller, opened) {
            self.refuse(caller, refusal);
        }
    }

    /// The worker may not be listening yet, nor the task be ready, so the frame is repeated until it is answered.
    async fn reach_keeper(&self, name: &str, sender: &Sender, open: &Open, frame: &[u8]) -> Result<(), Refusal> {
        let (handle, mut pause) = (&self.ways.handle, FIRST_REPEAT);
        while lock(&self.streams).get(name).is_some_and(|stream| !stream.is_answered) {
            let (mut changes, asker, asked) = (handle.watch_job(open.job), sender.clone(), open.clone());
            let found =
                handle.inspect(move |cluster| Ok((streams::route(cluster.state, &asker, &asked)?, cluster.now())));
            let (Some(route), now) = found.await? else {
                let _ = changes.changed().await;
                continue;
            };
            let route = Arc::new(route);
            let opening = Some((route.token, open.clone()));
            self.admit(name, open.job, &route)?;
            if !open.resumes && lock(&self.streams).get(name).is_none_or(|stream| stream.recorded != opening) {
                let to = match &open.to {
                    Target::Port(port) => Target::Port(fairq_common::text::shorten(port, 32)),
                    console => console.clone(),
                };
                let change = JobChange::OpenStream { task: open.task, to };
                handle.change(Command::Job { id: open.job, sender: sender.clone(), change }).await?;
                lock(&self.streams).entry(name.into()).and_modify(|stream| stream.recorded = opening);
            }
            if pause > FIRST_REPEAT {
                let orders = Orders::new(handle.epoch, Some(route.worker.id), now, vec![Order::ExpectStreams]);
                handle.outbox.send(Batch { orders: vec![orders], ..Batch::default() }).await;
            }
            self.pass(name, &route, frame).await.map_err(|error| Refusal::new("unavailable", error.to_string()))?;
            // Answers are slow when many are awaited, and repeating each as often would make them slower still.
            let is_awaited = |it: &&Stream| it.login == sender.login && it.is_opening && !it.is_answered;
            let awaited = lock(&self.streams).values().filter(is_awaited).count();
            sleep(pause.max(FIRST_REPEAT * awaited as u32)).await;
            pause = (pause * 3 / 2).min(LONGEST_REPEAT);
        }
        Ok(())
    }

    fn admit(&self, name: &str, job: JobId, route: &Arc<Route>) -> Result<(), Refusal> {
        let mut streams = lock(&self.streams);
        streams.get_mut(name).into_iter().for_each(|stream| stream.way = None);
        let ways = || streams.values().filter_map(|stream| stream.way.as_ref());
        streams::check_room(
            ways().filter(|way| way.0 == job).count(),
            ways().filter(|way| way.1.owner == route.owner).count(),
        )?;
        streams.get_mut(name).into_iter().for_each(|stream| stream.way = Some((job, route.clone())));
        Ok(())
    }
}

enum Next {
    Pass(Arc<Route>),
    Open,
    Nothing,
}
