//! Bad input fails one message, with its field and cause, and holds up nothing else.

use crate::harness::*;
use crate::scheduling::{all_end, with, without_workers};

#[test]
fn unreadable_messages_among_good_jobs_are_each_refused_once() {
    let cluster = Cluster::start();
    let deep = format!(r#"{{"command": "true", "input": {}{}}}"#, "[".repeat(10_000), "]".repeat(10_000));
    let large = json!({"command": "true", "input": "x".repeat(5 << 20)}).to_string();
    let bodies: [(&[u8], &str); 8] = [
        (b"", "empty"),
        (b"python train.py", "JSON"),
        (b"{\"command\": \"\xff\"}", "UTF-8"),
        (b"42", "object"),
        (b"[]", "0 jobs"),
        (b"[[]]", "object"),
        (deep.as_bytes(), "deep"),
        (large.as_bytes(), "4"),
    ];
    for (body, _) in bodies {
        cluster.publish("submit", body);
        cluster.publish("request", body);
        cluster.publish("submit", r#"{"command": "true"}"#);
    }
    // The client's express key would let this job overtake the others.
    let mut inbox = cluster.inbox();
    inbox.send("submit", r#"{"command": "true"}"#);
    assert_eq!(inbox.receive()["id"], 9);
    all_end(&cluster, &[1, 2, 3, 4, 5, 6, 7, 8, 9], "succeeded");
    let rejected = cluster.list(json!({"op": "rejected", "limit": 3}));
    assert_eq!(rejected.len(), bodies.len());
    for (rejected, (body, words)) in rejected.iter().rev().zip(bodies) {
        let message = rejected["error"]["message"].as_str().unwrap();
        assert!(rejected["size"] == body.len() && message.contains(words) && message.len() < 300, "{words}: {message}");
    }
    assert!(cluster.run(&["jobs", "--rejected"]).success().contains("0 jobs"));
}

#[test]
fn a_bad_field_is_refused_by_name_and_with_it_its_whole_list() {
    let (cluster, _) = without_workers("");
    let cases = [
        ("gpus", json!([-1, 1.5, "many", 1e30, true])),
        ("cpus", json!([0, -1, "NaN", 1e30])),
        ("memory", json!([16, "16", "-1G", "0G", "1 parsec", "99999999TiB"])),
        ("gpu_memory", json!(["0GiB", 12])),
        ("command", json!(["", [], [""], {}, "a\0b", null])),
        ("env", json!([["A=1"], {"A=B": "1"}, {"": "1"}, {"A": "\0"}])),
        ("cwd", json!(["relative", 1])),
        ("key", json!(["", "a\nb", "k".repeat(256)])),
        ("user", json!(["", "a\nb"])),
        ("queue", json!(["missing"])),
        ("priority", json!([0.5, 1e12, "high"])),
        ("reply", json!(["never"])),
        ("time_limit", json!([0, -1, "soon"])),
        ("not_before", json!(["2026-13-01T00:00:00Z"])),
        ("retries", json!([-1, 101])),
        ("max_parallel", json!([0, -1])),
        ("each", json!([[], "abc", {}])),
        ("array", json!(["9-0", "", "a-b", "-5", "1-5:0", "1,,2", "1-2-3", "1.5", 100, "0-99999999999999999999"])),
        ("after", json!([[0], [1.5], [{}]])),
        ("image", json!(["", {}])),
        ("nodes", json!([0])),
        ("gang", json!([[]])),
    ];
    let good = json!({"command": "true"});
    for (field, value) in
        cases.iter().flat_map(|(field, values)| values.as_array().unwrap().iter().map(move |v| (*field, v)))
    {
        let error = cluster.try_submit(json!([good, with(good.clone(), json!({field: value}))]))["error"].take();
        let is_named = error["field"] == field && error["message"].as_str().unwrap().contains(field);
        assert!(error["code"] == "invalid_job" && error["index"] == 1 && is_named, "{field} = {value}: {error}");
    }
    for both in [json!({"script": "true"}), json!({"array": "0-1", "each": [1]}), json!({"each": [1], "input": 1})] {
        assert_eq!(cluster.try_submit(with(good.clone(), both))["error"]["code"], "invalid_job");
    }
    let unknown = cluster.try_submit(with(good, json!({"gpu_memroy": "1G"})))["error"].take();
    assert!(
        unknown["field"] == "gpu_memroy" && unknown["message"].as_str().unwrap().contains("gpu_memory"),
        "{unknown}"
    );
    assert_eq!(cluster.list(json!({"op": "jobs"})), [] as [Value; 0]);
}

#[test]
fn a_bad_request_is_refused_by_name() {
    let (cluster, _) = without_workers("");
    cluster.submit(json!({"command": "true", "array": "0-3"}));
    let cases = [
        (json!({}), "invalid_request", "op"),
        (json!({"op": "stauts"}), "unknown_op", "op"),
        (json!({"op": "status"}), "invalid_request", "job"),
        (json!({"op": "wait", "job": 2}), "not_found", "job"),
        (json!({"op": "cancel", "job": 2}), "not_found", "job"),
        (json!({"op": "retry", "job": 2}), "not_found", "job"),
        (json!({"op": "status", "key": "k"}), "not_found", "key"),
        (json!({"op": "logs", "job": 1, "task": 4}), "not_found", "task"),
        (json!({"op": "cancel", "job": 1, "task": "1"}), "invalid_request", "task"),
        (json!({"op": "cancel", "job": 1, "tasks": "3-1"}), "invalid_request", "tasks"),
        (json!({"op": "cancel", "job": 1, "tasks": ""}), "invalid_request", "tasks"),
        (json!({"op": "cancel", "job": 1, "tasks": "7"}), "invalid_request", "tasks"),
        (json!({"op": "jobs", "state": "done"}), "invalid_request", "state"),
        (json!({"op": "jobs", "limit": 0}), "invalid_request", "limit"),
        (json!({"op": "tasks", "job": 1, "cursor": "x"}), "invalid_request", "cursor"),
    ];
    for (request, code, field) in cases {
        let error = cluster.try_request(request.clone())["error"].take();
        assert!(error["code"] == code && error["field"] == field, "{request}: {error}");
    }
    for op in ["jobs", "rejected", "users", "events"] {
        cluster.try_request(json!({"op": op, "cursor": u64::MAX.to_string()}));
    }
    assert_eq!(cluster.list(json!({"op": "tasks", "job": 1, "cursor": u64::MAX.to_string()})), [] as [Value; 0]);
    assert_eq!(cluster.status(1)["counts"]["pending"], 4);
}

#[test]
fn a_scheduler_refuses_a_bad_setting_by_name() {
    let cluster = Cluster::new();
    let cases = [
        ("half_life = '0s'", "half_life"),
        ("half_life = 0", "half_life"),
        ("halflife = '1h'", "halflife"),
        ("[users.ci]\nweight = -1", "users.ci.weight"),
        ("[users.ci]\nweight = 0", "users.ci.weight"),
        ("[users.ci]\nweight = nan", "users.ci.weight"),
    ];
    for (text, field) in cases {
        let message = cluster.scheduler().config(text).run().failure();
        assert!(message.contains(field) && message.contains("cluster.toml"), "{message}");
    }
}
