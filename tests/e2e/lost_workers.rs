//! Workers that fall silent, return, clash, fail and are drained.

use crate::harness::*;
use crate::tasks::{pids, stand_in};
use crate::witness::*;

fn impatient() -> Cluster {
    let cluster = Cluster::new();
    cluster.scheduler().config("worker_timeout = '3s'").start();
    cluster
}

#[test]
fn a_worker_that_returns_after_its_loss_has_its_old_attempts_stopped_and_their_results_refused() {
    let cluster = impatient();
    let broker = cluster.broker().proxy();
    cluster.worker("w1").via(&broker).start();
    let runs_on = start_gated(&cluster, "runs-on");
    let mut once = gated(&cluster, "once");
    once["max_lost"] = json!(0);
    let once = cluster.submit(once);
    cluster.wait_for_state(once, "running");
    cluster.worker("w2").start();

    broker.refuse();
    let_exit(&cluster, "once");
    let lost = cluster.wait_for_worker("w1", "lost");
    assert!(lost["reason"]["code"] == "silent" && lost["cpus_allocated"] == 0.0, "{lost}");
    let [old, new] = pids(&cluster, "runs-on", 2)[..] else { panic!("it ran thrice") };
    assert!(is_alive(old), "a worker that is cut off carries on");

    broker.heal();
    cluster.wait_for_worker("w1", "ready");
    eventually("the old attempt is stopped", || is_alive(old), |is_alive| !is_alive);
    assert!(is_alive(new));
    open_gate(&cluster, "runs-on");
    assert_eq!(attempts(&cluster.wait(runs_on)), json!([["failed", "worker_lost"], ["succeeded", null]]));
    cluster.wait(cluster.submit(json!({"command": "true", "cpus": 4, "hosts": ["w1"]})));
    let once = cluster.status(once);
    assert_eq!(attempts(&once), json!([["failed", "worker_lost"]]));
    assert!(once["reason"]["message"].as_str().unwrap().contains("max_lost is 0"), "{once}");
    let count = |kind| events(&cluster, kind).len();
    assert_eq!(["worker.lost", "allocation.booked", "allocation.released"].map(count), [1, 4, 4]);
    assert_eq!(in_redis::<Vec<String>>(&cluster, "HKEYS", "booked", &[]), [""; 0]);
}

#[test]
fn a_worker_that_can_send_but_not_receive_does_not_stay_ready() {
    let cluster = impatient();
    let broker = cluster.broker().proxy();
    cluster.worker("w1").env("FAIRQ_AMQP", format!("{}/%2f?heartbeat=1", broker.url())).start();
    broker.stall_answers();
    cluster.wait_for_worker("w1", "lost");
    broker.heal();
    cluster.submit(noting(&cluster, "after"));
    succeeds_once(&cluster, "after");
}

#[test]
fn a_job_that_kills_its_worker_every_time_fails_after_max_lost() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let worker = cluster.worker("w1").start();
    let command = "f=daemon-$FAIRQ_ATTEMPT; until [ -s $f ]; do sleep 0.02; done; kill -KILL $(cat $f) $PPID";
    let id = cluster.submit(json!({"command": command, "cwd": cluster.path(""), "max_lost": 2, "retries": 5}));
    for attempt in 1..=3 {
        cluster.write(format!("daemon-{attempt}"), worker.pid().to_string());
        assert_eq!(worker.finish().code, -9);
        worker.restart();
    }
    let job = cluster.wait(id);
    assert!(job["state"] == "failed" && job["tasks"][0]["attempt"] == 3, "{job}");
    assert!(job["reason"]["message"].as_str().unwrap().contains("max_lost is 2"), "{job}");
    cluster.submit(noting(&cluster, "next"));
    succeeds_once(&cluster, "next");
}

#[test]
fn a_second_worker_with_the_same_name_or_card_is_refused_and_the_first_carries_on() {
    let cluster = impatient();
    stand_in(&cluster, "nvml.c", "libnvidia-ml.so.1");
    let with_cards = |name, ids| cluster.worker(name).args(["--gpu-ids", ids]).env("LD_LIBRARY_PATH", cluster.path(""));
    with_cards("w1", "0").start();
    start_gated(&cluster, "long");

    let namesake = cluster.worker("w1").args(["--state-dir"]).args([cluster.state_dir("other")]).run().failure();
    assert!(namesake.contains("a worker named w1 is already running"), "{namesake}");
    let rival = with_cards("w2", "0,2").run().failure();
    assert!(rival.contains("card GPU-00000000-0000-0000-0000-000000000000 belongs to worker w1"), "{rival}");
    with_cards("w2", "2").start();
    succeeds_once(&cluster, "long");
}

#[test]
fn a_drain_outlasts_restarts_and_ends_with_resume() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    let worker = cluster.worker("w1").start();
    start_gated(&cluster, "running");
    cluster.request(json!({"op": "drain", "worker": "w1"}));
    let waiting = cluster.submit(noting(&cluster, "waiting"));
    succeeds_once(&cluster, "running");

    worker.stop().success();
    eventually("the worker has left", || cluster.worker_view("w1"), Value::is_null);
    scheduler.stop().success();
    scheduler.restart();
    worker.restart();
    assert_eq!(cluster.wait_for_worker("w1", "draining")["reason"]["code"], "drained");
    assert_eq!(cluster.status(waiting)["state"], "pending");
    cluster.request(json!({"op": "resume", "worker": "w1"}));
    succeeds_once(&cluster, "waiting");
}

#[test]
fn a_worker_on_which_everything_fails_is_taken_out_before_it_burns_through_the_queue() {
    let cluster = Cluster::start();
    cluster.worker("bad").start();
    let job = json!({"command": "[ $FAIRQ_WORKER != bad ] && sleep 0.3"});
    cluster.submit_all(vec![job; 1000]);

    let reason = cluster.wait_for_worker("bad", "draining")["reason"].take();
    assert!(reason["code"] == "failing" && reason["message"].as_str().unwrap().contains("exit_code"), "{reason}");
    let failed = cluster.request(json!({"op": "summary"}))["jobs"]["failed"].as_u64().unwrap();
    assert!(failed <= 40, "{failed} jobs were burned");
    assert_eq!(cluster.worker_view("w1")["state"], "ready");
    cluster.request(json!({"op": "resume", "worker": "bad"}));
    let is_ready = |event: &&Value| event["worker"] == "bad" && event["state"] == "ready";
    assert_eq!(events(&cluster, "worker.updated").iter().filter(is_ready).count(), 1);
}

#[test]
fn a_broken_job_takes_no_worker_out() {
    let cluster = Cluster::start();
    cluster.worker("w2").start();
    let mut sound = gated(&cluster, "sound");
    sound["user"] = json!("someone-else");
    cluster.wait_for_state(cluster.submit(sound), "running");
    let broken = cluster.wait(cluster.submit(json!({"command": "false", "array": "0-99"})));
    assert_eq!(broken["counts"]["failed"], 100);
    succeeds_once(&cluster, "sound");
    assert_eq!(events(&cluster, "worker.updated"), [json!(null); 0]);
}
