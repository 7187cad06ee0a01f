//! What a scheduler tells Prometheus.
//!
//! Timings are kept for the life of the process. All else is read from the loop's memory when it is
//! asked for, so it costs the loop nothing in between, and only the leader has it.

mod readings;

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;

use self::readings::{Readings, Sheet};
use crate::handle::{Handle, WeakHandle, lock};

/// Under Prometheus's default timeout. A loop that takes longer is waiting for Redis.
const LOOP_PATIENCE: Duration = Duration::from_secs(5);
/// How many scrapes may wait for the loop. Any further ones wait outside it, and give up.
const WAITING_SCRAPES: usize = 16;
const LATENCY_BUCKETS: [f64; 14] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0];
const WAIT_BUCKETS: [f64; 12] =
    [0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 43_200.0, 86_400.0, 604_800.0];

/// One scheduler, across its terms. Clones share it.
#[derive(Clone)]
pub struct Monitor(Arc<Inner>);

struct Inner {
    term: Mutex<WeakHandle>,
    dashboard: OnceLock<String>,
    scrapes: Arc<Semaphore>,
    scheduling: Histogram,
    commits: Histogram,
    waits: Histogram,
    lost_workers: Counter,
    terms: Counter,
}

pub struct Scrape {
    /// In the OpenMetrics text format.
    pub text: String,
    /// It describes a cluster that requires identity.
    pub is_private: bool,
}

impl Default for Monitor {
    fn default() -> Self {
        Self(Arc::new(Inner {
            term: Mutex::default(),
            dashboard: OnceLock::new(),
            scrapes: Arc::new(Semaphore::new(WAITING_SCRAPES)),
            scheduling: Histogram::new(LATENCY_BUCKETS),
            commits: Histogram::new(LATENCY_BUCKETS),
            waits: Histogram::new(WAIT_BUCKETS),
            lost_workers: Counter::default(),
            terms: Counter::default(),
        }))
    }
}

impl Monitor {
    /// Sets the URL that `ping` gives.
    pub fn advertise(&self, dashboard: String) {
        self.0.dashboard.get_or_init(|| dashboard);
    }

    pub(crate) fn dashboard(&self) -> Option<&String> {
        self.0.dashboard.get()
    }

    pub(crate) fn begin_term(&self, handle: &Handle) {
        *lock(&self.0.term) = handle.downgrade();
        self.0.terms.inc();
    }

    /// Notes a turn that changed something.
    pub(crate) fn note_turn(&self, scheduling: Duration, commit: Duration, tally: &fairq_core::Tally) {
        self.0.scheduling.observe(scheduling.as_secs_f64());
        self.0.commits.observe(commit.as_secs_f64());
        tally.waits_ms.iter().for_each(|ms| self.0.waits.observe(*ms as f64 / 1000.0));
        self.0.lost_workers.inc_by(tally.lost_workers);
    }

    pub async fn scrape(&self) -> Scrape {
        let readings = self.read_cluster().await;
        let mut registry = Registry::with_prefix("fairq");
        let Inner { scheduling, commits, waits, lost_workers, terms, .. } = &*self.0;
        registry.register("scheduling_seconds", "Time to apply what arrived in a turn and plan", scheduling.clone());
        registry.register("commit_seconds", "Time to store a turn in Redis", commits.clone());
        registry.register("job_wait_seconds", "Time from when a job could start until it did", waits.clone());
        registry.register("lost_workers", "Workers that this scheduler has given up", lost_workers.clone());
        registry.register("terms", "Times that this scheduler has begun to lead", terms.clone());
        let mut sheet = Sheet(&mut registry);
        sheet.gauges("version", "Always 1", [([("version", env!("CARGO_PKG_VERSION"))], 1.0)]);
        sheet.gauge("leader", "1 while this scheduler leads and reaches Redis", u8::from(readings.is_some()).into());
        if let Some(readings) = &readings {
            readings.write(&mut sheet);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String takes any text");
        Scrape { text, is_private: readings.is_some_and(|readings| readings.require_identity) }
    }

    async fn read_cluster(&self) -> Option<Readings> {
        let handle = lock(&self.0.term).upgrade()?;
        let readings = async {
            let (room, memory) = (self.0.scrapes.clone().acquire_owned().await.ok()?, handle.vitals.memory());
            let read = handle.inspect(move |cluster| {
                drop(room);
                Ok(Readings::of(cluster, memory))
            });
            read.await.ok()
        };
        tokio::time::timeout(LOOP_PATIENCE, readings).await.ok()?
    }
}
