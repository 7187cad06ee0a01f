//! Schedulers that die, stop, freeze and take over from one another.
//!
//! With `--nocapture`, the first tests print how long each takeover took.

use std::time::Instant;

use fairq_common::amqp::short;
use lapin::BasicProperties;

use crate::harness::*;
use crate::tasks::stand_in;
use crate::witness::*;

fn standby(launch: Launch) -> Daemon {
    let daemon = launch.spawn();
    daemon.wait_for_log("standing by");
    daemon
}

#[track_caller]
fn assert_leads(cluster: &Cluster, scheduler: &Daemon) {
    let leader = cluster.request(json!({"op": "summary"}))["leader"].take();
    assert!(leader.as_str().unwrap().ends_with(&format!(":{}", scheduler.pid())), "{leader} leads");
}

/// Does something to the leader, and waits until the next one has taken the lease and answers.
#[track_caller]
fn replace_leader(cluster: &Cluster, how: &str, act: impl FnOnce()) {
    let epoch = || in_redis::<u64>(cluster, "HGET", "leader", &["epoch"]);
    let (mut inbox, old, began) = (cluster.inbox(), epoch(), Instant::now());
    act();
    eventually("the lease has changed hands", epoch, |new| *new > old);
    inbox.send("request", r#"{"op": "ping"}"#);
    assert_eq!(inbox.receive()["ok"], true);
    println!("answering {} ms after {how}", began.elapsed().as_millis());
}

#[test]
fn a_standby_takes_over_from_a_killed_or_stopped_leader_and_tasks_run_on() {
    let cluster = Cluster::new();
    let first = cluster.scheduler().start();
    let second = standby(cluster.scheduler());
    cluster.worker("w1").start();
    start_gated(&cluster, "long");
    assert_leads(&cluster, &first);

    replace_leader(&cluster, "SIGKILL", || first.kill());
    assert_leads(&cluster, &second);
    let third = standby(cluster.scheduler());
    replace_leader(&cluster, "SIGTERM", || drop(second.stop().success()));
    assert_leads(&cluster, &third);

    cluster.submit(noting(&cluster, "new"));
    succeeds_once(&cluster, "new");
    succeeds_once(&cluster, "long");
    third.stop().success();
    assert_eq!(in_redis::<Option<String>>(&cluster, "HGET", "leader", &["holder"]), None, "SIGTERM frees the lease");
}

#[test]
fn a_lone_scheduler_comes_back_with_its_waiters_and_what_happened_meanwhile() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    let id = start_gated(&cluster, "ends-unseen");
    let (mut asker, mut submitter, mut latecomer) = (cluster.inbox(), cluster.inbox(), cluster.inbox());
    asker.send("request", json!({"op": "wait", "job": id}).to_string());
    let mut awaited = gated(&cluster, "awaited");
    awaited["reply"] = json!("finished");
    submitter.send("submit", awaited.to_string());
    crate::tasks::pids(&cluster, "awaited", 1);
    replace_leader(&cluster, "SIGTERM and a restart", || {
        scheduler.stop().success();
        scheduler.restart();
    });

    replace_leader(&cluster, "SIGKILL and a restart", || {
        scheduler.kill();
        let_exit(&cluster, "ends-unseen");
        cluster.publish("submit", noting(&cluster, "bare").to_string());
        latecomer.send("submit", noting(&cluster, "answered").to_string());
        scheduler.restart();
    });
    assert!(latecomer.receive()["id"].is_u64());
    for name in ["ends-unseen", "awaited", "bare", "answered"] {
        succeeds_once(&cluster, name);
    }
    for (inbox, name) in [(&mut asker, "ends-unseen"), (&mut submitter, "awaited")] {
        let answer = inbox.receive();
        assert!(answer["job"]["name"] == name && answer["job"]["state"] == "succeeded", "{answer}");
    }
}

#[test]
fn a_job_runs_once_if_its_leader_dies_after_the_commit_and_before_it_tells_anyone() {
    let cluster = Cluster::new();
    let broker = cluster.broker().proxy();
    let scheduler = cluster.scheduler().via(&broker).start();
    cluster.worker("w1").start();
    let mut inbox = cluster.inbox();

    broker.stall_commands();
    let mut keyed = noting(&cluster, "keyed");
    keyed["key"] = json!("k");
    inbox.send("submit", keyed.to_string());
    let with_id = BasicProperties::default().with_message_id(short("m"));
    inbox.send_with("submit", noting(&cluster, "with-id").to_string(), with_id);
    eventually("both are booked", || in_redis::<u64>(&cluster, "HLEN", "bookings", &[]), |count| *count == 2);
    scheduler.kill();
    broker.cut();
    broker.heal();
    assert_eq!(cluster.read("keyed") + &cluster.read("with-id"), "", "an assignment got through");

    scheduler.restart();
    let mut ids = [inbox.receive(), inbox.receive()].map(|answer| answer["id"].as_u64());
    ids.sort();
    assert_eq!(ids, [Some(1), Some(2)]);
    succeeds_once(&cluster, "keyed");
    succeeds_once(&cluster, "with-id");
}

#[test]
fn a_leader_that_is_paused_past_its_lease_holds_nothing_up_and_changes_nothing_when_it_wakes() {
    let cluster = Cluster::new();
    // With so rare a heartbeat, the broker takes it for alive throughout.
    let url = format!("{}/%2f?heartbeat=600", cluster.amqp_url());
    let sleeper = cluster.scheduler().env("FAIRQ_AMQP", url).start();
    let successor = standby(cluster.scheduler());
    cluster.worker("w1").start();
    start_gated(&cluster, "before");

    sleeper.signal(Signal::STOP);
    let mut held = noting(&cluster, "held");
    held["key"] = json!("held");
    cluster.publish("submit", held.to_string());
    successor.wait_for_log("leading");
    let mut inbox = cluster.inbox();
    for _ in 0..4 {
        inbox.send("submit", r#"{"command": "true"}"#);
        inbox.send("request", r#"{"op": "ping"}"#);
        assert!(inbox.receive()["ok"] == true && inbox.receive()["ok"] == true);
    }
    start_gated(&cluster, "unknown-to-it");

    sleeper.signal(Signal::CONT);
    assert!(sleeper.wait_for_log("standing by").contains("another scheduler has taken over"));
    assert_leads(&cluster, &successor);
    for name in ["held", "before", "unknown-to-it"] {
        succeeds_once(&cluster, name);
    }
}

#[test]
fn a_jump_of_a_schedulers_wall_clock_changes_no_lease_no_limit_and_no_time() {
    let cluster = Cluster::new();
    let (library, shift) = (stand_in(&cluster, "clock.c", "clock.so"), cluster.write("shift", "0"));
    let launch = || cluster.scheduler().env("LD_PRELOAD", &library).env("CLOCK_SHIFT_FILE", &shift);
    let (leader, other) = (launch().start(), standby(launch()));
    cluster.worker("w1").start();
    let mut limited = gated(&cluster, "limited");
    limited["time_limit"] = json!("1h");
    let (limited, later) = (cluster.submit(limited), cluster.submit(json!({"command": "true", "not_before": "1h"})));
    cluster.wait_for_state(limited, "running");

    let beat = || in_redis::<u64>(&cluster, "HGET", "leader", &["beat"]);
    for hours in [9, -9] {
        cluster.write("shift", (hours * 3600).to_string());
        let before = beat();
        eventually("the lease is renewed", beat, |now| *now > before + 1);
        assert_leads(&cluster, &leader);
    }
    leader.stop().success();
    assert_leads(&cluster, &other);
    succeeds_once(&cluster, "limited");
    assert_eq!(cluster.status(later)["state"], "pending");
    assert_eq!(events(&cluster, "worker.lost"), [json!(null); 0]);
    let (job, now) = (cluster.status(limited), json!(jiff::Timestamp::now().to_string()));
    let times = [&job["submitted_at"], &job["started_at"], &job["finished_at"]];
    assert!(times.windows(2).all(|pair| between(pair[0], pair[1]) >= 0.0), "{job}");
    assert!(times.iter().all(|time| between(time, &now).abs() < 600.0), "{job}");
    let logged_at = json!(other.log().lines().last().unwrap().split(' ').next());
    assert!(between(&logged_at, &now) > 8.0 * 3600.0, "the clock never moved");
}

#[test]
fn a_standby_reads_jobs_ahead_and_takes_over_with_every_later_change() {
    let cluster = Cluster::new();
    let held = || json!({"command": "true", "hold": true});
    let mut leader = cluster.scheduler().start();
    cluster.submit_all(std::iter::repeat_n(held(), 1200));
    // The second time, the notes of what has changed are lost.
    for round in 0..2 {
        let next = standby(cluster.scheduler().env("RUST_LOG", "info,fairq_scheduler::store::preload=debug"));
        next.wait_for_log("ahead jobs=1200 ");
        next.signal(Signal::STOP);
        let (cancelled, updated) = (1 + round, 11 + round);
        cluster.cancel(cancelled);
        cluster.request(json!({"op": "update", "job": updated, "priority": 7, "cpus": 3}));
        let new = cluster.submit(held());
        let before = cluster.list(json!({"op": "jobs"}));
        leader.stop().success();
        if round == 1 {
            in_redis::<u64>(&cluster, "DEL", "changes", &[]);
        }
        replace_leader(&cluster, "a pause", || next.signal(Signal::CONT));
        let log = next.wait_for_log("read the unfinished jobs");
        assert!(round == 1 || log.contains("read_before=1198 "), "{log}");
        assert_eq!(cluster.list(json!({"op": "jobs"})), before);
        assert_eq!(cluster.request(json!({"op": "summary"}))["jobs"]["pending"], 1200);
        let states = [cancelled, new].map(|id| cluster.status(id)["state"].take());
        assert_eq!((&cluster.status(updated)["priority"], states), (&json!(7), [json!("cancelled"), json!("pending")]));
        leader = next;
    }
}

#[test]
fn the_direct_key_is_served_by_each_leader_and_keeps_nothing_without_one() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    let (mut inbox, job) = (cluster.inbox(), |key| json!({"command": "true", "key": key}).to_string());
    inbox.send("direct.submit", job("first"));
    assert_eq!(inbox.receive()["id"], 1);
    scheduler.stop().success();
    let (link, lost) = (cluster.link(), job("lost"));
    block_on(link.send(&cluster.namespace, "direct.submit", lost.as_bytes(), link.properties())).unwrap();
    block_on(link.close());
    cluster.scheduler().start();
    for (key, id) in [("second", 2), ("first", 1)] {
        inbox.send("direct.submit", job(key));
        assert_eq!(inbox.receive()["id"], id);
    }
}
