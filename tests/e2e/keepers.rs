//! What keepers share, what they cost, and what the worker logs of them.

use std::collections::BTreeSet;
use std::fs;

use crate::harness::*;
use crate::tasks::{pids, until, with_worker};

#[test]
fn a_gangs_members_on_one_host_share_one_file_of_a_large_script() {
    let (cluster, _worker) = with_worker(&["--cpus", "12"]);
    let note = format!("echo $(stat -c '%i %s' $0) ${{#BIG}} >> '{}'", cluster.path("seen").display());
    let script = format!("#!/bin/sh -e\n{note}\n{}\nrm -f $0\n#{}\n", until(&cluster, "end"), "x".repeat(600_000));
    let members: Vec<Value> = (0..12).map(|number| json!({"name": format!("m{number}")})).collect();
    let id = cluster.submit(json!({"script": script, "env": {"BIG": "v".repeat(100_000)}, "gang": members}));
    let seen = eventually("all members run", || cluster.read("seen"), |seen| seen.lines().count() == 12);
    let files: BTreeSet<&str> = seen.lines().collect();
    assert!(files.len() == 1 && seen.ends_with(&format!(" {} 100000\n", script.len())), "{seen}");

    cluster.write("end", "");
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    let left = || {
        let files = cluster.state_dir("w1").join("files").read_dir().unwrap().map(|entry| entry.unwrap().path());
        files.filter(|path| path.extension() != Some("blank".as_ref())).collect::<Vec<_>>()
    };
    eventually("the script is deleted", left, Vec::is_empty);
}

#[test]
fn a_task_that_changes_or_removes_its_script_does_not_affect_the_next_of_its_run() {
    let (cluster, _worker) = with_worker(&["--cpus", "1"]);
    let seen = cluster.path("seen");
    let script = format!(
        "echo ran >> '{}'\ncase $FAIRQ_TASK_INDEX in *0) echo 'exit 1' > $0;; *5) rm $0;; esac; exit 0",
        seen.display()
    );
    let job = cluster.wait(cluster.submit(json!({"script": script, "array": "0-299"})));
    assert_eq!(job["counts"]["succeeded"], 300, "{job}");
    assert_eq!(cluster.read("seen").lines().count(), 300);
}

/// The CPU time for which a process's main thread runs each time that it wakes, in nanoseconds. It is
/// the least of several measurements, since a busy machine only adds to it.
fn cost_of_a_wake(pid: u32) -> u64 {
    let read = || {
        let [times, status] = ["schedstat", "status"].map(|name| fs::read_to_string(format!("/proc/{pid}/{name}")));
        let (times, status) = (times.unwrap(), status.unwrap());
        let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        [times.split(' ').next(), sleeps].map(|number| number.unwrap().trim().parse::<u64>().unwrap())
    };
    let measure = |_| {
        let [time_before, sleeps_before] = read();
        let [time, sleeps] = eventually("the keeper has woken", read, |[_, sleeps]| *sleeps >= sleeps_before + 4);
        (time - time_before) / (sleeps - sleeps_before)
    };
    (0..4).map(measure).min().unwrap()
}

#[test]
fn a_keeper_costs_no_more_when_its_host_has_many_other_processes() {
    let cluster = Cluster::start();
    // A task with `memory` is sampled ten times a second.
    let command = format!("echo $PPID > '{}'; exec sleep 600", cluster.path("keeper").display());
    cluster.submit(json!({"command": command, "memory": "64MiB"}));
    let keeper = pids(&cluster, "keeper", 1)[0];
    let alone = cost_of_a_wake(keeper);
    let crowd = "for _ in $(seq 2000); do sleep 600 & done; echo up; wait";
    cluster.program("sh").args(["-c", crowd]).spawn().wait_for_stdout("up");
    let crowded = cost_of_a_wake(keeper);
    assert!(crowded < 3 * alone, "a sample took {alone} ns, and {crowded} ns beside 2,000 other processes");
}

#[test]
fn one_job_can_be_followed_through_the_workers_debug_log() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let worker = cluster.worker("w1").args(["--log-format", "json"]).env("RUST_LOG", "fairq_worker=debug").start();
    cluster.wait(cluster.submit(json!({"command": "true", "user": "bo"})));
    let id = cluster.submit(json!({"command": "exit 3 # private", "array": "7", "user": "ana"}));
    let lines = || {
        let all: Vec<Value> = worker.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        all.into_iter().filter(|line| line["span"]["job"] == id).collect::<Vec<_>>()
    };
    let lines = eventually("the task is released", lines, |lines| lines.len() >= 4);
    let messages: Vec<_> = lines.iter().map(|line| line["message"].as_str().unwrap()).collect();
    assert_eq!(messages, ["task assigned", "task started", "task ended", "task released by the scheduler"]);
    for span in lines.iter().map(|line| &line["span"]) {
        assert!(span["task"] == 7 && span["worker"] == "w1" && span["user"] == "ana", "{span}");
    }
    assert!(lines[2]["end"] == "exit_code" && lines[2]["exit_code"] == 3, "{}", lines[2]);
    assert!(!worker.log().contains("private"));
}
