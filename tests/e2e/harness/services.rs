//! The servers under a cluster, and the directories of a test run.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use fairq_services::{Kind, Lifeline, Server};

use super::{Proxy, Signal, eventually, lock};

pub struct Services {
    pub broker: Service,
    pub redis: Service,
}

impl Services {
    pub fn shared() -> Arc<Self> {
        static REDIS: LazyLock<Service> = LazyLock::new(|| Service::start_new(Kind::Redis, "", true));
        Arc::new(Self { broker: shared_broker(), redis: REDIS.clone() })
    }

    pub fn private(broker_config: Option<&str>, redis_config: &str) -> Arc<Self> {
        let broker =
            broker_config.map_or_else(shared_broker, |config| Service::start_new(Kind::RabbitMq, config, false));
        Arc::new(Self { broker, redis: Service::start_new(Kind::Redis, redis_config, false) })
    }
}

fn shared_broker() -> Service {
    static BROKER: LazyLock<Service> = LazyLock::new(|| Service::start_new(Kind::RabbitMq, "", true));
    BROKER.clone()
}

/// RabbitMQ writes the name of a new quorum queue to disk a moment after declaring it, and if it is
/// killed in between, that queue doesn't work after the restart. `dir` is any server's.
pub fn wait_until_queues_are_stored(dir: &Path) {
    let queues = dir.join("data/fairq@localhost/quorum/fairq@localhost");
    if fs::read_dir(&queues).into_iter().flatten().flatten().any(|entry| entry.path().is_dir()) {
        // The scheduler declares this one last.
        let is_stored =
            || String::from_utf8_lossy(&fs::read(queues.join("names.dets")).unwrap_or_default()).contains(".request");
        eventually("the broker has stored its queues' names", is_stored, |stored| *stored);
    }
}

/// RabbitMQ or Redis. Only a private one may be disturbed.
#[derive(Clone)]
pub struct Service {
    server: Arc<Mutex<Server>>,
    shared: bool,
}

impl Service {
    fn start_new(kind: Kind, config: &str, shared: bool) -> Self {
        let dir = scratch().join(format!("{kind:?}-{:08x}", fastrand::u32(..)));
        let mut server = Server::new(kind, &dir, config).unwrap();
        server.start().unwrap();
        Self { server: Arc::new(Mutex::new(server)), shared }
    }

    pub fn url(&self) -> String {
        lock(&self.server).url()
    }

    pub fn port(&self) -> u16 {
        lock(&self.server).port()
    }

    /// It holds the server's data and its log.
    pub fn dir(&self) -> PathBuf {
        lock(&self.server).log_file().parent().unwrap().into()
    }

    /// A new way to this server, which the test can cut or stall.
    pub fn proxy(&self) -> Proxy {
        let server = lock(&self.server);
        Proxy::start(server.port(), |port| server.url_at(port))
    }

    pub fn kill(&self) {
        let mut server = self.own();
        wait_until_queues_are_stored(server.log_file().parent().unwrap());
        server.kill();
    }

    /// Kills it if it runs, starts it on the same port and data, and waits until it serves.
    pub fn restart(&self) {
        self.own().start().unwrap();
    }

    pub fn pause(&self) {
        self.own().signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.own().signal(Signal::CONT);
    }

    /// Runs `rabbitmqctl`, and gives its output.
    #[track_caller]
    pub fn rabbitmqctl(&self, arguments: &[&str]) -> String {
        let mut command = lock(&self.server).rabbitmqctl();
        let output = command.args(arguments).output().unwrap();
        assert!(output.status.success(), "rabbitmqctl {arguments:?}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn own(&self) -> MutexGuard<'_, Server> {
        assert!(!self.shared, "other tests use this server; use Cluster::private()");
        lock(&self.server)
    }
}

/// A directory that is removed when the test process ends. Its path is short enough for sockets.
pub fn scratch() -> &'static Path {
    static DIR: LazyLock<(PathBuf, Lifeline)> = LazyLock::new(|| for_this_run(&std::env::temp_dir()));
    &DIR.0
}

/// Like [`scratch`], on the file system of the built binaries.
pub fn links() -> &'static Path {
    static DIR: LazyLock<(PathBuf, Lifeline)> = LazyLock::new(|| for_this_run(env!("CARGO_TARGET_TMPDIR").as_ref()));
    &DIR.0
}

fn for_this_run(parent: &Path) -> (PathBuf, Lifeline) {
    let dir = parent.join(format!("fairq-{:08x}", fastrand::u32(..)));
    fs::create_dir_all(&dir).unwrap();
    let dir = dir.canonicalize().unwrap();
    // The shared servers die at the same moment, and may still write.
    let lifeline = Lifeline::new(r#"rm -rf "$1"; sleep 1; rm -rf "$1""#, &[dir.as_os_str()]).unwrap();
    (dir, lifeline)
}
