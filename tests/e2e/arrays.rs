//! Jobs of many tasks.

use redis::Commands;

use crate::harness::*;
use crate::scheduling::{
    all_end, assert_nothing_is_booked, column, events, noted, noting, sleeper, with, without_workers,
};

pub fn tasks(cluster: &Cluster, id: u64, arguments: Value) -> Vec<Value> {
    cluster.list(with(json!({"op": "tasks", "job": id}), arguments))
}

/// The bytes that Redis spends on the keys that match.
fn stored_bytes(cluster: &Cluster, pattern: &str) -> u64 {
    let mut redis = cluster.redis();
    let keys: Vec<String> = redis.keys(format!("{}:{pattern}", cluster.namespace)).unwrap();
    let size = |key| redis::cmd("MEMORY").arg("USAGE").arg(key).arg("SAMPLES").arg(0).query::<u64>(&mut redis).unwrap();
    keys.into_iter().map(size).sum()
}

#[test]
fn each_form_of_array_runs_its_indices_once() {
    let cluster = Cluster::start();
    let forms = [
        ("7", json!([7])),
        ("0-3", json!([0, 1, 2, 3])),
        ("1,5,10-15:2", json!([1, 5, 10, 12, 14])),
        ("4503599627370493-4503599627370494", json!([4503599627370493u64, 4503599627370494u64])),
    ];
    for (array, indices) in forms {
        cluster.write("order", "");
        let id = cluster.submit(noting(&cluster, "$FAIRQ_TASK_INDEX", json!({"array": array, "max_parallel": 1})));
        all_end(&cluster, &[id], "succeeded");
        assert_eq!(column(&tasks(&cluster, id, json!({"limit": 1})), "index"), indices);
        assert_eq!(format!("[{}]", noted(&cluster).replace(' ', ",")), indices.to_string());
    }
}

#[test]
fn each_value_is_one_tasks_input() {
    let cluster = Cluster::start();
    let id = cluster.submit(json!({"command": "printf %s \"$FAIRQ_INPUT\"", "each": ["a b", 2, {"c": [1]}, ""]}));
    assert_eq!(column(cluster.wait(id)["tasks"].as_array().unwrap(), "input"), json!(["a b", 2, {"c": [1]}, ""]));
    for (task, output) in ["a b", "2", r#"{"c":[1]}"#, ""].iter().enumerate() {
        assert_eq!(cluster.logs(json!({"job": id, "task": task})), output.as_bytes());
    }
}

#[test]
fn max_parallel_holds_and_leaves_the_rest_to_others() {
    let cluster = Cluster::start();
    let id = cluster.submit(sleeper(json!({"array": "0-9", "max_parallel": 2})));
    all_end(&cluster, &[cluster.submit(json!({"command": "true", "cpus": 2}))], "succeeded");
    assert_eq!(cluster.status(id)["counts"]["running"], 2);
    let alone =
        json!({"command": "mkdir lock && rmdir lock", "cwd": cluster.path(""), "array": "0-59", "max_parallel": 1});
    all_end(&cluster, &[cluster.submit(alone)], "succeeded");
}

#[test]
fn a_million_tasks_are_stored_paged_cancelled_and_retried_as_ranges() {
    let (cluster, _) = without_workers("");
    let id = cluster.submit(json!({"command": "true", "array": "0-999999"}));
    assert_eq!(cluster.status(id)["tasks"].as_array().unwrap().len(), 100);
    let counts = cluster.request(json!({"op": "cancel", "job": id, "tasks": "2-999998"}))["job"]["counts"].take();
    assert_eq!((&counts["pending"], &counts["cancelled"]), (&json!(3), &json!(999_997)));
    assert_eq!(column(&tasks(&cluster, id, json!({"state": "pending"})), "index"), json!([0, 1, 999_999]));
    assert_eq!(cluster.cancel(id)["counts"]["cancelled"], 1_000_000);
    assert_eq!(cluster.request(json!({"op": "retry", "job": id}))["job"]["counts"]["pending"], 1_000_000);
    assert!(stored_bytes(&cluster, "*") < 32 << 10, "{} bytes", stored_bytes(&cluster, "*"));
}

#[test]
fn an_endless_job_keeps_only_its_latest_results_and_runs_until_cancelled() {
    let (cluster, _) = without_workers("endless_results_size = '256KiB'");
    cluster.worker("w1").start();
    let id = cluster.submit(json!({"function": "echo", "input": "x".repeat(1000), "array": "0-"}));
    cluster.wait_until(id, "has 4 MB of results", |job| job["counts"]["succeeded"].as_u64() > Some(4000));
    cluster.cancel(id);
    let job = cluster.wait(id);
    assert!(job["state"] == "cancelled" && job["counts"]["pending"] == 0 && job["counts"]["running"] == 0, "{job}");
    assert!(job["counts"]["cancelled"].as_u64() < Some(10_000), "{}", job["counts"]);
    assert_nothing_is_booked(&cluster);
    eventually("old results are swept", || stored_bytes(&cluster, "tasks"), |bytes| *bytes < 2 << 20);
    let kept: Vec<Value> = tasks(&cluster, id, json!({})).into_iter().filter(|task| task["attempt"] == 1).collect();
    assert!(kept.first().is_some_and(|task| task["index"].as_u64() > Some(2000)), "{} are kept", kept.len());
}

#[test]
fn an_endless_job_can_be_given_an_end_and_be_reopened() {
    let (cluster, scheduler) = without_workers("");
    let id = cluster.submit(json!({"function": "echo", "array": "1,10-:5"}));
    cluster.request(json!({"op": "cancel", "job": id, "tasks": "21-"}));
    scheduler.restart();
    cluster.worker("w1").start();
    assert_eq!(column(cluster.wait(id)["tasks"].as_array().unwrap(), "index"), json!([1, 10, 15, 20]));
    cluster.request(json!({"op": "retry", "job": id, "tasks": "30"}));
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 5);
    assert_eq!(column(&tasks(&cluster, id, json!({"state": "succeeded"})), "index"), json!([1, 10, 15, 20, 30]));
    cluster.request(json!({"op": "retry", "job": id}));
    cluster.wait_until(id, "goes on", |job| job["counts"]["succeeded"].as_u64() > Some(20));
}

#[test]
fn tasks_of_different_users_interleave() {
    let (cluster, _) = without_workers("");
    let job = |user| json!({"command": "sleep 0.1", "array": "0-", "user": user});
    let ids = cluster.submit_all(["ana", "bo"].map(job));
    cluster.worker("w1").args(["--cpus", "1"]).start();
    for id in ids {
        cluster.wait_until(id, "has had several turns", |job| job["counts"]["succeeded"].as_u64() >= Some(4));
    }
    let starts = events(&cluster, "task.started");
    assert!(starts.chunk_by(|a, b| a["job"] == b["job"]).count() >= 3, "{}", column(&starts, "job"));
}

#[test]
fn a_failure_stops_no_other_task_and_retry_reruns_only_what_failed() {
    let cluster = Cluster::start();
    let command = "echo $FAIRQ_TASK_INDEX >> ran; [ $((FAIRQ_TASK_INDEX % 5)) != 3 -o $FAIRQ_ATTEMPT = 2 ]";
    let id = cluster.submit(json!({"command": command, "cwd": cluster.path(""), "array": "0-19"}));
    let job = cluster.wait(id);
    assert!(job["state"] == "failed" && job["reason"]["code"] == "tasks_failed", "{job}");
    for limit in [1, 3, 100] {
        let indices = |state| column(&tasks(&cluster, id, json!({"limit": limit, "state": state})), "index");
        assert_eq!(indices(json!("failed")), json!([3, 8, 13, 18]));
        assert_eq!(indices(json!("succeeded")), (0..20).filter(|index| index % 5 != 3).collect::<Value>());
        assert_eq!(indices(Value::Null), (0..20).collect::<Value>());
    }
    cluster.request(json!({"op": "retry", "job": id}));
    let job = cluster.wait(id);
    assert!(job["state"] == "succeeded" && job["reason"].is_null() && job["counts"]["succeeded"] == 20, "{job}");
    let attempts: Value = (0..20).map(|index| if index % 5 == 3 { 2 } else { 1 }).collect();
    assert_eq!(column(job["tasks"].as_array().unwrap(), "attempt"), attempts);
    assert_eq!(cluster.read("ran").lines().count(), 24);
    assert_eq!(cluster.try_request(json!({"op": "retry", "job": id}))["error"]["code"], "conflict");
}

#[test]
fn thousands_of_failed_tasks_are_each_retried_once() {
    let cluster = Cluster::start();
    let each: Vec<Value> =
        (0..2500).map(|at| if at % 500 == 0 { json!({"samples": 1}) } else { json!("no number") }).collect();
    let id = cluster.submit(json!({"function": "pi", "each": each}));
    let counts = cluster.wait(id)["counts"].take();
    assert_eq!((&counts["succeeded"], &counts["failed"]), (&json!(5), &json!(2495)));
    cluster.request(json!({"op": "retry", "job": id}));
    assert_eq!(cluster.wait(id)["counts"], counts);
    let attempts: Value = (0..2500).map(|at| if at % 500 == 0 { 1 } else { 2 }).collect();
    assert!(column(&tasks(&cluster, id, json!({})), "attempt") == attempts);
    assert_eq!(events(&cluster, "job.finished").len(), 2);
}

#[test]
fn large_results_are_paged_within_the_size_of_a_message() {
    let cluster = Cluster::start();
    let input = "x".repeat(1_000_000);
    let id = cluster.submit(json!({"function": "echo", "input": input, "array": "0-5"}));
    let job = cluster.request(json!({"op": "wait", "job": id}));
    assert!(job["job"]["state"] == "succeeded" && job.to_string().len() < 4 << 20);
    assert!(cluster.request(json!({"op": "tasks", "job": id})).to_string().len() < 4 << 20);
    for arguments in [json!({}), json!({"state": "succeeded"})] {
        let tasks = tasks(&cluster, id, arguments);
        assert_eq!(column(&tasks, "index"), json!([0, 1, 2, 3, 4, 5]));
        assert!(tasks.iter().all(|task| task["result"] == input));
    }
}
