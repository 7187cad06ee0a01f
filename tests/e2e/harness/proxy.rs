//! A TCP proxy on loopback, for faults of the network.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{RUNTIME, block_on};

pub struct Proxy {
    url: String,
    state: watch::Sender<State>,
    listener: JoinHandle<()>,
}

#[derive(Clone, Copy, Default)]
struct State {
    /// A link ends when this changes.
    cuts: u64,
    refusing: bool,
    stalled_up: bool,
    stalled_down: bool,
    /// The answers are held on a link whose client has sent this word.
    stalled_after: Option<&'static str>,
    has_seen_word: bool,
}

impl Proxy {
    pub(super) fn start(target: u16, url_at: impl FnOnce(u16) -> String) -> Self {
        let listener = block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let url = url_at(listener.local_addr().unwrap().port());
        let (state, watched) = watch::channel(State::default());
        let shared = state.clone();
        let listener = RUNTIME.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let State { cuts, refusing, .. } = *watched.borrow();
                if !refusing {
                    tokio::spawn(link(client, target, cuts, shared.clone()));
                }
            }
        });
        Self { url, state, listener }
    }

    /// The server's URL by way of this proxy.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Closes the present links, and lets new ones through.
    pub fn cut(&self) {
        self.state.send_modify(|state| state.cuts += 1);
    }

    /// Closes the present links, and every new one until [`Proxy::heal`].
    pub fn refuse(&self) {
        self.state.send_modify(|state| (state.cuts, state.refusing) = (state.cuts + 1, true));
    }

    /// Holds all bytes, as a silent network does, until [`Proxy::heal`].
    pub fn stall(&self) {
        self.state.send_modify(|state| (state.stalled_up, state.stalled_down) = (true, true));
    }

    /// Holds only what the server sends: a command takes effect, and its answer doesn't come.
    pub fn stall_answers(&self) {
        self.state.send_modify(|state| state.stalled_down = true);
    }

    /// Holds only what the client sends: it still gets its deliveries, and can tell nobody.
    pub fn stall_commands(&self) {
        self.state.send_modify(|state| state.stalled_up = true);
    }

    /// Holds the answers on only those links over which the client sends `word` from now on.
    pub fn stall_answers_after(&self, word: &'static str) {
        self.state.send_modify(|state| state.stalled_after = Some(word));
    }

    pub fn has_seen_word(&self) -> bool {
        self.state.borrow().has_seen_word
    }

    pub fn heal(&self) {
        self.state.send_modify(|state| *state = State { cuts: state.cuts, ..State::default() });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn link(mut client: TcpStream, target: u16, cuts: u64, shared: watch::Sender<State>) {
    let mut state = shared.subscribe();
    let Ok(mut server) = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await else { return };
    client.set_nodelay(true).ok();
    server.set_nodelay(true).ok();
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let is_marked = AtomicBool::new(false);
    let look_for_word = |bytes: &[u8]| {
        let word = shared.borrow().stalled_after;
        if word.is_some_and(|word| String::from_utf8_lossy(bytes).contains(word)) {
            is_marked.store(true, Ordering::SeqCst);
            shared.send_modify(|state| state.has_seen_word = true);
        }
    };
    let holds_answers =
        |state: &State| state.stalled_down || (state.stalled_after.is_some() && is_marked.load(Ordering::SeqCst));
    let up = pass(from_client, to_server, state.clone(), look_for_word, |state| state.stalled_up);
    let down = pass(from_server, to_client, state.clone(), |_| {}, holds_answers);
    tokio::select! {
        biased;
        () = async { drop(state.wait_for(|state| state.cuts != cuts).await) } => {}
        () = up => {}
        () = down => {}
    }
}

async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<State>,
    look: impl Fn(&[u8]),
    is_stalled: impl Fn(&State) -> bool,
) {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        look(&buffer[..length]);
        let is_open = state.wait_for(|state| !is_stalled(state)).await.is_ok();
        if !is_open || length == 0 || to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
}
