//! One term as leader: loads the cluster, then runs the loop and its duties until one fails.

use std::path::PathBuf;
use std::sync::Arc;

use std::time::{Duration, Instant};

use anyhow::anyhow;
use fairq_common::Endpoint;
use fairq_common::amqp::Names;
use fairq_core::{Applied, Command, Facilities};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::broker::{self, Links};
use crate::clock::Clock;
use crate::files::{self, Objects};
use crate::handle::Handle;
use crate::leader::Leader;
use crate::secret_key::SecretKey;
use crate::store::{self, Address, Lease, Preload, Store};

const CONFIG_CHECK: Duration = Duration::from_secs(1);
/// How long a scheduler that is told to stop spends on finishing its turn.
const LAST_TURN: Duration = Duration::from_secs(2);

/// What stays the same from term to term.
pub struct Site {
    pub endpoint: Endpoint,
    pub redis: Address,
    pub config: Option<PathBuf>,
    pub name: String,
    pub owner: Option<String>,
    pub monitor: crate::Monitor,
    pub objects: Option<Objects>,
    pub secret_key: Option<Arc<SecretKey>>,
    /// Where the file store is served.
    pub files_runtime: tokio::runtime::Handle,
}

/// Ends well only on `stop`.
pub async fn lead(
    site: &Site,
    links: Links,
    lease_store: &Store,
    lease: Lease,
    preload: Preload,
    mut stop: watch::Receiver<bool>,
) -> anyhow::Result<()> {
    let (began, clock) = (Instant::now(), Clock::starting_at(lease.acquired_at));
    let new_store = || Store::new(&site.redis, site.endpoint.namespace());
    let mut duties: JoinSet<anyhow::Result<()>> = JoinSet::new();
    let renewer = lease_store.clone();
    duties.spawn(async move { store::keep(&renewer, lease).await });

    // One connection, so that the lineage is that of the server whose data is loaded.
    let store = new_store();
    let (vitals, lineage) = store.examine().await?;
    let (mut cluster, last_commit) = store.load(lease, &lineage, preload).await?;
    let (vitals, watcher) = (Arc::new(vitals), new_store());
    let watched = vitals.clone();
    duties.spawn(async move { watcher.watch(&watched, &lineage).await });
    if let Some(path) = &site.config {
        log_config(
            path,
            crate::read_config(path).and_then(|config| Ok(cluster.apply(Command::ApplyConfigFile(Box::new(config)))?)),
        );
    }
    let facilities = Facilities { has_file_store: site.objects.is_some(), has_secret_key: site.secret_key.is_some() };
    cluster.apply(Command::Equip(facilities)).ok();
    let names = Arc::new(Names::new(site.endpoint.namespace()));
    let (work, inbox) = mpsc::unbounded_channel();
    let (submit, submissions) = mpsc::unbounded_channel();
    let (outbox, mut publisher) = broker::Outbox::start(links.out.clone(), site.endpoint.clone(), names.clone());
    let handle = Handle::new(work, site, vitals, outbox, lease.epoch);
    site.monitor.begin_term(&handle);
    // Reports are listened for before the first turn asks the workers for them.
    duties.spawn(broker::hear_workers(&links, &names, handle.clone()).await?);
    let senders = broker::Senders { names, login: site.endpoint.login().into(), owner: site.owner.clone() };
    duties.spawn_on(files::serve(site.endpoint.clone(), senders.clone(), handle.clone()), &site.files_runtime);
    duties.spawn(crate::relays::serve(site.endpoint.clone(), senders.clone(), handle.clone()));
    duties.spawn(broker::take_clients_messages(&links, senders.clone(), handle.clone(), submit.clone()).await?);
    duties.spawn(broker::take_submissions(&links, senders, submit, lease.epoch).await?);
    if let Some(path) = site.config.clone() {
        duties.spawn(watch_config(path, handle.clone()));
    }
    tracing::info!(name = site.name, epoch = lease.epoch, loaded_in = ?began.elapsed(), "leading");

    let clock = clock.at_least(cluster.query().now());
    let leader = Leader::new(cluster, store, last_commit, clock, handle);
    let mut turns = JoinSet::new();
    turns.spawn(leader.run(inbox, submissions, stop.clone()));
    let ended = tokio::select! {
        Some(ended) = turns.join_next() => ended?,
        Some(ended) = duties.join_next() => ended?.and(Err(anyhow!("the broker ended a subscription"))),
        Some(ended) = publisher.join_next() => ended?,
        () = async { drop(stop.wait_for(|stop| *stop).await); sleep(LAST_TURN).await } => Ok(()),
    };
    // What has been committed should be acknowledged, or a message without a key is admitted twice.
    turns.shutdown().await;
    duties.shutdown().await;
    timeout(LAST_TURN, publisher.join_all()).await.ok();
    links.close().await;
    if *stop.borrow() { Ok(()) } else { ended }
}

async fn watch_config(path: PathBuf, handle: Handle) -> anyhow::Result<()> {
    let mut known = tokio::fs::read(&path).await.ok();
    let mut previous = known.clone();
    loop {
        sleep(CONFIG_CHECK).await;
        let bytes = tokio::fs::read(&path).await.ok();
        // A file that is being written may be empty or cut short, and still be valid.
        // One that stays empty is more likely a full disk than a wish to drop every setting.
        if bytes != known && bytes == previous && bytes.as_ref().is_none_or(|bytes| !bytes.is_empty()) {
            known.clone_from(&bytes);
            let applied = async {
                let config = crate::read_config(&path)?;
                Ok(handle.change(Command::ApplyConfigFile(Box::new(config))).await?)
            };
            log_config(&path, applied.await);
        }
        previous = bytes;
    }
}

fn log_config(path: &std::path::Path, applied: anyhow::Result<Applied>) {
    match applied {
        Ok(Applied::Done) => tracing::info!(file = %path.display(), "configuration applied"),
        Ok(_) => {}
        Err(error) => tracing::error!("the configuration stays as it was: {error:#}"),
    }
}
