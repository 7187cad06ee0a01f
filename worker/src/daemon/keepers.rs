//! Starts keepers and reaches them. Each has a task that carries its messages, and that cleans up
//! after it.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use fairq_common::Reason;
use fairq_common::protocol::Token;
use fairq_common::reason::Code;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Semaphore;

use super::files::{self, off_loop};
use super::mailbox::Mailbox;
use super::{Event, Events, sweep};
use crate::cgroup::Cgroup;
use crate::container::{Order, engine};
use crate::host_fault::HANG;
use crate::keeper;
use crate::state::{self, StateDir};
use crate::wire::FromKeeper;

/// Each start of a keeper takes a thread, so only a few go on at a time.
static STARTS: Semaphore = Semaphore::const_new(4);
/// `keepers.log` is emptied when it has grown beyond this.
const CRASH_LOG_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Keepers {
    pub state: StateDir,
    pub cgroup: Option<PathBuf>,
    pub events: Events,
}

impl Keepers {
    /// The keeper can be sent messages at once. If it can't be started, [`Event::NotStarted`] says so.
    pub fn spawn(&self, id: Token) -> Mailbox {
        let (keepers, mailbox) = (self.clone(), Mailbox::default());
        let outgoing = mailbox.clone();
        tokio::spawn(async move {
            let greeted = match keepers.start(id).await {
                Ok(stream) => keepers.exchange(id, stream, outgoing).await.ok_or_else(|| {
                    io::Error::other("it ended before it answered; keepers.log in the state directory may say why")
                }),
                Err(error) => Err(error),
            };
            match greeted {
                Ok(pid) => keepers.clean_up(id, Some(pid)).await,
                // A keeper greets before it reads any order, so this one has started nothing.
                Err(error) => {
                    let message = format!("can't start a keeper in {}: {error}", keepers.state.keepers().display());
                    let _ = keepers.events.send(Event::NotStarted(id, Reason::new(Code::SpawnFailed, message))).await;
                    if error.kind() != io::ErrorKind::TimedOut {
                        keepers.remove_files(id).await;
                    }
                }
            }
        });
        mailbox
    }

    /// Reaches a keeper of an earlier daemon. One that has died is cleaned up like any other.
    pub fn reconnect(&self, id: Token) -> Mailbox {
        let (keepers, mailbox) = (self.clone(), Mailbox::default());
        let (outgoing, stream) = (mailbox.clone(), self.state.with_socket(id, |path| UnixStream::connect(path)));
        tokio::spawn(async move {
            let pid = match stream {
                Ok(stream) => keepers.exchange(id, stream, outgoing).await,
                Err(_) => None,
            };
            keepers.clean_up(id, pid).await;
        });
        mailbox
    }

    /// Reads what a keeper that is gone had stored of its allocation, and sends [`Event::Orphaned`].
    pub fn read_last_record(&self, token: Token) {
        let Self { state, events, .. } = self.clone();
        tokio::spawn(async move {
            let record = off_loop(move || Ok(state.record(token))).await.ok().flatten();
            let _ = events.send(Event::Orphaned(token, record.map(|record| Box::new(record.report)))).await;
        });
    }

    async fn start(&self, id: Token) -> io::Result<UnixStream> {
        let turn = tokio::time::timeout(HANG * 3, STARTS.acquire()).await.map_err(|_| files::hang())?;
        let state = self.state.clone();
        // The thread keeps the turn, so a hung disk holds only a few threads.
        off_loop(move || start_process(&state, id).inspect(|_| drop(turn))).await
    }

    /// Carries messages both ways until the keeper hangs up. Gives its pid, if it has greeted.
    async fn exchange(&self, id: Token, stream: UnixStream, outgoing: Mailbox) -> Option<i32> {
        stream.set_nonblocking(true).ok()?;
        let (reader, mut writer) = tokio::net::UnixStream::from_std(stream).ok()?.into_split();
        let write = async {
            outgoing.deliver(&mut writer).await;
            // Whatever the keeper still said must be read.
            std::future::pending().await
        };
        let read = async {
            let (mut lines, mut keeper_pid) = (BufReader::new(reader).split(b'\n'), None);
            while let Ok(Some(line)) = lines.next_segment().await {
                let Ok(message) = serde_json::from_slice(&line) else { continue };
                if let FromKeeper::Hello { pid, .. } = message {
                    keeper_pid = Some(pid);
                }
                let _ = self.events.send(Event::Heard(id, Box::new(message))).await;
            }
            keeper_pid
        };
        tokio::select! {
            pid = read => pid,
            never = write => never,
        }
    }

    async fn clean_up(&self, id: Token, pid: Option<i32>) {
        let _ = self.events.send(Event::HungUp(id)).await;
        // A keeper that leaves in good order removes its socket.
        let (socket, order) = (self.state.socket(id), self.state.order_file(id));
        if off_loop(move || Ok(socket.exists())).await.unwrap_or(true) {
            sweep::sweep(id, pid, self.cgroup.as_deref()).await;
            if let Ok(Some(order)) = off_loop(move || Ok(Order::read(&order))).await {
                engine::clear(&order, |warning| tracing::warn!("{warning}")).await;
            }
            self.remove_files(id).await;
        }
        let _ = self.events.send(Event::Gone(id)).await;
        if let Some(base) = &self.cgroup {
            sweep::remove_cgroup(Cgroup::of(base, id)).await;
        }
    }

    async fn remove_files(&self, id: Token) {
        let state = self.state.clone();
        let remove = move || {
            state.remove_keeper(id);
            Ok(())
        };
        // If the disk hangs, the next daemon finds the socket and tries again.
        let _ = off_loop(remove).await;
    }
}

/// The keeper inherits its socket, so it can be written to before it has started.
fn start_process(state: &StateDir, id: Token) -> io::Result<UnixStream> {
    let connect = || state.with_socket(id, |path| Ok((UnixListener::bind(path)?, UnixStream::connect(path)?)));
    let (listener, stream) = state::in_folder(&state.socket(id), connect)?;
    // Only a keeper that crashes writes to this log.
    let log = state::private_file().append(true).open(state.0.join("keepers.log")).inspect(|log| {
        if log.metadata().is_ok_and(|log| log.len() > CRASH_LOG_BYTES) {
            let _ = log.set_len(0);
        }
    });
    // The program's path is not used, since an upgrade may have replaced the file there.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(keeper::PROGRAM).arg(&state.0).arg(id.to_string());
    command.env_clear().envs(keeper::inherited_variables()).current_dir("/");
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(log.map_or(Stdio::null(), Into::into));
    command.spawn().map(|_reaped_on_sigchld| stream)
}
