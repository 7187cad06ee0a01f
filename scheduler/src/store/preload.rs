//! The unfinished jobs, as a standby reads them while another leads. They are nearly all that a takeover must load.
//!
//! Each commit notes the jobs that it has written, and those are read again. Nothing keeps the leader from writing
//! meanwhile, so the copy is known to be whole only after a last look under the lease.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fairq_common::ranges::Ranges;
use fairq_common::{JobId, State};
use fairq_core::Loader;
use fairq_core::jobs::{Job, JobRecord};
use fairq_core::store::{Set, Table, index};
use redis::RedisResult;

use super::{READ_CHANGES, Store};

const JOBS_AT_ONCE: usize = 500;
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A job is read again once it has not changed for this long, so one that is at work is read only at the takeover.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Preload {
    /// The run of Redis that it comes from. Another run may have other commits under the same numbers.
    server: Option<String>,
    /// The last commit whose changes are noted.
    commit: u64,
    /// The lists of the index that are still to be read, each with its last entry so far.
    lists: Vec<(String, Option<Vec<u8>>)>,
    /// The jobs that have changed in this period of `SETTLING`, and in the one before.
    changed: [BTreeSet<JobId>; 2],
    /// The jobs to read, and whether the index lists each as unfinished.
    due: BTreeMap<JobId, bool>,
    pub(super) jobs: BTreeMap<JobId, Box<Job>>,
    /// These are left to the loader, which knows what to do about damage.
    pub(super) doubtful: BTreeSet<JobId>,
}

impl Preload {
    /// It may be dropped at any await, and what it has read so far stays true.
    pub async fn keep_up(&mut self, store: &Store) -> Infallible {
        let mut settled_at = Instant::now();
        loop {
            if settled_at.elapsed() > SETTLING {
                tracing::debug!(jobs = self.jobs.len(), commit = self.commit, "has read unfinished jobs ahead");
                self.settle();
                settled_at = Instant::now();
            }
            match self.step(store).await {
                Ok(true) => {}
                Ok(false) => tokio::time::sleep(LOOK_EVERY).await,
                Err(error) => {
                    tracing::debug!(%error, "the standby will read the jobs anew");
                    *self = Self::default();
                    tokio::time::sleep(SETTLING).await;
                }
            }
        }
    }

    /// Reads the rest. Nobody else may be able to commit.
    pub(super) async fn finish(&mut self, store: &Store) -> RedisResult<()> {
        if self.server != Some(store.run_id().await?) {
            *self = Self::default();
        }
        self.note_changes(store).await?;
        let read_before = self.jobs.len();
        self.settle();
        self.settle();
        while self.read_on(store).await? {}
        tracing::debug!(read_before, jobs = self.jobs.len(), "read the unfinished jobs");
        Ok(())
    }

    async fn step(&mut self, store: &Store) -> RedisResult<bool> {
        self.note_changes(store).await?;
        self.read_on(store).await
    }

    fn settle(&mut self) {
        let [latest, earlier] = std::mem::take(&mut self.changed);
        self.due.extend(earlier.difference(&latest).map(|id| (*id, false)));
        self.changed[1] = latest;
    }

    /// It begins anew if it has missed a commit, as under a leader of release 1, which notes none.
    async fn note_changes(&mut self, store: &Store) -> RedisResult<()> {
        let mut call = store.call(&READ_CHANGES);
        call.arg(self.server.as_ref().map_or(String::new(), |_| self.commit.to_string()));
        let (last, notes): (u64, Vec<Vec<u8>>) = store.connection.script(&call).await?;
        let notes = Vec::<(u64, Ranges)>::from_iter(notes.iter().filter_map(|note| serde_json::from_slice(note).ok()));
        if self.server.is_none() || last < self.commit || !notes.iter().map(|note| note.0).eq(self.commit + 1..=last) {
            let lists = [State::Pending, State::Running].map(|state| (index::list(state, None), None)).into();
            *self = Self { server: Some(store.run_id().await?), commit: last, lists, ..Self::default() };
            return Ok(());
        }
        for id in notes.iter().flat_map(|(_, ids)| ids.from(0)) {
            self.jobs.remove(&id);
            self.doubtful.remove(&id);
            self.due.remove(&id);
            self.changed[0].insert(id);
        }
        self.commit = last;
        Ok(())
    }

    /// Reads a page of jobs, or else of the index. False if there is neither.
    async fn read_on(&mut self, store: &Store) -> RedisResult<bool> {
        if !self.due.is_empty() {
            self.read_jobs(store).await?;
        } else if let Some((prefix, last)) = self.lists.last_mut() {
            let page = store.members_after(Set::Index, prefix, last.as_deref()).await?;
            let is_new = |id: &JobId| !self.jobs.contains_key(id) && !self.changed.iter().any(|ids| ids.contains(id));
            self.due.extend(page.iter().filter_map(|entry| index::job_of(entry)).filter(is_new).map(|id| (id, true)));
            *last = page.last().cloned();
            self.lists.pop_if(|(_, last)| last.is_none());
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    async fn read_jobs(&mut self, store: &Store) -> RedisResult<()> {
        let ids = Vec::from_iter(self.due.keys().take(JOBS_AT_ONCE).copied());
        let (mut unfinished, mut doubtful) = (BTreeMap::new(), Vec::new());
        for (id, bytes) in ids.iter().zip(store.records(Table::Jobs, &ids).await?) {
            let parse = |bytes: Vec<u8>| catch_unwind(|| serde_json::from_slice::<JobRecord>(&bytes).ok()).ok()?;
            match bytes.map(parse) {
                Some(Some(record)) if !record.state.is_final() => _ = unfinished.insert(*id, record),
                // It has ended, and may have been deleted since.
                Some(Some(_)) | None if !self.due[id] => {}
                _ => doubtful.push(*id),
            }
        }
        let specs = store.records(Table::Specs, &Vec::from_iter(unfinished.keys().copied())).await?;
        let mut shapes = HashSet::new();
        for ((id, record), spec) in unfinished.into_iter().zip(specs) {
            let prepare = || Loader::prepare(id, record, &spec?, &mut shapes);
            match catch_unwind(AssertUnwindSafe(prepare)).ok().flatten() {
                Some(job) => _ = self.jobs.insert(id, job),
                None => doubtful.push(id),
            }
        }
        self.doubtful.extend(doubtful);
        ids.iter().for_each(|id| _ = self.due.remove(id));
        Ok(())
    }
}

impl Store {
    async fn run_id(&self) -> RedisResult<String> {
        Ok(self.info(&["server"]).await?.text("run_id").into())
    }
}
