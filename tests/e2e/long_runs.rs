//! Warnings, `signal`, `requeue`, and runs that go on after their time limit.

use crate::harness::*;
use crate::scheduling::{column, with, without_workers};
use crate::surprises::assert_has;
use crate::tasks::output;

const SAVED: &str = "saved; the helper lives\n";

/// A shell line around a program that exits with `code` once it has been warned.
fn program(code: u8) -> String {
    format!("python3 {} {code}; exit $?", source("tests/e2e/stand_ins/warned.py").display())
}

fn began(cluster: &Cluster, id: u64, task: u64, attempt: u32) {
    let log = || cluster.try_request(json!({"op": "logs", "job": id, "task": task})).to_string();
    eventually("the attempt has begun", log, |log| log.contains(&format!("began {attempt}")));
}

fn attempt_log(cluster: &Cluster, id: u64, task: u64, attempt: u32) -> String {
    String::from_utf8(cluster.logs(json!({"job": id, "task": task, "attempt": attempt}))).unwrap()
}

fn reasons(job: &Value) -> Value {
    job["tasks"][0]["attempts"].as_array().unwrap().iter().map(|attempt| attempt["reason"]["code"].clone()).collect()
}

#[test]
fn a_signal_reaches_the_program_alone_however_it_is_wrapped() {
    let cluster = Cluster::start();
    let (line, path) = (program(0), source("tests/e2e/stand_ins/warned.py"));
    let trap = "trap 'echo \"saved; the helper lives\"; exit' USR1; echo began 1; sleep 600 & wait";
    for fields in [
        json!({"command": ["python3", path, 0]}),
        json!({"command": line}),
        json!({"command": format!("python3 {} 0 | cat", path.display())}),
        json!({"command": format!("echo 0 | xargs python3 {}", path.display())}),
        json!({"command": ["timeout", "600", "sh", "-c", line]}),
        json!({"script": format!("#!/bin/bash\ntrap 'true' EXIT\n{line}")}),
        json!({"script": format!("#!/bin/bash\n{trap}")}),
        json!({"script": format!("#!/bin/bash\ntrap 'true' EXIT\n{trap}")}),
    ] {
        let id = cluster.submit(fields.clone());
        began(&cluster, id, 0, 1);
        cluster.wait_for_state(id, "running");
        assert_eq!(cluster.run(&["signal", &id.to_string(), "sigusr1"]).success(), format!("sent USR1 to job {id}\n"));
        assert_eq!(
            (&cluster.wait(id)["state"], cluster.stdout(id)),
            (&json!("succeeded"), format!("began 1\n{SAVED}")),
            "{fields}"
        );
    }
    assert_has(&cluster.run(&["signal", "1", "USR1"]).failure(), "has ended");
    assert_has(&cluster.run(&["signal", "1", "USR3"]).failure(), "names no signal");
    let id = cluster.submit(json!({"command": "sleep 600; echo $?"}));
    let has_slept = |pids: &Vec<u32>| {
        pids.iter().any(|pid| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sleep\n"))
    };
    let shell = cluster.wait_for_state(id, "running")["tasks"][0]["pid"].take();
    let children = || {
        std::fs::read_to_string(format!("/proc/{shell}/task/{shell}/children"))
            .unwrap()
            .split_whitespace()
            .map(|pid| pid.parse().unwrap())
            .collect()
    };
    eventually("it sleeps", children, has_slept);
    cluster.request(json!({"op": "signal", "job": id, "signal": 12}));
    assert_eq!((&cluster.wait(id)["state"], cluster.stdout(id).as_str()), (&json!("succeeded"), "140\n"));
}

#[test]
fn a_job_is_warned_of_its_limit_and_requeued_without_a_retry_until_max_requeues() {
    let cluster = Cluster::start();
    let limits = json!({"time_limit": "10m", "signal": "USR1@9m"});
    let id = cluster
        .submit(with(json!({"command": program(1), "on_time_limit": "requeue", "max_requeues": 2}), limits.clone()));
    // The limit is cut only once the program has its handler, however slow this machine is.
    let set_limit = |id, limit: &str| cluster.request(json!({"op": "update", "job": id, "time_limit": limit}));
    for attempt in 1..=3 {
        began(&cluster, id, 0, attempt);
        cluster.request(json!({"op": "update", "job": id, "hold": true}));
        set_limit(id, &format!("{}ms", ran_ms(&cluster, id) * 2 + 4000));
        let job = cluster.wait_until(id, "has stopped", |job| job["state"] != "running" && job["state"] != "starting");
        assert_eq!(attempt_log(&cluster, id, 0, attempt), format!("began {attempt}\n{SAVED}"));
        if job["state"] == "pending" {
            cluster.request(json!({"op": "update", "job": id, "hold": false, "time_limit": "10m"}));
        }
    }
    let job = cluster.wait(id);
    assert_eq!(
        column(job["tasks"][0]["attempts"].as_array().unwrap(), "state"),
        json!(["cancelled", "cancelled", "failed"])
    );
    assert_eq!(job["reason"]["message"], "was warned of its time limit, and exited with code 1; max_requeues is 2");
    assert_eq!(crate::scheduling::events(&cluster, "task.requeued").len(), 2);

    let id = cluster.submit(with(json!({"command": program(0)}), limits));
    began(&cluster, id, 0, 1);
    set_limit(id, &format!("{}ms", ran_ms(&cluster, id) * 2 + 4000));
    assert_has(
        &cluster.run(&["wait", &id.to_string()]).stderr,
        "exited with code 0 after its USR1, so it counts as finished",
    );

    let unwarned =
        json!({"command": "[ $FAIRQ_ATTEMPT = 3 ] || sleep 600", "time_limit": "0.3s", "on_time_limit": "requeue"});
    assert_eq!(cluster.wait(cluster.submit(unwarned))["state"], "succeeded");
    let left = output(&cluster, json!({"command": "echo $((FAIRQ_DEADLINE - $(date +%s)))", "time_limit": "1h"}));
    assert!((3500..=3600).contains(&left.trim().parse().unwrap()), "{left}");
    assert_eq!(
        output(&cluster, json!({"command": "echo ${FAIRQ_DEADLINE-none}", "env": {"FAIRQ_DEADLINE": 1}})),
        "none\n"
    );
}

fn ran_ms(cluster: &Cluster, id: u64) -> i64 {
    let job = cluster.wait_for_state(id, "running");
    let started: jiff::Timestamp = job["tasks"][0]["started_at"].as_str().unwrap().parse().unwrap();
    jiff::Timestamp::now().as_millisecond() - started.as_millisecond()
}

#[test]
fn every_member_of_a_gang_is_warned_before_a_requeue_a_preemption_and_a_drain_but_not_a_cancel() {
    let (cluster, _) =
        without_workers("[queues.default]\nmin_run_time = 0\n[queues.urgent]\nrank = 1\npreempts = ['default']");
    let workers = ["w1", "w2"].map(|name| cluster.worker(name).start());
    let id = cluster.submit(json!({"command": program(1), "nodes": 2, "cpus": 4, "signal": "USR1@5m"}));
    let interruptions: [&dyn Fn(); 3] = [
        &|| _ = cluster.run(&["requeue", &id.to_string()]).success(),
        &|| _ = cluster.wait(cluster.submit(json!({"command": "true", "queue": "urgent"}))),
        &|| {
            workers[0].stop().success();
            workers[0].restart();
        },
    ];
    let all_began = |attempt| {
        (0..2).for_each(|rank| began(&cluster, id, rank, attempt));
        cluster.wait_until(id, "runs whole", |job| {
            column(job["tasks"].as_array().unwrap(), "pid").as_array().unwrap().iter().all(Value::is_u64)
        });
    };
    for (attempt, interrupt) in (1..).zip(interruptions) {
        all_began(attempt);
        interrupt();
        all_began(attempt + 1);
        (0..2)
            .for_each(|rank| assert_eq!(attempt_log(&cluster, id, rank, attempt), format!("began {attempt}\n{SAVED}")));
    }
    cluster.cancel(id);
    assert_eq!(reasons(&cluster.wait(id)).as_array().unwrap()[..2], [json!("requeued"), json!("preempted")]);
    assert_eq!(attempt_log(&cluster, id, 0, 4), "began 4\n");
}

#[test]
fn a_program_that_goes_on_after_its_warning_gets_term_after_the_notice() {
    let cluster = Cluster::start();
    let line = "trap 'echo warned' USR1; trap 'echo stopped; exit' TERM; echo began $FAIRQ_ATTEMPT; while :; do sleep 0.02; done";
    let id = cluster.submit(json!({"command": line, "signal": "USR1@2s"}));
    began(&cluster, id, 0, 1);
    cluster.wait_for_state(id, "running");
    cluster.request(json!({"op": "requeue", "job": id}));
    began(&cluster, id, 0, 2);
    assert_eq!(attempt_log(&cluster, id, 0, 1), "began 1\nwarned\nstopped\n");
}

#[test]
fn a_limit_that_is_raised_after_the_warning_brings_another() {
    let cluster = Cluster::start();
    let line = "trap 'echo warned' USR1; echo began 1; while :; do sleep 0.02; done";
    let id = cluster.submit(json!({"command": line, "signal": "USR1@1h", "time_limit": "2h"}));
    began(&cluster, id, 0, 1);
    for (more_ms, wanted) in [(8000, "began 1\nwarned\n"), (2000, "began 1\nwarned\nwarned\n")] {
        cluster.request(
            json!({"op": "update", "job": id, "time_limit": format!("{}ms", ran_ms(&cluster, id) * 2 + more_ms)}),
        );
        eventually("it is warned", || cluster.stdout(id), |log| log == wanted);
    }
}

#[test]
fn a_warning_that_cannot_work_is_refused() {
    let cluster = Cluster::start();
    for (fields, words) in [
        (json!({"signal": "USR3@1m"}), "did you mean"),
        (json!({"signal": "KILL@1m"}), "can't warn"),
        (json!({"signal": "USR1@soon"}), "has a time that"),
        (json!({"signal": "USR1@2m", "time_limit": "1m"}), "not within the time_limit"),
        (json!({"max_requeues": 3}), "unless on_time_limit is requeue"),
    ] {
        assert_has(&cluster.try_submit(with(json!({"command": "true"}), fields))["error"].to_string(), words);
    }
}
