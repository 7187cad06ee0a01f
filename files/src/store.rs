//! The file store as a blocking caller sees it. A few threads carry its requests, so that several are on their way.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{future, thread};

use fairq_common::Refusal;
use fairq_common::files::{Digest, Manifest, Op, Reply};
use futures_util::FutureExt;

/// How many blobs of one transfer are on their way at once. It bounds the transfer's memory, here and in the broker.
pub(crate) const WINDOW: usize = 12;
const STOP_CHECK: Duration = Duration::from_millis(50);

type Answer = Result<Reply, Refusal>;

type Ask = dyn Fn(Op, &[u8]) -> Answer + Send + Sync;
/// What one of the threads is to do.
type Errand = Box<dyn FnOnce(&Ask) + Send>;

pub struct Store {
    errands: mpsc::Sender<Errand>,
    pub(crate) control: Arc<Control>,
}

/// Lets another thread follow a transfer, and stop it.
#[derive(Default)]
pub struct Control {
    is_stopped: AtomicBool,
    listed: AtomicU64,
    /// The bytes that have been read for their digests, and that have been sent or received.
    pub read: AtomicU64,
    pub moved: AtomicU64,
    /// The bytes that must be sent or received, as far as that is known.
    pub to_move: AtomicU64,
}

pub(crate) struct Pending(mpsc::Receiver<Answer>);

impl Control {
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    pub fn check(&self) -> Result<(), Refusal> {
        if self.is_stopped.load(Ordering::Relaxed) { Err(stopped()) } else { Ok(()) }
    }

    /// It grows for as long as the transfer gets on.
    pub fn progress(&self) -> u64 {
        [&self.listed, &self.read, &self.moved].iter().map(|count| count.load(Ordering::Relaxed)).sum()
    }

    pub(crate) fn step(&self) -> Result<(), Refusal> {
        self.listed.fetch_add(1, Ordering::Relaxed);
        self.check()
    }
}

impl Store {
    /// `ask` must outlast outages, and check the digest of a blob that it gets.
    pub fn start(
        control: Arc<Control>,
        ask: impl Fn(Op, &[u8]) -> Answer + Send + Sync + 'static,
    ) -> Result<Self, Refusal> {
        let (errands, waiting) = mpsc::channel::<Errand>();
        let shared = Arc::new((Mutex::new(waiting), ask));
        for _ in 0..WINDOW {
            let shared = shared.clone();
            let carry = move || {
                let next = || shared.0.lock().ok()?.recv().ok();
                while let Some(errand) = next() {
                    errand(&shared.1);
                }
            };
            let started = thread::Builder::new().name("fairq-files".into()).spawn(carry);
            started.map_err(|error| Refusal::new("unavailable", format!("can't start a thread: {error}")))?;
        }
        Ok(Self { errands, control })
    }

    pub fn ask(&self, op: Op) -> Answer {
        self.wait(self.send(op, Vec::new()))
    }

    pub fn manifest(&self, tree: Digest) -> Result<Manifest, Refusal> {
        let get = |digest| future::ready(self.ask(Op::Get { digest, tree: Some(tree) }).map(|reply| reply.bytes));
        Manifest::load(tree, get).now_or_never().expect("its futures are all ready")
    }

    pub(crate) fn send(&self, op: Op, bytes: Vec<u8>) -> Pending {
        self.begin(move |ask| ask(op, &bytes))
    }

    /// Sends a blob, unless the store has it.
    pub(crate) fn offer(&self, digest: Digest, bytes: Vec<u8>) -> Pending {
        let (control, size) = (self.control.clone(), bytes.len() as u64);
        self.begin(move |ask| match ask(Op::Missing { blobs: vec![digest] }, &[])? {
            found if found.missing.as_ref().is_some_and(Vec::is_empty) => {
                control.to_move.fetch_sub(size, Ordering::Relaxed);
                Ok(found)
            }
            _ => ask(Op::Put { digest: Some(digest) }, &bytes)
                .inspect(|_| _ = control.moved.fetch_add(size, Ordering::Relaxed)),
        })
    }

    fn begin(&self, errand: impl FnOnce(&Ask) -> Answer + Send + 'static) -> Pending {
        let (answer, pending) = mpsc::channel();
        let _ = self.errands.send(Box::new(move |ask| _ = answer.send(errand(ask))));
        Pending(pending)
    }

    pub(crate) fn wait(&self, pending: Pending) -> Answer {
        loop {
            self.control.check()?;
            match pending.0.recv_timeout(STOP_CHECK) {
                Err(RecvTimeoutError::Timeout) => {}
                answer => return answer.map_err(|_| stopped())?,
            }
        }
    }
}

fn stopped() -> Refusal {
    Refusal::new("unavailable", "the transfer was stopped")
}
