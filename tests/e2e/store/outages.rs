//! Transfers go on after the death of a scheduler, a worker's daemon or the broker.

use super::*;
use crate::surprises::assert_has;

const BLOBS: usize = 48;

/// Strikes once in each of the four transfers of a `run`: to the store, to the worker, and back the same way.
fn a_run_outlasts(cluster: &Cluster, strike: impl Fn(usize)) {
    cluster.write("app/in.bin", noise(1, BLOBS << 20));
    let line = "(echo; cat in.bin) > out.bin";
    let run = in_app(cluster, &["run", "--upload", "--collect", "out.bin", "--max-lost", "0", "-c", line]).spawn();
    let stored = || files_in(&cluster.store_dir()).len();
    let stages: [&dyn Fn() -> bool; 4] = [
        &|| stored() > 4,
        &|| !files_in(&cluster.state_dir("w1").join("cache")).is_empty(),
        &|| stored() > BLOBS + 6,
        &|| files_in(&cluster.path("app")).len() > 1,
    ];
    for (stage, has_begun) in stages.into_iter().enumerate() {
        // The usual pauses between looks could let a whole transfer pass.
        let deadline = std::time::Instant::now() + DEADLINE;
        while !has_begun() {
            assert!(std::time::Instant::now() < deadline, "transfer {stage} has not begun: {}", run.log());
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        strike(stage);
    }
    run.finish().success();
    shell(cluster, "(echo; cat in.bin) | cmp - out.bin");
    assert_eq!(cluster.status(1)["tasks"][0]["attempt"], 1);
}

#[test]
fn transfers_outlast_takeovers_and_send_only_the_rest() {
    let cluster = Cluster::new();
    let schedulers = [(); 2].map(|()| cluster.scheduler().start());
    cluster.worker("w1").start();
    a_run_outlasts(&cluster, |stage| {
        if stage == 1 {
            assert!(usage(&cluster, "received") < (BLOBS as u64 - 2) << 20);
        }
        let leader = cluster.request(json!({"op": "summary"}))["leader"].take();
        let leads = |daemon: &&Daemon| leader.as_str().unwrap().ends_with(&format!(":{}", daemon.pid()));
        schedulers.iter().find(leads).unwrap().restart();
    });
}

#[test]
fn transfers_outlast_the_workers_daemon() {
    let (cluster, worker) = crate::tasks::with_worker(&[]);
    a_run_outlasts(&cluster, |_| worker.restart());
}

#[test]
fn transfers_outlast_the_broker() {
    let cluster = Cluster::private();
    cluster.scheduler().start();
    cluster.worker("w1").start();
    a_run_outlasts(&cluster, |_| {
        cluster.broker().kill();
        cluster.broker().restart();
    });
}

#[test]
fn a_task_that_waits_for_its_files_can_be_cancelled() {
    let cluster = Cluster::start();
    cluster.write("app/a", "a");
    let id = submit_app(&cluster, &["--user", "ana", LATER, "--", "true"]);
    // Reading a pipe that nobody writes to hangs, as a dead mount does.
    let blob = blob_path(&cluster, "ana", b"a");
    shell(&cluster, &format!("rm '{0}'; mkfifo '{0}'", blob.display()));
    let_start(&cluster, id);
    eventually("it fetches", || files_in(&cluster.state_dir("w1").join("cache")).len(), |files| *files == 1);
    succeeds(&cluster, submit_app(&cluster, &["--user", "bo", "--", "true"]));
    cluster.cancel(id);
    assert_eq!(cluster.wait(id)["state"], "cancelled");
}

#[test]
fn doctor_names_a_standby_with_another_store_or_key() {
    let cluster = Cluster::start();
    let key = cluster.write("other.key", "k".repeat(32));
    cluster.bare_scheduler().args(["--files", "other", "--secret-key"]).args([key]).start();
    let said = eventually("doctor knows", || cluster.run(&["doctor"]).stdout, |said| said.contains("leader's files"));
    assert_has(&said, "doesn't have the leader's secret key");
}
