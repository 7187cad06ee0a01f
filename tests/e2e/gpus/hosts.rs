//! A host's cards, as `fairq doctor` and workers with `--share` see them.

use super::{Rig, uuid};
use crate::harness::*;
use crate::witness::{gated, succeeds_once};

#[test]
fn doctor_lists_the_cards_and_names_one_that_is_lost() {
    let rig = Rig::new(&[16, 24], "");
    rig.set("1.lost", 1);
    let report = rig.with_driver(rig.cli(&["doctor"])).run().success();
    let said = |status: &str, words: &str| {
        report.lines().any(|line| line.split_whitespace().take(2).eq([status, "nvml"]) && line.contains(words))
    };
    assert!(said("ok", &uuid(0)) && said("WARNING", "card 1"), "{report}");
}

#[test]
fn one_of_the_workers_that_share_a_host_has_its_cards_and_leaves_them_to_another() {
    let rig = Rig::new(&[16, 24], "");
    let start = || rig.with_driver(rig.cli(&["worker", "--name", "w", "--share", "host", "--cpus", "4"])).spawn();
    let cards = |name| rig.worker_view(name)["gpus"].as_array().map(Vec::len);
    let first = start();
    rig.wait_for_worker("w-1", "ready");
    start();
    rig.wait_for_worker("w-2", "ready");
    assert_eq!([cards("w-1"), cards("w-2")], [Some(2), Some(0)]);
    let waiting = "until [ -e go ]; do sleep 0.05; done";
    let id = rig.submit(json!({"command": waiting, "cwd": rig.path(""), "hosts": ["w-2"], "max_lost": 0}));
    rig.wait_for_state(id, "running");

    first.stop().success();

    eventually("the other has the cards", || cards("w-2"), |count| *count == Some(2));
    rig.write("go", "");
    assert_eq!(rig.wait(id)["state"], "succeeded");
}

#[test]
fn a_card_that_moves_to_another_worker_waits_for_the_task_that_holds_it() {
    let rig = Rig::new(&[16, 16], "");
    let on_a_card = |name| {
        let mut job = gated(&rig, name);
        job["gpus"] = 1.into();
        rig.submit(job)
    };
    let first = rig.start_worker("1");
    let card = rig.wait_for_state(on_a_card("holder"), "running")["tasks"][0]["gpus"].clone();
    first.kill();
    rig.start_worker("0");
    rig.with_driver(rig.worker("w2").args(["--gpu-ids", "1"])).start();
    let (second, third) = (on_a_card("second"), on_a_card("third"));
    assert_eq!(rig.wait_for_state(second, "running")["tasks"][0]["worker"], "w1");
    assert_eq!(rig.status(third)["state"], "pending");

    succeeds_once(&rig, "holder");
    let task = rig.wait_for_state(third, "running")["tasks"][0].clone();
    assert_eq!((&task["worker"], &task["gpus"]), (&json!("w2"), &card));
    assert!(!rig.scheduler.log().contains("refused a commit"));
}
