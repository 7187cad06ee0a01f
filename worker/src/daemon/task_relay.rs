//! Passes on what a task sends to `FAIRQ_SOCKET`, and the answers. The scheduler decides for whom it speaks.
//!
//! A keeper connects for each of its task's connections, and sends the task's grant first. All after that is the task's.

use fairq_common::amqp::{DIRECT_REPLY_TO, EXPRESS_SUBMIT_KEY, Exposure, Link, Names, TASKS_KEY, short};
use fairq_common::packet::{Packet, REFUSED};
use fairq_common::{Endpoint, limits};
use futures_util::StreamExt;
use lapin::options::BasicConsumeOptions;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};

use super::listening::Listening;
use crate::state::{StateDir, TASKS_SOCKET};

/// The answers that a task has not read. Beyond this it loses its connection.
const UNREAD_BYTES: usize = 32 << 20;
/// What all of a worker's tasks share.
static UNREAD_OF_ALL: Semaphore = Semaphore::const_new(8 * UNREAD_BYTES);
static CONNECTIONS: Semaphore = Semaphore::const_new(2 * limits::TASK_CONNECTIONS);
/// The broker closes a channel over an expiration beyond ten years.
const EXPIRATION_DIGITS: usize = 9;

pub fn start(endpoint: &Endpoint, state: StateDir) -> Listening {
    let endpoint = endpoint.clone();
    Listening::start(state, TASKS_SOCKET, move |stream| _ = tokio::spawn(serve(endpoint.clone(), stream)))
}

async fn serve(endpoint: Endpoint, stream: UnixStream) -> anyhow::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let (mut reader, exchange) = (BufReader::new(reader), Names::new(endpoint.namespace()).reports);
    let grant = short(&Packet::read(&mut reader).await?.id);
    let Ok(_place) = CONNECTIONS.try_acquire() else {
        let why = format!("a worker's tasks may have {} connections to FAIRQ_SOCKET", 2 * limits::TASK_CONNECTIONS);
        return Ok(writer.write_all(&Packet::new(REFUSED, "", why.into()).to_bytes()).await?);
    };
    let link = Link::open(&endpoint, "task", Exposure::Internal).await?;
    let mut answers = link.consume(DIRECT_REPLY_TO, BasicConsumeOptions { no_ack: true, ..Default::default() }).await?;
    writer.write_all(&Packet::default().to_bytes()).await?;
    let send = async {
        while let Ok(Packet { key, id, expiration, body }) = Packet::read(&mut reader).await
            && body.len() <= limits::MESSAGE_BYTES
        {
            let mut properties =
                link.properties().with_reply_to(short(DIRECT_REPLY_TO)).with_correlation_id(short(&id));
            if let Some(ms) = expiration.filter(|ms| ms.len() <= EXPIRATION_DIGITS && ms.parse::<u32>().is_ok()) {
                properties = properties.with_expiration(short(&ms));
            }
            if key == EXPRESS_SUBMIT_KEY {
                properties =
                    properties.with_delivery_mode(2).with_message_id(short(&format!("{:032x}", fastrand::u128(..))));
            }
            link.send(&exchange, TASKS_KEY, &body, properties.with_type(short(&key)).with_app_id(grant.clone()))
                .await?;
        }
        anyhow::Ok(())
    };
    let (room, (unread, mut waiting)) = (Semaphore::new(UNREAD_BYTES), mpsc::unbounded_channel());
    let receive = async {
        while let Some(Ok(answer)) = answers.next().await {
            let id = answer.properties.correlation_id().as_ref().map_or("", |id| id.as_str());
            let packet = Packet::new("", id, answer.data).to_bytes();
            let length = packet.len() as u32;
            let _ = unread.send(([room.try_acquire_many(length)?, UNREAD_OF_ALL.try_acquire_many(length)?], packet));
        }
        anyhow::Ok(())
    };
    let hand_over = async {
        while let Some((_place, packet)) = waiting.recv().await {
            writer.write_all(&packet).await?;
        }
        anyhow::Ok(())
    };
    let ended = tokio::select! { ended = send => ended, ended = receive => ended, ended = hand_over => ended };
    link.close().await;
    ended
}
