//! `checkpoint` and `checkpoint_every`.

use super::*;
use crate::scheduling::without_workers;
use crate::surprises::assert_has;
use crate::tasks::until;

/// Each attempt adds its worker's name. The third prints them all.
pub const TRAIL: &str = "echo $FAIRQ_WORKER >> ckpt/trail; [ $FAIRQ_ATTEMPT = 3 ] && exec cat ckpt/trail; echo ready $FAIRQ_ATTEMPT; exec sleep 600";

#[track_caller]
pub fn is_ready(cluster: &Cluster, id: u64, task: u64, attempt: u32) {
    let log = || cluster.try_request(json!({"op": "logs", "job": id, "task": task})).to_string();
    eventually("the attempt is ready", log, |log| log.contains(&format!("ready {attempt}")));
}

/// A file of the checkpoint that the store has.
fn saved(cluster: &Cluster, id: u64, name: &str) -> String {
    cluster.run(&["get", &id.to_string(), "saved", "--checkpoint", "--force"]);
    cluster.read(format!("saved/{name}"))
}

#[test]
fn a_checkpoint_follows_its_task_after_a_preemption_and_a_requeue() {
    let (cluster, _scheduler) =
        without_workers("[queues.default]\nmin_run_time = 0\n[queues.urgent]\nrank = 1\npreempts = ['default']");
    cluster.worker("w1").start();
    cluster.write("app/ckpt/trail", "start\n");
    let id = submit_app(&cluster, &["--cpus", "4", "--checkpoint", "ckpt", "-c", TRAIL]);
    is_ready(&cluster, id, 0, 1);
    let urgent = cluster.submit(json!({"command": "sleep 600", "cpus": 4, "queue": "urgent"}));
    cluster.wait_for_state(urgent, "running");
    cluster.worker("w2").start();
    is_ready(&cluster, id, 0, 2);
    cluster.run(&["requeue", &id.to_string()]).success();
    succeeds(&cluster, id);
    assert_eq!(cluster.stdout(id), "start\nw1\nw2\nw2\n");
}

#[test]
fn a_task_whose_host_is_lost_goes_on_from_the_last_whole_checkpoint() {
    let (cluster, _scheduler) = without_workers("worker_timeout = '3s'");
    let worker = cluster.worker("w1").start();
    let line = format!(
        "[ $FAIRQ_ATTEMPT = 2 ] && exec cat ckpt/model; echo whole > ckpt/model; {}; exec 3> ckpt/model; echo half >&3; sleep 600",
        until(&cluster, "go")
    );
    let id = submit_app(&cluster, &["--checkpoint", "ckpt", "--checkpoint-every", "100ms", "-c", &line]);
    eventually("it is saved", || saved(&cluster, id, "model"), |text| text == "whole\n");
    cluster.write("go", "");
    let said = eventually("the owner is told", || cluster.stderr(id), |said| said.contains("not being saved"));
    assert_has(&said, "model is open for writing");
    crate::fault_run::kill_with_children(&worker);
    cluster.worker("w2").start();
    assert_eq!(succeeds(&cluster, id)["tasks"][0]["worker"], "w2");
    assert_eq!(cluster.stdout(id), "whole\n");
}

#[test]
fn a_checkpoint_that_was_being_written_at_the_stop_replaces_nothing() {
    let cluster = Cluster::start();
    // Neither an open log nor a draft that was renamed in time is a cause for doubt.
    let line = "cat ckpt/model 2> /dev/null
        case $FAIRQ_ATTEMPT in
        1) exec 3> ckpt/draft 4>> ckpt/log; trap 'echo whole >&3; mv ckpt/draft ckpt/model; exit 1' TERM;;
        2) exec 3> ckpt/model; echo half >&3;;
        3) exec 3> ckpt/model; echo half >&3; trap 'exit 0' TERM;;
        4) echo half > ckpt/model; kill -9 $$;;
        5) echo half > ckpt/model; exit 1;;
        6) exit;;
        esac
        echo ready $FAIRQ_ATTEMPT; sleep 600 & wait";
    let id = submit_app(&cluster, &["--checkpoint", "ckpt", "--retries", "2", "-c", line]);
    for attempt in 1..=3 {
        is_ready(&cluster, id, 0, attempt);
        cluster.run(&["requeue", &id.to_string()]).success();
    }
    assert_eq!(succeeds(&cluster, id)["tasks"][0]["attempt"], 6);
    assert_eq!(cluster.stdout(id), "whole\n");
}

#[test]
fn on_shared_storage_what_was_not_saved_is_set_aside_and_not_overwritten() {
    let cluster = Cluster::start();
    let line = "case $FAIRQ_ATTEMPT in
        1) echo whole > ckpt/a;;
        2) echo newer > ckpt/a; exec 3> ckpt/b;;
        3) exec grep -r '' ckpt;;
        esac
        echo ready $FAIRQ_ATTEMPT; sleep 600";
    in_app(&cluster, &["submit", "--checkpoint", "ckpt", "-c", line]).run().success();
    for attempt in [1, 2] {
        is_ready(&cluster, 1, 0, attempt);
        cluster.run(&["requeue", "1"]).success();
    }
    succeeds(&cluster, 1);
    assert_eq!(
        (cluster.stdout(1), shell(&cluster, "cat ckpt.unsaved-*/a")),
        ("ckpt/a:whole\n".into(), "newer\n".into())
    );
    assert_has(&cluster.stderr(1), "what it held before is in ckpt.unsaved-");
}

#[test]
fn each_task_of_an_array_goes_on_from_its_own_and_a_gang_from_that_of_rank_0() {
    let cluster = Cluster::start();
    cluster.worker("w2").start();
    let line = "printf $FAIRQ_TASK_INDEX >> ckpt/n; [ $FAIRQ_ATTEMPT = 2 ] && exec cat ckpt/n; sleep 600";
    let flags = ["--array", "1-3", "--time-limit", "1s", "--on-time-limit", "requeue", "--checkpoint", "ckpt"];
    let array = submit_app(&cluster, &[&flags[..], &["-c", line]].concat());
    succeeds(&cluster, array);
    assert_eq!([1, 2, 3].map(|task| cluster.logs(json!({"job": array, "task": task}))), [b"11", b"22", b"33"]);

    cluster.write("app/ckpt/n", "start");
    let line = "[ $FAIRQ_ATTEMPT = 2 ] && exec cat ckpt/n
        [ $FAIRQ_TASK_INDEX = 1 ] || printf zero > ckpt/n; echo ready 1; sleep 600";
    let gang = submit_app(&cluster, &["--nodes", "2", "--checkpoint", "ckpt", "-c", line]);
    (0..2).for_each(|rank| is_ready(&cluster, gang, rank, 1));
    cluster.run(&["requeue", &gang.to_string()]).success();
    succeeds(&cluster, gang);
    assert_eq!([0, 1].map(|task| cluster.logs(json!({"job": gang, "task": task}))), [b"zero"; 2]);

    let line = "[ $FAIRQ_ATTEMPT = 2 ] && exec ls shard$FAIRQ_RANK; touch shard0/a; echo ready 1; sleep 600";
    let sharded = submit_app(&cluster, &["--nodes", "2", "--checkpoint", "shard{index}", "-c", line]);
    (0..2).for_each(|rank| is_ready(&cluster, sharded, rank, 1));
    cluster.run(&["requeue", &sharded.to_string()]).success();
    succeeds(&cluster, sharded);
    assert_eq!([0, 1].map(|task| cluster.logs(json!({"job": sharded, "task": task}))), [&b"a\n"[..], b""]);
}

#[test]
fn a_failed_job_that_is_retried_by_hand_keeps_its_checkpoint_and_one_that_cannot_save_fails() {
    let (cluster, _scheduler) = without_workers("files_quota = '1MiB'");
    cluster.worker("w1").start();
    let id = submit_app(
        &cluster,
        &["--checkpoint", "ckpt", "-c", "cat ckpt/a && exit; echo kept > ckpt/a; sleep 5.2; exit 1"],
    );
    fails(&cluster, id, "exit_code");
    cluster.run(&["retry", &id.to_string()]).success();
    succeeds(&cluster, id);
    assert_eq!(cluster.stdout(id), "kept\n");

    let line = "head -c 3000000 /dev/urandom > ckpt/a; echo ready 1; sleep 600";
    let id = submit_app(&cluster, &["--checkpoint", "ckpt", "-c", line]);
    is_ready(&cluster, id, 0, 1);
    cluster.run(&["requeue", &id.to_string()]).success();
    assert_has(&fails(&cluster, id, "checkpoint_failed"), "quota of 1MiB");
}
