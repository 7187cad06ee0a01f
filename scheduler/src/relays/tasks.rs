//! Passes on what tasks send to `FAIRQ_SOCKET`. Once a message's task is known to be on that worker, the message is
//! published anew in the name of the job's user, and from there it is like any client's.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fairq_common::amqp::{
    EXPRESS_READ_KEY, EXPRESS_REQUEST_KEY, EXPRESS_SUBMIT_KEY, FILES_KEY, STREAMS_KEY, TASKS_KEY, short,
};
use fairq_common::files::Grant;
use fairq_common::{Error, Refusal, api};
use fairq_core::streams;
use futures_util::StreamExt;
use lapin::message::Delivery;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::Ways;
use crate::broker::TASK_MARK;

const KEYS: [&str; 5] = [EXPRESS_SUBMIT_KEY, EXPRESS_REQUEST_KEY, EXPRESS_READ_KEY, FILES_KEY, STREAMS_KEY];
/// The loop is asked this often whether a task still runs.
const TRUST: Duration = Duration::from_secs(1);
/// The bytes that wait meanwhile: of one task, and of all.
const WAITING_OF_ONE: usize = 20 << 20;
const WAITING: usize = 128 << 20;
const OVERHEAD: usize = 1024;

/// One task's messages, which keep their order.
struct Lane {
    messages: mpsc::UnboundedSender<(Delivery, [OwnedSemaphorePermit; 2])>,
    room: Arc<Semaphore>,
}

pub async fn relay(ways: &Arc<Ways>) -> Result<Infallible, Error> {
    let mut deliveries = ways.listen(&ways.senders.names.reports, TASKS_KEY).await?;
    let (mut lanes, mut carriers) = (HashMap::<(String, Grant), Lane>::new(), JoinSet::new());
    let (room, mut prunings) = (Arc::new(Semaphore::new(WAITING)), tokio::time::interval(10 * TRUST));
    loop {
        let delivery = tokio::select! {
            Some(delivery) = deliveries.next() => delivery?,
            Some(_) = carriers.join_next() => continue,
            _ = prunings.tick() => {
                lanes.retain(|_, lane| lane.room.available_permits() < WAITING_OF_ONE);
                continue;
            }
        };
        let grant = delivery.properties.app_id().as_ref().and_then(|text| serde_json::from_str(text.as_str()).ok());
        let Some(key) = delivery.properties.user_id().as_ref().map(ToString::to_string).zip(grant) else { continue };
        let lane = lanes.entry(key).or_insert_with_key(|(login, grant)| {
            let (messages, waiting) = mpsc::unbounded_channel();
            carriers.spawn(carry(ways.clone(), login.clone(), *grant, waiting));
            Lane { messages, room: Arc::new(Semaphore::new(WAITING_OF_ONE)) }
        });
        let take =
            |room: &Arc<Semaphore>| room.clone().try_acquire_many_owned((delivery.data.len() + OVERHEAD) as u32).ok();
        match take(&lane.room).zip(take(&room)) {
            Some(places) => _ = lane.messages.send((delivery, places.into())),
            None => {
                refuse(ways, &delivery, &Refusal::new("busy", "too many of this task's messages wait; send it again"))
                    .await
            }
        }
    }
}

async fn carry(
    ways: Arc<Ways>,
    login: String,
    grant: Grant,
    mut waiting: mpsc::UnboundedReceiver<(Delivery, [OwnedSemaphorePermit; 2])>,
) {
    let mut known: Option<(Instant, Result<String, Refusal>)> = None;
    while let Some((delivery, _places)) = waiting.recv().await {
        let (_, user) = match known.take().filter(|(at, _)| at.elapsed() < TRUST) {
            Some(fresh) => known.insert(fresh),
            None => {
                let login = login.clone();
                let user =
                    ways.handle.inspect(move |cluster| streams::user_of_task(cluster.state, &login, grant)).await;
                known.insert((Instant::now(), user))
            }
        };
        let (properties, key) =
            (&delivery.properties, delivery.properties.kind().as_ref().map_or("", |key| key.as_str()));
        match user {
            Err(refusal) => refuse(&ways, &delivery, refusal).await,
            Ok(_) if !KEYS.contains(&key) => {
                refuse(
                    &ways,
                    &delivery,
                    &Refusal::new("invalid_request", format!("the key must be one of {}", KEYS.join(", "))),
                )
                .await
            }
            Ok(user) => {
                let properties = properties.clone().with_user_id(short(&ways.senders.login));
                let properties = properties.with_app_id(short(&format!("{TASK_MARK}{user}")));
                let _ = ways.link.send(&ways.senders.names.intake, key, &delivery.data, properties).await;
            }
        }
    }
}

async fn refuse(ways: &Ways, delivery: &Delivery, refusal: &Refusal) {
    if let Some(caller) = ways.senders.of(delivery).0.caller {
        ways.answer(&caller, &api::failure(refusal)).await;
    }
}
