//! What a turn must read from Redis before it can decide.

use fairq_common::JobId;
use fairq_core::Cluster;
use fairq_core::jobs::task::{Shelf, TaskRecord};
use fairq_core::jobs::{JobRecord, Lookups, Reopening};
use fairq_core::store::{Set, index};
use redis::RedisResult;

use super::{Leader, TIDY_EVERY_MS};
use crate::broker::Intake;
use crate::handle::{Afterwards, RetryPage};
use crate::store::{Range, persist};

const RETRY_RECORDS: usize = 1000;
const EXPIRED_JOBS: usize = 1000;

pub struct FetchedRetry {
    page: RetryPage,
    reopening: Reopening,
    next: Option<u64>,
}

impl FetchedRetry {
    pub fn apply(self, cluster: &mut Cluster) -> Afterwards {
        let Self { page, reopening, next } = self;
        let result = cluster.retry(page.job, page.tasks.as_ref(), reopening, &page.sender);
        Box::new(move |_| drop(page.done.send(result.map(|()| next))))
    }
}

impl Leader {
    pub(super) async fn fetch_lookups(&mut self, submissions: &[Intake]) -> RedisResult<()> {
        let mut lookups = Lookups::default();
        for intake in submissions {
            intake
                .submission
                .iter()
                .for_each(|submission| self.cluster.note_lookups(submission, &intake.sender, &mut lookups));
        }
        self.recall(lookups).await
    }

    async fn recall(&mut self, lookups: Lookups) -> RedisResult<()> {
        let recalled = persist(|| self.store.recall(lookups.clone(), |id| self.cluster.job(*id).is_none())).await?;

        recalled.hand_to(&mut self.cluster);
        Ok(())
    }

    /// One page of one retry a turn.
    pub(super) async fn fetch_retry(&mut self) -> RedisResult<Option<FetchedRetry>> {
        let Some(page) = self.retries.pop_front() else { return Ok(None) };
        let id = page.job;
        let stored = if self.cluster.job(id).is_none() { persist(|| self.store.job(id)).await? } else { None };
        let (mut records, mut next) = (Vec::new(), None::<u64>);
        let job = self.cluster.job(id).or(stored.as_ref());
        for shelf in job.map_or(&[][..], |job| job.shelves_to_retry()) {
            let (from, (_, to)) = (shelf.key(id, page.from.unwrap_or(0)), shelf.range(id));
            let range = || Range { set: Set::Tasks, from: &from, to: &to, most: RETRY_RECORDS, floor: None };
            let (members, has_more) = persist(|| self.store.range(range())).await?;
            let mut end = 0;
            for (_, first, bytes) in members.iter().filter_map(|member| Shelf::split(member)) {
                records.extend((first..).zip(TaskRecord::decode(bytes).unwrap_or_default()));
                end = first + 1;
            }
            next = if has_more { Some(next.map_or(end, |next| next.min(end))) } else { next };
        }
        records.retain(|(position, _)| next.is_none_or(|next| *position < next));
        self.recall(Lookups {
            jobs: stored.iter().flat_map(|job| job.record.after.clone()).collect(),
            ..Lookups::default()
        })
        .await?;
        let reopening = Reopening { stored, records, is_first: page.from.is_none(), is_last: next.is_none() };
        Ok(Some(FetchedRetry { page, reopening, next }))
    }

    /// The index entries and records of jobs that have outlived their retention.
    pub(super) async fn fetch_expired(&mut self) -> RedisResult<Vec<(String, Option<JobRecord>)>> {
        let now = self.clock.now();
        if now < self.tidy_at {
            return Ok(Vec::new());
        }
        self.handle.prune();
        let (from, to) = (index::finished(0), index::finished(self.cluster.retention_horizon()));
        let range = || Range { set: Set::Index, from: &from, to: &to, most: EXPIRED_JOBS, floor: None };
        let (entries, has_more) = persist(|| self.store.range(range())).await?;
        self.tidy_at = if has_more { now } else { now + TIDY_EVERY_MS };
        let ids: Vec<JobId> = entries.iter().map(|entry| index::job_of(entry).unwrap_or(0)).collect();
        let records = persist(|| self.store.job_records(&ids)).await?;
        Ok(entries.iter().map(|entry| String::from_utf8_lossy(entry).into_owned()).zip(records).collect())
    }
}
