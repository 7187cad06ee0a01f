//! Schedules. The simulation has their takeovers at every point, and the policy's tests have daylight saving.

use crate::harness::*;
use crate::identity::Site;
use crate::scheduling::{all_end, column, with, without_workers};
use crate::surprises::assert_has;
use crate::tasks::until;

fn add(cluster: &Cluster, fields: Value) -> Value {
    cluster.try_request(with(
        json!({"op": "add_schedule", "name": "s", "cron": "@every 1s", "jobs": {"command": "true"}}),
        fields,
    ))
}

fn firings(cluster: &Cluster, is_wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
    let look = || cluster.list(json!({"op": "schedules"}))[0]["firings"].as_array().unwrap().clone();
    eventually("the schedule has fired", look, |firings| is_wanted(firings))
}

fn millis(time: &Value) -> i64 {
    time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond()
}

#[test]
fn each_due_time_fires_once_and_an_outage_brings_one_late_firing() {
    let (cluster, scheduler) = without_workers("");
    add(&cluster, json!({"overlap": "allow"}));
    firings(&cluster, |all| all.len() >= 2);
    // The next leader waits 3 s for the lease, so several firings are missed.
    scheduler.kill();
    scheduler.restart();
    let has_gap = |all: &[Value]| all.windows(2).any(|pair| millis(&pair[0]["at"]) - millis(&pair[1]["at"]) > 1000);
    firings(&cluster, has_gap);
    let paused = cluster.request(json!({"op": "pause_schedule", "name": "s"}))["schedule"].take();
    let all = paused["firings"].as_array().unwrap();
    let gaps = Vec::from_iter(all.windows(2).map(|pair| millis(&pair[0]["at"]) - millis(&pair[1]["at"])));
    assert!(paused["next_at"].is_null() && gaps.iter().all(|gap| *gap >= 1000 && gap % 1000 == 0), "{paused}");
    let jobs = cluster.list(json!({"op": "jobs"}));
    assert_eq!(column(&jobs[..all.len()], "id"), all.iter().map(|firing| firing["jobs"][0].clone()).collect::<Value>());
    assert!(jobs.iter().all(|job| job["schedule"] == "s"));
}

#[test]
fn a_firing_is_skipped_while_the_last_runs_and_one_that_is_refused_says_so() {
    let (cluster, _) = without_workers("[queues.night]");
    cluster.worker("w1").start();
    let jobs = json!([{"name": "a", "command": until(&cluster, "go"), "queue": "night"}, {"command": "false", "after": {"name": "a"}}]);
    add(&cluster, json!({"jobs": jobs}));
    let all = firings(&cluster, |all| all.first().is_some_and(|last| last["skipped"].as_u64() >= Some(2)));
    assert_eq!((all.len(), &all[0]["jobs"], &all[0]["state"]), (1, &json!([1, 2]), &json!("running")));
    assert_has(
        &cluster.try_request(json!({"op": "run_schedule", "name": "s"})).to_string(),
        "job 1 of its last firing",
    );
    cluster.write("go", "");
    firings(&cluster, |all| all.len() >= 2 && all[1]["state"] == "failed");
    cluster.request(json!({"op": "apply_config", "text": "[queues.night]\nusers = ['others']"}));
    firings(&cluster, |all| all[0]["refused"] == "forbidden");
    assert_has(&cluster.run(&["schedule", "list"]).success(), "refused as forbidden");
}

#[test]
fn a_schedule_that_cannot_work_is_refused_at_once() {
    let cluster = Cluster::start();
    let job = |fields| json!({"jobs": with(json!({"command": "true"}), fields)});
    for (fields, words) in [
        (json!({"cron": "0 25 * * *"}), "five fields"),
        (json!({"timezone": "Mars/Olympus"}), "is not a zone"),
        (json!({"overlap": "queue"}), "skip"),
        (job(json!({"key": "k"})), "a repeat of the first"),
        (job(json!({"after": 1})), "only jobs of the same schedule"),
        (job(json!({"user": "bo"})), "whose schedule it is"),
        (job(json!({"queue": "none"})), "none"),
        (job(json!({"notify": "team"})), "not a channel"),
        (job(json!({"input": "x".repeat(300_000)})), "256KiB at most"),
    ] {
        assert_has(&add(&cluster, fields)["error"].to_string(), words);
    }
    assert!(cluster.list(json!({"op": "schedules"})).is_empty());
    let large = |name| with(job(json!({"input": "x".repeat(250_000), "gpus": 9})), json!({"name": name}));
    assert_eq!(add(&cluster, large("a"))["ok"], true);
    assert_has(&add(&cluster, large("b"))["error"].to_string(), "6000 times a minute");
}

#[test]
fn a_retried_job_counts_for_its_firing_again() {
    let cluster = Cluster::start();
    let line = format!("[ $FAIRQ_ATTEMPT = 2 ] && {}", until(&cluster, "go"));
    add(&cluster, json!({"cron": "0 0 29 2 *", "jobs": {"command": line}}));
    let run = || cluster.try_request(json!({"op": "run_schedule", "name": "s"}));
    run();
    firings(&cluster, |all| all[0]["state"] == "failed");
    cluster.request(json!({"op": "retry", "job": 1}));
    assert_eq!(run()["error"]["code"], "conflict");
    cluster.write("go", "");
    firings(&cluster, |all| all[0]["state"] == "succeeded");
}

#[test]
fn with_identity_a_schedule_is_its_owners_and_runs_as_them() {
    let site = Site::start();
    let schedule = |user, arguments: &[&str]| site.cli(user, &[&["schedule"], arguments].concat());
    site.cluster.write("job.sh", "echo $WORD $1");
    let added = schedule(
        "ana",
        &["add", "nightly", "0 0 29 2 *", "job.sh", "--timezone", "Asia/Tokyo", "-e", "WORD=hi", "--", "you"],
    );
    assert_has(&added.success(), "schedule nightly follows Asia/Tokyo, and is next due ");
    assert_eq!(schedule("ana", &["run", "nightly"]).success(), "1\n");
    all_end(&site.cluster, &[1], "succeeded");
    assert_eq!(
        (&site.cluster.status(1)["user"], site.cluster.stdout(1).as_str()),
        (&json!(site.login("ana")), "hi you\n")
    );
    assert_has(&schedule("ana", &["list"]).success(), "job 1 succeeded");

    let ana = site.login("ana");
    assert_eq!(schedule("bo", &["list"]).success(), "");
    assert_has(&schedule("bo", &["remove", "nightly"]).failure(), "has no schedule named");
    for action in [
        &["list"][..],
        &["pause", "nightly"],
        &["run", "nightly"],
        &["remove", "nightly"],
        &["add", "x", "@daily", "job.sh"],
    ] {
        assert_has(&schedule("bo", &[action, &["--user", &ana]].concat()).failure(), "only admins");
    }
    assert_eq!(schedule("ops", &["pause", "nightly", "--user", &ana]).success(), "schedule nightly is paused\n");
    assert_has(&schedule("ana", &["resume", "nightly"]).success(), "next due");
    schedule("ana", &["remove", "nightly"]).success();
    assert!(site.cluster.list(json!({"op": "schedules"})).is_empty());
}
