//! Carries out requests, off the loop. Each gives the body of its answer.

mod cluster;
mod job;
mod lists;
mod logs;

use fairq_common::json::to_bytes;
use fairq_common::request::Request;
use fairq_common::{JobId, Refusal, view};
use fairq_core::Sender;
use fairq_core::jobs::Admission;
use serde::Serialize;
use serde_json::json;

pub use self::job::{Repeat, tell_finished};
use crate::handle::Handle;

/// `None` if the answer comes later.
pub async fn answer(handle: &Handle, sender: &Sender, request: Request) -> Result<Option<Vec<u8>>, Refusal> {
    match request {
        Request::Job(job, op) => job::answer(handle, sender, job, op).await,
        Request::Jobs(filter, page) => lists::jobs(handle, sender, filter, &page).await.map(Some),
        Request::Rejected(page) => lists::rejected(handle, sender, &page).await.map(Some),
        Request::Events { after, limit } => lists::events(handle, sender, after, limit).await.map(Some),
        Request::Usage { from_day, to_day, by_group } => {
            lists::usage(handle, sender, from_day, to_day, by_group).await.map(Some)
        }
        request => cluster::answer(handle, sender.clone(), request).await.map(Some),
    }
}

/// `"ok": true`, followed by the fields of `body`.
fn ok(body: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Answer<'a, T> {
        ok: bool,
        #[serde(flatten)]
        body: &'a T,
    }
    to_bytes(&Answer { ok: true, body })
}

/// One page of a list, under the field `name`.
fn page(name: &str, items: &impl Serialize, next: Option<impl ToString>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Page<'a, T> {
        #[serde(flatten)]
        items: std::collections::BTreeMap<&'a str, &'a T>,
        #[serde(skip_serializing_if = "Option::is_none")]
        next: Option<String>,
    }
    ok(&Page { items: [(name, items)].into(), next: next.map(|next| next.to_string()) })
}

pub fn refusal(refusal: &Refusal) -> Vec<u8> {
    #[derive(Serialize)]
    struct Answer<'a> {
        ok: bool,
        error: &'a Refusal,
    }
    to_bytes(&Answer { ok: false, error: refusal })
}

pub fn job_answer(job: view::Job) -> Vec<u8> {
    page("job", &job, None::<String>)
}

pub fn acceptance(admission: &Admission) -> Vec<u8> {
    #[derive(Serialize)]
    struct Accepted<'a> {
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<JobId>,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        ids: &'a [JobId],
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        duplicate: bool,
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        duplicates: &'a [JobId],
        #[serde(skip_serializing_if = "<[_]>::is_empty")]
        warnings: &'a [String],
    }
    let is_list = admission.is_list;
    ok(&Accepted {
        id: admission.ids.first().copied().filter(|_| !is_list),
        ids: if is_list { &admission.ids } else { &[] },
        duplicate: !admission.duplicates.is_empty(),
        duplicates: if is_list { &admission.duplicates } else { &[] },
        warnings: &admission.warnings,
    })
}

fn done() -> Vec<u8> {
    ok(&json!({}))
}

fn unreadable(error: redis::RedisError) -> Refusal {
    Refusal::new("unavailable", format!("Redis could not be read ({error}); send it again"))
}

/// The one user whose jobs the sender may see, or `None` for anyone's.
async fn scope(handle: &Handle, sender: &Sender) -> Result<Option<String>, Refusal> {
    let sender = sender.clone();
    handle.inspect(move |cluster| Ok(sender.scope(cluster.config())?.map(Into::into))).await
}
