//! Keeps open pages current. The server says when, and the page fetches itself again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use futures_util::stream;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep};

use crate::App;
use crate::guard::Reach;

const TICK: Duration = Duration::from_secs(2);
/// After a refresh, none begins for this many times as long as it took.
const REST_PER_WORK: u32 = 4;
const LONGEST_REST: Duration = Duration::from_secs(1);

/// Lets pages refresh themselves one at a time, with a rest after each. More open pages are each
/// refreshed less often, and put no more load on the leader.
#[derive(Default)]
pub struct Pacer(Arc<Mutex<()>>);

pub struct Turn(Option<OwnedMutexGuard<()>>, Instant);

impl Pacer {
    pub(super) async fn turn(&self) -> Turn {
        Turn(Some(self.0.clone().lock_owned().await), Instant::now())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (guard, rest) = (self.0.take(), (self.1.elapsed() * REST_PER_WORK).min(LONGEST_REST));
        tokio::spawn(async move {
            sleep(rest).await;
            drop(guard);
        });
    }
}

/// Sends `tick` while the cluster answers, and else `down` or `login`.
pub async fn ticks(
    State(app): State<Arc<App>>,
    Extension(reach): Extension<Reach>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let events = stream::unfold((app, headers, Duration::ZERO), move |(app, headers, pause)| async move {
        sleep(pause).await;
        let pulse = async { app.watch.pulse(&app.logins.visitor(&headers, reach).await?).await };
        let kind = match pulse.await {
            Ok(_) => "tick",
            Err(refusal) if refusal.is_temporary() => "down",
            Err(_) => "login",
        };
        Some((Ok::<_, Infallible>(Event::default().data(kind).retry(TICK)), (app, headers, TICK)))
    });
    ([UNBUFFERED], Sse::new(events))
}

/// For nginx, which would hold events back.
pub const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");
