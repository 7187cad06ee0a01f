//! What a turn must read from Redis before it can decide.

use fairq_common::JobId;
use fairq_core::jobs::task::{Shelf, TaskRecord};
use fairq_core::jobs::{JobRecord, Lookups};
use fairq_core::store::{Set, index};
use fairq_core::{Applied, Command, JobChange, Reopening};
use redis::RedisResult;

use super::{Leader, TIDY_EVERY_MS};
use crate::broker::Intake;
use crate::handle::{Afterwards, RetryPage};
use crate::store::{Range, persist};

const RETRY_RECORDS: usize = 1000;
const RETRIES_PER_TURN: usize = 16;
const SMALL_JOB_BYTES: u64 = 64 << 10;
const EXPIRED_JOBS: usize = 1000;

/// Index entries of finished jobs with their records, and whether there are more.
type Oldest = (Vec<(String, Option<JobRecord>)>, bool);

pub struct FetchedRetry {
    page: RetryPage,
    reopening: Reopening,
    next: Option<u64>,
}

impl Leader {
    /// Applies a page of a retry. The next one is queued here, so that it comes even if its sender has gone.
    pub(super) fn retry(&mut self, FetchedRetry { page, reopening, next }: FetchedRetry) -> Option<Afterwards> {
        let change = match page.only_updates {
            true => JobChange::UpdateFinished(reopening.update, reopening.stored.map(Box::new)),
            false => JobChange::Retry(page.tasks.clone(), Box::new(reopening)),
        };
        let result = self.cluster.apply(Command::Job { id: page.job, sender: page.sender.clone(), change });
        if result.is_ok() && next.is_some() {
            self.retries.push_back(RetryPage { from: next, ..page });
            return None;
        }
        let done = page.done?;
        Some(Box::new(move |_| drop(done.send(result.map(drop)))))
    }

    /// Deletes the jobs that must go. If all of a full page did, the next turn looks for more.
    pub(super) fn expire(&mut self, (oldest, has_more): Oldest) {
        if !oldest.is_empty() && self.cluster.apply(Command::Expire(oldest)) == Ok(Applied::Done) && has_more {
            self.tidy_at = 0;
        }
    }

    pub(super) async fn fetch_lookups(&mut self, submissions: &[Intake]) -> RedisResult<()> {
        let mut lookups = Lookups::default();
        for intake in submissions {
            if let Ok(submission) = &intake.submission {
                self.cluster.query().note_lookups(submission, &intake.sender, &mut lookups);
            }
        }
        self.recall(lookups).await
    }

    async fn recall(&mut self, lookups: Lookups) -> RedisResult<()> {
        if !lookups.keys.is_empty() || !lookups.jobs.is_empty() {
            let query = self.cluster.query();
            let recalled = persist(|| self.store.recall(lookups.clone(), |id| query.job(*id).is_none())).await?;
            self.cluster.apply(Command::Recall(recalled)).ok();
        }
        Ok(())
    }

    /// A turn takes pages of different jobs, in their order, and after a job of many tasks no more.
    pub(super) async fn fetch_retries(&mut self) -> RedisResult<Vec<FetchedRetry>> {
        let mut fetched: Vec<FetchedRetry> = Vec::new();
        let is_small = |retry: &FetchedRetry| {
            let Reopening { stored, records, .. } = &retry.reopening;
            records.len() < RETRY_RECORDS / RETRIES_PER_TURN
                && stored.as_ref().is_none_or(|job| job.record.bytes() < SMALL_JOB_BYTES)
        };
        while fetched.len() < RETRIES_PER_TURN
            && fetched.last().is_none_or(is_small)
            && let Some(page) = self.retries.pop_front_if(|next| fetched.iter().all(|retry| retry.page.job != next.job))
        {
            fetched.push(self.fetch_retry(page).await?);
        }
        Ok(fetched)
    }

    async fn fetch_retry(&mut self, page: RetryPage) -> RedisResult<FetchedRetry> {
        let id = page.job;
        let stored = if self.cluster.query().job(id).is_none() { persist(|| self.store.job(id)).await? } else { None };
        let (mut records, mut next) = (Vec::new(), None::<u64>);
        let job = self.cluster.query().job(id).or(stored.as_ref());
        for shelf in job.filter(|_| !page.only_updates).map_or(&[][..], |job| job.shelves_to_retry()) {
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
        let jobs = job.map(|job| job.record.awaited()).unwrap_or_default();
        self.recall(Lookups { jobs, ..Lookups::default() }).await?;
        let reopening = Reopening {
            stored,
            records,
            is_first: page.from.is_none(),
            is_last: next.is_none(),
            update: page.update.clone(),
        };
        Ok(FetchedRetry { page, reopening, next })
    }

    /// The finished jobs that may have to be deleted, less those that this turn may write.
    pub(super) async fn fetch_oldest(&mut self, retries: &[FetchedRetry]) -> RedisResult<Oldest> {
        let now = self.clock.now();
        if now < self.tidy_at {
            return Ok(Oldest::default());
        }
        self.handle.prune();
        let (from, to) = (index::finished(0), index::finished(self.cluster.query().history_horizon()));
        let range = || Range { set: Set::Index, from: &from, to: &to, most: EXPIRED_JOBS, floor: None };
        let (mut entries, has_more) = persist(|| self.store.range(range())).await?;
        entries.retain(|entry| retries.iter().all(|retry| index::job_of(entry) != Some(retry.page.job)));
        self.tidy_at = now + TIDY_EVERY_MS;
        let ids: Vec<JobId> = entries.iter().map(|entry| index::job_of(entry).unwrap_or(0)).collect();
        let records = persist(|| self.store.job_records(&ids)).await?;
        Ok((entries.iter().map(|entry| String::from_utf8_lossy(entry).into_owned()).zip(records).collect(), has_more))
    }
}
