//! What a scheduler serves over HTTP.

mod access;
mod api;
mod bounds;
mod browser;
mod http;
mod monitoring;
mod pages;
mod privacy;

pub use self::http::Http;
use crate::harness::*;

/// A scheduler with this configuration, a worker `w1` with two cards, and an anonymous visitor.
fn start(config: &str) -> (Cluster, Http) {
    let cluster = Cluster::new();
    let http = cluster.scheduler().args(["--http", "0"]).config(config).start().http();
    cluster.worker("w1").args(["--fake-gpus", "2x24GiB"]).start();
    (cluster, http)
}

/// The page, once it has `text`. What pages share is a moment old.
#[track_caller]
pub fn page_with(http: &Http, path: &str, text: &str) -> String {
    eventually(&format!("{path} has {text}"), || http.get(path).text, |page| page.contains(text))
}
