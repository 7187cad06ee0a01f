//! Further attempts, delays, and changes to a job after its submission.

use crate::harness::*;
use crate::witness::*;

#[test]
fn retries_back_off_also_across_a_restart_and_status_shows_each_attempt() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    let recovers = cluster.submit(json!({"command": "exit $((3 - FAIRQ_ATTEMPT))", "retries": 5}));
    let hopeless = cluster.submit(json!({"command": "sleep 600", "time_limit": "100ms", "retries": 1}));
    cluster.wait_until(recovers, "has failed twice", |job| job["tasks"][0]["attempts"][1]["state"] == "failed");
    scheduler.stop().success();
    scheduler.restart();

    let job = cluster.wait(recovers);
    assert_eq!(attempts(&job), json!([["failed", "exit_code"], ["failed", "exit_code"], ["succeeded", null]]));
    let tries = &job["tasks"][0]["attempts"];
    for (at, exit_code, back_off) in [(0, 2, 1.0), (1, 1, 2.0)] {
        assert!(tries[at]["exit_code"] == exit_code && tries[at]["worker"] == "w1", "{job}");
        assert!(between(&tries[at]["finished_at"], &tries[at + 1]["started_at"]) > back_off - 0.05, "{job}");
    }
    assert_eq!(attempts(&cluster.wait(hopeless)), json!([["failed", "time_limit"], ["failed", "time_limit"]]));
}

#[test]
fn not_before_takes_a_delay_or_a_time_and_outlasts_a_restart() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    let soon = json!((jiff::Timestamp::now() + jiff::SignedDuration::from_secs(2)).to_string());
    let [delayed, timed, distant] =
        [&json!("2s"), &soon, &json!("1h")].map(|when| cluster.submit(json!({"command": "true", "not_before": when})));
    scheduler.stop().success();
    scheduler.restart();

    let (delayed, timed) = (cluster.wait(delayed), cluster.wait(timed));
    assert!(between(&delayed["submitted_at"], &delayed["started_at"]) >= 2.0, "{delayed}");
    assert!(between(&soon, &timed["started_at"]) > -0.001, "{timed}");
    let distant = cluster.status(distant);
    assert!(distant["state"] == "pending" && distant["reason"]["code"] == "not_before", "{distant}");
}

#[test]
fn retry_reopens_a_failed_or_cancelled_job_under_its_id_and_attempts_count_on() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    let failed = cluster.submit(json!({"command": "[ $FAIRQ_ATTEMPT = 2 ]"}));
    let cancelled = start_gated(&cluster, "cancelled");
    cluster.cancel(cancelled);
    assert!(cluster.wait(failed)["state"] == "failed" && cluster.wait(cancelled)["state"] == "cancelled");
    scheduler.stop().success();
    scheduler.restart();

    open_gate(&cluster, "cancelled");
    for (id, first) in [(failed, ["failed", "exit_code"]), (cancelled, ["cancelled", "cancelled"])] {
        cluster.request(json!({"op": "retry", "job": id}));
        let job = cluster.wait(id);
        assert_eq!(attempts(&job), json!([first, ["succeeded", null]]));
        assert!(job["state"] == "succeeded" && job["reason"].is_null(), "{job}");
    }
    cluster.try_request(json!({"op": "retry", "job": failed}));
    assert_eq!(cluster.wait(failed)["tasks"][0]["attempt"], 2, "a success is not run again");
}

#[test]
fn priority_hold_and_a_longer_time_limit_take_effect_and_outlast_a_restart() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").args(["--cpus", "1"]).start();
    let mut blocker = gated(&cluster, "blocker");
    blocker["time_limit"] = json!("1h");
    let blocker = cluster.submit(blocker);
    cluster.wait_for_state(blocker, "running");
    let [held, plain, urgent] = ["held", "plain", "urgent"]
        .map(|name| cluster.submit(json!({"command": format!("echo {name} >> order"), "cwd": cluster.path("")})));
    cluster.request(json!({"op": "update", "job": blocker, "time_limit": "2h"}));
    cluster.request(json!({"op": "update", "job": held, "hold": true}));
    cluster.request(json!({"op": "update", "job": urgent, "priority": 1}));
    scheduler.stop().success();
    scheduler.restart();

    assert_eq!(cluster.status(blocker)["time_limit"], 7200.0);
    succeeds_once(&cluster, "blocker");
    cluster.wait(plain);
    assert_eq!(cluster.status(held)["state"], "pending");
    cluster.request(json!({"op": "update", "job": held, "hold": false}));
    cluster.wait(held);
    assert_eq!(cluster.read("order"), "urgent\nplain\nheld\n");
}

#[test]
fn a_cancel_and_a_new_time_limit_reach_a_worker_that_was_cut_off_when_they_were_made() {
    let cluster = Cluster::new();
    let (scheduler, broker) = (cluster.scheduler().start(), cluster.broker().proxy());
    cluster.worker("w1").via(&broker).start();
    let [cancelled, limited] = ["cancelled", "limited"].map(|name| start_gated(&cluster, name));
    broker.refuse();
    cluster.cancel(cancelled);
    cluster.request(json!({"op": "update", "job": limited, "time_limit": "100ms"}));
    scheduler.stop().success();
    scheduler.restart();
    broker.heal();
    assert_eq!(attempts(&cluster.wait(cancelled)), json!([["cancelled", "cancelled"]]));
    assert_eq!(attempts(&cluster.wait(limited)), json!([["failed", "time_limit"]]));
}

#[test]
fn a_retry_counts_against_max_pending_and_lifts_a_hold() {
    let cluster = Cluster::new();
    cluster.scheduler().config("max_pending = 1").start();
    let held = cluster.submit(json!({"command": "true"}));
    cluster.request(json!({"op": "update", "job": held, "hold": true}));
    cluster.cancel(held);
    let other = cluster.submit(json!({"command": "true"}));
    let refusal = cluster.try_request(json!({"op": "retry", "job": held}))["error"].take();
    assert!(refusal["code"] == "busy" && refusal["message"].as_str().unwrap().contains("max_pending"), "{refusal}");

    cluster.worker("w1").start();
    cluster.wait(other);
    assert_eq!(cluster.request(json!({"op": "retry", "job": held}))["job"]["hold"], false);
    assert_eq!(cluster.wait(held)["state"], "succeeded");
}
