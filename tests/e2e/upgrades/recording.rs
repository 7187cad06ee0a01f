//! Writes a folder of `tests/releases`. Run it when a release stores or sends something new:
//!
//! ```sh
//! FAIRQ_RELEASE=3 cargo test --workspace --test e2e -- --ignored upgrades::recording
//! ```

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::amqp::{ALL_WORKERS_KEY, Names, REPORT_KEY};
use fairq_common::protocol::Token;

use crate::harness::*;
use crate::witness::in_redis;

pub const WORKER: [&str; 8] =
    ["--fake-gpus", "2x24GiB", "--label", "site=lab", "--resource", "scratch=2", "--address", "127.0.0.1"];

pub const SECRET_KEY: &str = "the key of the recorded releases, which guards nothing";

const CONFIG: &str = r#"
name = "lab"
half_life = "48h"
retention = "3660d"
admins = ["ops"]
vars = { DATA = "/data" }
users.ci = { weight = 0.5, gpu_hours = "200/week" }
users."*" = { max_gpus = 8 }
channels.team = { webhook = "https://chat.example/hook" }
user_groups.vision = { members = ["lab"], weight = 2, max_gpus = 16 }
host_groups.all = ["w*"]
resources = { matlab = 4 }
queues.default = { policy = "fair" }
queues.urgent = { policy = "priority", rank = 10, preempts = ["default"], hosts = ["all"], users = ["vision"], max_time = "4h" }
"#;

/// The first ones finish, and the rest don't.
fn jobs() -> (Vec<Value>, Vec<Value>) {
    let gang = json!([{"name": "server", "command": "sleep 600", "service": true}, {"name": "client", "replicas": 2, "command": "true"}]);
    let finishing = json!([
        {"key": "talkative", "command": ["seq", "2000"], "name": "count", "queue": "urgent", "priority": 3, "cpus": 0.5,
         "memory": "1GiB", "gpus": 1, "gpu_memory": "4GiB", "resources": {"matlab": 1, "scratch": 1}, "hosts": ["all"],
         "labels": {"site": "lab"}, "env": {"A": "b"}, "time_limit": "1h", "grace": "5s", "max_lost": 0, "not_before": "1s"},
        {"key": "retried", "script": "#!/bin/sh\necho no >&2; exit 3", "retries": 1},
        {"key": "array", "command": "[ $FAIRQ_TASK_INDEX != 5 ]", "array": "1,5,10-20:2", "max_parallel": 2},
        {"key": "map", "function": "echo", "each": [1, "two", {"three": [3]}]},
        {"key": "gang", "gang": gang},
    ]);
    let unfinished = json!([
        {"key": "cancelled", "command": "sleep 600"},
        {"key": "unreported", "command": "trap 'exit 7' USR1; echo ready; sleep 600 & wait", "gpus": 2},
        {"key": "held", "command": "echo $DATA", "array": "0-2", "gpus": 1},
        {"key": "dependent", "function": "pi", "input": {"samples": 1000}, "after": ["held"]},
        {"key": "waiting gang", "command": "true", "nodes": 1, "gpus": 1},
        {"key": "contained", "command": "true", "image": "python:3", "gpu_model": "H100"},
    ]);
    let own = |mut jobs: Value| {
        jobs.as_array_mut().unwrap().iter_mut().for_each(|job| (job["user"], job["cwd"]) = (json!("lab"), json!("/")));
        serde_json::from_value(jobs).unwrap()
    };
    (own(finishing), own(unfinished))
}

/// Those that the recording doesn't ask.
fn other_requests() -> Value {
    json!([
        {"op": "wait", "job": 1}, {"op": "why", "job": 1}, {"op": "summary"}, {"op": "workers"}, {"op": "users"},
        {"op": "queues"}, {"op": "ping"}, {"op": "snapshot"}, {"op": "drain", "worker": "w1"}, {"op": "resume", "worker": "w1"},
        {"op": "logs", "job": 1, "task": 0, "attempt": 1, "stream": "stderr", "offset": 5, "wait": 1},
        {"op": "cancel", "job": 1, "tasks": "1-5"}, {"op": "retry", "key": "k", "user": "lab", "tasks": "1-5"},
        {"op": "update", "job": 1, "priority": 2, "queue": "urgent", "time_limit": "1h", "hold": true},
        {"op": "exec", "job": 1, "hosts": ["w1"], "command": "hostname"}, {"op": "place", "job": 1, "workers": ["w1"]},
        {"op": "set_resource", "name": "matlab", "total": 2}, {"op": "usage", "from": "2026-01-01", "to": "2026-12-31", "by": "group"},
        {"op": "apply_config", "text": CONFIG, "dry_run": true}, {"op": "dry_run", "jobs": {"command": "true"}},
        {"op": "signal", "job": 1, "signal": "USR1"}, {"op": "requeue", "job": 1, "warn": false}, {"op": "remove_files", "job": 1},
        {"op": "set_secret", "name": "A", "value": "b"}, {"op": "remove_secret", "name": "A"}, {"op": "store"},
        {"op": "add_schedule", "name": "s", "cron": "@every 10m", "overlap": "allow", "jobs": {"command": "true"}},
        {"op": "run_schedule", "name": "s"}, {"op": "remove_schedule", "name": "s"}, {"op": "timeline"}, {"op": "channels"},
        {"op": "add_reservation", "name": "r", "users": ["lab"], "gpus": 1, "duration": "1h"},
        {"op": "remove_reservation", "name": "r"}, {"op": "drain", "worker": "w1", "at": "1h", "reason": "disks"},
    ])
}

/// Leaves files, a checkpoint, a secret, a schedule, a reservation and a finished future. Gives the store's objects that are not to be
/// recorded: the future's code, with its copies of other projects' packages.
fn use_the_store(cluster: &Cluster) -> Vec<Value> {
    // Its worker's state directory is not recorded either.
    cluster.worker("kept").start();
    let text = "import fairq, operator, sys
pool = fairq.Executor(key=sys.argv[1], hosts=['kept'], cwd='/', client=fairq.Client(user='lab'))
pool.submit(operator.mul, 'x', int(sys.argv[2])).result()";
    crate::python::script(cluster, text).args(["first call", "1"]).run().success();
    let mut code = stored_files(cluster);
    code.retain(|file| file[0] != "store.json");
    crate::python::script(cluster, text).args(["future", "66000"]).run().success();
    cluster.request(json!({
        "op": "add_reservation", "name": "deadline", "users": ["vision"], "hosts": ["kept"], "from": "3600d", "duration": "12h",
    }));
    cluster.request(json!({"op": "drain", "worker": "kept", "reason": "it is away when this is loaded"}));

    let folder = cluster.write("project/data", "uploaded\n").with_file_name("");
    let fairq = |words: &[&str], more: &[&str]| {
        let flags = ["--user", "lab", "--upload", "--export", "none"];
        cluster.cli(words).args(flags).args(more).current_dir(&folder).run().success()
    };
    let submit = |flags: &[&str]| fairq(&["submit"], flags).trim().parse::<u64>().unwrap();
    cluster.request(json!({"op": "set_secret", "user": "lab", "name": "TOKEN", "value": "sealed"}));
    cluster.wait(submit(&["--key", "collected", "--collect", "out", "-c", "mkdir out; cp data out/copy"]));
    let line = "[ -e ckpt/state ] || { mkdir -p ckpt; echo saved > ckpt/state; echo ready; exec sleep 600; }; \
        cat data in/out/copy ckpt/state; echo $TOKEN";
    let resumed = submit(&[
        "--key",
        "resumed",
        "--inputs",
        "in=collected",
        "--checkpoint",
        "ckpt",
        "--secret",
        "TOKEN",
        "-c",
        line,
    ]);
    eventually("it has saved", || cluster.stdout(resumed), |text| text == "ready\n");
    cluster.request(json!({"op": "update", "job": resumed, "hold": true}));
    cluster.request(json!({"op": "requeue", "job": resumed}));
    cluster.wait_for_state(resumed, "pending");
    fairq(
        &["schedule", "add", "nightly", "0 2 * * *"],
        &["--timezone", "Europe/Paris", "--name", "scheduled", "-c", "cat data"],
    );
    cluster.request(json!({"op": "pause_schedule", "name": "nightly", "user": "lab"}));
    code
}

fn stored_files(cluster: &Cluster) -> Vec<Value> {
    files(&cluster.store_dir().join(&cluster.namespace), Path::new(""))
}

#[test]
#[ignore = "writes into the source tree"]
fn record() {
    let folder = source("tests/releases").join(std::env::var("FAIRQ_RELEASE").expect("FAIRQ_RELEASE names the folder"));
    fs::create_dir(&folder).unwrap();
    let write = |name: &str, lines: &[Value]| {
        fs::write(folder.join(name), lines.iter().map(|line| format!("{line}\n")).collect::<String>()).unwrap();
    };
    let cluster = Cluster::new();
    fs::write(cluster.secret_key(), SECRET_KEY).unwrap();
    let scheduler = cluster.scheduler().config(CONFIG).start();
    let names = Names::new(&cluster.namespace);
    let mut reports = cluster.listen(&names.reports, &[REPORT_KEY]);
    let worker = cluster.worker("w1").args(WORKER).start();
    let incarnation: Token = serde_json::from_value(reports.receive()["incarnation"]["id"].take()).unwrap();
    let mut orders = cluster.listen(&names.orders, &[&incarnation.to_string(), ALL_WORKERS_KEY]);

    let (finishing, unfinished) = jobs();
    let mut finished: Vec<u64> =
        finishing.iter().map(|job| cluster.wait(cluster.submit(job.clone()))["id"].as_u64().unwrap()).collect();
    let code = use_the_store(&cluster);
    let [cancelled, unreported] =
        [0, 1].map(|at| cluster.wait_for_state(cluster.submit(unfinished[at].clone()), "running"));
    finished.push(cluster.cancel(cancelled["id"].as_u64().unwrap())["id"].as_u64().unwrap());
    cluster.wait(finished[finished.len() - 1]);
    let held = cluster.submit_all(unfinished[2..].to_vec())[0];
    cluster.request(json!({"op": "update", "job": held, "hold": true}));
    cluster.try_submit(json!({"command": "true", "gpus": -1}));
    eventually("its trap is set", || cluster.stdout(unreported["id"].as_u64().unwrap()), |text| text == "ready\n");

    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].take();
    let mut requests: Vec<Value> = finished.iter().map(|job| json!({"op": "status", "job": job})).collect();
    requests.extend([
        json!({"op": "tasks", "job": finished[2], "state": "failed", "limit": 5}),
        json!({"op": "jobs", "user": "lab", "state": "succeeded", "queue": "default"}),
        json!({"op": "config"}),
        json!({"op": "rejected"}),
        json!({"op": "spec", "key": "collected", "user": "lab"}),
        json!({"op": "files", "key": "collected", "user": "lab"}),
        json!({"op": "files", "key": "resumed", "user": "lab", "checkpoint": true}),
        json!({"op": "secrets", "user": "lab"}),
        json!({"op": "schedules"}),
        json!({"op": "reservations"}),
        json!({"op": "events", "after": 0, "limit": seq}),
    ]);
    write(
        "answers.jsonl",
        &requests.iter().map(|request| json!([request, cluster.request(request.clone())])).collect::<Vec<_>>(),
    );
    requests.append(other_requests().as_array_mut().unwrap());
    write("requests.jsonl", &requests);
    write("submissions.jsonl", &[finishing, unfinished].concat());

    scheduler.kill();
    let pid = rustix::process::Pid::from_raw(unreported["tasks"][0]["pid"].as_i64().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::USR1).unwrap();
    let mut heard = vec![reports.receive()];
    while !heard[heard.len() - 1].to_string().contains(r#""exit_code":7"#) {
        heard.push(reports.receive());
    }
    worker.kill();
    write("reports.jsonl", &one_of_each_form(heard));
    let sent = std::iter::from_fn(|| Some(orders.receive_within(Duration::from_secs(1))?.body));
    write("orders.jsonl", &one_of_each_form(sent.collect()));
    write("redis.jsonl", &redis_commands(&cluster));
    write("store.jsonl", &Vec::from_iter(stored_files(&cluster).into_iter().filter(|file| !code.contains(file))));
    write("state-dir.jsonl", &files(&cluster.state_dir("w1"), Path::new("")));
}

/// Keeps the messages that have a field which no earlier one had.
fn one_of_each_form(mut messages: Vec<Value>) -> Vec<Value> {
    fn adds(value: &Value, path: &str, seen: &mut BTreeSet<String>) -> usize {
        let inner: usize = match value {
            Value::Object(fields) => {
                fields.iter().map(|(name, value)| adds(value, &format!("{path}.{name}"), seen)).sum()
            }
            Value::Array(items) => items.iter().map(|item| adds(item, path, seen)).sum(),
            _ => 0,
        };
        inner + usize::from(seen.insert(path.into()))
    }
    let mut seen = BTreeSet::new();
    messages.retain(|message| adds(message, "", &mut seen) > 0);
    messages
}

fn portable(bytes: Vec<u8>) -> Value {
    String::from_utf8(bytes)
        .map_or_else(|error| json!({"base64": BASE64_STANDARD.encode(error.as_bytes())}), Value::from)
}

/// Commands that rebuild the namespace on any version of Redis, unlike a dump.
fn redis_commands(cluster: &Cluster) -> Vec<Value> {
    type Pairs = Vec<(Vec<u8>, Vec<u8>)>;
    let mut commands = Vec::new();
    for key in in_redis::<BTreeSet<String>>(cluster, "KEYS", "*", &[]) {
        let key = key.split_once(':').unwrap().1;
        let mut add = |command: &str, words: Vec<Vec<u8>>| {
            commands.push([json!(command), json!(key)].into_iter().chain(words.into_iter().map(portable)).collect());
        };
        match in_redis::<String>(cluster, "TYPE", key, &[]).as_str() {
            "hash" => in_redis::<Pairs>(cluster, "HGETALL", key, &[])
                .into_iter()
                .for_each(|(field, value)| add("HSET", vec![field, value])),
            "zset" => in_redis::<Pairs>(cluster, "ZRANGE", key, &["0", "-1", "WITHSCORES"])
                .into_iter()
                .for_each(|(member, score)| add("ZADD", vec![score, member])),
            "list" => add("RPUSH", in_redis(cluster, "LRANGE", key, &["0", "-1"])),
            "stream" => in_redis::<Vec<(Vec<u8>, (Vec<u8>, Vec<u8>))>>(cluster, "XRANGE", key, &["-", "+"])
                .into_iter()
                .for_each(|(id, (field, value))| add("XADD", vec![id, field, value])),
            other => panic!("{key} is a {other}"),
        }
    }
    commands
}

/// Each regular file's path and content.
fn files(root: &Path, folder: &Path) -> Vec<Value> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap) {
        let (path, kind) = (folder.join(entry.file_name()), entry.file_type().unwrap());
        if kind.is_dir() {
            found.extend(files(root, &path));
        } else if kind.is_file() {
            found.push(json!([path, portable(fs::read(entry.path()).unwrap())]));
        }
    }
    found
}
