//! Cards that fail one at a time.

use super::{Rig, uuid};
use crate::harness::*;
use crate::tasks::until;

fn attempts(job: &Value) -> Value {
    job["tasks"][0]["attempts"].as_array().unwrap().iter().map(|attempt| attempt["reason"]["code"].clone()).collect()
}

#[test]
fn a_broken_card_alone_is_withdrawn_and_its_task_moves_without_a_retry() {
    let rig = Rig::new(&[16; 4], "");
    rig.start_worker("auto");
    let job = || json!({"command": rig.use_gpu(1024, "idle", "end"), "gpus": 1});
    let (bystander, moved) = (rig.start_job(job()), rig.start_job(job()));
    rig.set("0.xid", 31);
    for (fault, value, code) in [("lost", 1, "gpu_lost"), ("ecc", 2, "gpu_ecc"), ("xid", 79, "gpu_xid")] {
        let on = rig.seen_by(moved);
        let at = (0..4).find(|at| on == [uuid(*at)]).unwrap();
        let attempt = rig.status(moved)["tasks"][0]["attempt"].as_u64().unwrap();
        rig.set(&format!("{at}.{fault}"), value);
        rig.wait_until(moved, "runs again", |job| {
            job["state"] == "running" && job["tasks"][0]["attempt"] == attempt + 1
        });
        let event = rig.events("gpu.withdrawn").pop().unwrap();
        assert_eq!(json!([event["worker"], event["uuid"], event["reason"]["code"]]), json!(["w1", uuid(at), code]));
        if fault != "xid" {
            assert_ne!(rig.seen_by(moved), on);
            let all = rig.submit(json!({"command": "true", "gpus": 4}));
            assert!(rig.wait_for_reason(all, "gpu_withdrawn").contains(&format!("GPU {at} of w1")));
            assert_eq!(rig.request(json!({"op": "summary"}))["gpus"]["withdrawn"], 1);
            rig.cancel(all);
            rig.unset(&format!("{at}.{fault}"));
        }
        rig.wait_for_card(at, "is back", |card| card["fault"].is_null());
    }
    rig.write("end", "");
    assert_eq!(attempts(&rig.wait(moved)), json!(["gpu_withdrawn", "gpu_withdrawn", "gpu_withdrawn", null]));
    assert_eq!(attempts(&rig.wait(bystander)), json!([null]));
    assert_eq!((rig.events("gpu.withdrawn").len(), rig.events("gpu.restored").len()), (3, 3));
}

#[test]
fn a_task_that_its_card_ends_between_two_samples_is_requeued_too() {
    let rig = Rig::new(&[16; 2], "");
    rig.start_worker_with(&["--gpu-ids", "auto", "--gpu-interval", "1m"]);
    let command = format!("[ $FAIRQ_GPU_UUIDS = {} ] || {{ echo 48 > $STAND_IN_GPUS/0.xid; exit 1; }}", uuid(1));
    assert_eq!(attempts(&rig.wait(rig.submit(json!({"command": command, "gpus": 1})))), json!(["gpu_withdrawn", null]));
    assert_eq!(attempts(&rig.wait(rig.submit(json!({"command": "exit 1", "gpus": 1})))), json!(["exit_code"]));
    assert!(rig.run(&["workers", "--gpus"]).success().contains("the driver reported Xid 48"));
}

#[test]
fn a_driver_that_hangs_stops_neither_heartbeats_nor_running_tasks_nor_other_cards() {
    let rig = Rig::new(&[16; 3], "");
    rig.start_worker("auto");
    let running = rig.start_job(json!({"command": rig.use_gpu(1024, "busy", "end"), "gpus": 1}));
    rig.set("0.hang", 1);
    rig.set("1.hang", 1);
    let command = format!("[ $FAIRQ_GPU_UUIDS = {} ]", uuid(2));
    let array = rig.wait(rig.submit(json!({"command": command, "gpus": 1, "array": "1-20"})));
    assert_eq!(array["counts"]["succeeded"], 20, "{array}");
    let codes = || rig.cards().iter().map(|card| card["fault"]["code"].clone()).collect::<Value>();
    eventually("two are withdrawn", codes, |codes| *codes == json!(["gpu_unresponsive", "gpu_unresponsive", null]));

    rig.set("2.hang", 1);
    rig.wait_for_card(2, "is withdrawn", |card| card["fault"].is_object() && card["reading"].is_null());
    let waiting = rig.submit(json!({"command": "true", "gpus": 1}));
    rig.wait_for_reason(waiting, "gpu_withdrawn");
    assert_eq!(rig.wait(rig.submit(json!({"command": "true"})))["state"], "succeeded");
    rig.unset("1.hang");
    assert_eq!(rig.wait(waiting)["tasks"][0]["gpus"], json!([uuid(1)]));
    rig.write("end", "");
    assert_eq!(attempts(&rig.wait(running)), json!([null]));
}

#[test]
fn a_card_that_hangs_at_the_start_is_left_out() {
    let rig = Rig::new(&[16; 2], "");
    rig.set("0.hang", 1);
    let worker = rig.start_worker("auto");
    worker.wait_for_log("not offering card 0: no answer in 3s");
    assert_eq!(rig.seen_by(rig.submit(json!({"command": rig.use_gpu(1, "idle", ""), "gpus": 1}))), [uuid(1)]);
    worker.stop().success();
}

#[test]
fn a_card_on_which_all_fails_without_a_sign_does_not_burn_through_the_queue() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").args(["--fake-gpus", "4x16GiB"]).start();
    let card = || cluster.worker_view("w1")["gpus"][2].take();
    let command = format!("[ $FAIRQ_GPU_UUIDS != {} ] || exit 1; {}", card()["uuid"], until(&cluster, "end"));
    let id = cluster.submit(json!({"command": command, "gpus": 1, "array": "1-60"}));
    eventually("the card is withdrawn", card, |card| card["fault"]["code"] == "gpu_failing");
    assert_eq!(cluster.worker_view("w1")["state"], "ready");
    cluster.write("end", "");
    let counts = cluster.wait(id)["counts"].take();
    // The last run before the doubt may have had a few more.
    assert!((8..=12).contains(&counts["failed"].as_u64().unwrap()), "{counts}");

    cluster.request(json!({"op": "resume", "worker": "w1"}));
    let broken = cluster.wait(cluster.submit(json!({"command": "false", "gpus": 1, "array": "1-60"})));
    assert_eq!(broken["counts"]["failed"], 60);
    assert_eq!(cluster.request(json!({"op": "summary"}))["gpus"]["free"], 4);
}

#[test]
fn a_reserved_card_that_fails_is_replaced_while_there_is_another() {
    let rig = Rig::new(&[16; 2], "");
    rig.start_worker("auto");
    rig.request(json!({"op": "add_reservation", "name": "thu", "users": ["ana"], "gpus": 1, "duration": "1h"}));
    let seen = || rig.list(json!({"op": "reservations"})).remove(0);
    let first = (0..2).find(|at| seen()["workers"][0]["gpus"] == json!([uuid(*at)])).unwrap();
    rig.set(&format!("{first}.lost"), 1);
    eventually("it has the other", seen, |it| it["workers"][0]["gpus"] == json!([uuid(1 - first)]));
    rig.set(&format!("{}.lost", 1 - first), 1);
    eventually("it is short", seen, |it| it["warnings"].to_string().contains("short"));
    let job = rig.submit(json!({"user": "ana", "gpus": 1, "reservation": "thu", "command": "true"}));
    rig.unset(&format!("{first}.lost"));
    assert_eq!(rig.wait(job)["tasks"][0]["gpus"], json!([uuid(first)]));
    assert!(seen()["warnings"].is_null());
}
