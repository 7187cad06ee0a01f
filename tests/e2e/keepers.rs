//! What keepers share, and what the worker logs of them.

use std::collections::BTreeSet;

use crate::harness::*;
use crate::tasks::{until, with_worker};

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
