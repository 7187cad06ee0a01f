//! The list of jobs, and the event log.

use crate::harness::*;
use crate::scheduling::{all_end, column, sleeper, with, without_workers};

#[test]
fn jobs_are_filtered_and_paged_newest_first() {
    let cluster = Cluster::start();
    let kinds = [json!({"command": "true"}), json!({"command": "false"}), sleeper(json!({"gpus": 1, "name": "Sweep"}))];
    let job = |at: usize| with(kinds[at % 3].clone(), json!({"user": if at.is_multiple_of(2) { "an" } else { "ana" }}));
    cluster.submit_all((0..12).map(job));
    all_end(&cluster, &[1, 4, 7, 10], "succeeded");
    all_end(&cluster, &[2, 5, 8, 11], "failed");
    cluster.wait_for_state(cluster.submit(sleeper(json!({}))), "running");
    let cases = [
        (json!({}), json!([13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1])),
        (json!({"user": "an"}), json!([11, 9, 7, 5, 3, 1])),
        (json!({"state": "failed"}), json!([11, 8, 5, 2])),
        (json!({"state": "pending", "user": "ana", "queue": "default"}), json!([12, 6])),
        (json!({"state": "running"}), json!([13])),
        (json!({"state": "starting"}), json!([])),
        (json!({"search": "sweep"}), json!([12, 9, 6, 3])),
        (json!({"queue": "other"}), json!([])),
    ];
    for ((filter, ids), limit) in cases.iter().flat_map(|case| [1, 2, 100].map(|limit| (case, limit))) {
        let request = with(json!({"op": "jobs", "limit": limit}), filter.clone());
        assert!(cluster.request(request.clone())["jobs"].as_array().unwrap().len() <= limit);
        assert_eq!(column(&cluster.list(request), "id"), *ids, "{filter} by {limit}");
    }
}

#[test]
fn events_are_gapless_across_a_restart_and_hold_nothing_private() {
    let (cluster, scheduler) = without_workers("");
    let mut live = cluster.listen(&format!("{}.events", cluster.namespace), &[""]);
    cluster.worker("w1").start();
    let jobs = [
        json!({"command": "B=secret echo secret", "env": {"A": "secret"}}),
        json!({"function": "echo", "each": ["secret", "secret"]}),
    ];
    all_end(&cluster, &cluster.submit_all(jobs.clone()), "succeeded");
    // An answer never runs ahead of the log.
    let log = cluster.list(json!({"op": "events"}));
    assert_eq!(log.iter().filter(|event| event["type"] == "job.finished").count(), 2);
    let mut heard: Vec<Value> = Vec::new();
    while heard.last().is_none_or(|last| last["seq"].as_u64() < log.last().unwrap()["seq"].as_u64()) {
        heard.append(live.receive()["events"].as_array_mut().unwrap());
    }
    heard.retain(|event| event["seq"].as_u64() <= Some(log.len() as u64));
    assert!(log.ends_with(&heard), "{heard:?} is not the end of {log:?}");

    scheduler.restart();
    cluster.status(1);
    all_end(&cluster, &cluster.submit_all(jobs), "succeeded");
    let log = cluster.list(json!({"op": "events", "limit": 3}));
    assert_eq!(column(&log, "seq"), (1..=log.len()).collect::<Value>());
    assert!(!json!(log).to_string().contains("secret"));
    let life: Vec<Value> =
        log.into_iter().filter(|event| event["job"] == 3 && event["type"] != "job.updated").collect();
    let life: Vec<Value> = life.into_iter().filter(|event| event["user"].is_null() || event["id"] == 3).collect();
    assert_eq!(column(&life, "type"), json!(["job.submitted", "task.started", "task.finished", "job.finished"]));
}

#[test]
fn the_event_log_is_capped_and_says_when_a_cursor_is_gone() {
    let (cluster, _) = without_workers("event_log_size = '2KiB'");
    for _ in 0..30 {
        cluster.submit(json!({"command": "true"}));
    }
    assert_eq!(cluster.try_request(json!({"op": "events", "after": 0}))["error"]["code"], "gone");
    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].take();
    let id = cluster.submit(json!({"command": "true"}));
    assert_eq!(column(&cluster.list(json!({"op": "events", "after": seq})), "job"), json!([id]));
}

#[test]
fn a_default_name_holds_no_part_of_a_variable() {
    let (cluster, _) = without_workers("");
    let cases = [
        (r#"A="x" B=${HOME} /bin/python train.py --token secret"#, "python train.py"),
        ("A='my secret' ./train", "command"),
        (r#"A=1 B="it's secret" ./train"#, "command"),
        (r"A=my\ secret ./train", "command"),
        ("A=$(echo secret) ./train", "command"),
        ("A=${B:-my secret} ./train", "command"),
    ];
    for (command, name) in cases {
        assert_eq!(cluster.status(cluster.submit(json!({"command": command})))["name"], name, "{command}");
    }
}
