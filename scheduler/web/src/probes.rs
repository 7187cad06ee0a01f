//! `/metrics`, `/healthz` and `/readyz`. The last two say so little that they need no login.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};

use crate::guard::Reach;
use crate::{App, api, login};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/metrics", get(metrics)).route("/healthz", get(health)).route("/readyz", get(readiness))
}

async fn metrics(State(app): State<Arc<App>>, Extension(reach): Extension<Reach>, headers: HeaderMap) -> Response {
    let visitor = match app.logins.identify(&headers, reach).await {
        Ok(visitor) => visitor,
        Err(refusal) => return api::refuse(&refusal),
    };
    // A browser would offer to save the proper type.
    let is_asked_for =
        headers.get("accept").and_then(|kinds| kinds.to_str().ok()).is_some_and(|kinds| kinds.contains("openmetrics"));
    let kind = if is_asked_for { OPEN_METRICS } else { "text/plain; version=0.0.4; charset=utf-8" };
    match (app.metrics)().await {
        (_, true) if visitor.is_none() => api::refuse(&login::login_needed()),
        (text, _) if is_asked_for => ([("content-type", kind)], text).into_response(),
        (text, _) => ([("content-type", kind)], in_the_older_format(&text)).into_response(),
    }
}

/// Prometheus's own text format differs from OpenMetrics in what it calls a counter.
fn in_the_older_format(text: &str) -> String {
    let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(text.trim_end_matches("# EOF\n").to_owned(), |text, name| {
        ["# HELP", "# TYPE"]
            .iter()
            .fold(text, |text, mark| text.replace(&format!("{mark} {name} "), &format!("{mark} {name}_total ")))
    })
}

/// An outage of the broker or of Redis is no reason to restart a scheduler.
async fn health(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    match tokio::time::timeout(Duration::from_secs(5), app.scheduler_runtime.spawn(async {})).await {
        Ok(Ok(())) => (StatusCode::OK, "ok\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the scheduler's threads are stuck\n"),
    }
}

async fn readiness(State(app): State<Arc<App>>) -> (StatusCode, &'static str) {
    match app.cache.has_leader().await {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "no leader answers through the broker; the log says why\n"),
    }
}
