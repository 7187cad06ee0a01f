//! What starts where, and in which order.

use redis::Commands;

use crate::harness::*;
use crate::tasks::{until, with_worker};

/// `job` with these fields added or replaced.
pub fn with(mut job: Value, fields: Value) -> Value {
    job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    job
}

/// A job that runs until it is cancelled.
pub fn sleeper(fields: Value) -> Value {
    with(json!({"command": ["sleep", "600"]}), fields)
}

/// A job that appends this word to the test's file `order`.
pub fn noting(cluster: &Cluster, word: &str, fields: Value) -> Value {
    with(json!({"command": format!("echo {word} >> order"), "cwd": cluster.path("")}), fields)
}

pub fn noted(cluster: &Cluster) -> String {
    cluster.read("order").split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn without_workers(config: &str) -> (Cluster, Daemon) {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().config(config).start();
    (cluster, scheduler)
}

/// One field of each item.
pub fn column(items: &[Value], field: &str) -> Value {
    items.iter().map(|item| item[field].clone()).collect()
}

pub fn events(cluster: &Cluster, kind: &str) -> Vec<Value> {
    cluster.list(json!({"op": "events"})).into_iter().filter(|event| event["type"] == kind).collect()
}

#[track_caller]
pub fn all_end(cluster: &Cluster, ids: &[u64], state: &str) {
    for job in ids.iter().map(|id| cluster.wait(*id)) {
        assert_eq!(job["state"], state, "{job}");
    }
}

/// By the ledger, and by the scheduler's memory.
#[track_caller]
pub fn assert_nothing_is_booked(cluster: &Cluster) {
    let booked = || cluster.redis().hkeys::<_, Vec<String>>(format!("{}:booked", cluster.namespace)).unwrap();
    eventually("nothing is booked", booked, Vec::is_empty);
    assert_eq!(cluster.request(json!({"op": "summary"}))["cpus"]["in_use"], 0.0);
}

#[track_caller]
pub fn assert_waits(cluster: &Cluster, id: u64, code: &str, words: &str) {
    let job = cluster.status(id);
    assert!(job["state"] == "pending" && job["reason"]["code"] == code, "{job}");
    assert!(job["reason"]["message"].as_str().unwrap().contains(words), "{job}");
}

fn cards(cluster: &Cluster, id: u64) -> Value {
    cluster.wait_for_state(id, "running")["tasks"][0]["gpus"].take()
}

fn usage(cluster: &Cluster, user: &str) -> f64 {
    let users = cluster.list(json!({"op": "users"}));
    users.iter().find(|view| view["name"] == user).map_or(0.0, |view| view["usage"].as_f64().unwrap())
}

#[test]
fn a_job_gets_all_that_it_asks_for_and_status_says_so() {
    let (cluster, _) = with_worker(&["--fake-gpus", "1x24GiB:A10", "--label", "rack=7"]);
    let shown = json!({"name": "train", "key": "k", "user": "vision", "queue": "default", "priority": -3, "cpus": 0.5});
    let asked = json!({
        "script": "#!/bin/sh\necho $WHO $PWD $FAIRQ_INPUT $CUDA_VISIBLE_DEVICES", "env": {"WHO": "me"}, "input": 5,
        "cwd": cluster.path(""), "memory": "1g", "gpu_memory": "12GB", "gpu_model": "a10", "hosts": ["w1"],
        "labels": {"rack": "7"}, "time_limit": "1:30:00", "grace": 1, "not_before": "0.1s", "retries": 1,
    });
    let id = cluster.submit(with(asked, shown.clone()));
    let (job, uuid) = (cluster.wait(id), cluster.worker_view("w1")["gpus"][0]["uuid"].take());
    let derived = json!({"state": "succeeded", "memory": 1 << 30, "gpus": 1, "gpu_memory": 12_000_000_000u64, "time_limit": 5400.0});
    assert_eq!(job, with(with(job.clone(), shown), derived));
    let task = json!({"index": 0, "attempt": 1, "worker": "w1", "gpus": [uuid], "exit_code": 0, "input": 5});
    assert_eq!(job["tasks"][0], with(job["tasks"][0].clone(), task));
    assert_eq!(cluster.stdout(id), format!("me {} 5 {}\n", cluster.path("").display(), uuid.as_str().unwrap()));

    cluster.publish("submit", r#"{"command": "true"}"#);
    // The client's express key would let the next job overtake this one.
    eventually("the plain job is admitted", || cluster.list(json!({"op": "jobs"})), |jobs| jobs[0]["id"] == id + 1);
    let signed = cluster.submit(json!({"command": "true"}));
    assert_eq!(cluster.status(signed)["user"], cluster.endpoint().login());
    let plain = cluster.wait(id + 1);
    let defaults = json!({"name": "true", "key": null, "user": "anonymous", "priority": 0, "cpus": 1.0, "gpus": 0});
    assert_eq!(plain, with(plain.clone(), defaults));
}

#[test]
fn fit_is_judged_for_each_card() {
    let (cluster, _) = with_worker(&["--fake-gpus", "2x10GiB", "--cpus", "8"]);
    let ids = cluster.submit_all(vec![sleeper(json!({"gpu_memory": "4GiB"})); 5]);
    let first = ids[..4].iter().map(|id| cards(&cluster, *id)).collect::<Vec<_>>().remove(0);
    assert_waits(&cluster, ids[4], "resources", "GPU");
    let booked = column(cluster.worker_view("w1")["gpus"].as_array().unwrap(), "memory_allocated");
    assert_eq!(booked, json!([8u64 << 30, 8u64 << 30]));
    cluster.cancel(ids[0]);
    assert_eq!(cards(&cluster, ids[4]), first);
}

#[test]
fn a_job_that_asks_for_exactly_what_remains_starts() {
    let (cluster, _) = with_worker(&["--fake-gpus", "1x10GiB", "--cpus", "1"]);
    cluster.submit_all(vec![sleeper(json!({"cpus": 0.1, "memory": "1GiB", "gpu_memory": "1GiB"})); 3]);
    let rest = json!({"cpus": 0.7, "memory": "5GiB", "gpu_memory": "7GiB"});
    let more = [
        (json!({"cpus": 0.701}), "cores"),
        (json!({"memory": "5121M"}), "memory"),
        (json!({"gpu_memory": "7169M"}), "GPU"),
    ];
    for (more, words) in more {
        let id = cluster.submit(sleeper(with(rest.clone(), more)));
        assert_waits(&cluster, id, "resources", words);
        // It would reserve what remains.
        cluster.cancel(id);
    }
    cluster.wait_for_state(cluster.submit(sleeper(rest)), "running");
}

#[test]
fn cards_are_booked_by_model_and_a_whole_one_is_never_shared() {
    let (cluster, _) = with_worker(&["--fake-gpus", "1x16GiB:T4,2x80GiB:A100"]);
    let uuids = column(cluster.worker_view("w1")["gpus"].as_array().unwrap(), "uuid");
    assert_eq!(
        cards(&cluster, cluster.submit(sleeper(json!({"gpus": 2, "gpu_model": "A100"})))),
        json!([uuids[1], uuids[2]])
    );
    assert_waits(
        &cluster,
        cluster.submit(sleeper(json!({"gpu_model": "A100", "gpu_memory": "1MiB"}))),
        "resources",
        "A100",
    );
    assert_eq!(cards(&cluster, cluster.submit(sleeper(json!({"gpu_memory": "1MiB"})))), json!([uuids[0]]));
    assert_waits(&cluster, cluster.submit(sleeper(json!({"gpus": 1}))), "resources", "GPU");
    let summary = cluster.request(json!({"op": "summary"}));
    assert_eq!(summary["gpus"], json!({"total": 3, "free": 0, "in_use": 3, "fake": 3, "withdrawn": 0, "outside": 0}));
}

#[test]
fn a_job_that_fits_nowhere_is_warned_blocks_nobody_and_waits_for_its_worker() {
    let cluster = Cluster::start();
    let answer = cluster.try_submit(json!({"command": "true", "gpus": 2, "priority": 9}));
    assert!(answer["warnings"][0].as_str().unwrap().contains("2 GPUs"), "{answer}");
    let (large, small) = (answer["id"].as_u64().unwrap(), cluster.try_submit(json!({"command": "true"})));
    assert_eq!(small, json!({"ok": true, "id": large + 1}));
    all_end(&cluster, &[large + 1], "succeeded");
    assert_waits(&cluster, large, "no_fit", "2 GPUs");
    cluster.worker("w2").args(["--fake-gpus", "2x24GiB"]).start();
    assert_eq!(cluster.wait(large)["tasks"][0]["worker"], "w2");
}

#[test]
fn one_users_jobs_start_by_priority_and_then_arrival_whatever_their_shape() {
    let (cluster, _) = without_workers("");
    let jobs = [("e", -1, 1.0), ("b", 0, 0.6), ("c", 0, 1.0), ("a", 5, 0.8), ("d", 0, 0.6)];
    let job = |(word, priority, cpus)| noting(&cluster, word, json!({"priority": priority, "cpus": cpus}));
    let ids = cluster.submit_all(jobs.map(job));
    cluster.worker("w1").args(["--cpus", "1"]).start();
    all_end(&cluster, &ids, "succeeded");
    assert_eq!(noted(&cluster), "a b c d e");
}

#[test]
fn free_cards_are_split_by_weight_and_priority_buys_nothing() {
    let (cluster, _) = without_workers("[users.bo]\nweight = 3");
    let job = |(user, priority)| sleeper(json!({"user": user, "priority": priority, "gpus": 1, "array": "0-19"}));
    let ids = cluster.submit_all([("ana", 100), ("bo", 0)].map(job));
    cluster.worker("w1").args(["--fake-gpus", "8x24GiB", "--cpus", "8"]).start();
    let running =
        || ids.iter().map(|id| cluster.status(*id)["counts"]["running"].as_u64().unwrap()).collect::<Vec<_>>();
    assert_eq!(eventually("every card is taken", running, |counts| counts.iter().sum::<u64>() == 8), [2, 6]);
}

#[test]
fn running_and_failed_work_is_charged_and_a_restart_forgets_none_of_it() {
    let (cluster, scheduler) = without_workers("");
    cluster.worker("w1").args(["--fake-gpus", "2x24GiB"]).start();
    cluster.submit(sleeper(json!({"user": "long", "gpus": 1})));
    let failing = cluster.submit(json!({"user": "fails", "gpus": 1, "command": until(&cluster, "go") + "; exit 1"}));
    let both = || ["long", "fails"].map(|user| usage(&cluster, user));
    eventually("both are charged as they run", both, |usages| usages.iter().all(|usage| *usage > 0.5));
    let jobs = ["long", "fails", "new"].map(|user| noting(&cluster, user, json!({"user": user, "gpus": 1, "cpus": 3})));
    let before = both();
    scheduler.restart();
    let after = both();
    assert!(after[0] >= before[0] && after[1] >= before[1], "{before:?} became {after:?}");
    let ids = cluster.submit_all(jobs);
    cluster.write("go", "");
    all_end(&cluster, &[failing], "failed");
    all_end(&cluster, &ids, "succeeded");
    assert_eq!(noted(&cluster), "new fails long");
}

#[test]
fn old_usage_decays() {
    let (cluster, _) = without_workers("half_life = '1s'");
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    let id = cluster.submit(sleeper(json!({"user": "ana", "gpus": 1})));
    eventually("usage grows", || usage(&cluster, "ana"), |usage| *usage > 0.4);
    cluster.cancel(id);
    eventually("usage decays", || usage(&cluster, "ana"), |usage| *usage < 0.1);
}
