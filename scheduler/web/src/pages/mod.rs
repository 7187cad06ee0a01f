//! The dashboard. A handler asks, and renders its [`Page`] or gives a [`Problem`]. [`frame`] finds
//! out who is visiting beforehand, and puts the navigation around the result.

mod act;
mod assets;
mod calendar;
mod chart;
mod files;
mod frame;
mod graph;
mod job;
mod jobs;
mod live;
mod log;
mod login;
mod map;
mod overview;
mod plot;
mod queues;
mod results;
mod schedules;
mod spec;
mod submit;
mod timeline;
mod users;
mod workers;

use std::sync::Arc;

use axum::routing::{get, post};
use axum::{Router, middleware};
use fairq_common::Refusal;
use fairq_common::api::argument::Argument;
use serde::Deserialize;

use self::frame::{Page, Problem, Visit};
pub use self::live::RefreshLimiter;
use crate::App;

/// The most rows that a table shows on one page.
const ROWS: usize = 50;

type PageResult = Result<Page, Problem>;

pub fn routes(app: Arc<App>) -> Router<Arc<App>> {
    Router::new()
        .route("/", get(overview::show))
        .route("/jobs", get(jobs::list))
        .route("/jobs/{id}", get(job::show))
        .route("/jobs/{id}/spec", get(spec::show))
        .route("/jobs/{id}/files", get(files::show))
        .route("/jobs/{id}/graph", get(graph::show))
        .route("/jobs/{id}/results", get(results::show))
        .route("/jobs/{id}/results.csv", get(results::download))
        .route("/jobs/{id}/output", get(log::download))
        .route("/jobs/{id}/follow", get(log::follow))
        .route("/rejected", get(jobs::rejected))
        .route("/submit", get(submit::show).post(submit::send))
        .route("/workers", get(workers::list))
        .route("/workers/{name}", get(workers::show))
        .route("/timeline", get(calendar::show))
        .route("/users", get(users::list))
        .route("/queues", get(queues::list))
        .route("/schedules", get(schedules::list))
        .route("/act", post(act::press))
        .route("/act-on-jobs", post(act::press_for_each))
        .fallback(async || Problem(Refusal::new("not_found", "there is no such page")))
        .layer(middleware::from_fn_with_state(app, frame::wrap))
        .route("/login", get(login::show).post(login::log_in))
        .route("/logout", post(login::log_out))
        .route("/live", get(live::ticks))
        .route("/assets/{name}", get(assets::serve))
}

/// Every parameter that the URL of a page can have. One that is left out is empty.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Params {
    attempt: String,
    by: String,
    changed: String,
    cursor: String,
    like: String,
    queue: String,
    range: String,
    refused: String,
    search: String,
    sort: String,
    state: String,
    stream: String,
    task: String,
    user: String,
    x: String,
    y: String,
}

/// A form sends its fields even when they are blank, which means that they were left out.
fn non_blank(text: &str) -> Option<&str> {
    Some(text.trim()).filter(|text| !text.is_empty())
}

/// Reads a parameter as an argument of this kind, unless it is blank.
fn argument<A: Argument>(name: &str, text: &str) -> Result<Option<A::Value>, Refusal> {
    <Option<A>>::parse(name, &non_blank(text))
}

/// A page of a list that is in memory, and the cursor of the next.
fn slice<T>(mut all: Vec<T>, cursor: &str) -> (Vec<T>, Option<String>) {
    let start = cursor.parse().unwrap_or(0).min(all.len());
    let end = all.len().min(start + ROWS);
    let next = (end < all.len()).then(|| end.to_string());
    (all.drain(start..end).collect(), next)
}
