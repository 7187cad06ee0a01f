//! A commit, as `commit.lua` takes it.

use std::sync::atomic::Ordering;

use fairq_common::JobId;
use fairq_common::json::to_bytes;
use fairq_common::ranges::Ranges;
use fairq_core::Crash;
use fairq_core::store::{Commit, Entry, Table};
use redis::{RedisResult, ScriptInvocation};
use serde::Serialize;

use super::{COMMIT, Store, Vitals, set_name, table_name};

/// Lua unpacks about 8,000 values at most.
const ARGUMENTS: usize = 4000;
/// How often a commit that no replica confirms looks whether one is still expected to.
const REPLICA_WAIT_MS: u64 = 200;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Stored,
    /// Another scheduler leads.
    Fenced,
    /// Nothing was written: the scheduler's memory and Redis disagree.
    Refused {
        code: String,
        detail: String,
    },
}

/// Ready to send, and to send again.
pub struct Encoded {
    call: ScriptInvocation<'static>,
    /// The size of the records and events that it writes.
    pub bytes: usize,
}

#[derive(Serialize)]
struct Head<'a> {
    epoch: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    number: Option<u64>,
    now: u64,
    half_life_ms: u64,
    ledger: &'a [Entry],
    commands: Vec<(&'static str, &'static str, usize)>,
    sweeps: Vec<String>,
    /// The number and the ids of the jobs that it writes, as JSON that only a [standby](super::Preload) reads.
    changes: String,
    seq: u64,
    event_log_bytes: u64,
}

#[derive(Default)]
struct Commands<'a> {
    heads: Vec<(&'static str, &'static str, usize)>,
    arguments: Vec<&'a [u8]>,
}

impl<'a> Commands<'a> {
    fn add(&mut self, command: &'static str, key: &'static str, arguments: impl IntoIterator<Item = &'a [u8]>) {
        let start = self.arguments.len();
        self.arguments.extend(arguments);
        self.heads.extend(self.arguments[start..].chunks(ARGUMENTS).map(|chunk| (command, key, chunk.len())));
    }
}

fn written_jobs(commit: &Commit) -> Ranges {
    let puts = [Table::Jobs, Table::Specs].iter().filter_map(|table| commit.puts.get(table)).flatten();
    let fields = puts.map(|(field, _)| field).chain(commit.deletions.get(&Table::Jobs).into_iter().flatten());
    fields.filter_map(|field| field.parse().ok()).map(|id: JobId| id..id + 1).collect()
}

impl Store {
    /// `number` follows the last commit's. An empty commit takes none, and only checks the lease.
    pub fn encode(&self, epoch: u64, number: Option<u64>, commit: &Commit) -> Encoded {
        let bounds: Vec<[String; 2]> =
            commit.clearings.iter().map(|(_, from, to)| [format!("[{from}"), format!("({to}")]).collect();
        let mut commands = Commands::default();
        for (table, fields) in &commit.deletions {
            commands.add("HDEL", table_name(*table), fields.iter().map(String::as_bytes));
        }
        for (set, members) in &commit.removals {
            commands.add("ZREM", set_name(*set), members.iter().map(String::as_bytes));
        }
        for ((set, ..), bounds) in commit.clearings.iter().zip(&bounds) {
            commands.add("ZREMRANGEBYLEX", set_name(*set), bounds.iter().map(String::as_bytes));
        }
        for (table, records) in &commit.puts {
            commands.add(
                "HSET",
                table_name(*table),
                records.iter().flat_map(|(field, record)| [field.as_bytes(), record]),
            );
        }
        for (set, members) in &commit.insertions {
            commands.add("ZADD", set_name(*set), members.iter().flat_map(|member| [b"0", member.as_slice()]));
        }
        let head = Head {
            epoch,
            number,
            now: commit.now,
            half_life_ms: commit.half_life_ms,
            ledger: &commit.ledger,
            commands: commands.heads,
            sweeps: commit.sweeps.iter().map(|(from, to)| format!("{from} {to}")).collect(),
            changes: serde_json::json!([number, written_jobs(commit)]).to_string(),
            seq: commit.seq,
            event_log_bytes: commit.event_log_bytes,
        };
        let events =
            if commit.events.is_empty() { Vec::new() } else { lz4_flex::compress_prepend_size(&commit.events) };
        let bytes = events.len() + commands.arguments.iter().map(|argument| argument.len()).sum::<usize>();
        let mut call = self.call(&COMMIT);
        call.arg(to_bytes(&head)).arg(events).arg(commands.arguments);
        Encoded { call, bytes }
    }

    pub async fn commit(&self, encoded: &Encoded) -> RedisResult<Outcome> {
        let mut words = self.connection.script::<Vec<String>>(&encoded.call).await?.into_iter();
        let (code, detail) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        Ok(match code.as_str() {
            "ok" | "repeat" => Outcome::Stored,
            "fenced" => Outcome::Fenced,
            _ => Outcome::Refused { code, detail },
        })
    }

    /// Stores a failed leader's strikes for the next one, and gives the error that ends its term.
    pub async fn record_crash(&self, epoch: u64, last_commit: u64, crash: Crash) -> anyhow::Error {
        let encoded = self.encode(epoch, Some(last_commit + 1), &crash.commit);
        super::persist(|| self.commit(&encoded)).await.ok();
        anyhow::Error::msg(crash.cause)
    }

    /// Waits until a replica has what this connection wrote, if one is expected to. After an error
    /// the commit must be sent again, since a new connection has written nothing.
    pub async fn replicate(&self, vitals: &Vitals) -> RedisResult<()> {
        while vitals.needs_replica.load(Ordering::Relaxed) {
            if self.connection.command::<u64>(redis::cmd("WAIT").arg(1).arg(REPLICA_WAIT_MS)).await? > 0 {
                break;
            }
        }
        Ok(())
    }
}
