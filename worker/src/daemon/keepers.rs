//! Starts keepers and reaches them. Each has a task that carries its messages, and that sweeps up
//! after it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fairq_common::protocol::Token;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;

use super::{Event, Events, sweep};
use crate::cgroup::Cgroup;
use crate::container::{Order, engine};
use crate::keeper;
use crate::state::{self, StateDir};
use crate::wire::{self, FromKeeper, ToKeeper};

#[derive(Clone)]
pub struct Keepers {
    pub state: StateDir,
    pub cgroup: Option<PathBuf>,
    pub events: Events,
}

/// Sends to one keeper, in order, without waiting.
pub struct Mailbox(mpsc::UnboundedSender<Vec<u8>>);

impl Mailbox {
    pub fn send(&self, message: &ToKeeper) {
        // If the keeper has died, that is reported as an event.
        let _ = self.0.send(wire::line(message));
    }
}

impl Keepers {
    /// The keeper inherits its socket, so it can be written to before it has started.
    pub fn spawn(&self, id: Token) -> io::Result<Mailbox> {
        let spawn = || {
            let (listener, stream) =
                self.state.with_socket(id, |path| Ok((UnixListener::bind(path)?, UnixStream::connect(path)?)))?;
            // Only a keeper that crashes writes here.
            let log = state::private_file().append(true).open(self.state.0.join("keepers.log"));
            // Not the path of the program: an upgrade may have replaced that.
            let mut command = Command::new("/proc/self/exe");
            command.arg0(keeper::PROGRAM).arg(&self.state.0).arg(id.to_string());
            command.env_clear().envs(keeper::inherited_variables()).current_dir("/");
            command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(log.map_or(Stdio::null(), Into::into));
            command.spawn().map(|_reaped_on_sigchld| stream)
        };
        spawn().map(|stream| self.attend(id, Some(stream))).inspect_err(|_| self.state.remove_keeper(id))
    }

    /// Reaches a keeper of an earlier daemon. One that has died is swept up like any other.
    pub fn reconnect(&self, id: Token) -> Mailbox {
        self.attend(id, self.state.with_socket(id, |path| UnixStream::connect(path)).ok())
    }

    fn attend(&self, id: Token, stream: Option<UnixStream>) -> Mailbox {
        let (mailbox, outgoing) = mpsc::unbounded_channel();
        let Self { state, cgroup, events } = self.clone();
        tokio::spawn(async move {
            let mut pid = None;
            if let Some(stream) = stream {
                // However it ends, the keeper is of no further use.
                let _ = converse(id, stream, outgoing, &events, &mut pid).await;
            }
            let _ = events.send(Event::HungUp(id));
            // A keeper that leaves in good order removes its socket.
            if state.socket(id).exists() {
                sweep::sweep(id, pid, cgroup.as_deref()).await;
                if let Some(order) = Order::read(&state.order_file(id)) {
                    engine::clear(&order, |warning| tracing::warn!("{warning}")).await;
                }
                state.remove_keeper(id);
            }
            let _ = events.send(Event::Gone(id));
            if let Some(base) = cgroup {
                sweep::remove_cgroup(Cgroup::of(&base, id)).await;
            }
        });
        Mailbox(mailbox)
    }
}

async fn converse(
    id: Token,
    stream: UnixStream,
    mut outgoing: mpsc::UnboundedReceiver<Vec<u8>>,
    events: &Events,
    keeper_pid: &mut Option<i32>,
) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let (reader, mut writer) = tokio::net::UnixStream::from_std(stream)?.into_split();
    let write = async {
        while let Some(mut bytes) = outgoing.recv().await {
            // Written together, so that a keeper sees a stop before it starts what is stopped.
            while let Ok(more) = outgoing.try_recv() {
                bytes.extend(more);
            }
            if writer.write_all(&bytes).await.is_err() {
                break;
            }
        }
        // Whatever the keeper still said must be read.
        std::future::pending().await
    };
    let read = async {
        let mut lines = BufReader::new(reader).split(b'\n');
        while let Some(line) = lines.next_segment().await? {
            let Ok(message) = serde_json::from_slice(&line) else { continue };
            if let FromKeeper::Hello { pid, .. } = message {
                *keeper_pid = Some(pid);
            }
            let _ = events.send(Event::Heard(id, Box::new(message)));
        }
        Ok(())
    };
    tokio::select! {
        ended = read => ended,
        never = write => never,
    }
}
