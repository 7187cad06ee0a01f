//! Short tasks travel in runs, and no worker hoards them.

use crate::arrays::tasks;
use crate::harness::*;
use crate::scheduling::{all_end, assert_nothing_is_booked, column, events};
use crate::tasks::{until, with_worker};

/// Each call succeeds at once, but one with the input `"hold"` first waits for the file `go`.
fn with_gated_function() -> Cluster {
    let cluster = Cluster::new();
    let answer = r#"id=${line#*:}; echo "{\"id\": ${id%%,*}, \"result\": 1}""#;
    let gate = format!("case $line in *hold*) {};; esac", until(&cluster, "go"));
    let script = cluster.write("gated.sh", format!("while read -r line; do {gate}; {answer}; done"));
    cluster.scheduler().start();
    for name in ["w1", "w2"] {
        cluster.worker(name).args(["--cpus", "1", "--function", &format!("gated=sh {}", script.display())]).start();
    }
    cluster
}

/// The job is held at task 600, and the other worker has done everything else.
fn hold_one_of_a_thousand(cluster: &Cluster) -> u64 {
    let each: Value = (0..1000).map(|at| if at == 600 { "hold" } else { "" }).collect();
    let id = cluster.submit(json!({"function": "gated", "each": each}));
    let counts = || cluster.status(id)["counts"].take();
    eventually("only the long task is left", counts, |counts| counts["succeeded"] == 999);
    id
}

#[test]
fn short_tasks_share_allocations_and_each_keeps_its_own_result() {
    let cluster = Cluster::start();
    let values: Value = (0..3000).collect();
    let id = cluster.submit(json!({"function": "echo", "each": values}));
    all_end(&cluster, &[id], "succeeded");
    assert!(column(&tasks(&cluster, id, json!({"limit": 77})), "result") == values);
    let allocations = events(&cluster, "allocation.booked").len();
    assert!(allocations < 1000, "{allocations} allocations");
}

#[test]
fn the_tasks_behind_a_long_one_are_handed_back_and_use_no_attempt() {
    let cluster = with_gated_function();
    let id = hold_one_of_a_thousand(&cluster);
    cluster.write("go", "");
    all_end(&cluster, &[id], "succeeded");
    assert!(tasks(&cluster, id, json!({})).iter().all(|task| task["attempt"] == 1));
    assert_eq!(events(&cluster, "task.started").len(), 1000);
    assert!(events(&cluster, "allocation.booked").len() < 500);
}

#[test]
fn cancelling_a_task_of_a_run_keeps_the_results_before_it() {
    let cluster = with_gated_function();
    let id = hold_one_of_a_thousand(&cluster);
    cluster.request(json!({"op": "cancel", "job": id, "tasks": "0-700"}));
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 999);
    assert_eq!(column(&tasks(&cluster, id, json!({"state": "cancelled"})), "index"), json!([600]));
    assert_nothing_is_booked(&cluster);
}

#[test]
fn a_task_that_must_never_run_twice_travels_alone() {
    let (cluster, _) = with_worker(&["--cpus", "1"]);
    let job = |max_lost| json!({"function": "echo", "array": "0-99", "max_lost": max_lost});
    all_end(&cluster, &cluster.submit_all([job(1), job(0), job(1)]), "succeeded");
    assert_eq!(events(&cluster, "allocation.booked").iter().filter(|event| event["job"] == 2).count(), 100);
}
