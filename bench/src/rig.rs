//! The private services and the folder that every part uses.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use fairq_services::{Kind, Lifeline, Server};
use redis::aio::MultiplexedConnection;

const PATIENCE: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(10);

pub struct Rig {
    pub broker: Server,
    pub redis: Server,
    pub dir: PathBuf,
    pub python: PathBuf,
    /// The program that was built together with the benchmark.
    pub fairq: PathBuf,
    connection: MultiplexedConnection,
    percent: u64,
    _cleaner: Lifeline,
}

impl Rig {
    pub async fn start(python: PathBuf, percent: u64) -> Result<Self> {
        let dir = env::temp_dir().join(format!("fairq-bench-{:08x}", fastrand::u32(..)));
        fs::create_dir(&dir)?;
        // The pause lets servers that are being killed finish their last write.
        let _cleaner = Lifeline::new(r#"sleep 1; rm -rf "$1""#, &[dir.as_os_str()])?;
        let mut broker = Server::new(Kind::RabbitMq, &dir.join("rabbitmq"), "")?;
        let mut redis = Server::new(Kind::Redis, &dir.join("redis"), "")?;
        broker.start()?;
        redis.start()?;
        let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let client = redis::Client::open(redis.url())?;
        let connection = client.get_multiplexed_async_connection_with_config(&patient).await?;
        let fairq = env::current_exe()?.with_file_name("fairq");
        Ok(Self { broker, redis, dir, python, fairq, connection, percent, _cleaner })
    }

    /// A count or duration of the full benchmark, at the size that was asked for.
    pub fn sized(&self, full: u64) -> u64 {
        (full * self.percent).div_ceil(100)
    }

    pub async fn ask_redis<T: redis::FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        Ok(redis::cmd(words[0]).arg(&words[1..]).query_async(&mut self.connection.clone()).await?)
    }

    /// What Redis has allocated.
    pub async fn redis_mib(&self) -> Result<f64> {
        let info: redis::InfoDict = self.ask_redis(&["INFO", "memory"]).await?;
        Ok(info.get::<f64>("used_memory").context("Redis doesn't tell its memory")? / f64::from(1 << 20))
    }

    /// Empties Redis, and sets its `appendfsync`.
    pub async fn reset_redis(&self, sync: &str) -> Result<()> {
        self.ask_redis::<()>(&["FLUSHALL"]).await?;
        self.ask_redis(&["CONFIG", "SET", "appendfsync", sync]).await
    }

    /// Runs a module of `bench/python`, or one of the peers' own.
    pub fn python(&self, module: &str) -> Command {
        let mut command = Command::new(&self.python);
        command.args(["-m", module]).current_dir(python_folder()).env("PYTHONDONTWRITEBYTECODE", "1");
        command.env("BENCH_AMQP", self.broker.url()).env("BENCH_REDIS", self.redis.url());
        command
    }

    /// Runs a module of `bench/python` in a network that has only loopback, since some peers probe outside addresses.
    pub fn cut_off_python(&self, module: &str) -> Command {
        let mut command = Command::new("unshare");
        let script = r#"ip link set lo up && hostname localhost && exec "$@""#;
        command.args(["--net", "--uts", "--map-root-user", "sh", "-c", script, "sh"]).arg(&self.python);
        command.args(["-m", module]).current_dir(python_folder()).env("PYTHONDONTWRITEBYTECODE", "1");
        command
    }
}

pub fn python_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("python")
}

/// Runs a command to its end, and reads the numbers that it prints.
pub fn numbers_from(command: &mut Command) -> Result<Vec<f64>> {
    let output = command.output()?;
    let arguments: Vec<_> = command.get_args().collect();
    ensure!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

pub async fn wait_until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < PATIENCE, "waited {PATIENCE:?} until {what}");
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

pub fn rate(count: u64, since: Instant) -> f64 {
    count as f64 / since.elapsed().as_secs_f64()
}

pub fn ms_since(moment: Instant) -> f64 {
    moment.elapsed().as_secs_f64() * 1000.0
}
