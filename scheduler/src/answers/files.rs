//! Requests about what is in the file store.

use std::sync::Arc;

use fairq_common::api::{Operation, answer, op};
use fairq_common::files::Kind;
use fairq_common::request::Page;
use fairq_common::{Job, JobId, Refusal, limits};
use fairq_core::Sender;
use fairq_core::files::{access_of, for_client};
use fairq_core::jobs::peek::Window;

use crate::files::{Holdings, Mark};
use crate::handle::Handle;

pub async fn store(handle: &Handle, sender: Sender, user: Option<String>) -> Result<Vec<u8>, Refusal> {
    let access = handle.inspect(move |cluster| for_client(cluster.config(), &sender, user.as_deref())).await?;
    let (holdings, objects) = (handle.files.holdings(&access).await?, handle.files.objects()?);
    let key = handle.secret_key.as_ref().map(|key| key.fingerprint);
    let mut warnings = handle.files.standbys.differences(objects.claim().await?, key);
    warnings.extend(objects.check_room().await.err().map(|full| full.message));
    let (index, quota, max_upload) = (holdings.index(), access.quota, access.max_upload);
    let (used, received, sent) = (index.used, index.received, index.sent);
    Ok(op::Store::reply(&answer::Store { user: access.user, used, quota, max_upload, received, sent, warnings }))
}

pub async fn list(
    handle: &Handle,
    sender: &Sender,
    id: JobId,
    is_checkpoint: bool,
    page: &Page,
) -> Result<Vec<u8>, Refusal> {
    let (job, holdings) = holdings_of(handle, sender, id).await?;
    let (kind, limit) =
        (if is_checkpoint { Kind::Checkpoint } else { Kind::Collected }, page.limit_or(limits::PAGE_ITEMS));
    let index = holdings.index();
    let mut marks = index.marks.of(id, Some(job.submitted_at.0), kind, page.number()?.unwrap_or(0));
    let files = marks.by_ref().take(limit).map(|mark| answer::Tree {
        task: mark.task,
        attempt: mark.attempt,
        digest: mark.tree,
    });
    let files = files.collect();
    Ok(op::Files::reply(&answer::Files { files, next: marks.next().map(|mark| mark.task.to_string()) }))
}

pub async fn remove(handle: &Handle, sender: &Sender, id: JobId) -> Result<Vec<u8>, Refusal> {
    let (job, holdings) = holdings_of(handle, sender, id).await?;
    if !job.state.is_final() {
        return Err(Refusal::new("conflict", format!("job {id} has not ended")).at("job"));
    }
    let of_kind = |kind| Vec::from_iter(holdings.index().marks.of(id, None, kind, 0));
    holdings.unmark([Kind::Collected, Kind::Checkpoint].map(of_kind).concat()).await?;
    holdings.mark(Mark { job: id, submitted_at: job.submitted_at.0, kind: Kind::Removed, ..Mark::default() }).await?;
    Ok(op::RemoveFiles::reply(&answer::Done {}))
}

/// A job that the sender may read, and its user's files.
async fn holdings_of(handle: &Handle, sender: &Sender, id: JobId) -> Result<(Job, Arc<Holdings>), Refusal> {
    let job = super::job::peek(handle, sender, id, Window { limit: 0, ..Window::STATUS }).await?.job;
    let user = job.user.clone();
    let access = handle.inspect(move |cluster| Ok(access_of(cluster.config(), &user))).await?;
    Ok((job, handle.files.holdings(&access).await?))
}
