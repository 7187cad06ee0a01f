//! Redis doesn't fill up: history is bounded by size, and a job whose results fill it is held back.

use crate::harness::*;

fn large_results(count: u64) -> Value {
    json!({"user": "ana", "function": "echo", "input": "x".repeat(200_000), "array": format!("1-{count}")})
}

fn is_stored(cluster: &Cluster, id: u64) -> bool {
    cluster.try_request(json!({"op": "status", "job": id}))["ok"] == true
}

#[test]
fn the_oldest_history_leaves_at_history_size_also_after_a_takeover() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().config("history_size = '3MiB'").start();
    cluster.worker("w1").start();
    let run = || {
        let id = cluster.submit(large_results(5));
        assert_eq!(cluster.wait(id)["state"], "succeeded");
        id
    };
    let (first, second) = (run(), run());
    scheduler.stop().success();
    scheduler.restart();
    let third = run();
    eventually("the oldest job is gone", || is_stored(&cluster, first), |is_stored| !is_stored);
    assert!(is_stored(&cluster, second) && is_stored(&cluster, third));
}

#[test]
fn a_job_whose_results_fill_redis_is_held_back_while_others_go_on() {
    let cluster = Cluster::with_private_redis("maxmemory 40mb");
    cluster.scheduler().start();
    cluster.worker("w1").args(["--cpus", "2"]).start();
    let id = cluster.submit(large_results(400));
    let look = || cluster.list(json!({"op": "jobs", "user": "ana"})).remove(0);
    let held = eventually("it is held back", look, |job| job["reason"]["code"] == "store_full");
    let info: String = redis::cmd("INFO").arg("memory").query(&mut cluster.redis()).unwrap();
    let figure = |name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok()).unwrap();
    assert!(figure("used_memory:") - figure("mem_not_counted_for_evict:") < 40 << 20, "{held}\n{info}");
    // The leader's last reading may be from while Redis had the results in its buffers too.
    let submit = || cluster.try_submit(json!({"user": "bob", "command": "true"}));
    let accepted = eventually("bob's job is taken", submit, |answer| answer["error"]["code"] != "busy");
    assert_eq!(cluster.wait(accepted["id"].as_u64().unwrap())["state"], "succeeded");

    redis::cmd("CONFIG").arg(&["SET", "maxmemory", "400mb"]).exec(&mut cluster.redis()).unwrap();
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 400);
}

#[test]
fn a_user_whose_waiting_jobs_fill_redis_waits_or_is_told_and_loses_nothing() {
    const JOBS: u64 = 200;
    let cluster = Cluster::with_private_redis("maxmemory 30mb");
    cluster.scheduler().start();
    let job = json!({"user": "ana", "function": "echo", "input": "x".repeat(200_000)});
    (0..JOBS).for_each(|_| cluster.publish("submit", job.to_string()));
    let pending = || cluster.request(json!({"op": "summary"}))["jobs"]["pending"].as_u64().unwrap();
    let dry_run = || cluster.try_request(json!({"op": "dry_run", "jobs": {"user": "ana", "command": "true"}}));
    eventually("she would be refused", dry_run, |answer| answer["error"]["code"] == "busy");
    assert!(pending() < JOBS);
    redis::cmd("CONFIG").arg(&["SET", "maxmemory", "300mb"]).exec(&mut cluster.redis()).unwrap();
    eventually("every job is admitted", pending, |pending| *pending == JOBS);
    assert_eq!(cluster.list(json!({"op": "rejected"})), [json!(null); 0]);
}
