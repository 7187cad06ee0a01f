//! Reservations, timed drains and expected starts. Their rules are tried on virtual time, in `scheduler/replay`.

use crate::harness::*;
use crate::identity::Site;
use crate::scheduling::{assert_waits, column, events, sleeper};
use crate::surprises::assert_has;
use crate::web::{Http, page_with};

/// A worker `w1` with two cards, and an admin's visit to the scheduler.
fn lab() -> (Cluster, Daemon, Http) {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().args(["--http", "0"]).start();
    cluster.worker("w1").args(["--fake-gpus", "2x10GiB"]).start();
    let http = scheduler.http().as_owner(&cluster);
    (cluster, scheduler, http)
}

fn reservations(cluster: &Cluster) -> Vec<Value> {
    cluster.list(json!({"op": "reservations"}))
}

#[test]
fn a_reservation_is_kept_across_a_takeover_for_its_own_jobs_and_frees_its_cards_when_removed() {
    let (cluster, scheduler, _) = lab();
    let add = |from| ["reserve", "add", "thu", "--gpus", "2", "--from", from, "--for", "2h", "--user", "ana"];
    assert_has(&cluster.run(&add("+1h")).success(), "reservation thu keeps 2 GPUs of w1 for ana");
    let endless = cluster.submit(sleeper(json!({"user": "bo", "gpus": 1})));
    let own = cluster.submit(json!({"user": "ana", "gpus": 2, "reservation": "thu", "command": "true"}));
    let brief = cluster.submit(json!({"user": "bo", "gpus": 2, "time_limit": "30m", "command": "true"}));
    assert_eq!(cluster.wait(brief)["state"], "succeeded");
    let before = reservations(&cluster);
    let refusal = cluster.try_submit(sleeper(json!({"user": "bo", "reservation": "thu"})));
    assert_has(&refusal["error"].to_string(), "ana");

    scheduler.kill();
    let http = cluster.scheduler().args(["--http", "0"]).start().http();
    assert_eq!(reservations(&cluster), before);
    assert_waits(&cluster, endless, "reservation", "thu");
    assert_waits(&cluster, own, "reservation", "begins");
    assert_eq!(cluster.status(own)["expected_start"], before[0]["from"]);
    assert_has(&cluster.run(&["jobs", "--user", "ana"]).success(), "EXPECTED START");
    assert_has(&cluster.run(&["reserve", "list"]).success(), "2 GPUs of w1");
    assert_has(&page_with(&http, "/timeline", "<bdi>thu</bdi>"), "/timeline?range=1w");
    let unnamed = cluster.submit(sleeper(json!({"user": "ana", "gpus": 1}))).to_string();
    let why = cluster.cli(&["why", &unnamed]).env("TZ", "Asia/Tokyo").run().success();
    assert!(why.contains("--reservation thu") && !why.contains("Z "), "{why}");
    let wide = cluster.try_submit(sleeper(json!({"user": "ana", "nodes": 2, "reservation": "thu"})));
    assert_has(&wide["error"].to_string(), "more than the 1 worker of the reservation thu");

    cluster.run(&add("now")).success();
    assert_eq!(cluster.wait(own)["state"], "succeeded");
    assert_waits(&cluster, endless, "reservation", "thu");
    cluster.run(&["reserve", "remove", "thu"]).success();
    cluster.wait_for_state(endless, "running");
    assert_has(&cluster.run(&["reserve", "remove", "thu"]).failure(), "thu");
    assert_eq!(column(&events(&cluster, "reservation.removed"), "reservation"), json!(["thu"]));
}

#[test]
fn a_clash_is_named_and_bad_wishes_are_refused_over_http() {
    let (cluster, _scheduler, http) = lab();
    cluster.wait_for_state(cluster.submit(sleeper(json!({"user": "bo", "gpus": 1}))), "running");
    let put = |name: &str, wish: Value| http.send("PUT", &format!("/api/v1/reservations/{name}"), wish);
    let made = put("one", json!({"users": ["ana"], "gpus": 1, "duration": "1h"})).expect(200).json();
    assert_eq!((&made["reservation"]["gpus"], &made["reservation"]["is_active"]), (&json!(1), &json!(true)));
    assert_has(&made["reservation"]["warnings"].to_string(), "ana is no user group");
    let clash = put("two", json!({"users": ["cy"], "gpus": 1, "from": "10m", "duration": "1h"})).expect(409).text;
    assert_has(&clash, "job 1 of bo on w1 has no time_limit");
    assert_has(&clash, "the reservation one has 1 GPU of w1");
    for (wish, words) in [
        (json!({"users": ["cy"], "gpus": 1}), "duration"),
        (json!({"users": ["cy"], "duration": "1h"}), "gpus"),
        (json!({"users": [], "gpus": 1, "duration": "1h"}), "users"),
        (json!({"users": ["cy"], "gpus": 1, "until": "2020-01-01T00:00:00Z"}), "until"),
    ] {
        assert_has(&put("two", wish).expect(400).text, words);
    }
    assert_eq!(column(&reservations(&cluster), "name"), json!(["one"]));
    let spans = http.get("/api/v1/timeline").json()["timeline"][0]["spans"].take();
    assert_eq!(column(spans.as_array().unwrap(), "kind"), json!(["reservation", "running"]));
    http.send("DELETE", "/api/v1/reservations/one", "").expect(200);
    assert!(reservations(&cluster).is_empty());
}

#[test]
fn a_timed_drain_shows_its_reason_outlasts_restarts_and_then_begins() {
    let cluster = Cluster::new();
    let (scheduler, worker) = (cluster.scheduler().start(), cluster.worker("w1").start());
    let drain = |at| cluster.run(&["drain", "w1", "--at", at, "--reason", "new <disks>"]);
    assert_has(&drain("+1h").success(), "worker w1 will be drained at");
    worker.stop();
    scheduler.kill();
    let http = cluster.scheduler().args(["--http", "0"]).start().http();
    cluster.worker("w1").start();

    let endless = cluster.submit(sleeper(json!({})));
    assert_eq!(cluster.wait(cluster.submit(json!({"command": "true", "time_limit": "30m"})))["state"], "succeeded");
    assert_waits(&cluster, endless, "drain", "new <disks>");
    assert_has(&cluster.run(&["workers"]).success(), "new <disks>");
    for page in ["/timeline", "/workers/w1"] {
        assert!(!page_with(&http, page, "disks").contains("<disks>"));
    }
    cluster.run(&["resume", "w1"]).success();
    cluster.wait_for_state(endless, "running");

    assert_has(&drain("+1s").stderr, "job 1");
    assert_has(&cluster.wait_for_worker("w1", "draining")["reason"].to_string(), "new <disks>");
    assert_eq!(cluster.status(endless)["state"], "running");
}

#[test]
fn only_admins_plan_and_everyone_sees_the_plans() {
    let site = Site::start();
    let add = ["reserve", "add", "course", "--hosts", "w1", "--for", "1h", "--user", &site.login("ana")];
    for command in [&add[..], &["drain", "w1", "--at", "+2h"]] {
        assert_has(&site.cli("ana", command).failure(), "only admins");
        site.cli("ops", command).success();
    }
    assert_has(&site.cli("bo", &["reserve", "list"]).success(), "all of w1");
    assert_has(&site.cli("ana", &["reserve", "remove", "course"]).failure(), "only admins");
    let run = ["run", "--reservation", "course", "--time-limit", "1m", "--", "echo", "mine"];
    assert_has(&site.cli("bo", &run).failure(), "course");
    assert_eq!(site.cli("ana", &run).success(), "mine\n");
}
