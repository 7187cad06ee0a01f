//! The file store's side of the broker: two queues that belong to one term, and a connection for the answers.
//!
//! The queues are kept empty. A sender's requests wait here, and those of one who sends too many are refused.

use std::collections::{HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fairq_common::amqp::{Backoff, Exposure, FILES_KEY, Link};
use fairq_common::files::{Op, Reply, Request};
use fairq_common::{Endpoint, Error, Refusal, limits, units};
use fairq_core::Caller;
use futures_util::{FutureExt, StreamExt, stream};
use lapin::message::Delivery;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::cleaning;
use super::requests::{Asker, Requests};
use crate::broker::{Replier, Senders};
use crate::handle::{Handle, internal_error, lock};

/// The bytes of the requests that are in hand: everyone's, and one sender's.
const IN_HAND: usize = 48 << 20;
const IN_HAND_OF_ONE: usize = 16 << 20;
/// What a request counts for besides its own bytes.
const OVERHEAD: usize = 4096;
/// How many requests are worked on at once, each with up to a blob in memory: everyone's, and one sender's.
const AT_WORK: usize = 24;
const AT_WORK_FOR_ONE: usize = 8;
const LARGEST_REQUEST: usize = limits::BLOB_BYTES + OVERHEAD;
const PRUNE_EVERY: Duration = Duration::from_secs(1);

struct Server {
    handle: Handle,
    senders: Senders,
    requests: Requests,
    replier: tokio::sync::Mutex<Replier>,
    /// The requests that have no answer yet, by their address and correlation id.
    in_hand: Mutex<HashSet<(String, String)>>,
    everyone: Share,
}

struct Share {
    bytes: Arc<Semaphore>,
    at_work: Semaphore,
}

/// A login, and whose files it asks for. All the workers that ask for one user count as one sender.
type SenderKey = (Option<String>, String);

/// Serves until the term ends. Trouble with its own connections doesn't end the term.
pub async fn serve(endpoint: Endpoint, senders: Senders, handle: Handle) -> anyhow::Result<()> {
    let listen = async {
        let mut backoff = Backoff::default();
        loop {
            let Err(error) = listen(&endpoint, &senders, &handle).await;
            if backoff.is_worth_logging() {
                tracing::warn!("the file store is not served for the moment: {error}");
            }
            backoff.wait().await;
        }
    };
    tokio::select! {
        never = listen => never,
        // The loop has ended, and says why itself.
        _ = cleaning::clean_periodically(&handle) => std::future::pending().await,
    }
}

async fn listen(endpoint: &Endpoint, senders: &Senders, handle: &Handle) -> Result<std::convert::Infallible, Error> {
    let (link, names) = (Link::open(endpoint, "scheduler: files", Exposure::Clients).await?, &senders.names);
    let server = Arc::new(Server {
        handle: handle.clone(),
        senders: senders.clone(),
        requests: Requests::new(handle.clone()),
        replier: Replier::open(endpoint.clone()).await?.into(),
        in_hand: Mutex::default(),
        everyone: Share::new(IN_HAND, AT_WORK),
    });
    let queue = async |exchange| {
        let deliveries = link.listen(&names.leader_queues, exchange, &[FILES_KEY]).await?;
        Ok::<_, Error>(deliveries.map(Some).chain(stream::iter([None])))
    };
    let mut deliveries = stream::select(queue(&names.intake).await?, queue(&names.reports).await?);
    let (mut tasks, mut shares, mut prunings) = (JoinSet::new(), HashMap::new(), tokio::time::interval(PRUNE_EVERY));
    loop {
        tokio::select! {
            delivery = deliveries.next() => {
                let delivery = delivery.flatten().ok_or_else(|| Error::Broker("the broker ended a subscription".into()))?;
                server.take(delivery.map_err(Error::from_amqp)?, &mut shares, &mut tasks).await;
            }
            Some(_) = tasks.join_next() => {}
            _ = prunings.tick() => {
                shares.retain(|_, share| Arc::strong_count(share) > 1);
                server.requests.prune();
            }
        }
    }
}

impl Server {
    async fn take(
        self: &Arc<Self>,
        mut delivery: Delivery,
        shares: &mut HashMap<SenderKey, Arc<Share>>,
        tasks: &mut JoinSet<()>,
    ) {
        crate::broker::unwrap_body(&mut delivery);
        let (sender, allowed) = self.senders.of(&delivery);
        let id = delivery.properties.correlation_id().as_ref().map(ToString::to_string).unwrap_or_default();
        let (weight, is_from_worker) =
            (delivery.data.len() + OVERHEAD, delivery.exchange.as_str() == self.senders.names.reports);
        let too_large =
            || Refusal::new("too_large", format!("a blob may have {} at most", units::size(limits::BLOB_BYTES as u64)));
        let request = allowed.and_then(|()| match delivery.data.len() {
            ..=LARGEST_REQUEST => Request::read(delivery.data),
            _ => Err(too_large()),
        });
        let (Request { op, user, grant }, bytes) = match (request, &sender.caller) {
            (Ok((Request { op: Op::Standby(standby), .. }, _)), _) if is_from_worker => {
                return self.handle.files.standbys.note(standby);
            }
            (Ok((Request { op: Op::Check { of }, .. }, _)), Some(caller)) => {
                let in_hand = lock(&self.in_hand).contains(&(caller.reply_to.clone(), of));
                return self.answer(Some(caller), Ok(Reply { in_hand, ..Reply::default() })).await;
            }
            (Ok((Request { op: Op::SetSecret, .. }, _)), caller) if is_from_worker => {
                return self.answer(caller.as_ref(), Err(Refusal::new("forbidden", "a worker has no secrets"))).await;
            }
            (Ok((_, bytes)), caller) if bytes.len() > limits::BLOB_BYTES => {
                return self.answer(caller.as_ref(), Err(too_large())).await;
            }
            (Ok(request), _) => request,
            (Err(refusal), caller) => return self.answer(caller.as_ref(), Err(refusal)).await,
        };
        let (key, asker) = match (is_from_worker, sender.login.clone().zip(grant)) {
            (true, Some((login, grant))) => ((None, user.unwrap_or_default()), Asker::Worker { login, grant }),
            (true, None) => {
                return self
                    .answer(sender.caller.as_ref(), Err(Refusal::new("forbidden", "a worker must name its task")))
                    .await;
            }
            (false, _) => {
                let key = (sender.login.clone(), user.clone().unwrap_or_default());
                (key, Asker::Client { login: sender.login, person: sender.person, is_task: sender.is_task, user })
            }
        };
        let own = shares.entry(key).or_insert_with(|| Arc::new(Share::new(IN_HAND_OF_ONE, AT_WORK_FOR_ONE))).clone();
        let room = |share: &Share| share.bytes.clone().try_acquire_many_owned(weight as u32).ok();
        let Some(room) = room(&own).zip(room(&self.everyone)) else {
            let busy = Refusal::new("busy", "the file store has too many requests in hand; send it again later");
            return self.answer(sender.caller.as_ref(), Err(busy)).await;
        };
        let (server, caller) = (self.clone(), sender.caller);
        let call = (caller.as_ref().map(|caller| caller.reply_to.clone()).unwrap_or_default(), id);
        lock(&self.in_hand).insert(call.clone());
        tasks.spawn(async move {
            let _turns = (room, own.at_work.acquire().await, server.everyone.at_work.acquire().await);
            let answer = AssertUnwindSafe(server.requests.carry_out(&asker, op, bytes)).catch_unwind().await;
            server.answer(caller.as_ref(), answer.unwrap_or_else(internal_error)).await;
            lock(&server.in_hand).remove(&call);
        });
    }

    /// A sender whose answer is lost finds that out by its next check.
    async fn answer(&self, caller: Option<&Caller>, answer: Result<Reply, Refusal>) {
        let body = Reply::write(&answer);
        drop(answer);
        if let Some(caller) = caller
            && let Err(error) = self.replier.lock().await.send_one(caller, &body).await
        {
            tracing::debug!("an answer of the file store may have been lost: {error}");
        }
    }
}

impl Share {
    fn new(bytes: usize, at_work: usize) -> Self {
        Self { bytes: Arc::new(Semaphore::new(bytes)), at_work: Semaphore::new(at_work) }
    }
}
