//! The dashboard, the HTTP API, and the routes for metrics and health.
//!
//! This is a client of the cluster like any other: what a visitor asks for goes through the broker,
//! under their own account or under none, and the leader decides what they may do. So a standby
//! serves as well as the leader does. It has a thread of its own, and takes none from scheduling.

mod api;
mod bounds;
mod cache;
mod errors;
mod guard;
mod listen;
mod login;
mod pages;
mod privacy;
mod probes;
mod stored_file;
mod text;

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use fairq_common::{Endpoint, limits};
use futures_util::future::BoxFuture;
use tokio::runtime;

pub use self::api::openapi::document as openapi_document;
pub use self::listen::{Address, Listener};
pub use self::login::link::login_link;

/// Scheduling goes first when the machine is short of cores.
const NICENESS: i32 = 5;

/// Gives this scheduler's metrics, and whether they need a login wherever they are asked from.
pub type Metrics = Box<dyn Fn() -> BoxFuture<'static, (String, bool)> + Send + Sync>;

struct App {
    is_on_loopback: bool,
    bounds: bounds::Bounds,
    logins: login::Logins,
    cache: cache::ClusterCache,
    refresh_limiter: pages::RefreshLimiter,
    metrics: Metrics,
    /// The scheduler's own runtime, which `/healthz` checks.
    scheduler_runtime: runtime::Handle,
}

/// Serves until the process ends. Call it on the scheduler's runtime, with the scheduler's account.
pub fn spawn(listener: Listener, endpoint: Endpoint, metrics: Metrics) -> std::io::Result<()> {
    let app = Arc::new(App {
        is_on_loopback: listener.address().ip().is_loopback(),
        bounds: bounds::Bounds::new(),
        logins: login::Logins::new(endpoint.clone(), listener.address().port()),
        cache: cache::ClusterCache::new(endpoint),
        refresh_limiter: pages::RefreshLimiter::default(),
        metrics,
        scheduler_runtime: runtime::Handle::current(),
    });
    let router = Router::new()
        .merge(api::routes())
        .merge(probes::routes())
        .merge(pages::routes(app.clone()))
        .layer(DefaultBodyLimit::max(limits::MESSAGE_BYTES))
        .layer(middleware::from_fn_with_state(app.clone(), guard::check))
        .with_state(app.clone());
    let serve = async move {
        tokio::join!(listener.serve(router), app.cache.keep_history(), app.logins.expire_periodically());
    };
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let thread = std::thread::Builder::new().name("web".into()).spawn(move || {
        // On Linux, `nice` changes only the calling thread.
        rustix::process::nice(NICENESS).ok();
        runtime.block_on(serve);
    });
    thread.map(drop)
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
