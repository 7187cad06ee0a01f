//! The scheduler daemon: the I/O around [`fairq_core`].
//!
//! A scheduler connects to the broker, stands by until it holds the lease, and then leads for one
//! *term*. A term ends when the lease or a connection to the broker is lost, or when Redis refuses a
//! commit. Nothing is repaired in place: the next term loads the cluster anew.

mod answers;
mod broker;
mod clock;
mod fair_queue;
mod files;
mod handle;
mod leader;
mod log_reads;
mod monitor;
#[doc(hidden)]
mod post;
mod relays;
mod secret_key;
pub mod store;
mod term;

use std::path::PathBuf;

use anyhow::Context;
use fairq_common::Endpoint;
use fairq_common::amqp::Backoff;
use fairq_common::config::Config;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub use self::monitor::{Monitor, Scrape};
use self::store::{Address, Preload, Store};
use self::term::Site;

pub struct Options {
    pub endpoint: Endpoint,
    /// The URL of Redis.
    pub redis: String,
    /// A cluster.toml, applied whenever it has changed.
    pub config: Option<PathBuf>,
    /// The user of the messages that name none, and come with the scheduler's own broker account or with none.
    pub owner: Option<String>,
    pub monitor: Monitor,
    /// The file store: a folder, or the URL of a bucket.
    pub files: Option<String>,
    /// The file whose text seals secrets.
    pub secret_key: Option<PathBuf>,
}

/// Leads or stands by until SIGTERM or SIGINT.
pub async fn run(options: Options) -> anyhow::Result<()> {
    if let Some(path) = &options.config {
        read_config(path)?;
    }
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let site = Site {
        redis: Address::parse(&options.redis)?,
        objects: options.files.map(|place| files::Objects::open(&place, options.endpoint.namespace())).transpose()?,
        secret_key: options.secret_key.as_deref().map(secret_key::SecretKey::read).transpose()?.map(Into::into),
        files_runtime: start_files_runtime()?,
        endpoint: options.endpoint,
        config: options.config,
        owner: options.owner,
        monitor: options.monitor,
        name: format!("{host}:{}", std::process::id()),
    };
    let mut stop = stop_signal()?;
    let store = Store::new(&site.redis, site.endpoint.namespace());
    // Containers can share a host name and a pid.
    let holder = format!("{} ({:08x})", site.name, fastrand::u32(..));
    let mut backoff = Backoff::default();
    loop {
        let (mut preload, reader) = (Preload::default(), Store::new(&site.redis, site.endpoint.namespace()));
        let ready = async {
            store.check_fitness().await?;
            loop {
                let links = broker::Links::open(&site.endpoint).await;
                tokio::select! {
                    lease = store::campaign(&store, &holder) => break anyhow::Ok((links, lease?)),
                    () = links.failed() => {}
                    () = files::announce(&site, &links.out) => {}
                    never = preload.keep_up(&reader) => match never {},
                }
            }
        };
        let (links, lease) = tokio::select! {
            ready = ready => ready?,
            _ = stop.wait_for(|stop| *stop) => return Ok(()),
        };
        drop(reader);
        let began = std::time::Instant::now();
        let ended = term::lead(&site, links, &store, lease, preload, stop.clone()).await;
        store::resign(&store, lease).await;
        match ended {
            Ok(()) => return Ok(()),
            Err(error) => tracing::warn!("no longer leading: {error:#}"),
        }
        if began.elapsed().as_secs() > 5 {
            backoff.reset();
        }
        backoff.wait().await;
    }
}

/// Gives the file store a thread, which takes none of scheduling's time when the machine is short of cores.
fn start_files_runtime() -> std::io::Result<tokio::runtime::Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let serve = move || {
        // On Linux, `nice` changes only the calling thread, and the threads that it starts.
        rustix::process::nice(5).ok();
        runtime.block_on(std::future::pending::<()>());
    };
    std::thread::Builder::new().name("files".into()).spawn(serve).map(|_| handle)
}

fn read_config(path: &std::path::Path) -> anyhow::Result<Config> {
    let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
    Config::parse(&bytes).with_context(|| path.display().to_string())
}

fn stop_signal() -> std::io::Result<watch::Receiver<bool>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (sender, receiver) = watch::channel(false);
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        sender.send_replace(true);
        sender.closed().await;
    });
    Ok(receiver)
}
