//! Reads a whole cluster, at the start of a leader's term. The epoch keeps every other writer out,
//! so the pages fit together.

use std::collections::BTreeMap;

use anyhow::anyhow;
use fairq_core::jobs::task::Shelf;
use fairq_core::store::{Set, Table, past};
use fairq_core::{Cluster, Loader};

use super::{Lease, Preload, Store, set_name, table_name};

const PAGE: usize = 2000;

impl Store {
    /// Gives the cluster, and the number of its last commit.
    pub async fn load(&self, lease: Lease, lineage: &str, mut preload: Preload) -> anyhow::Result<(Cluster, u64)> {
        let last: Option<u64> =
            self.connection.command(redis::cmd("HGET").arg(self.key("store")).arg("commit")).await?;
        let (last, state) = (last.unwrap_or(0), self.records(Table::State, &Loader::STATE).await?);
        let mut loader = Loader::new(
            lease.epoch,
            fastrand::u64(..),
            lease.acquired_at,
            lineage,
            std::array::from_fn(|at| state[at].as_deref()),
        )
        .map_err(|cause| anyhow!("{cause}; restore {} from a backup", self.key(table_name(Table::State))))?;
        for (user, account) in self.whole_hash("accounts").await? {
            loader.account(&user, serde_json::from_slice(&account).unwrap_or_default());
        }
        for day in loader.budget_days() {
            for (user, totals) in self.usage(day, day).await? {
                loader.gpu_seconds(&user, day, totals.gpu_seconds);
            }
        }
        self.whole_hash("bookings").await?.keys().for_each(|token| loader.booking(token));
        for (name, record) in self.whole_hash(table_name(Table::Workers)).await? {
            loader.worker(&name, &record);
        }
        self.each_member(Set::Lists, "", |member| loader.list_item(member)).await?;
        preload.finish(self).await?;
        let left = preload.jobs.into_values().filter_map(|job| loader.prepared_job(job).err());
        let ids = Vec::from_iter(left.chain(preload.doubtful));
        for page in ids.chunks(PAGE / 4) {
            let (records, specs) = tokio::try_join!(self.records(Table::Jobs, page), self.records(Table::Specs, page))?;
            for ((id, record), spec) in page.iter().zip(records).zip(specs) {
                loader.job(*id, record.as_deref(), spec.as_deref());
            }
        }
        self.each_member(Set::Tasks, Shelf::Tried.prefix(), |member| loader.tried_task(member)).await?;
        for (token, record) in self.whole_hash(table_name(Table::Allocations)).await? {
            loader.allocation(&token, &record);
        }
        self.each_member(Set::Receipts, "", |member| loader.receipt(member)).await?;
        let scheduled = self.whole_hash(table_name(Table::ScheduledJobs)).await?;
        for (key, record) in self.whole_hash(table_name(Table::Schedules)).await? {
            loader.schedule(&key, &record, scheduled.get(&key).map(Vec::as_slice));
        }
        self.whole_hash(table_name(Table::Channels)).await?.iter().for_each(|(name, line)| loader.channel(name, line));
        self.whole_hash(table_name(Table::Secrets)).await?.iter().for_each(|(key, record)| loader.secret(key, record));
        for (name, record) in self.whole_hash(table_name(Table::Reservations)).await? {
            loader.reservation(&name, &record);
        }
        let awaited = loader.finished_dependencies();
        for (id, record) in awaited.iter().zip(self.job_records(&awaited).await?) {
            loader.finished_dependency(*id, record.as_ref());
        }
        let (mut cluster, set_aside) = match loader.finish() {
            Ok(loaded) => loaded,
            Err(crash) => return Err(self.record_crash(lease.epoch, last, *crash).await),
        };
        cluster.key_tokens(std::hash::RandomState::new());
        for line in set_aside {
            tracing::error!("set aside: {line}");
        }
        Ok((cluster, last))
    }

    pub(super) async fn whole_hash(&self, name: &str) -> redis::RedisResult<BTreeMap<String, Vec<u8>>> {
        let (mut all, mut cursor) = (BTreeMap::new(), 0);
        loop {
            let mut scan = redis::cmd("HSCAN");
            scan.arg(self.key(name)).arg(cursor).arg("COUNT").arg(PAGE);
            let (next, page): (u64, BTreeMap<Vec<u8>, Vec<u8>>) = self.connection.command(&scan).await?;
            all.extend(page.into_iter().map(|(field, value)| (String::from_utf8_lossy(&field).into_owned(), value)));
            if next == 0 {
                return Ok(all);
            }
            cursor = next;
        }
    }

    async fn each_member(&self, set: Set, prefix: &str, mut take: impl FnMut(&[u8])) -> redis::RedisResult<()> {
        let mut last = None;
        loop {
            let mut page = self.members_after(set, prefix, last.as_deref()).await?;
            page.iter().for_each(|member| take(member));
            if page.len() < PAGE {
                return Ok(());
            }
            last = page.pop();
        }
    }

    /// A page of the members that start with `prefix`.
    pub(super) async fn members_after(
        &self,
        set: Set,
        prefix: &str,
        last: Option<&[u8]>,
    ) -> redis::RedisResult<Vec<Vec<u8>>> {
        let from = last.map_or_else(|| format!("[{prefix}").into_bytes(), |last| [b"(", last].concat());
        let mut range = redis::cmd("ZRANGE");
        range.arg(self.key(set_name(set))).arg(from).arg(format!("({}", past(prefix)));
        self.connection.command(range.arg(&["BYLEX", "LIMIT", "0"]).arg(PAGE)).await
    }
}
