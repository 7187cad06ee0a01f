//! `after`: jobs that wait for others to succeed.

use crate::harness::*;
use crate::scheduling::{all_end, noted, noting, sleeper, without_workers};
use crate::tasks::until;

#[test]
fn a_pipeline_in_one_message_runs_in_order_and_across_a_restart() {
    let (cluster, scheduler) = without_workers("");
    cluster.worker("w1").start();
    let gate = cluster.submit(json!({"command": until(&cluster, "go")}));
    let step = |key, after| noting(&cluster, key, json!({"key": key, "after": after, "array": "0-1"}));
    let ids = cluster.submit_all([step("c", json!(["a", "b"])), step("a", json!([gate])), step("b", json!(["a"]))]);
    assert_eq!(cluster.status(ids[0])["reason"]["code"], "dependency");
    scheduler.restart();
    cluster.write("go", "");
    all_end(&cluster, &ids, "succeeded");
    all_end(&cluster, &[cluster.submit(step("d", json!(["c", gate])))], "succeeded");
    assert_eq!(noted(&cluster), "a a b b c c d d");
}

#[test]
fn a_failure_cancels_all_that_follows_and_retries_go_in_order() {
    let cluster = Cluster::start();
    let other = cluster.submit(sleeper(json!({})));
    let ids = cluster.submit_all([
        json!({"key": "a", "command": "[ $FAIRQ_ATTEMPT = 2 ]"}),
        noting(&cluster, "b", json!({"key": "b", "after": ["a"]})),
        noting(&cluster, "c", json!({"after": ["b", other]})),
    ]);
    cluster.wait(ids[0]);
    let late = cluster.submit(noting(&cluster, "late", json!({"after": ["a"]})));
    for (id, cause) in [(ids[1], ids[0]), (ids[2], ids[1]), (late, ids[0])] {
        let job = cluster.wait(id);
        assert!(job["state"] == "cancelled" && job["reason"]["code"] == "dependency_failed", "{job}");
        assert!(job["reason"]["message"].as_str().unwrap().contains(&format!("job {cause}")), "{job}");
    }
    let retry = |id| cluster.try_request(json!({"op": "retry", "job": id}));
    assert_eq!(retry(ids[1])["error"]["code"], "conflict");
    ids.iter().for_each(|id| assert_eq!(retry(*id)["ok"], true));
    all_end(&cluster, &ids[..2], "succeeded");
    cluster.cancel(other);
    all_end(&cluster, &ids[2..], "cancelled");
    assert_eq!(noted(&cluster), "b");
}

#[test]
fn a_cancel_reaches_the_end_of_a_long_chain() {
    let (cluster, _) = without_workers("");
    let link = |at: u64| {
        let after: Vec<String> = at.checked_sub(1).iter().map(|before| format!("k{before}")).collect();
        json!({"command": "true", "key": format!("k{at}"), "after": after})
    };
    let ids = cluster.submit_all((0..3000).map(link));
    cluster.cancel(ids[0]);
    all_end(&cluster, &ids[2999..], "cancelled");
    assert_eq!(cluster.request(json!({"op": "summary"}))["jobs"]["cancelled"], 3000);
}

#[test]
fn cycles_and_unknown_jobs_are_refused_by_name() {
    let (cluster, _) = without_workers("");
    cluster.submit(json!({"command": "true", "key": "hers", "user": "ana"}));
    let job = |key, after: Value| json!({"command": "true", "key": key, "after": [after]});
    let cases = [
        (job("a", json!("a")), r#""a" after "a""#),
        (json!([job("x", json!("a")), job("a", json!("b")), job("b", json!("a"))]), r#": "a" after "b" after "a""#),
        (job("a", json!("missing")), "missing"),
        (job("a", json!("hers")), "hers"),
        (job("a", json!(2)), "job 2"),
    ];
    for (jobs, words) in cases {
        let error = cluster.try_submit(jobs)["error"].take();
        assert!(error["field"] == "after" && error["message"].as_str().unwrap().contains(words), "{words}: {error}");
    }
    assert_eq!(cluster.list(json!({"op": "jobs"})).len(), 1);
}
