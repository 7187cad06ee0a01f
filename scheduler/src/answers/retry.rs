//! `retry`, and `update` of a finished job.

use std::collections::BTreeMap;

use fairq_common::api::answer;
use fairq_common::reason::Code;
use fairq_common::request::Update;
use fairq_common::{JobId, Refusal, State, limits};
use fairq_core::Sender;
use fairq_core::jobs::{JobRecord, downstream};
use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;

use super::job::status;
use super::unreadable;
use crate::handle::{Handle, RetryPage, Work, term_ended};

const RECORDS_AT_ONCE: usize = 1000;
/// Other people's retries wait behind no more than this many of one request's.
const RETRIES_AT_ONCE: usize = 32;
const WARNINGS: usize = 10;

/// The page is in line by the time that this returns.
pub fn send(handle: &Handle, page: RetryPage) -> impl Future<Output = Result<(), Refusal>> + use<> {
    let (done, result) = oneshot::channel();
    handle.send(Work::Retry(RetryPage { done: Some(done), ..page }));
    async { result.await.map_err(term_ended)? }
}

pub async fn retry(handle: &Handle, page: RetryPage, with_downstream: bool) -> Result<answer::Retried, Refusal> {
    let (root, sender) = (page.job, page.sender.clone());
    let is_plain = page.tasks.is_none() && page.update == Update::default();
    let own = send(handle, page).await;
    let (mut retried, mut warnings) = (Vec::new(), Vec::new());
    // A job that has been retried before may still have dependents to bring back.
    if with_downstream && own.as_ref().err().is_none_or(|refusal| is_plain && refusal.code == "conflict") {
        let one = |job| {
            let result = send(handle, RetryPage { job, sender: sender.clone(), ..RetryPage::default() });
            async move { result.await.map(|()| job) }
        };
        let mut results =
            stream::iter(find_downstream(handle, &sender, root).await?).map(one).buffered(RETRIES_AT_ONCE);
        while let Some(result) = results.next().await {
            match result {
                Ok(job) => retried.push(job),
                Err(refusal) if refusal.code == "unavailable" => return Err(refusal),
                Err(refusal) => warnings.extend((warnings.len() < WARNINGS).then_some(refusal.message)),
            }
        }
    }
    match own {
        Err(refusal) if retried.is_empty() => return Err(refusal),
        Err(_) => warnings.insert(0, format!("job {root} itself stays as it is")),
        Ok(()) => {}
    }
    Ok(answer::Retried { job: status(handle, &sender, root).await?, downstream: retried, warnings })
}

/// Only the jobs of the root's own user count. A job can wait for a later one only within its list.
async fn find_downstream(handle: &Handle, sender: &Sender, root: JobId) -> Result<Vec<JobId>, Refusal> {
    let user = status(handle, sender, root).await?.user;
    let (mut cancelled, mut before) = (BTreeMap::new(), limits::INDEX);
    while before > root.saturating_sub(limits::JOBS_IN_LIST as u64) {
        let ids = handle
            .store
            .job_ids(
                &[State::Pending, State::Running, State::Failed, State::Cancelled],
                Some(&user),
                before,
                RECORDS_AT_ONCE,
            )
            .await
            .map_err(unreadable)?;
        let records = handle.store.job_records(&ids).await.map_err(unreadable)?;
        for (id, record) in ids.iter().zip(records) {
            // An array that waits by `each` may have lost only some of its tasks.
            let has_lost = |record: &JobRecord| {
                record.unmet.is_some() || record.reason.as_ref().is_some_and(|it| it.is(Code::DependencyFailed))
            };
            let record = record.filter(has_lost);
            cancelled.extend(record.map(|record| (*id, record.awaited())));
        }
        before = ids.last().copied().unwrap_or(0);
    }
    Ok(downstream(root, &cancelled))
}
