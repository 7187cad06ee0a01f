//! The lists of jobs and of refused submissions.

use std::time::{Duration, Instant};

use askama::Template;
use axum::Extension;
use fairq_common::api::argument::{Label, Name, StateNames};
use fairq_common::api::{answer, op};
use fairq_common::view::Rejected;
use fairq_common::{Job, JobId};

use super::job::Facts;
use super::{Page, PageResult, Params, ROWS, Visit, argument, non_blank};
use crate::login::visitor::Rows;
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
    own: Option<String>,
    /// How many jobs the last button changed, and how many it could not.
    outcome: Option<(u64, u64)>,
}

#[derive(Template)]
#[template(path = "rejected.html")]
struct Rejections<'a> {
    visit: &'a Visit,
    rejections: Vec<Rejected>,
    next: Option<String>,
}

pub(super) async fn list(Extension(visit): Extension<Visit>) -> PageResult {
    let Params { user, state, queue, search, cursor, .. } = &visit.params;
    let request = op::Jobs {
        cursor: argument::<Label>("cursor", cursor)?,
        user: argument::<Name>("user", user)?,
        state: argument::<StateNames>("state", state)?,
        queue: argument::<Name>("queue", queue)?,
        search: argument::<Label>("search", search)?,
        ..op::Jobs::default()
    };
    // "All" ticks other people's jobs only in a list of one user's.
    let own = match non_blank(user) {
        None if visit.may_act() => visit.visitor.call(op::Ping {}).await?.user,
        named => named.map(Into::into),
    };
    let began = Instant::now();
    let Rows { items: jobs, next, requests } =
        visit.visitor.list_while(request, ROWS as u64, || began.elapsed() < SEARCH_TIME).await?;
    let id = search.trim().trim_start_matches('#').parse().ok();
    let is_filtered = [user, state, queue, search].iter().any(|text| non_blank(text).is_some());
    let outcome = visit.params.changed.parse().ok().zip(visit.params.refused.parse().ok());
    let mut page = Page::new("Jobs", &Jobs { visit: &visit, jobs, next, id, is_filtered, own, outcome });
    page.is_live = requests == 1;
    Ok(page)
}

pub(super) async fn rejected(Extension(visit): Extension<Visit>) -> PageResult {
    let request = op::Rejected { cursor: argument::<Label>("cursor", &visit.params.cursor)?, limit: Some(ROWS as u64) };
    let answer::Rejections { rejected, next } = visit.visitor.call(request).await?;
    Ok(Page::new("Refused submissions", &Rejections { visit: &visit, rejections: rejected, next }))
}
