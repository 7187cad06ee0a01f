//! What earlier releases stored and sent, backups, and replacing the programs under running work.
//!
//! Each folder of `tests/releases` was written by [`recording`] with one release, and never changes.

mod from_release_1;
mod recording;
mod work;

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::protocol::{Decoder, FromWorker};
use fairq_common::{request, spec};

use crate::harness::*;
use crate::replication::{ask, redis_server};
use crate::witness::*;

fn releases() -> Vec<PathBuf> {
    let folders: Vec<PathBuf> =
        fs::read_dir(source("tests/releases")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!folders.is_empty());
    folders
}

fn lines(release: &Path, name: &str) -> Vec<Value> {
    let text = fs::read_to_string(release.join(name)).unwrap();
    assert!(!text.is_empty(), "{name}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Text, or `{"base64": …}`.
fn bytes(value: &Value) -> Vec<u8> {
    value.as_str().map_or_else(|| BASE64_STANDARD.decode(value["base64"].as_str().unwrap()).unwrap(), Into::into)
}

/// `new` may have further fields.
#[track_caller]
fn assert_keeps(new: &Value, old: &Value, place: &str) {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().for_each(|(name, old)| assert_keeps(&new[name], old, &format!("{place}.{name}")));
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            (0..old.len()).for_each(|at| assert_keeps(&new[at], &old[at], &format!("{place}[{at}]")));
        }
        _ => assert_eq!(new, old, "{place}"),
    }
}

/// A gang's members share the list of their peers, which a message has once.
fn with_parts_in_place(mut message: Value) -> Value {
    let parts = message.as_object_mut().unwrap().remove("parts").unwrap_or_default();
    for order in message["orders"].as_array_mut().unwrap() {
        if let Some(peers) = order.pointer_mut("/assign/gang/peers").filter(|peers| peers.is_u64()) {
            *peers = parts[peers.as_u64().unwrap() as usize].clone();
        }
    }
    message
}

#[test]
fn the_messages_of_every_release_are_read_whole() {
    for release in releases() {
        for job in lines(&release, "submissions.jsonl") {
            spec::parse(job.to_string().as_bytes()).unwrap_or_else(|refusal| panic!("{job}: {refusal}"));
        }
        for asked in lines(&release, "requests.jsonl") {
            request::parse(asked.to_string().as_bytes()).unwrap_or_else(|refusal| panic!("{asked}: {refusal}"));
        }
        for orders in lines(&release, "orders.jsonl") {
            let read = json!(Decoder::default().decode(orders.to_string().as_bytes()).unwrap());
            assert_keeps(&read, &with_parts_in_place(orders), "orders");
        }
        for report in lines(&release, "reports.jsonl") {
            assert_keeps(&json!(serde_json::from_str::<FromWorker>(&report.to_string()).unwrap()), &report, "report");
        }
    }
}

#[test]
fn what_every_release_stored_gives_the_same_answers_and_its_work_goes_on() {
    for release in releases() {
        let cluster = Cluster::new();
        let mut redis = cluster.redis();
        for words in lines(&release, "redis.jsonl") {
            let [command, key, arguments @ ..] = words.as_array().unwrap().as_slice() else { panic!("{words}") };
            let mut command = redis::cmd(command.as_str().unwrap());
            command.arg(format!("{}:{}", cluster.namespace, key.as_str().unwrap()));
            command.arg(arguments.iter().map(bytes).collect::<Vec<_>>()).exec(&mut redis).unwrap();
        }
        for file in lines(&release, "state-dir.jsonl") {
            cluster.write(cluster.state_dir("w1").join(file[0].as_str().unwrap()), bytes(&file[1]));
        }
        let has_files = release.join("store.jsonl").exists();
        if has_files {
            restore_files(&cluster, &release);
        }
        let scheduler = cluster.scheduler().start();
        for pair in lines(&release, "answers.jsonl") {
            assert_keeps(&cluster.request(pair[0].clone()), &pair[1], &pair[0].to_string());
        }

        cluster.worker("w1").args(recording::WORKER).start();
        let id = |key: &str| {
            cluster.request(json!({"op": "status", "key": key, "user": "lab"}))["job"]["id"].as_u64().unwrap()
        };
        let unreported = cluster.wait(id("unreported"));
        assert_eq!([&unreported["tasks"][0]["exit_code"], &unreported["tasks"][0]["attempt"]], [7, 1], "{unreported}");
        assert_eq!(cluster.stdout(id("talkative")).lines().count(), 2000, "more than the stored tail");
        cluster.request(json!({"op": "update", "job": id("held"), "hold": false}));
        for key in ["held", "dependent", "waiting gang"] {
            assert_eq!(cluster.wait(id(key))["state"], "succeeded", "{key}");
        }
        assert_eq!(cluster.stdout(id("held")), "/data\n");
        let repeat = cluster.try_submit(lines(&release, "submissions.jsonl").remove(0));
        assert_eq!(repeat["duplicate"], true, "{repeat}");
        if has_files {
            files_secrets_schedules_and_futures_are_whole(&cluster, id);
        }
        assert!(!scheduler.log().contains("damaged"), "{}", scheduler.log());
    }
}

fn restore_files(cluster: &Cluster, release: &Path) {
    fs::write(cluster.secret_key(), recording::SECRET_KEY).unwrap();
    for file in lines(release, "store.jsonl") {
        cluster.write(cluster.store_dir().join(&cluster.namespace).join(file[0].as_str().unwrap()), bytes(&file[1]));
    }
}

/// Release 1 had none of these.
fn files_secrets_schedules_and_futures_are_whole(cluster: &Cluster, id: impl Fn(&str) -> u64) {
    cluster.run(&["get", &id("collected").to_string(), "back"]).success();
    assert_eq!(cluster.read("back/out/copy"), "uploaded\n");
    cluster.request(json!({"op": "update", "job": id("resumed"), "hold": false}));
    assert_eq!(cluster.wait(id("resumed"))["state"], "succeeded");
    assert_eq!(cluster.stdout(id("resumed")), "uploaded\nuploaded\nsaved\nsealed\n");

    let schedule = cluster.request(json!({"op": "run_schedule", "name": "nightly", "user": "lab"}));
    let fired = cluster.list(json!({"op": "jobs", "name": "scheduled"}))[0]["id"].as_u64().unwrap();
    assert_eq!(cluster.wait(fired)["state"], "succeeded", "{schedule}");
    assert_eq!(cluster.stdout(fired), "uploaded\n");

    let attach = "import fairq; print(fairq.Client(user='lab').attach('future').result() == 'x' * 66000)";
    assert_eq!(crate::python::script(cluster, attach).run().success(), "True\n");
}

/// The steps of docs/backups.md.
#[test]
fn a_restored_backup_has_its_jobs_and_reuses_no_id() {
    let cluster = Cluster::new();
    let mut redis = redis_server(&cluster, "redis", "");
    redis.start().unwrap();
    let scheduler = cluster.scheduler().env("FAIRQ_REDIS", redis.url()).start();
    cluster.worker("w1").start();
    let done = cluster.submit(json!({"function": "echo", "input": "kept"}));
    cluster.wait(done);
    start_gated(&cluster, "running");
    ask::<()>(&redis.url(), &["SAVE"]).unwrap();
    fs::rename(cluster.path("redis/dump.rdb"), cluster.path("backup.rdb")).unwrap();
    let forgotten = start_gated(&cluster, "forgotten");

    scheduler.stop();
    redis.stop();
    fs::remove_dir_all(cluster.path("redis/appendonlydir")).unwrap();
    fs::copy(cluster.path("backup.rdb"), cluster.path("redis/appendonly.aof")).unwrap();
    redis.start().unwrap();
    ask::<()>(&redis.url(), &["HSET", &format!("{}:state", cluster.namespace), "restored", "yes"]).unwrap();
    scheduler.restart();

    assert_eq!(cluster.status(done)["tasks"][0]["result"], "kept");
    assert_eq!(cluster.try_request(json!({"op": "status", "job": forgotten}))["error"]["code"], "not_found");
    let pid = crate::tasks::pids(&cluster, "forgotten", 1)[0];
    eventually("the task that nobody knows is stopped", || is_alive(pid), |is_alive| !is_alive);
    succeeds_once(&cluster, "running");
    let next = cluster.submit(json!({"function": "echo"}));
    assert!(next > 1_000_000, "{next}");
    scheduler.restart();
    assert_eq!(cluster.submit(json!({"function": "echo"})), next + 1, "the mark counts once");
}

/// Replaces a program that may be running.
fn install(program: &Path, at: &Path) {
    let new = at.with_extension("new");
    // A copy that is still open for writing in a child of another thread could not be run.
    assert!(std::process::Command::new("cp").args([program, &new]).status().unwrap().success());
    fs::rename(new, at).unwrap();
}

/// The steps of docs/upgrades.md, from this release to itself.
#[test]
fn a_rolling_upgrade_interrupts_no_task() {
    let cluster = Cluster::new();
    let installed = cluster.fairq().with_file_name("installed");
    install(&cluster.fairq(), &installed);
    let scheduler = || {
        cluster
            .program(&installed)
            .args(["scheduler", "--http", "off"])
            .env("FAIRQ_REDIS", cluster.redis_server().url())
            .spawn()
    };
    let old = scheduler();
    old.wait_for_log("leading");
    let flags = ["worker", "--name", "w1", "--cpus", "4", "--gpu-ids", "none", "--state-dir"];
    let worker = cluster.program(&installed).args(flags).args([cluster.state_dir("w1")]).spawn();
    start_gated(&cluster, "long");
    let stream = cluster.submit(json!({"command": "sleep 0.05", "array": "0-", "max_parallel": 2}));
    let goes_on = || {
        let before = cluster.status(stream)["counts"]["succeeded"].as_u64().unwrap();
        cluster.wait_until(stream, "goes on", |job| job["counts"]["succeeded"].as_u64().unwrap() > before + 5);
    };
    goes_on();

    install(&cluster.fairq(), &installed);
    scheduler().wait_for_log("standing by");
    old.stop().success();
    goes_on();
    worker.signal(Signal::HUP);
    eventually("the worker has joined again", || worker.log(), |log| log.matches("joined the cluster").count() == 2);
    goes_on();

    succeeds_once(&cluster, "long");
    cluster.cancel(stream);
    assert_eq!(cluster.wait(stream)["counts"]["failed"], 0);
    assert!(
        cluster
            .list(json!({"op": "tasks", "job": stream, "state": "succeeded"}))
            .iter()
            .all(|task| task["attempt"] == 1)
    );
}
