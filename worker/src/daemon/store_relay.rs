//! Passes keepers' requests on to the file store, since only the daemon has the broker's account.
//!
//! A keeper connects for each request, and each message follows its length. So a daemon that dies costs a transfer
//! only the blobs that were on their way.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use fairq_common::files::{Op, Reply, Request};
use fairq_common::{Endpoint, FileChannel, Refusal, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::cache::Cache;
use super::files::off_loop;
use crate::clock::ms;
use crate::state::StateDir;

/// A keeper gives up sooner, and then hangs up.
const PATIENCE: Duration = ms(3_600_000);

pub struct StoreRelay {
    is_needed: Arc<Notify>,
}

struct Relay {
    channel: FileChannel,
    cache: Cache,
}

impl StoreRelay {
    /// It has no socket and no connection until it is needed.
    pub fn start(endpoint: &Endpoint, state: StateDir, max_cache: u64) -> Self {
        let channel = FileChannel::of_worker(endpoint, PATIENCE, |trouble| tracing::warn!("{trouble}"));
        let (relay, is_needed) =
            (Relay { channel, cache: Cache::new(state.cache(), max_cache) }, Arc::new(Notify::new()));
        tokio::spawn(listen(Arc::new(relay), state, is_needed.clone()));
        Self { is_needed }
    }

    /// Makes sure that the socket is there, also if somebody has deleted it.
    pub fn expect_keepers(&self) {
        self.is_needed.notify_one();
    }
}

async fn listen(relay: Arc<Relay>, state: StateDir, is_needed: Arc<Notify>) {
    let mut listener = None::<tokio::net::UnixListener>;
    loop {
        let accept = async {
            match &listener {
                Some(listener) => listener.accept().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = is_needed.notified() => {
                let (state, is_own) = (state.clone(), listener.is_some());
                match off_loop(move || bind(&state, is_own)).await.and_then(|new| new.map(TryInto::try_into).transpose()) {
                    Ok(new) => listener = new.or(listener),
                    Err(error) => {
                        tracing::warn!("can't make the socket for transfers: {error}");
                        tokio::time::sleep(ms(5000)).await;
                        is_needed.notify_one();
                    }
                }
            }
            accepted = accept => match accepted {
                Ok((stream, _)) => _ = tokio::spawn(relay.clone().serve(stream)),
                Err(_out_of_descriptors) => tokio::time::sleep(ms(100)).await,
            },
        }
    }
}

/// Gives `None` if this daemon's own socket is still there.
fn bind(state: &StateDir, is_own: bool) -> io::Result<Option<UnixListener>> {
    state.with_store_socket(|path| {
        if is_own && path.exists() {
            return Ok(None);
        }
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true).map(|()| Some(listener))
    })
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
