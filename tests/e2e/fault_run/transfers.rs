//! Files go up and come back all through a fault run, and must arrive whole.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use super::STUCK;
use crate::harness::*;
use crate::store::{in_app, noise};

const BYTES: usize = 6 << 20;

pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A command that finds no cluster at its start gives up, and says so. Nothing else may stop it.
#[track_caller]
fn command(cluster: &Cluster, arguments: &[&str]) -> Value {
    let run = || in_app(cluster, &["--json"]).args(arguments).run().json();
    // A submission that a fault leaves unanswered has a key, so it can be sent again.
    let is_cut_off = |error: &Value| {
        error["code"] == "unavailable" || error["message"].to_string().contains("may still take effect")
    };
    let answer = eventually_within(STUCK, "a command finds the cluster", run, |answer| !is_cut_off(&answer["error"]));
    assert_eq!(answer["ok"], true, "{answer}");
    answer
}

/// Uploads new bytes, has a task make others of them, and downloads those. Gives the job's id.
pub fn round_trip(cluster: &Cluster, seed: u64) -> u64 {
    let bytes = noise(seed, BYTES);
    cluster.write("app/in", &bytes);
    let (key, line) = (format!("transfer-{seed}"), "(printf x; cat in) > out");
    let submit =
        ["submit", "--upload", "--key", &key, "--cpus", "0.5", "--max-lost", "100", "--collect", "out", "-c", line];
    let id = command(cluster, &submit)["id"].as_u64().unwrap();
    let job = eventually_within(
        2 * STUCK,
        "a transfer's job ends",
        || cluster.status(id),
        |job| !job["finished_at"].is_null(),
    );
    assert_eq!(job["state"], "succeeded", "{job}");
    command(cluster, &["get", &key, "../back", "--force"]);
    assert!(fs::read(cluster.path("back/out")).unwrap() == [b"x", &bytes[..]].concat(), "job {id}'s file differs");
    id
}
