//! All that can be checked without breaking a card. `scripts/test-gpu` runs it on the host's driver,
//! and every other run on the stand-in.

use std::env;

use super::{GIB, Rig};
use crate::harness::*;

const CONFIG: &str = "[queues.notebooks]\nmax_gpu_idle = '1s'";

#[test]
fn a_hosts_cards_are_shown_policed_and_shared_with_outsiders() {
    let (rig, ids, interval) = match env::var("FAIRQ_TEST_GPU_IDS") {
        Ok(ids) => {
            let passed =
                ["LD_LIBRARY_PATH", "STAND_IN_GPUS"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
            (Rig::on(Cluster::new(), passed.collect(), CONFIG), ids, "2s")
        }
        Err(_) => (Rig::new(&[16, 24], CONFIG), "auto".into(), "0.1s"),
    };
    rig.start_worker_with(&["--gpu-ids", &ids, "--gpu-interval", interval, "--gpu-cooldown", interval]);
    let cards = rig.cards();
    println!("{}", rig.run(&["workers", "--gpus"]).success());
    let is_free = |card: &Value| card["memory_outside"] == 0 && card["fault"].is_null() && card["reading"].is_object();
    assert!(!cards.is_empty() && cards.iter().all(is_free), "this needs cards that work, and that nobody uses");

    each_task_sees_its_card_and_the_idle_one_loses_it(&rig, &cards);
    a_task_above_its_share_is_stopped_and_its_neighbour_is_not(&rig);
    outsiders_keep_a_job_waiting(&rig, &cards);
    assert_eq!(rig.events("gpu.withdrawn"), Vec::<Value>::new());
}

fn each_task_sees_its_card_and_the_idle_one_loses_it(rig: &Rig, cards: &[Value]) {
    let holder = |mode| json!({"command": rig.use_gpu(1024, mode, "end-1"), "gpus": 1, "queue": "notebooks"});
    let ids: Vec<u64> = cards.iter().map(|_| rig.start_job(holder("busy"))).collect();
    println!("ok: CUDA shows each task the card that it booked");
    for id in &ids {
        rig.wait_until(*id, "has its memory attributed", |job| {
            job["tasks"][0]["peak_gpu_memory"].as_u64() >= Some(GIB)
        });
    }
    println!("ok: processes are attributed to their tasks");
    if cards.iter().all(|card| card["instance"].is_null()) {
        rig.wait_until(ids[0], "computes", |job| job["tasks"][0]["gpu_time_used"].as_f64() > Some(0.0));
        rig.cancel(ids[0]);
        let idle = rig.start_job(holder("idle"));
        assert_eq!(rig.wait(rig.submit(json!({"command": "true", "gpus": 1})))["state"], "succeeded");
        assert_eq!(rig.status(idle)["tasks"][0]["reason"]["code"], "gpu_idle");
        assert!(ids[1..].iter().all(|id| rig.status(*id)["state"] == "running"));
        rig.cancel(idle);
        println!("ok: use is measured, and an idle card is taken back");
    } else {
        println!("skipped: MIG instances have no utilization");
    }
    rig.write("end-1", "");
    ids.iter().for_each(|id| _ = rig.wait(*id));
}

fn a_task_above_its_share_is_stopped_and_its_neighbour_is_not(rig: &Rig) {
    let share =
        |mib, memory| rig.start_job(json!({"command": rig.use_gpu(mib, "busy", "end-2"), "gpu_memory": memory}));
    let (modest, greedy) = (share(64, "2GiB"), share(2048, "1GiB"));
    let job = rig.wait(greedy);
    let (reason, peak) = (&job["reason"], job["tasks"][0]["peak_gpu_memory"].as_u64());
    assert!(reason["code"] == "gpu_out_of_memory" && peak >= Some(2 * GIB), "{job}");
    assert!(reason["message"].as_str().unwrap().contains("1GiB, with a peak of 2"), "{job}");
    assert!(rig.stderr(greedy).contains("above its gpu_memory of 1GiB"));
    rig.write("end-2", "");
    assert_eq!(rig.wait(modest)["state"], "succeeded");
    println!("ok: a task above its gpu_memory is warned and stopped");
}

fn outsiders_keep_a_job_waiting(rig: &Rig, cards: &[Value]) {
    let outsiders: Vec<Daemon> =
        cards.iter().map(|card| rig.outsider(card["uuid"].as_str().unwrap(), 2048, "end-3")).collect();
    for at in 0..cards.len() {
        rig.wait_for_card(at, "is taken", |card| card["memory_outside"].as_u64() >= Some(2 * GIB));
    }
    let id = rig.submit(json!({"command": "true", "gpus": 1}));
    rig.wait_for_reason(id, "outsider");
    rig.write("end-3", "");
    outsiders.iter().for_each(|outsider| _ = outsider.finish().success());
    assert_eq!(rig.wait(id)["state"], "succeeded");
    println!("ok: outsiders keep a job waiting, and are left alone");
}
