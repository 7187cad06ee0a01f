//! Keeps the daemon's work on files off its loop, so that heartbeats and cancels go on while a disk hangs.

use std::path::PathBuf;
use std::sync::mpsc;
use std::{fs, io, thread};

use fairq_common::units;
use tokio::sync::oneshot;

use crate::clock::ms;
use crate::host_fault::HANG;

/// Makes a blocking call on another thread. If it hangs, the thread is left to it.
pub async fn off_loop<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    match tokio::time::timeout(HANG, tokio::task::spawn_blocking(call)).await {
        Ok(joined) => joined?,
        Err(_) => Err(hang()),
    }
}

pub fn hang() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("no answer for {}", units::duration(HANG.as_millis() as u64)))
}

/// A thread that deletes records and shared scripts. While it hangs the worker takes no work, so its
/// queue holds at most the files of the allocations that the worker had.
#[derive(Clone)]
pub struct Deleter(mpsc::Sender<Request>);

enum Request {
    Delete(PathBuf),
    Confirm(oneshot::Sender<()>),
}

impl Deleter {
    pub fn start() -> io::Result<Self> {
        let (sender, requests) = mpsc::channel();
        thread::Builder::new().name("fairq-deleter".into()).spawn(move || {
            for request in requests {
                match request {
                    Request::Delete(path) => _ = fs::remove_file(path),
                    Request::Confirm(done) => _ = done.send(()),
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn delete(&self, path: PathBuf) {
        let _ = self.0.send(Request::Delete(path));
    }

    /// Waits a moment for the deletions that have been asked for.
    pub async fn flush(&self) {
        let (done, confirmed) = oneshot::channel();
        let _ = self.0.send(Request::Confirm(done));
        let _ = tokio::time::timeout(ms(2000), confirmed).await;
    }
}
