//! Readings, and processes that fairq did not start.

use redis::Commands;

use super::{GIB, Rig, uuid};
use crate::harness::*;
use crate::queues::row;

#[test]
fn a_card_that_an_outsider_fills_is_avoided_until_it_has_left() {
    let rig = Rig::new(&[16, 16], "");
    rig.set("1.display", 400);
    let outsider = rig.outsider(&uuid(0), 12 * 1024, "leave");
    rig.start_worker("auto");
    let first = rig.start_job(json!({"command": rig.use_gpu(2048, "busy", "end"), "gpus": 1}));
    assert_eq!(rig.seen_by(first), [uuid(1)]);

    let answer = rig.try_submit(json!({"command": "true", "gpus": 1}));
    let second = answer["id"].as_u64().unwrap();
    assert_eq!(answer["warnings"], Value::Null);
    assert!(rig.wait_for_reason(second, "outsider").ends_with("12GiB on GPU 0 of w1"));
    let beside = rig.wait(rig.submit(json!({"command": "true", "gpu_memory": "4GiB"})));
    assert_eq!((&beside["state"], &beside["tasks"][0]["gpus"]), (&json!("succeeded"), &json!([uuid(0)])));

    let card = rig.wait_for_card(1, "is busy", |card| card["reading"]["utilization"] == 50);
    let pid = rig.status(first)["tasks"][0]["pid"].take();
    let processes = json!([
        {"pid": pid, "memory": 2 * GIB, "job": first, "task": 0, "outside": false},
        {"pid": 1, "memory": 400 << 20, "job": null, "task": null, "outside": true},
    ]);
    let used = 2 * GIB + (400 << 20);
    let reading =
        json!({"memory_used": used, "utilization": 50, "temperature": 40, "power": 75.5, "processes": processes});
    assert_eq!((&card["reading"], &card["memory_outside"]), (&reading, &json!(0)));
    let listed = rig.run(&["workers", "--gpus"]).success();
    let wanted =
        format!("w1 0 NVIDIA A100 0B/16GiB 12GiB 12GiB 0% 40C 76W outsider {} 12GiB {}", outsider.pid(), uuid(0));
    assert_eq!(row(&listed, "w1"), wanted);
    assert!(rig.run(&["workers"]).success().contains("25% busy, 14.4GiB, 1 with outsiders"));
    assert!(rig.run(&["summary"]).success().contains("2: 1 in use, 0 free, 1 with outsiders"));

    rig.write("leave", "");
    outsider.finish().success();
    assert_eq!(rig.wait(second)["tasks"][0]["gpus"], json!([uuid(0)]));
}

#[test]
fn a_job_that_an_outsider_keeps_out_holds_up_nobody() {
    let rig = Rig::new(&[16, 16], "");
    rig.outsider(&uuid(0), 8 * 1024, "never");
    rig.start_worker("auto");
    let both = rig.submit(json!({"command": "true", "gpus": 2}));
    assert!(rig.wait_for_reason(both, "resources").contains("beside outsiders"));
    assert_eq!(rig.wait(rig.submit(json!({"command": "true", "gpus": 1})))["state"], "succeeded");

    rig.scheduler.kill();
    rig.scheduler.restart();
    assert_eq!(rig.request(json!({"op": "snapshot"}))["workers"][0]["gpus"][0]["memory_outside"], 8 * GIB);
    assert_eq!(rig.status(both)["state"], "pending");
}

#[test]
fn readings_are_neither_stored_nor_announced() {
    let rig = Rig::new(&[16], "");
    rig.start_worker("auto");
    let state = || {
        let record: String = rig.redis().hget(format!("{}:workers", rig.namespace), "w1").unwrap();
        let commit: u64 = rig.redis().hget(format!("{}:store", rig.namespace), "commit").unwrap();
        (record, commit, rig.request(json!({"op": "snapshot"})))
    };
    let before = state();
    for degrees in [60, 70] {
        rig.set("0.temperature", degrees);
        rig.set("0.display", degrees * 10);
        rig.wait_for_card(0, "is warmer", |card| card["reading"]["temperature"] == degrees);
    }
    assert_eq!(state(), before);
}

#[test]
fn an_old_driver_costs_only_the_readings_that_it_lacks() {
    let rig = Rig::built_with(&["-DOLD_DRIVER"], &[16, 16], "");
    rig.outsider(&uuid(0), 4096, "never");
    rig.start_worker("auto");
    let card = rig.cards().remove(0);
    let reading = &card["reading"];
    let seen = json!([card["memory"], card["memory_outside"], card["fault"], reading["temperature"], reading["power"]]);
    assert_eq!(seen, json!([16 * GIB, 4 * GIB, null, 40, null]));
    let greedy = rig.wait(rig.submit(json!({"command": rig.use_gpu(3072, "idle", "never"), "gpu_memory": "2GiB"})));
    assert_eq!(greedy["reason"]["code"], "gpu_out_of_memory");
}

#[test]
fn where_pids_mean_nothing_no_task_is_stopped_or_taken_for_an_outsider() {
    let rig = Rig::new(&[16, 16], "");
    rig.set("pid_shift", 5_000_000);
    let worker = rig.start_worker("auto");
    rig.start_job(json!({"command": rig.use_gpu(12 * 1024, "busy", "end"), "gpus": 1}));
    let greedy = rig.start_job(json!({"command": rig.use_gpu(8192, "busy", "end"), "gpu_memory": "2GiB"}));
    eventually("the task is told", || rig.stderr(greedy), |log| log.contains("its gpu_memory isn't policed"));
    worker.wait_for_log("can't tell whose the processes on card 1 are");
    rig.wait_for_card(1, "has lost the excess", |card| card["memory_outside"] == 6 * GIB);
    assert_eq!(rig.cards()[0]["memory_outside"], 0);
    assert!(rig.run(&["workers", "--gpus"]).success().contains("can't be attributed"));
    rig.write("end", "");
    let job = rig.wait(greedy);
    assert_eq!((&job["state"], &job["tasks"][0]["peak_gpu_memory"]), (&json!("succeeded"), &Value::Null));
}
