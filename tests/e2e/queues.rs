//! Queues, groups, caps and named resources.

use crate::harness::*;
use crate::scheduling::{
    all_end, assert_nothing_is_booked, assert_waits, column, noted, noting, sleeper, with, without_workers,
};

#[track_caller]
fn refusal(cluster: &Cluster, jobs: Value) -> Value {
    let mut answer = cluster.try_submit(jobs);
    assert_eq!(answer["ok"], false, "{answer}");
    answer["error"].take()
}

/// The row of a table that starts with `first`.
#[track_caller]
pub fn row(table: &str, first: &str) -> String {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|cells| cells.first() == Some(&first)).unwrap_or_else(|| panic!("{table}")).join(" ")
}

#[test]
fn rank_orders_queues_and_policy_orders_their_jobs() {
    let (cluster, _) = without_workers(
        "[queues.urgent]\npolicy = 'priority'\nrank = 10\n[queues.spare]\nrank = -1\n\
         [queues.outside]\npolicy = 'external'\nrank = 20",
    );
    let job = |word, user, queue, priority| {
        noting(&cluster, word, json!({"user": user, "queue": queue, "priority": priority}))
    };
    let outside = cluster.submit(job("never", "ana", "outside", 0));
    let ids = cluster.submit_all([
        job("spare", "di", "spare", 99),
        job("fair-ana", "ana", "default", 99),
        job("fair-cy", "cy", "default", 0),
        job("low", "bo", "urgent", 1),
        job("middle", "ana", "urgent", 2),
        job("high", "ana", "urgent", 3),
    ]);
    cluster.worker("w1").args(["--cpus", "1"]).start();
    all_end(&cluster, &ids, "succeeded");
    // Having run in `urgent`, ana has more usage than cy.
    assert_eq!(noted(&cluster), "high middle low fair-cy fair-ana spare");
    assert_waits(&cluster, outside, "external", "no program has placed");
}

#[test]
fn a_queue_limits_hosts_users_and_time_gives_defaults_and_can_be_paused() {
    let (cluster, scheduler) = without_workers(
        "[host_groups]\nbig = ['gpu-*']\n[user_groups.vision]\nmembers = ['ana']\n\
         [queues.short]\nhosts = ['big']\nusers = ['vision', 'cy']\nmax_time = '1h'\n\
         [queues.short.defaults]\ncpus = 2\npriority = 7\nenv = { A = 'queue', B = 'queue' }",
    );
    cluster.worker("cpu-1").args(["--label", "disk=ssd"]).start();
    let short = |fields| with(json!({"command": "echo $A $B", "queue": "short", "user": "ana"}), fields);
    assert_eq!(refusal(&cluster, short(json!({"user": "bo"})))["code"], "forbidden");
    assert_eq!(refusal(&cluster, short(json!({"time_limit": "2h"})))["field"], "time_limit");
    assert_eq!(refusal(&cluster, short(json!({"queue": "shrot"})))["field"], "queue");
    let held = cluster.submit(sleeper(json!({"user": "bo", "not_before": "1h"})));
    assert_eq!(
        cluster.try_request(json!({"op": "update", "job": held, "queue": "short"}))["error"]["code"],
        "forbidden"
    );

    let id = cluster.submit(short(json!({"env": {"B": "job"}})));
    assert_eq!(cluster.status(id)["reason"]["code"], "no_fit");
    assert_eq!(
        cluster.try_request(json!({"op": "update", "job": id, "time_limit": "2h"}))["error"]["field"],
        "time_limit"
    );
    cluster.worker("gpu-1").start();
    let job = cluster.wait(id);
    assert_eq!(
        json!([job["tasks"][0]["worker"], job["cpus"], job["priority"], job["time_limit"]]),
        json!(["gpu-1", 2.0, 7, 3600.0])
    );
    assert_eq!(cluster.stdout(id), "queue job\n");

    let workers = |fields| {
        let id = cluster.submit(with(json!({"command": "true", "array": "0-2"}), fields));
        column(cluster.wait(id)["tasks"].as_array().unwrap(), "worker")
    };
    assert_eq!(workers(json!({"hosts": ["big"]})), json!(["gpu-1", "gpu-1", "gpu-1"]));
    assert_eq!(workers(json!({"labels": {"disk": "ssd"}})), json!(["cpu-1", "cpu-1", "cpu-1"]));
    let torn = cluster.submit(short(json!({"hosts": ["cpu-1"]})));
    assert_eq!(cluster.status(torn)["reason"]["code"], "no_fit");
    cluster.cancel(torn);

    let running = cluster.submit(short(json!({"command": ["sleep", "600"], "user": "cy", "cpus": 1})));
    cluster.wait_for_state(running, "running");
    assert_eq!(cluster.run(&["queues", "pause", "short"]).success(), "queue short is paused\n");
    let paused = cluster.submit(short(json!({})));
    scheduler.stop();
    scheduler.restart();
    assert_eq!(workers(json!({"hosts": ["big"]})), json!(["gpu-1", "gpu-1", "gpu-1"]));
    assert_waits(&cluster, paused, "queue_paused", "short");
    assert_eq!(row(&cluster.run(&["queues"]).success(), "short"), "short paused fair 0 1 1 1h big vision, cy");
    cluster.run(&["queues", "resume", "short"]).success();
    all_end(&cluster, &[paused], "succeeded");
    assert_eq!(cluster.status(running)["state"], "running");
    assert!(cluster.run(&["queues", "pause", "nope"]).failure().contains("the queues are default, short"));

    // Someone who has lost the use of a queue can't get back in by way of an old job.
    cluster.request(json!({"op": "apply_config", "text": "[queues.short]\nusers = ['cy']"}));
    assert_eq!(cluster.try_request(json!({"op": "retry", "job": torn}))["error"]["code"], "forbidden");
}

#[test]
fn pausing_stops_an_array_of_short_tasks() {
    let cluster = Cluster::start();
    let id = cluster.submit(json!({"function": "echo", "array": "0-"}));
    cluster.wait_until(id, "is under way", |job| job["counts"]["succeeded"].as_u64() > Some(100));
    cluster.request(json!({"op": "drain", "queue": "default"}));
    assert_nothing_is_booked(&cluster);
    let done = cluster.status(id)["counts"]["succeeded"].as_u64();
    cluster.request(json!({"op": "resume", "queue": "default"}));
    cluster.wait_until(id, "goes on", |job| job["counts"]["succeeded"].as_u64() > done);
}

/// The cards that each of these users holds.
fn cards<const N: usize>(cluster: &Cluster, names: [&str; N]) -> [f64; N] {
    let users = cluster.list(json!({"op": "users"}));
    names.map(|name| users.iter().find(|user| user["name"] == name).unwrap()["gpus"].as_f64().unwrap())
}

#[test]
fn cards_are_split_among_groups_and_then_members() {
    let (cluster, _) = without_workers("[user_groups.vision]\nmembers = ['ana', 'bo']\n[users.ana]\nweight = 2");
    cluster.submit_all(
        ["ana", "bo", "cy"].map(|user| sleeper(json!({"user": user, "gpus": 1, "cpus": 0.1, "array": "0-9"}))),
    );
    cluster.worker("w1").args(["--fake-gpus", "6x24GiB"]).start();
    let held =
        eventually("all are booked", || cards(&cluster, ["ana", "bo", "cy"]), |held| held.iter().sum::<f64>() == 6.0);
    assert_eq!(held, [2.0, 1.0, 3.0]);
    let table = cluster.run(&["users"]).success();
    for (user, start) in [("ana", "ana vision 2 33% "), ("bo", "bo vision 1 17% "), ("cy", "cy - 1 50% ")] {
        assert!(row(&table, user).starts_with(start), "{table}");
    }
}

#[test]
fn caps_hold_for_users_and_groups_and_lift_live() {
    let config = |cap: u32| {
        format!(
            "max_pending = 2\n[users.cy]\nmax_gpus = 1\nmax_pending = 3\n\
             [user_groups.vision]\nmembers = ['ana', 'bo']\nmax_gpus = {cap}"
        )
    };
    let (cluster, _) = without_workers(&config(2));
    cluster.worker("w1").args(["--fake-gpus", "6x24GiB"]).start();
    let job = |user: &str| sleeper(json!({"user": user, "gpus": 1, "cpus": 0.1}));
    for user in ["ana", "bo", "cy"] {
        cluster.wait_for_state(cluster.submit(job(user)), "running");
    }
    let (of_ana, of_cy) = (cluster.submit_all([job("ana"), job("ana")]), cluster.submit_all(vec![job("cy"); 3]));
    assert_waits(&cluster, of_ana[0], "max_gpus", "vision may hold 2 GPUs");
    assert_waits(&cluster, of_cy[0], "max_gpus", "cy may hold 1 GPU");
    assert_eq!(["ana", "cy"].map(|user| refusal(&cluster, job(user))["code"].take()), ["busy", "busy"]);
    assert_eq!(refusal(&cluster, json!(vec![job("di"); 3]))["code"], "invalid_job");

    cluster.request(json!({"op": "apply_config", "text": config(3)}));
    cluster.wait_for_state(of_ana[0], "running");
    assert_eq!(cards(&cluster, ["ana", "bo", "cy"]), [2.0, 1.0, 1.0]);
    cluster.submit(job("ana"));
}

#[test]
fn resources_are_counted_on_hosts_and_across_the_cluster_and_change_live() {
    let (cluster, scheduler) = without_workers("[resources]\nmatlab = 2");
    cluster.worker("w1").args(["--resource", "scope=1"]).start();
    cluster.worker("w2").start();
    let job = |name: &str, host: &str| cluster.submit(sleeper(json!({"resources": {name: 1}, "hosts": [host]})));
    let [first, second, scope] = [job("matlab", "w1"), job("matlab", "w2"), job("scope", "w*")];
    for id in [first, second, scope] {
        cluster.wait_for_state(id, "running");
    }
    let [third, other_scope] = [job("matlab", "w2"), job("scope", "w*")];
    assert_waits(&cluster, third, "resource", "0 of 2 are free");
    assert_waits(&cluster, other_scope, "resources", "scope");

    assert_eq!(cluster.run(&["resources", "set", "matlab", "1"]).success(), "matlab: 2 of 1 in use\n");
    assert!(cluster.run(&["resources", "set", "scope", "2"]).failure().contains("counted on each worker"));
    cluster.run(&["resources", "set", "scope", "1", "--worker", "w2"]).success();
    assert_eq!(cluster.wait_for_state(other_scope, "running")["tasks"][0]["worker"], "w2");
    scheduler.stop();
    scheduler.restart();
    assert_eq!([first, second].map(|id| cluster.status(id)["state"].take()), ["running", "running"]);
    let table = cluster.run(&["resources"]).success();
    assert_eq!([row(&table, "matlab"), row(&table, "scope")], ["matlab - 2 1", "scope w1 1 1"]);

    cluster.cancel(first);
    cluster.wait(first);
    assert_waits(&cluster, third, "resource", "0 of 1 are free");
    cluster.run(&["resources", "set", "matlab", "2"]).success();
    cluster.wait_for_state(third, "running");
    for id in [second, third, scope, other_scope] {
        cluster.cancel(id);
    }
    assert_nothing_is_booked(&cluster);
}
