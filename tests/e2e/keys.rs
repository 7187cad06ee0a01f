//! `key` makes a submission exactly-once.

use crate::harness::*;
use crate::scheduling::{all_end, noted, noting, with, without_workers};

#[test]
fn a_repeat_gives_the_first_job_also_after_its_end_and_a_restart() {
    let (cluster, scheduler) = without_workers("");
    let job = noting(&cluster, "ran", json!({"key": "k", "user": "ana", "memory": "1G"}));
    let id = cluster.submit(job.clone());
    let repeat = json!({"ok": true, "id": id, "duplicate": true});
    assert_eq!(cluster.try_submit(with(job.clone(), json!({"memory": "1024MiB"}))), repeat);
    cluster.worker("w1").start();
    all_end(&cluster, &[id], "succeeded");
    scheduler.restart();
    assert_eq!(cluster.request(json!({"op": "status", "key": "k", "user": "ana"}))["job"]["id"], id);
    assert_eq!(cluster.try_submit(job.clone()), repeat);
    assert_eq!(noted(&cluster), "ran");
    assert_eq!(cluster.try_submit(with(job.clone(), json!({"cpus": 2})))["error"]["code"], "key_conflict");
    assert_eq!(cluster.submit(with(job, json!({"user": "bo"}))), id + 1);
}

#[test]
fn a_list_may_repeat_jobs_and_a_conflict_refuses_all_of_it() {
    let (cluster, _) = without_workers("");
    let job = |key, command| json!({"key": key, "command": command});
    cluster.submit(job("a", "true"));
    for key in ["a", "b"] {
        let error = cluster.try_submit(json!([job("b", "true"), job(key, "false")]))["error"].take();
        assert_eq!(error, with(error.clone(), json!({"code": "key_conflict", "field": "key", "index": 1})));
    }
    let answer = cluster.try_submit(json!([job("b", "other"), job("a", "true"), job("b", "other"), job("c", "true")]));
    assert_eq!((&answer["ids"], &answer["duplicate"]), (&json!([2, 1, 2, 3]), &json!(true)));
}

#[test]
fn racing_repeats_make_one_job() {
    let (cluster, _) = without_workers("");
    let submit = || (0..20).map(|key| cluster.submit(json!({"key": format!("k{key}"), "command": "true"}))).collect();
    let ids: [Vec<u64>; 4] =
        std::thread::scope(|threads| [(); 4].map(|()| threads.spawn(submit)).map(|t| t.join().unwrap()));
    assert!(ids.iter().all(|own| *own == ids[0]), "{ids:?}");
    assert_eq!(cluster.list(json!({"op": "jobs"})).len(), 20);
}

#[test]
fn a_key_is_free_after_the_retention_and_its_id_is_not() {
    let (cluster, _) = without_workers("retention = '1s'");
    let id = cluster.submit(json!({"key": "k", "command": "true"}));
    cluster.try_request(json!({"op": "cancel", "job": id}));
    let status = || cluster.try_request(json!({"op": "status", "job": id}));
    eventually("the job has expired", status, |answer| answer["error"]["code"] == "not_found");
    assert_eq!(cluster.submit(json!({"key": "k", "command": "false"})), id + 1);
}
