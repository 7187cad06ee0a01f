//! How everything outside the loop reaches the cluster.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use fairq_common::indices::Indices;
use fairq_common::request::Update;
use fairq_common::{JobId, Refusal};
use fairq_core::{Applied, Command, Query, Sender};
use tokio::sync::{mpsc, oneshot, watch};

use crate::broker::{Heard, Outbox, Probe};
use crate::files::Files;
use crate::log_reads::LogReads;
use crate::monitor::Monitor;
use crate::secret_key::SecretKey;
use crate::store::{Store, Vitals};
use crate::term::Site;

/// Runs once the turn's commit is stored.
pub type Afterwards = Box<dyn FnOnce(Query<'_>) + Send>;

pub enum Work {
    Worker(Heard),
    Probe(Probe),
    /// The function takes the command's result.
    Change(Command, Box<dyn FnOnce(Result<Applied, Refusal>) -> Afterwards + Send>),
    Inspect(Afterwards),
    Retry(RetryPage),
}

/// Work on a job that may have to be fetched from the store.
#[derive(Default)]
pub struct RetryPage {
    pub job: JobId,
    pub tasks: Option<Indices>,
    pub sender: Sender,
    pub update: Update,
    /// It only gives a finished job its `update`.
    pub only_updates: bool,
    /// The position at which this page starts, or `None` for a retry that has just been asked for.
    pub from: Option<u64>,
    /// It is told when the last page is stored.
    pub done: Option<oneshot::Sender<Result<(), Refusal>>>,
}

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

/// A handle that doesn't keep its term's connections open.
#[derive(Default)]
pub struct WeakHandle(Weak<Shared>);

impl WeakHandle {
    pub fn upgrade(&self) -> Option<Handle> {
        self.0.upgrade().map(Handle)
    }
}

pub struct Shared {
    work: mpsc::UnboundedSender<Work>,
    /// It has a pool of connections, so that a read waits neither for a commit nor for another read.
    pub store: Store,
    pub vitals: Arc<Vitals>,
    pub outbox: Outbox,
    pub leader: String,
    pub epoch: u64,
    pub monitor: Monitor,
    pub files: Files,
    pub secret_key: Option<Arc<SecretKey>>,
    watchers: Mutex<HashMap<JobId, watch::Sender<()>>>,
    pub log_reads: Mutex<LogReads>,
}

impl std::ops::Deref for Handle {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn term_ended<E>(_: E) -> Refusal {
    Refusal::new("unavailable", "the scheduler is handing over; send it again")
}

impl Handle {
    pub fn new(
        work: mpsc::UnboundedSender<Work>,
        site: &Site,
        vitals: Arc<Vitals>,
        outbox: Outbox,
        epoch: u64,
    ) -> Self {
        Self(Arc::new(Shared {
            work,
            store: Store::pooled(&site.redis, site.endpoint.namespace()),
            vitals,
            outbox,
            leader: site.name.clone(),
            epoch,
            monitor: site.monitor.clone(),
            files: Files::new(site.objects.clone()),
            secret_key: site.secret_key.clone(),
            watchers: Mutex::default(),
            log_reads: Mutex::default(),
        }))
    }

    pub fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.0))
    }

    /// If the loop has ended, whoever waits for the work is told by its being dropped.
    pub fn send(&self, work: Work) {
        self.work.send(work).ok();
    }

    pub fn has_ended(&self) -> bool {
        self.work.is_closed()
    }

    /// Changes the cluster, and gives the result once the change is stored.
    pub async fn change(&self, command: Command) -> Result<Applied, Refusal> {
        self.change_and_look(command, |applied, _| Ok(applied)).await
    }

    /// Changes the cluster, and looks at it once the change is stored.
    pub async fn change_and_look<T: Send + 'static>(
        &self,
        command: Command,
        look: impl FnOnce(Applied, Query<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (done, result) = oneshot::channel();
        self.send(Work::Change(command, Box::new(move |applied| answering(done, move |query| look(applied?, query)))));
        result.await.map_err(term_ended)?
    }

    /// Looks at the cluster when all that it holds is stored, and this scheduler is known to lead.
    pub async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(Query<'_>) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (done, result) = oneshot::channel();
        self.send(Work::Inspect(answering(done, look)));
        result.await.map_err(term_ended)?
    }

    /// Changes whenever the job does.
    pub fn watch_job(&self, id: JobId) -> watch::Receiver<()> {
        lock(&self.watchers).entry(id).or_default().subscribe()
    }

    pub fn wake_watchers(&self, jobs: &[JobId]) {
        let watchers = lock(&self.watchers);
        if !watchers.is_empty() {
            for watcher in jobs.iter().filter_map(|id| watchers.get(id)) {
                watcher.send_replace(());
            }
        }
    }

    /// Forgets the watchers and log readers that have stopped waiting.
    pub fn prune(&self) {
        lock(&self.watchers).retain(|_, watcher| !watcher.is_closed());
        lock(&self.log_reads).prune();
    }
}

/// A query can't change the cluster, so one that panics costs only its own answer.
fn answering<T: Send + 'static>(
    done: oneshot::Sender<Result<T, Refusal>>,
    look: impl FnOnce(Query<'_>) -> Result<T, Refusal> + Send + 'static,
) -> Afterwards {
    Box::new(move |query| {
        drop(done.send(catch_unwind(AssertUnwindSafe(|| look(query))).unwrap_or_else(internal_error)))
    })
}

/// The refusal of a message that caused a panic off the loop. If the panic ended the term instead,
/// the broker would hand the same message to every next leader.
pub fn internal_error<T, P>(_panic: P) -> Result<T, Refusal> {
    Err(Refusal::new(
        "internal",
        "the scheduler failed on this message, which is a bug in fairq; its log has the cause",
    ))
}
