//! What the scheduler asks of Redis, keeps in it, and does about damage to it.

use crate::harness::*;
use crate::tasks::pids;
use crate::witness::*;

#[test]
fn retention_leaves_nothing_of_a_finished_job_in_redis() {
    let cluster = Cluster::start();
    let kinds = [
        json!({"command": "echo hi", "key": "k"}),
        json!({"command": "false", "retries": 1}),
        json!({"command": "[ $FAIRQ_TASK_INDEX != 7 ]", "array": "0-29"}),
        json!({"function": "echo", "each": [1, 2, 3], "after": ["k"]}),
        json!({"function": "echo", "array": "0-", "max_parallel": 1}),
        json!({"command": "true", "not_before": "1h"}),
    ];
    let ids = cluster.submit_all(kinds.clone());
    cluster.wait(ids[2]);
    cluster.request(json!({"op": "retry", "job": ids[2]}));
    cluster.wait_until(ids[4], "has results", |job| job["counts"]["succeeded"] != 0);
    ids[4..].iter().for_each(|id| drop(cluster.cancel(*id)));
    ids.iter().for_each(|id| drop(cluster.wait(*id)));

    cluster.request(json!({"op": "apply_config", "text": "retention = '1s'"}));
    // These are capped, or grow only with the number of workers, users and days.
    let lasting =
        ["accounts", "capacity", "changes", "events", "leader", "receipts", "state", "store", "usage", "workers"];
    let others = || {
        let mut keys: Vec<String> = in_redis(&cluster, "KEYS", "*", &[]);
        keys.retain(|key| !lasting.contains(&key.split(':').nth(1).unwrap()));
        keys
    };
    eventually("only lasting keys are left", others, Vec::is_empty);
    assert_eq!(cluster.try_request(json!({"op": "status", "job": ids[0]}))["error"]["code"], "not_found");
    assert!(cluster.submit(kinds[0].clone()) > ids[5], "the key is free again, and no id is reused");
}

#[test]
fn the_event_log_keeps_to_its_size_and_says_when_a_cursor_is_gone() {
    let cluster = Cluster::new();
    cluster.scheduler().config("event_log_size = '4KiB'").start();
    let id = cluster.submit(json!({"command": "true"}));
    for priority in 1..=60 {
        cluster.request(json!({"op": "update", "job": id, "priority": priority}));
    }
    assert!(in_redis::<u64>(&cluster, "XLEN", "events", &[]) < 30);
    assert_eq!(cluster.try_request(json!({"op": "events", "after": 0}))["error"]["code"], "gone");
    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].as_u64().unwrap();
    assert_eq!(cluster.request(json!({"op": "events", "after": seq - 1}))["events"][0]["priority"], 60);
}

#[test]
fn a_redis_that_evicts_is_refused_and_one_that_is_not_durable_is_warned_of() {
    let cluster = Cluster::with_private_redis("");
    let set = |name, value| redis::cmd("CONFIG").arg(&["SET", name, value]).exec(&mut cluster.redis()).unwrap();
    let log = || cluster.scheduler().start().stop().stderr;
    assert!(!log().contains("durable"));
    set("appendfsync", "everysec");
    assert!(log().contains("not fully durable with appendfsync everysec"));
    set("appendonly", "no");
    assert!(log().contains("not durable"));
    set("maxmemory-policy", "allkeys-lru");
    let refusal = cluster.scheduler().run().failure();
    assert!(refusal.contains("allkeys-lru") && refusal.contains("noeviction"), "{refusal}");
}

#[test]
fn data_of_a_newer_format_is_refused_and_left_alone() {
    let cluster = Cluster::new();
    in_redis::<()>(&cluster, "HSET", "store", &["format", "999"]);
    let refusal = cluster.scheduler().run().failure();
    assert!(refusal.contains("format 999") && refusal.contains("upgrade fairq"), "{refusal}");
    assert_eq!(in_redis::<Vec<String>>(&cluster, "KEYS", "*", &[]).len(), 1);
    assert_eq!(in_redis::<Vec<String>>(&cluster, "HGETALL", "store", &[]), ["format", "999"]);
}

#[test]
fn damaged_records_are_set_aside_and_named_and_the_rest_loads() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").args(["--cpus", "2"]).start();
    let finished = cluster.submit(json!({"command": "true"}));
    cluster.wait(finished);
    let [running, _] = ["running", "sound-running"].map(|name| start_gated(&cluster, name));
    let [record, spec, _] = ["record", "spec", "sound-pending"].map(|name| cluster.submit(noting(&cluster, name)));
    scheduler.stop().success();
    for (table, id) in [("jobs", finished), ("jobs", running), ("jobs", record), ("specs", spec)] {
        in_redis::<()>(&cluster, "HSET", table, &[&id.to_string(), "{\"cut sh"]);
    }
    scheduler.restart();

    for id in [running, record, spec] {
        let job = cluster.wait(id);
        assert!(job["state"] == "failed" && job["reason"]["code"] == "damaged", "{job}");
        assert!(scheduler.log().contains(&format!("job {id}: ")), "job {id} is not named");
    }
    assert_eq!(in_redis::<Vec<String>>(&cluster, "HVALS", "damaged", &[]), ["{\"cut sh"; 3]);
    assert_eq!(cluster.try_request(json!({"op": "status", "job": finished}))["ok"], false);
    let pid = pids(&cluster, "running", 1)[0];
    eventually("the damaged job's task is stopped", || is_alive(pid), |is_alive| !is_alive);
    succeeds_once(&cluster, "sound-pending");
    succeeds_once(&cluster, "sound-running");
    assert_eq!(cluster.read("record") + &cluster.read("spec"), "");
    assert_eq!(in_redis::<Vec<String>>(&cluster, "HKEYS", "booked", &[]), [""; 0]);
}
