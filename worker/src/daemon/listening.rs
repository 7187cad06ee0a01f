//! The sockets on which the daemon listens for its keepers.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::{fs, io};

use tokio::net::UnixStream;
use tokio::sync::Notify;

use super::files::off_loop;
use crate::clock::ms;
use crate::state::StateDir;

/// It has no socket until it is needed.
pub struct Listening(Arc<Notify>);

impl Listening {
    pub fn start(state: StateDir, name: &'static str, serve: impl Fn(UnixStream) + Send + 'static) -> Self {
        let is_needed = Arc::new(Notify::new());
        tokio::spawn(listen(state, name, serve, is_needed.clone()));
        Self(is_needed)
    }

    /// Makes sure that the socket is there, also if somebody has deleted it.
    pub fn expect_keepers(&self) {
        self.0.notify_one();
    }
}

async fn listen(state: StateDir, name: &'static str, serve: impl Fn(UnixStream), is_needed: Arc<Notify>) {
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
                match off_loop(move || bind(&state, name, is_own)).await.and_then(|new| new.map(TryInto::try_into).transpose()) {
                    Ok(new) => listener = new.or(listener),
                    Err(error) => {
                        tracing::warn!("can't make the socket transfers/{name}: {error}");
                        tokio::time::sleep(ms(5000)).await;
                        is_needed.notify_one();
                    }
                }
            }
            accepted = accept => match accepted {
                Ok((stream, _)) => serve(stream),
                Err(_out_of_descriptors) => tokio::time::sleep(ms(100)).await,
            },
        }
    }
}

/// Gives `None` if this daemon's own socket is still there.
fn bind(state: &StateDir, name: &str, is_own: bool) -> io::Result<Option<UnixListener>> {
    state.with_relay_socket(name, |path| {
        if is_own && path.exists() {
            return Ok(None);
        }
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true).map(|()| Some(listener))
    })
}
