//! Passes keepers' requests on to the file store, since only the daemon has the broker's account.
//!
//! A keeper connects for each request, and each message follows its length. So a daemon that dies costs a transfer
//! only the blobs that were on their way.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::files::{Op, Reply, Request};
use fairq_common::{Endpoint, FileChannel, Refusal, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::cache::Cache;
use super::listening::Listening;
use crate::clock::ms;
use crate::state::{STORE_SOCKET, StateDir};

/// A keeper gives up sooner, and then hangs up.
const PATIENCE: Duration = ms(3_600_000);

struct Relay {
    channel: FileChannel,
    cache: Cache,
}

/// It has no connection until it is needed.
pub fn start(endpoint: &Endpoint, state: StateDir, max_cache: u64) -> Listening {
    let channel = FileChannel::of_worker(endpoint, PATIENCE, |trouble| tracing::warn!("{trouble}"));
    let relay = Arc::new(Relay { channel, cache: Cache::new(state.cache(), max_cache) });
    Listening::start(state, STORE_SOCKET, move |stream| _ = tokio::spawn(relay.clone().serve(stream)))
}

impl Relay {
    async fn serve(self: Arc<Self>, mut stream: UnixStream) -> io::Result<()> {
        let mut message = vec![0; (stream.read_u32().await? as usize).min(limits::MESSAGE_BYTES)];
        stream.read_exact(&mut message).await?;
        let answer = tokio::select! {
            answer = self.answer(message) => Reply::write(&answer),
            hung_up = stream.read_u8() => return hung_up.map(drop),
        };
        stream.write_u32(answer.len() as u32).await?;
        stream.write_all(&answer).await
    }

    async fn answer(&self, message: Vec<u8>) -> Result<Reply, Refusal> {
        let (request, bytes) = Request::read(message)?;
        let (Op::Get { digest, .. }, Some(user)) = (&request.op, &request.user) else {
            return self.channel.ask(&request, &bytes).await;
        };
        let fetch = async { Ok(self.channel.ask(&request, &[]).await?.bytes) };
        Ok(Reply { bytes: self.cache.get(user, *digest, fetch).await?, ..Reply::default() })
    }
}
