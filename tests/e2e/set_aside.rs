//! What the ledger refuses, or can't read, never keeps the other jobs from running.

use crate::harness::*;
use crate::witness::*;

#[test]
fn a_worker_whose_bookings_the_ledger_refuses_is_drained_with_a_reason() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").args(["--cpus", "1"]).start();
    in_redis::<()>(&cluster, "HSET", "booked", &["cpus:w1", "1000"]);
    cluster.publish("submit", noting(&cluster, "innocent").to_string());
    scheduler.wait_for_log("set aside: a booking on worker w1");
    let reason = cluster.wait_for_worker("w1", "draining")["reason"].clone();
    assert!(
        reason["code"] == "set_aside" && reason["message"].as_str().unwrap().contains("fairq resume w1"),
        "{reason}"
    );
    cluster.worker("w2").start();
    succeeds_once(&cluster, "innocent");
}

#[test]
fn a_job_whose_resource_the_ledger_refuses_is_held_until_it_is_released() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().config("resources.licence = 1").start();
    cluster.worker("w1").start();
    in_redis::<()>(&cluster, "HSET", "booked", &["shared:licence", "1"]);
    cluster.publish("submit", json!({"command": "true", "resources": {"licence": 1}}).to_string());
    scheduler.wait_for_log("set aside: a booking for job 1");
    let job = cluster.wait_until(1, "is held", |job| job["hold"] == true);
    assert_eq!(job["reason"]["code"], "set_aside", "{job}");
    cluster.submit(noting(&cluster, "other"));
    succeeds_once(&cluster, "other");

    in_redis::<()>(&cluster, "HDEL", "booked", &["shared:licence"]);
    cluster.run(&["update", "1", "--release"]).success();
    assert_eq!(cluster.wait(1)["state"], "succeeded");
}

#[test]
fn ledger_records_of_the_wrong_shape_stop_no_commit() {
    let cluster = Cluster::start();
    start_gated(&cluster, "running");
    for table in ["accounts", "bookings"] {
        let field = in_redis::<Vec<String>>(&cluster, "HKEYS", table, &[]).remove(0);
        in_redis::<()>(&cluster, "HSET", table, &[&field, r#"{"amounts": [7], "at": "noon"}"#]);
    }
    succeeds_once(&cluster, "running");
}
