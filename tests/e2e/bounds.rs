//! What happens when a buffer of the scheduler, the broker or Redis reaches its bound.

use std::time::Duration;

use crate::harness::*;
use crate::witness::*;

#[test]
fn a_follower_that_confirms_nothing_is_thinned_and_told_and_one_that_confirms_gets_all() {
    const TASKS: u64 = 150;
    let cluster = Cluster::with_private_redis("appendonly no");
    cluster.scheduler().start();
    let result = "x".repeat(1_000_000);
    let job =
        json!({"key": "k", "user": "ana", "function": "echo", "input": result, "array": "1-150", "reply": "events"});
    let mut silent = cluster.inbox();
    silent.send("submit", job.to_string());
    assert_eq!(silent.receive()["id"], 1);
    let (_, mut events) = block_on(cluster.client().submit_with_events(&job)).unwrap();
    cluster.worker("w1").start();

    // Gives the results, all task events, and how many of those are said to be left out.
    let tally = |next: &mut dyn FnMut() -> Value| {
        let (mut results, mut heard, mut skipped) = (0, 0, 0);
        for event in std::iter::repeat_with(next).take_while(|event| event["type"] != "job.finished") {
            results += u64::from(event["result"] == result);
            heard += u64::from(event["task"].is_u64());
            skipped = event["skipped"].as_u64().unwrap_or(skipped);
        }
        (results, heard, skipped)
    };
    let mut next = || block_on(async { tokio::time::timeout(DEADLINE, events.next()).await }).unwrap().unwrap();
    assert_eq!(tally(&mut next), (TASKS, 2 * TASKS, 0));
    let (results, heard, skipped) = tally(&mut || silent.receive());
    assert!((130..TASKS).contains(&results), "{results}");
    assert_eq!(heard + skipped, 2 * TASKS);
}

#[test]
fn heartbeats_are_dropped_while_redis_is_away_and_nobody_is_lost_for_it() {
    let cluster = Cluster::new();
    let redis = cluster.redis_server().proxy();
    let scheduler = cluster.scheduler().config("worker_timeout = '3s'").via(&redis).start();
    cluster.worker("w1").start();
    start_gated(&cluster, "runs-on");
    redis.refuse();
    scheduler.wait_for_log("workers' messages are dropped");
    let_exit(&cluster, "runs-on");
    redis.heal();
    succeeds_once(&cluster, "runs-on");
    assert_eq!(events(&cluster, "worker.lost"), [json!(null); 0]);
}

#[test]
fn a_slow_list_delays_no_other_read() {
    let cluster = Cluster::new();
    let redis = cluster.redis_server().proxy();
    cluster.scheduler().via(&redis).start();
    let id = cluster.submit(json!({"command": "true"}));
    cluster.cancel(id);

    redis.stall_answers_after("XRANGE");
    let mut lister = cluster.inbox();
    lister.send("request", r#"{"op": "events", "after": 0}"#);
    eventually("the list is being read", || redis.has_seen_word(), |is_seen| *is_seen);
    // A finished job is read from Redis. Behind the list it would fail, when the list does.
    assert_eq!(cluster.try_request(json!({"op": "status", "job": id}))["job"]["state"], "cancelled");
    assert!(lister.receive_within(Duration::ZERO).is_none());
    redis.heal();
    assert!(lister.receive()["events"].is_array());
}
