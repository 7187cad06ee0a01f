//! `fairq doctor`. Its checks of roles and of TLS are tested with the accounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;
use crate::tasks::stand_in;

/// Its exit code, and the checks of one name.
fn checks(doctor: Launch, name: &str) -> (i32, String) {
    let output = doctor.args(["--json"]).run();
    let line = |check: &Value| format!("{}: {} -> {}\n", check["status"], check["message"], check["fix"]);
    (output.code, output.json()["checks"].as_array().unwrap().iter().filter(|c| c["name"] == name).map(line).collect())
}

#[track_caller]
fn assert_says(doctor: Launch, name: &str, code: i32, words: &[&str]) {
    let (exit, said) = checks(doctor, name);
    assert!(exit == code && words.iter().all(|word| said.contains(word)), "exit {exit}: {said}");
}

#[test]
fn doctor_follows_a_cluster_from_nothing_to_health() {
    let cluster = Cluster::new();
    let doctor = || cluster.cli(&["doctor"]).env("FAIRQ_REDIS", cluster.redis_server().url());
    assert_says(doctor().without_env("FAIRQ_AMQP"), "settings", 1, &["failed", "no broker is set"]);
    let closed = cluster.broker().proxy();
    closed.refuse();
    assert_says(doctor().via(&closed), "broker", 1, &["failed", "check that RabbitMQ runs"]);
    assert_says(doctor(), "leader", 1, &["failed", "start `fairq scheduler`"]);

    cluster.scheduler().start();
    assert_says(doctor(), "workers", 0, &["warning", "none is ready"]);
    cluster.worker("w1").start();
    let report = doctor().run().success();
    for name in ["broker", "permissions", "leader", "clock", "workers", "redis"] {
        assert!(report.lines().any(|line| line.split_whitespace().take(2).eq(["ok", name])), "{report}");
    }

    let (library, shift) = (stand_in(&cluster, "clock.c", "clock.so"), cluster.write("shift", "-3630"));
    let behind = doctor().env("LD_PRELOAD", library).env("CLOCK_SHIFT_FILE", shift);
    assert_says(behind, "clock", 0, &["warning", "is 1h", "behind", "set-ntp"]);
    let one_of_two = doctor().env("FAIRQ_AMQP", format!("{},{}", closed.url(), cluster.amqp_url()));
    assert_says(one_of_two, "broker", 0, &["warning", "\"ok\""]);
    cluster.run(&["drain", "w1"]).success();
    assert_says(doctor(), "workers", 0, &["w1 is draining", "fairq resume w1"]);
    assert_says(doctor().args(["--containers", "/no/such.sock"]), "docker", 1, &["failed", "/no/such.sock"]);

    let file = cluster.write("open.toml", format!("amqp = '{}'", cluster.amqp_url()));
    for (mode, is_named) in [(0o644, true), (0o600, false)] {
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        assert_eq!(checks(doctor().env("FAIRQ_CONFIG", &file), "settings").1.contains("chmod 600"), is_named);
    }
    assert_eq!(cluster.list(json!({"op": "jobs"})), [Value::Null; 0]);
}

#[test]
fn doctor_names_a_redis_that_would_lose_jobs() {
    let cluster = Cluster::with_private_redis("appendfsync everysec\nmaxmemory-policy allkeys-lru");
    let doctor = cluster.cli(&["doctor"]).env("FAIRQ_REDIS", cluster.redis_server().url());
    assert_says(doctor, "redis", 1, &["failed", "set it to noeviction", "warning", "set it to always"]);
}

#[test]
fn doctor_names_a_redis_that_fills_up_or_has_no_limit() {
    let cluster = Cluster::with_private_redis("");
    cluster.scheduler().start();
    let doctor = || cluster.cli(&["doctor"]).env("FAIRQ_REDIS", cluster.redis_server().url());
    let mut redis = cluster.redis();
    redis::cmd("SETRANGE").arg("ballast").arg(60_000_000).arg("x").exec(&mut redis).unwrap();
    let info: redis::InfoDict = redis::cmd("INFO").arg("memory").query(&mut redis).unwrap();
    let used = info.get::<u64>("used_memory").unwrap();
    for (most, words) in [
        (used * 2, "\"ok\""),
        (used * 100 / 75, "finished jobs leave"),
        (used * 100 / 85, "held back"),
        (used * 100 / 95, "new jobs are refused"),
        (0, "has no maxmemory"),
    ] {
        redis::cmd("CONFIG").arg(&["SET", "maxmemory"]).arg(most).exec(&mut redis).unwrap();
        assert_says(doctor(), "redis", 0, &[words]);
    }
}

#[test]
fn doctor_names_a_virtual_host_that_is_down_and_the_cluster_comes_back_with_it() {
    // This is RabbitMQ's default, which the shipped settings change.
    let cluster = Cluster::private_with("vhost_restart_strategy = continue", "");
    cluster.scheduler().start();
    cluster.worker("w1").start();
    crate::witness::start_gated(&cluster, "runs-on");
    // A full disk crashes the message store again and again, until RabbitMQ gives the virtual host up.
    let crash = r#"catch rabbit_vhosts:disable_reconciliation(),
        Store = fun() -> rabbit_vhost_msg_store:vhost_store_pid(<<"/">>, msg_store_persistent) end,
        [{catch exit(Store(), kill), timer:sleep(300)} || _ <- lists:seq(1, 8)],
        rabbit_vhost_sup_sup:is_vhost_alive(<<"/">>)."#;
    eventually("it is down", || cluster.broker().rabbitmqctl(&["eval", crash]), |alive| alive.trim() == "false");
    assert_says(cluster.cli(&["doctor"]), "broker", 1, &["vhost '/' is down", "rabbitmqctl restart_vhost"]);

    cluster.broker().rabbitmqctl(&["restart_vhost"]);
    crate::witness::succeeds_once(&cluster, "runs-on");
    assert_says(cluster.cli(&["doctor"]), "broker", 0, &["\"ok\""]);
}
