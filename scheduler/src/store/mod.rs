//! Redis: the truth about a cluster. Only the scripts in `lua/` write to it.

mod address;
mod commit;
mod connection;
mod fitness;
mod lease;
mod load;
mod pool;
mod preload;
mod read;
mod vitals;

use std::sync::{Arc, LazyLock};

use fairq_core::store::{Set, Table};
use redis::{Script, ScriptInvocation};

pub use self::address::Address;
pub use self::commit::{Encoded, Outcome};
use self::connection::Connection;
pub use self::fitness::Finding;
pub use self::lease::{Lease, campaign, keep, resign};
pub use self::preload::Preload;
pub use self::read::{Range, Totals};
pub use self::vitals::{Memory, Vitals};

/// Joins a script to the parts of `lua/lib` that it uses.
macro_rules! script {
    ($flags:literal, [$($part:literal),*], $main:literal) => {
        LazyLock::new(|| {
            Script::new(concat!(
                "#!lua flags=no-cluster,", $flags, "\n",
                $(include_str!(concat!("lua/lib/", $part, ".lua")),)*
                include_str!(concat!("lua/", $main, ".lua")),
            ))
        })
    };
}

// Results and cancels must commit even when Redis is full, so the scheduler holds back new jobs
// itself, before that.
static COMMIT: LazyLock<Script> =
    script!("allow-oom", ["keys", "fence", "drafts", "accounts", "ledger", "records", "events"], "commit");
static ACQUIRE: LazyLock<Script> = script!("allow-oom", ["keys"], "acquire");
static RENEW: LazyLock<Script> = script!("allow-oom", ["keys", "fence"], "renew");
static READ_CHANGES: LazyLock<Script> = script!("no-writes", ["keys"], "read_changes");
static READ_LISTS: LazyLock<Script> = script!("no-writes", ["keys"], "read_lists");
static READ_RANGE: LazyLock<Script> = script!("no-writes", ["keys"], "read_range");

/// One namespace of a Redis. Clones share its connections, which are reopened when next needed.
#[derive(Clone)]
pub struct Store {
    connection: Arc<Connection>,
    prefix: Arc<str>,
}

impl Store {
    /// All calls go over one connection, in order. `WAIT` covers only its own connection's writes.
    pub fn new(address: &Address, namespace: &str) -> Self {
        Self::over(Connection::single(address.clone()), namespace)
    }

    /// Each call has a connection to itself while it lasts. This is only for reads.
    pub fn pooled(address: &Address, namespace: &str) -> Self {
        Self::over(Connection::pooled(address.clone()), namespace)
    }

    fn over(connection: Connection, namespace: &str) -> Self {
        Self { connection: Arc::new(connection), prefix: format!("{namespace}:").into() }
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn call<'a>(&self, script: &'a Script) -> ScriptInvocation<'a> {
        script.key(&*self.prefix)
    }
}

fn table_name(table: Table) -> &'static str {
    match table {
        Table::State => "state",
        Table::Specs => "specs",
        Table::Jobs => "jobs",
        Table::Keys => "keys",
        Table::Allocations => "allocations",
        Table::Workers => "workers",
        Table::Schedules => "schedules",
        Table::ScheduledJobs => "scheduled_jobs",
        Table::Channels => "channels",
        Table::Secrets => "secrets",
        Table::Reservations => "reservations",
        Table::Damaged => "damaged",
    }
}

fn set_name(set: Set) -> &'static str {
    match set {
        Set::Tasks => "tasks",
        Set::Index => "index",
        Set::Rejected => "rejected",
        Set::Receipts => "receipts",
        Set::Lists => "lists",
    }
}

/// Repeats an operation for as long as Redis can't be reached. It must be safe to repeat.
pub async fn persist<T, F: Future<Output = redis::RedisResult<T>>>(
    mut operation: impl FnMut() -> F,
) -> redis::RedisResult<T> {
    let mut backoff = fairq_common::amqp::Backoff::default();
    loop {
        match operation().await {
            Err(error) if connection::is_outage(&error) => {
                if backoff.is_worth_logging() {
                    tracing::warn!(%error, "waiting for Redis");
                }
                backoff.wait().await;
            }
            result => return result,
        }
    }
}
