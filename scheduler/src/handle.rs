//! How everything outside the loop reaches the cluster.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use fairq_common::indices::Indices;
use fairq_common::{JobId, Refusal};
use fairq_core::{Cluster, Sender};
use tokio::sync::{mpsc, oneshot, watch};

use crate::broker::{Heard, Outbox, Probe};
use crate::log_reads::LogReads;
use crate::monitor::Monitor;
use crate::store::{Store, Vitals};

/// Runs once the turn's commit is stored.
pub type Afterwards = Box<dyn FnOnce(&mut Cluster) + Send>;

pub enum Work {
    Worker(Heard),
    Probe(Probe),
    /// Runs in the turn.
    Change(Box<dyn FnOnce(&mut Cluster) -> Afterwards + Send>),
    Inspect(Afterwards),
    Retry(RetryPage),
}

pub struct RetryPage {
    pub job: JobId,
    pub tasks: Option<Indices>,
    pub sender: Sender,
    /// `None` for the first page.
    pub from: Option<u64>,
    /// Gets the position at which the next page starts, if there is one.
    pub done: oneshot::Sender<Result<Option<u64>, Refusal>>,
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
        store: Store,
        vitals: Arc<Vitals>,
        outbox: Outbox,
        leader: String,
        epoch: u64,
        monitor: Monitor,
    ) -> Self {
        Self(Arc::new(Shared {
            work,
            store,
            vitals,
            outbox,
            leader,
            epoch,
            monitor,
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
    pub async fn change<T: Send + 'static>(
        &self,
        change: impl FnOnce(&mut Cluster) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (done, result) = oneshot::channel();
        self.send(Work::Change(Box::new(move |cluster| {
            let result = change(cluster);
            Box::new(move |_| drop(done.send(result)))
        })));
        result.await.map_err(term_ended)?
    }

    /// Looks at the cluster when all that it holds is stored, and this scheduler is known to lead.
    pub async fn inspect<T: Send + 'static>(
        &self,
        look: impl FnOnce(&mut Cluster) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (done, result) = oneshot::channel();
        self.send(Work::Inspect(Box::new(move |cluster| drop(done.send(look(cluster))))));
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
