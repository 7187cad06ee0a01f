//! Which cards a task gets, and what it makes of them.

use super::{GIB, Rig, uuid};
use crate::harness::*;
use crate::queues::row;
use crate::tasks::output;

#[test]
fn a_worker_with_two_of_four_mixed_cards_shows_each_task_those_that_it_booked() {
    let rig = Rig::new(&[11, 80, 24, 48], "");
    // Neither by size nor by bus are they in NVML's order.
    rig.set("0.bus", 9);
    rig.start_worker("2,3");
    let seen = |gpus: u32, memory: &str| {
        let env = json!({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"});
        let id =
            rig.submit(json!({"command": rig.use_gpu(1, "idle", ""), "gpus": gpus, "gpu_memory": memory, "env": env}));
        rig.wait(id);
        rig.seen_by(id)
    };
    let variable = || output(&rig, json!({"command": "printf $CUDA_VISIBLE_DEVICES", "gpus": 2}));
    assert_eq!((seen(1, "30GiB"), seen(2, "1GiB")), (vec![uuid(3)], vec![uuid(2), uuid(3)]));
    assert_eq!(variable(), "1,2");

    // Not the worker's, but the numbers after it shift.
    rig.set("1.lost", 1);
    eventually("cards go by UUID", variable, |names| *names == format!("{},{}", uuid(2), uuid(3)));
    assert_eq!((seen(1, "30GiB"), rig.events("gpu.withdrawn")), (vec![uuid(3)], Vec::new()));
}

#[test]
fn several_cards_are_those_that_nvlink_joins() {
    let rig = Rig::new(&[16; 4], "");
    [(0, 1), (1, 2), (2, 1), (3, 2)].into_iter().for_each(|(card, link)| rig.set(&format!("{card}.link"), link));
    rig.start_worker("1,2,3");
    assert_eq!(rig.cards().iter().map(|card| card["nvlink"].clone()).collect::<Value>(), json!([[3], null, [1]]));
    let pair = rig.start_job(json!({"command": rig.use_gpu(1, "idle", "end"), "gpus": 2}));
    assert_eq!(rig.seen_by(pair), [uuid(1), uuid(3)]);
}

#[test]
fn mig_instances_are_cards_that_go_one_to_a_task_and_fail_together() {
    let rig = Rig::new(&[40, 40], "");
    rig.set("0.mig", 2);
    rig.start_worker("auto");
    let facts = |card: &Value| json!([card["index"], card["instance"], card["memory"]]);
    let cards: Value = rig.cards().iter().map(facts).collect();
    assert_eq!(cards, json!([[0, 0, 5 * GIB], [0, 1, 5 * GIB], [1, null, 40 * GIB]]));
    rig.wait_for_reason(rig.submit(json!({"command": "true", "gpus": 2})), "no_fit");

    let job = || json!({"command": rig.use_gpu(2048, "busy", "end"), "gpu_model": "1g.5gb"});
    let ids = [rig.start_job(job()), rig.start_job(job())];
    assert_eq!(ids.map(|id| rig.seen_by(id).concat()), [100, 101].map(|card| uuid(card).replace("GPU", "MIG")));
    let job = rig.wait_until(ids[1], "is measured", |job| job["tasks"][0]["peak_gpu_memory"] == 2 * GIB);
    assert_eq!(job["tasks"][0]["gpu_time_used"], Value::Null);
    rig.set("0.ecc", 1);
    ids.iter().for_each(|id| _ = rig.wait_for_state(*id, "pending"));
    assert_eq!(rig.cards().iter().map(|card| card["fault"].is_object()).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn a_share_gets_its_variables_and_answers_for_its_whole_tree_across_a_restart() {
    let rig = Rig::new(&[16], "");
    let worker = rig.start_worker("auto");
    let command = "echo $FAIRQ_GPU_MEMORY $XLA_PYTHON_CLIENT_MEM_FRACTION $TF_FORCE_GPU_ALLOW_GROWTH";
    let env = json!({"TF_FORCE_GPU_ALLOW_GROWTH": "false", "FAIRQ_GPU_MEMORY": "1"});
    assert_eq!(
        output(&rig, json!({"command": command, "gpu_memory": "4GiB", "env": env})),
        "4294967296 0.2031 false\n"
    );
    assert_eq!(output(&rig, json!({"command": command, "gpus": 1, "env": env})), "false\n");

    let (part, more) = (rig.use_gpu(3072, "idle", "never").join(" "), crate::tasks::until(&rig, "more"));
    let command = format!("{part} & {more}; (env -u FAIRQ_KEEPER setsid {part} >/dev/null &); wait");
    let id = rig.start_job(json!({"command": command, "gpu_memory": "4GiB"}));
    worker.kill();
    worker.restart();
    rig.write("more", "");
    let job = rig.wait(id);
    assert_eq!(
        (&job["reason"]["code"], &job["tasks"][0]["peak_gpu_memory"]),
        (&json!("gpu_out_of_memory"), &json!(6 * GIB))
    );
    assert_eq!(rig.cards()[0]["memory_outside"], 0);
}

#[test]
fn a_warm_function_keeps_to_its_share_during_short_calls_and_between_them() {
    let rig = Rig::new(&[16], "");
    let script = "echo $MIB 0 > $STAND_IN_GPUS/0.process.$$
        while read -r call; do sleep $PAUSE; echo \"$call\" | sed 's/\"input\"/\"result\"/'; done";
    let function = format!("f=sh {}", rig.write("f.sh", script).display());
    let worker = rig.start_worker_with(&["--gpu-ids", "auto", "--gpu-interval", "0.1s", "--function", &function]);
    let calls = |mib: u64, pause: &str, array: &str| {
        let env = json!({"MIB": mib.to_string(), "PAUSE": pause});
        rig.submit(
            json!({"function": "f", "input": 1, "array": array, "max_parallel": 1, "gpu_memory": "2GiB", "env": env}),
        )
    };
    assert_eq!(rig.wait(calls(2048, "0", "0"))["state"], "succeeded");
    let is_warm = |card: &Value| card["reading"]["processes"][0]["outside"] == false && card["memory_outside"] == 0;
    rig.wait_for_card(0, "has the warm process", is_warm);
    assert!(!worker.log().contains("stopping the idle functions"));

    assert_eq!(rig.wait(calls(3072, "0", "0"))["state"], "succeeded");
    worker.wait_for_log("stopping the idle functions on card 0");

    let endless = calls(3072, "0.02", "0-");
    rig.wait_until(endless, "has a call stopped", |job| job["counts"]["failed"] != 0);
    let failed = rig.request(json!({"op": "tasks", "job": endless, "state": "failed"}));
    assert_eq!(failed["tasks"][0]["reason"]["code"], "gpu_out_of_memory");
}

#[test]
fn status_and_usage_show_what_was_used_beside_what_was_held() {
    let rig = Rig::new(&[16; 2], "");
    rig.start_worker("auto");
    let command = rig.use_gpu(2048, "busy", "end");
    let id = rig.start_job(json!({"command": command, "user": "ana", "gpus": 2, "cpus": 16, "memory": "8GiB"}));
    rig.wait_until(id, "has run a while", |job| job["tasks"][0]["gpu_time"].as_f64() > Some(7.0));
    rig.write("end", "");
    let task = rig.wait(id)["tasks"][0].take();
    let [held, used] = ["gpu_time", "gpu_time_used"].map(|field| task[field].as_f64().unwrap());
    // One of its two cards is half busy, once the program has started.
    assert!(used > 0.0 && used <= held / 4.0 + 0.01, "{task}");
    let hints: Value = task["hints"].as_array().unwrap().iter().map(|hint| hint["code"].clone()).collect();
    assert_eq!(hints, json!(["gpus", "gpu_memory", "memory", "cpus"]));
    let status = rig.run(&["status", &id.to_string()]).success();
    for fact in ["2GiB of a whole card", "MiB of 8GiB", " of 16\n", "s held, ", "peaked at 2GiB; 3GiB would do"] {
        assert!(status.contains(fact), "{fact}: {status}");
    }

    let usage = rig.request(json!({"op": "usage"}))["usage"][0].take();
    let [measured, entered] =
        ["gpu_hours_measured", "gpu_hours_used"].map(|field| usage[field].as_f64().unwrap() * 3600.0);
    assert!((entered - used).abs() < 1e-6 && measured > used && measured <= held + 0.01, "{usage} {task}");
    assert!(row(&rig.run(&["usage"]).success(), "ana").contains("%)"));
}

#[test]
fn idle_cards_are_taken_back_only_in_a_queue_that_opts_in_and_only_for_a_job_that_would_start() {
    let rig = Rig::new(&[16; 4], "[queues.notebooks]\nmax_gpu_idle = '1s'");
    rig.start_worker("auto");
    let holder =
        |queue, mode| rig.start_job(json!({"command": rig.use_gpu(1024, mode, "end"), "gpus": 1, "queue": queue}));
    let holders = [
        holder("default", "idle"),
        holder("notebooks", "busy"),
        holder("notebooks", "idle"),
        holder("notebooks", "idle"),
    ];
    let too_large = rig.submit(json!({"command": "true", "gpus": 3}));
    for id in [holders[0], holders[2], holders[3]] {
        rig.wait_until(id, "has been idle", |job| job["tasks"][0]["gpu_idle"].as_f64() > Some(2.0));
    }
    assert!(rig.run(&["status", &holders[0].to_string()]).success().contains("GPUs idle for"));
    rig.cancel(too_large);

    let waiter = rig.wait(rig.submit(json!({"command": "true", "gpus": 1, "user": "bo"})));
    let states = holders.map(|id| rig.status(id)["state"].take());
    assert_eq!((&states[..2], &waiter["state"]), (&[json!("running"), json!("running")][..], &json!("succeeded")));
    let stopped: Vec<u64> =
        holders.into_iter().zip(states).filter(|(_, state)| state == "pending").map(|(id, _)| id).collect();
    assert_eq!(stopped.len(), 1);
    let reason = rig.status(stopped[0])["tasks"][0]["reason"].take();
    assert!(
        reason["code"] == "gpu_idle" && reason["message"].as_str().unwrap().contains("of bo was waiting"),
        "{reason}"
    );
}
