//! The lists of jobs and of refused submissions.

use std::time::{Duration, Instant};

use askama::Template;
use axum::Extension;
use fairq_common::view::Rejected;
use fairq_common::{Job, JobId};
use serde_json::json;

use super::job::Facts;
use super::{Page, Params, ROWS, Shown, Visit, given};
use crate::ask::List;
use crate::text::{Amount, Moment};

/// The leader looks at a bounded number of jobs for each request. A search goes on for this long.
const SEARCH_TIME: Duration = Duration::from_secs(2);
const STATES: [&str; 5] = ["pending", "running", "succeeded", "failed", "cancelled"];

#[derive(Template)]
#[template(path = "jobs.html")]
struct Jobs<'a> {
    visit: &'a Visit,
    jobs: Vec<Job>,
    next: Option<String>,
    /// The search may be an id.
    id: Option<JobId>,
    is_filtered: bool,
}

#[derive(Template)]
#[template(path = "rejected.html")]
struct Rejections<'a> {
    visit: &'a Visit,
    rejections: Vec<Rejected>,
    next: Option<String>,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> Shown {
    let Params { user, state, queue, search, cursor, .. } = &visit.params;
    let mut request = json!({
        "op": "jobs", "user": given(user), "state": given(state), "queue": given(queue), "search": given(search),
    });
    let (mut jobs, mut next, mut requests) = (Vec::new(), given(cursor).map(String::from), 0);
    let began = Instant::now();
    while requests == 0 || (next.is_some() && jobs.len() < ROWS && began.elapsed() < SEARCH_TIME) {
        (request["cursor"], request["limit"]) = (json!(next), json!(ROWS - jobs.len()));
        let page: List<Job> = visit.ask(request.clone()).await?;
        jobs.extend(page.items);
        (next, requests) = (page.next, requests + 1);
    }
    let id = search.trim().trim_start_matches('#').parse().ok();
    let is_filtered = [user, state, queue, search].iter().any(|text| given(text).is_some());
    let mut page = Page::new("Jobs", &Jobs { visit: &visit, jobs, next, id, is_filtered });
    page.is_live = requests == 1;
    Ok(page)
}

pub(super) async fn rejected(Extension(visit): Extension<Visit>) -> Shown {
    let request = json!({"op": "rejected", "cursor": given(&visit.params.cursor), "limit": ROWS});
    let List { items, next } = visit.ask(request).await?;
    Ok(Page::new("Refused submissions", &Rejections { visit: &visit, rejections: items, next }))
}
