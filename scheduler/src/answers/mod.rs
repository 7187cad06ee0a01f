//! Carries out requests, off the loop. Each gives the body of its answer.

mod calendar;
mod cluster;
mod files;
mod job;
mod lists;
mod logs;
mod retry;
mod schedules;
mod secrets;

pub use fairq_common::api::failure as refusal;
use fairq_common::api::{self, Operation, answer, op};
use fairq_common::request::Request;
use fairq_common::{JobId, Refusal, view};
use fairq_core::{Admission, Sender};

pub use self::job::{Repeat, tell_finished};
use crate::handle::Handle;

/// Gives `None` if the answer comes later.
pub async fn answer(handle: &Handle, sender: &Sender, request: Request) -> Result<Option<Vec<u8>>, Refusal> {
    match request {
        Request::Job(job, op) => job::answer(handle, sender, job, op).await,
        Request::Jobs(filter, page) => lists::jobs(handle, sender, filter, &page).await.map(Some),
        Request::Rejected(page) => lists::rejected(handle, sender, &page).await.map(Some),
        Request::Events { after, limit } => lists::events(handle, sender, after, limit).await.map(Some),
        Request::Usage { from_day, to_day, by_group } => {
            lists::usage(handle, sender, from_day, to_day, by_group).await.map(Some)
        }
        Request::Schedules { user, page } => schedules::list(handle, sender.clone(), user, page).await.map(Some),
        Request::Schedule { name, user, change } => {
            schedules::change(handle, sender.clone(), user, name, change).await.map(Some)
        }
        Request::Reservations(page) => calendar::reservations(handle, sender.clone(), page).await.map(Some),
        Request::Reserve { name, wish } => calendar::reserve(handle, sender.clone(), name, wish).await.map(Some),
        Request::Drain { worker, drain } => calendar::drain(handle, sender.clone(), worker, drain).await.map(Some),
        Request::Timeline(page) => calendar::timeline(handle, sender.clone(), page).await.map(Some),
        Request::Store { user } => files::store(handle, sender.clone(), user).await.map(Some),
        Request::Secrets { user } => secrets::list(handle, sender.clone(), user).await.map(Some),
        Request::Secret { name, user, value } => {
            secrets::change(handle, sender.clone(), user, name, value).await.map(Some)
        }
        request => cluster::answer(handle, sender.clone(), request).await.map(Some),
    }
}

pub fn job_answer(job: view::Job) -> Vec<u8> {
    op::Status::reply(&answer::Status { job })
}

pub fn acceptance(admission: &Admission) -> Vec<u8> {
    let of_a_list = |ids: &[JobId]| if admission.is_list { ids.to_vec() } else { Vec::new() };
    api::success(&answer::Accepted {
        id: admission.ids.first().copied().filter(|_| !admission.is_list),
        ids: of_a_list(&admission.ids),
        duplicate: !admission.duplicates.is_empty(),
        duplicates: of_a_list(&admission.duplicates),
        warnings: admission.warnings.clone(),
        job: None,
    })
}

pub fn unreadable(error: redis::RedisError) -> Refusal {
    Refusal::new("unavailable", format!("Redis could not be read ({error}); send it again"))
}

/// The one user whose jobs the sender may see, or `None` for anyone's.
async fn scope(handle: &Handle, sender: &Sender) -> Result<Option<String>, Refusal> {
    let sender = sender.clone();
    handle.inspect(move |cluster| Ok(sender.scope(cluster.config())?.map(Into::into))).await
}
