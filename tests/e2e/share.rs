//! `--share`: workers that divide one machine.

use crate::harness::*;

#[test]
fn workers_that_come_and_go_under_load_book_no_core_twice() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let start = || cluster.cli(&["worker", "--name", "w", "--share", "machine", "--cpus", "4"]).spawn();
    let offers =
        || cluster.list(json!({"op": "workers"})).iter().map(|worker| worker["cpus"].clone()).collect::<Value>();
    let wait_for_offers = |wanted: Value| eventually(&format!("they offer {wanted}"), offers, |seen| *seen == wanted);
    let running = || cluster.request(json!({"op": "summary"}))["jobs"]["running"].take();

    let first = start();
    let task = "echo 1 >> witness; until [ -e go-$FAIRQ_JOB_ID ]; do sleep 0.05; done; echo -1 >> witness";
    let ids = cluster.submit_all((0..7).map(|_| json!({"command": task, "cwd": cluster.path("")})));
    let finish = |ids: &[u64]| ids.iter().for_each(|id| drop(cluster.write(format!("go-{id}"), "")));
    eventually("the first worker is full", running, |count| *count == 4);

    start();
    wait_for_offers(json!([2.0, 0.001]));
    first.signal(Signal::HUP);
    finish(&ids[..2]);
    wait_for_offers(json!([2.0, 2.0]));
    assert_eq!(cluster.wait_for_state(ids[5], "running")["tasks"][0]["worker"], "w-2");

    first.signal(Signal::TERM);
    finish(&ids[2..3]);
    wait_for_offers(json!([0.001, 3.0]));
    finish(&ids[3..]);
    wait_for_offers(json!([4.0]));
    assert!(
        ids.iter()
            .map(|id| cluster.wait(*id))
            .all(|job| job["state"] == "succeeded" && job["tasks"][0]["attempt"] == 1)
    );
    let witness = cluster.read("witness");
    let at_once = witness.lines().scan(0, |sum, step| {
        *sum += step.parse::<i32>().unwrap();
        Some(*sum)
    });
    assert_eq!(at_once.max(), Some(4));

    // The next one gets the first seat, and with it the logs.
    start();
    cluster.wait_for_worker("w-1", "ready");
}
