//! Cancelling, in every state.

use crate::harness::*;
use crate::scheduling::{all_end, assert_nothing_is_booked, column, events, noted, noting, sleeper, without_workers};

#[test]
fn a_job_cancelled_while_no_worker_is_up_never_starts() {
    let cluster = Cluster::with_private_redis("");
    let scheduler = cluster.scheduler().start();
    let ids = cluster.submit_all(["cancelled", "kept"].map(|word| noting(&cluster, word, json!({}))));
    let cancelled = cluster.cancel(ids[0]);
    assert!(cancelled["state"] == "cancelled" && cancelled["reason"]["code"] == "cancelled", "{cancelled}");
    scheduler.kill();
    cluster.redis_server().restart();
    scheduler.restart();
    cluster.worker("w1").args(["--cpus", "1"]).start();
    let finished = cluster.wait(ids[1]);
    assert_eq!(noted(&cluster), "kept");
    assert_eq!([cluster.cancel(ids[0]), cluster.cancel(ids[1])], [cancelled, finished]);
}

#[test]
fn jobs_cancelled_between_assignment_and_start_end_once_and_leave_nothing() {
    let (cluster, _) = without_workers("");
    cluster.worker("w1").args(["--cpus", "8"]).start();
    let job = json!({"command": "echo $$ >> pids; exec sleep 600", "cwd": cluster.path(""), "grace": 1});
    for _ in 0..25 {
        let ids = cluster.submit_all(vec![job.clone(); 8]);
        ids.iter().for_each(|id| drop(cluster.cancel(*id)));
        all_end(&cluster, &ids, "cancelled");
    }
    assert_eq!(column(&events(&cluster, "job.finished"), "state"), json!(vec!["cancelled"; 200]));
    assert_eq!(events(&cluster, "allocation.booked").len(), 200);
    assert_nothing_is_booked(&cluster);
    assert!(!cluster.read("pids").lines().any(|pid| is_alive(pid.parse::<u32>().unwrap())));
}

#[test]
fn cancelling_an_array_stops_its_tasks_on_every_worker() {
    let (cluster, _) = without_workers("");
    for name in ["w1", "w2", "w3"] {
        cluster.worker(name).args(["--cpus", "2"]).start();
    }
    let id = cluster.submit(sleeper(json!({"array": "0-999"})));
    let running = || cluster.list(json!({"op": "tasks", "job": id, "state": "running"}));
    let tasks = eventually("every core runs a task", running, |tasks| tasks.len() == 6);
    cluster.cancel(id);
    assert_eq!(cluster.wait(id)["counts"]["cancelled"], 1000);
    assert!(!tasks.iter().any(|task| is_alive(task["pid"].as_u64().unwrap())));
    assert_nothing_is_booked(&cluster);
}

#[test]
fn cancel_and_retry_touch_only_the_tasks_that_they_name() {
    let cluster = Cluster::start();
    let command = "[ $FAIRQ_TASK_INDEX.$FAIRQ_ATTEMPT != 10.1 ] || sleep 600";
    let id = cluster.submit(json!({"command": command, "array": "10-50:10", "max_parallel": 1}));
    let tasks = |field| column(cluster.wait(id)["tasks"].as_array().unwrap(), field);
    cluster.wait_for_state(id, "running");
    cluster.request(json!({"op": "cancel", "job": id, "tasks": "10,30-40"}));
    assert_eq!(tasks("state"), json!(["cancelled", "succeeded", "cancelled", "cancelled", "succeeded"]));
    cluster.request(json!({"op": "retry", "job": id, "tasks": "10-30"}));
    assert_eq!(tasks("state"), json!(["succeeded", "succeeded", "succeeded", "cancelled", "succeeded"]));
    assert_eq!(tasks("attempt"), json!([2, 1, 1, 0, 1]));
    assert_eq!(cluster.status(id)["state"], "cancelled");
    cluster.request(json!({"op": "retry", "job": id}));
    assert_eq!(cluster.wait(id)["state"], "succeeded");
}
