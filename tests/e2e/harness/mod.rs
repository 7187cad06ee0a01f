//! A cluster of real processes for one test, with a blocking API that panics on failure.
//!
//! ```ignore
//! let cluster = Cluster::new();                 // or Cluster::start(): with a scheduler and "w1"
//! let scheduler = cluster.scheduler().config("half_life = '1h'").start();
//! let worker = cluster.worker("w1").args(["--fake-gpus", "2x24GiB"]).start();
//! let id = cluster.submit(json!({"command": "echo hi", "gpus": 1}));
//! scheduler.kill();
//! scheduler.restart();
//! assert_eq!(cluster.wait(id)["state"], "succeeded");
//! assert_eq!(cluster.stdout(id), "hi\n");
//! ```
//!
//! Each cluster has its own namespace and directory. Dropping it ends every process that came of
//! it, and prints their logs if the test failed.

mod asking;
mod daemon;
mod processes;
mod proxy;
mod publishing;
mod raw_amqp;
mod services;
mod waiting;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use fairq_common::{Client, Endpoint};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub use self::daemon::{Daemon, Launch, Output};
pub use self::processes::is_alive;
pub use self::proxy::Proxy;
pub use self::publishing::{Inbox, Reply};
pub use self::raw_amqp::RawProperties;
use self::services::Services;
pub use self::services::{Service, wait_until_queues_are_stored};
pub use self::waiting::{DEADLINE, eventually, eventually_within};

pub struct Cluster {
    pub namespace: String,
    dir: PathBuf,
    services: Option<Arc<Services>>,
    outside_url: Option<String>,
    client: OnceLock<Client>,
    daemons: Mutex<Vec<Daemon>>,
}

impl Cluster {
    /// With a scheduler, and a worker `w1` of four cores and no card.
    pub fn start() -> Self {
        let cluster = Self::new();
        cluster.scheduler().start();
        cluster.worker("w1").start();
        cluster
    }

    /// With no daemon yet, on the RabbitMQ and Redis that all tests share.
    pub fn new() -> Self {
        Self::on(Services::shared())
    }

    /// With no daemon yet, on servers of its own, which the test may kill and pause.
    pub fn private() -> Self {
        Self::private_with("", "")
    }

    /// The arguments are further lines of rabbitmq.conf and redis.conf.
    pub fn private_with(broker_config: &str, redis_config: &str) -> Self {
        Self::on(Services::private(Some(broker_config), redis_config))
    }

    /// With a Redis of its own and the shared broker, which saves a broker's slow start.
    pub fn with_private_redis(redis_config: &str) -> Self {
        Self::on(Services::private(None, redis_config))
    }

    /// Only for submitting to and asking a cluster that something else has started.
    pub fn reaching(amqp_url: &str) -> Self {
        let mut cluster = Self::on(None);
        cluster.outside_url = Some(amqp_url.into());
        cluster
    }

    fn on(services: impl Into<Option<Arc<Services>>>) -> Self {
        processes::let_children_be_interrupted();
        let namespace = format!("t{:012x}", fastrand::u64(..1 << 48));
        let dir = services::scratch().join(&namespace);
        for part in ["home", "work", "logs"] {
            fs::create_dir_all(dir.join(part)).unwrap();
        }
        fs::write(dir.join("secret.key"), namespace.repeat(3)).unwrap();
        Self {
            namespace,
            dir,
            services: services.into(),
            outside_url: None,
            client: OnceLock::new(),
            daemons: Mutex::default(),
        }
    }

    pub fn broker(&self) -> &Service {
        &self.services.as_ref().unwrap().broker
    }

    pub fn redis_server(&self) -> &Service {
        &self.services.as_ref().unwrap().redis
    }

    pub fn amqp_url(&self) -> String {
        self.outside_url.clone().unwrap_or_else(|| self.broker().url())
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::new(&self.amqp_url(), self.broker_namespace()).unwrap()
    }

    fn broker_namespace(&self) -> &str {
        if self.outside_url.is_some() { fairq_common::endpoint::DEFAULT_NAMESPACE } else { &self.namespace }
    }

    /// A new blocking connection.
    pub fn redis(&self) -> redis::Connection {
        let connection = redis::Client::open(self.redis_server().url()).unwrap().get_connection().unwrap();
        connection.set_read_timeout(Some(DEADLINE)).unwrap();
        connection
    }

    /// A path in the test's own directory, which is where commands run.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join("work").join(name).components().collect()
    }

    /// Writes a file in the test's own directory, with any folders that lead to it.
    pub fn write(&self, name: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A file of the test's own directory, or nothing if it is not there yet.
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        read_lossy(&self.path(name))
    }

    pub fn home(&self) -> PathBuf {
        self.dir.join("home")
    }

    pub fn store_dir(&self) -> PathBuf {
        self.dir.join("store")
    }

    pub fn secret_key(&self) -> PathBuf {
        self.dir.join("secret.key")
    }

    /// The `--state-dir` of a worker.
    pub fn state_dir(&self, worker: &str) -> PathBuf {
        self.dir.join("workers").join(worker)
    }

    /// The `fairq` binary, under a path by which this cluster's keepers can be told from others.
    pub fn fairq(&self) -> PathBuf {
        self.own_link(Path::new(env!("CARGO_BIN_EXE_fairq")))
    }

    fn own_link(&self, binary: &Path) -> PathBuf {
        let dir = services::links().join(&self.namespace);
        let link = dir.join(binary.file_name().unwrap());
        fs::create_dir_all(dir).unwrap();
        if fs::hard_link(binary, &link).is_err() && !link.exists() {
            fs::copy(binary, &link).unwrap_or_else(|error| panic!("{}: {error}", binary.display()));
        }
        link
    }

    /// Any program, in a bare environment that points at this cluster.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.path(""))
            .env_clear()
            .envs(
                ["PATH", "RUST_LOG", "RUST_BACKTRACE"].iter().filter_map(|name| Some((name, std::env::var_os(name)?))),
            )
            .env("HOME", self.home())
            .env(fairq_services::PATH_VARIABLE, fairq_services::search_path())
            .env("FAIRQ_AMQP", self.amqp_url())
            // The usual port stays free for whatever else runs on this machine.
            .env("FAIRQ_HTTP", "0")
            .env("FAIRQ_NAMESPACE", self.broker_namespace());
        command
    }

    /// The ids of the live processes that came of this cluster, keepers and tasks among them.
    pub fn processes(&self) -> Vec<u32> {
        processes::marked(&self.namespace)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        processes::kill_marked(&self.namespace);
        for daemon in lock(&self.daemons).drain(..) {
            if std::thread::panicking() {
                daemon.print_log();
            }
            daemon.forget();
        }
        let _runtime = RUNTIME.enter();
        self.client.take();
        fs::remove_dir_all(&self.dir).ok();
        fs::remove_dir_all(services::links().join(&self.namespace)).ok();
    }
}

/// A file of the source tree.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A program of `examples/`, which `cargo test` builds unless it is given `--test`.
pub fn example(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_fairq")).with_file_name("examples").join(name);
    assert!(path.exists(), "{} is missing; run `cargo build --workspace --examples`", path.display());
    path
}

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// One failed test must not fail those that share a lock with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read_lossy(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
