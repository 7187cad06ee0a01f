//! Keeps open pages current. The server says when, and the page fetches itself again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep};

use crate::guard::Reach;
use crate::{App, api};

const TICK: Duration = Duration::from_secs(2);
/// After a refresh, none begins for this many times as long as it took.
const REST_PER_WORK: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(1);

/// Lets pages refresh themselves one at a time, with a rest after each. More open pages are each
/// refreshed less often, and put no more load on the leader.
#[derive(Default)]
pub struct RefreshLimiter(Arc<Mutex<()>>);

/// One refresh. The next may begin once this is dropped and the rest is over.
pub struct Turn {
    guard: Option<OwnedMutexGuard<()>>,
    began: Instant,
}

impl RefreshLimiter {
    pub(super) async fn turn(&self) -> Turn {
        Turn { guard: Some(self.0.clone().lock_owned().await), began: Instant::now() }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (guard, rest) = (self.guard.take(), (self.began.elapsed() * REST_PER_WORK).min(LONGEST_REST));
        tokio::spawn(async move {
            sleep(rest).await;
            drop(guard);
        });
    }
}

/// Sends `tick` while the cluster answers, and else `down` or `login`.
pub async fn ticks(State(app): State<Arc<App>>, Extension(reach): Extension<Reach>, headers: HeaderMap) -> Response {
    // A visitor who can't be identified is told so by the stream, and counts as one without a login.
    let login = app.logins.identify(&headers, reach).await.ok().flatten().and_then(|visitor| visitor.login);
    let place = match app.bounds.long_calls.take(login.as_deref()) {
        Ok(place) => place,
        Err(refusal) => return api::refuse(&refusal),
    };
    let events = stream::unfold((app, headers, Duration::ZERO), move |(app, headers, pause)| async move {
        sleep(pause).await;
        let totals = async { app.cache.totals(&app.logins.visitor(&headers, reach).await?).await };
        let kind = match totals.await {
            Ok(_) => "tick",
            Err(refusal) if refusal.is_temporary() => "down",
            Err(_) => "login",
        };
        Some((Ok::<_, Infallible>(Event::default().data(kind).retry(TICK)), (app, headers, TICK)))
    });
    ([UNBUFFERED], Sse::new(place.held_by(events))).into_response()
}

/// Without this header, nginx would hold events back.
pub const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");
