//! What can't be as the user meant it is refused or named, where the user looks.

use crate::harness::*;
use crate::scheduling::{events, sleeper, without_workers};
use crate::shell::in_shell;

#[track_caller]
pub fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in: {text}");
}

#[test]
fn nothing_runs_in_a_scripts_place() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "echo \"ran with $*\"");
    cluster.write("pipe.yaml", "command: 'true'");
    cluster.run(&["submit", "job.sh", "--", "true"]).success();
    cluster.wait(1);
    assert_eq!(cluster.stdout(1), "ran with true\n");
    for (arguments, words) in [
        (&["submit", "-c", "4", "job.sh"][..], "--cpus 4"),
        (&["submit", "-c", "4", "pipe.yaml"], "--cpus 4"),
        (&["submit", "-c", "true", "job.sh"], "it is the program"),
        (&["submit", "--function", "echo", "job.sh"], "it is the program"),
        (&["run", "--script", "job.sh", "-c", "true"], "--script is the program"),
    ] {
        assert_has(&cluster.run(arguments).failure(), words);
    }
    assert_eq!(cluster.try_submit(json!({"command": "true", "args": [1]}))["error"]["field"], "args");
    assert!(!cluster.run(&["run", "job.sh"]).failure().contains("./job.sh"));
}

#[test]
fn what_stays_behind_or_means_something_else_is_named() {
    let cluster = Cluster::start();
    cluster.write("grid.csv", "a,b\n1,2\n");
    cluster.write("list.txt", "one\n");
    cluster.write("plain.sh", "source ./settings\necho on");
    cluster.write("train.py", "import os; os.environ.get('TOKEN')");
    for (line, words) in [
        ("fairq submit --each grid.csv -- true", "for a table, use --rows"),
        ("fairq submit --each list.txt -- echo {}", "write {input}, and add --expand"),
        ("fairq submit --grid a=1,2 --grid b=3 -- echo {a}", "no argument has {b}"),
        ("fairq submit plain.sh", "`source` is bash's"),
        ("fairq wait $(fairq submit plain.sh 2>&-)", "sh failed at a line that is meant for bash"),
        ("mkdir gone; cd gone; rmdir ../gone; fairq submit -- true", "the current directory is gone"),
        ("fairq wait $(fairq submit --cwd /no/such --cwd-optional -- true)", "running in the scratch directory"),
        ("TOKEN=1 fairq submit -- python3 train.py", "add -e TOKEN"),
        ("SEED=1 fairq submit -c 'echo $SEED'", "add -e SEED"),
        ("fairq run -- cat < list.txt", "stdin is not passed on"),
        ("fairq submit -- cat <(echo)", "is open only in this shell"),
        ("ulimit -St 500; fairq submit -- true", "use --time-limit"),
        ("PYTHONPATH=$'\\xff' fairq submit -- true", "PYTHONPATH is not passed on"),
        ("fairq run -e CUDA_VISIBLE_DEVICES=3 -- true", "the job's CUDA_VISIBLE_DEVICES is not used"),
    ] {
        let output = in_shell(&cluster, line);
        assert!(output.code == 0 && output.stderr.matches(words).count() == 1, "{line}: {output:?}");
    }
    assert_eq!(in_shell(&cluster, "TOKEN=1 fairq run -e TOKEN -- python3 train.py").stderr, "");
    assert_has(cluster.try_submit(json!({"command": "source x"}))["warnings"][0].as_str().unwrap(), "bash -c");
}

#[test]
fn a_key_that_looks_like_an_id_or_a_range_is_found() {
    let cluster = Cluster::start();
    for (id, key) in (1..).zip(["20261225", "007", "1-3", "99999999999999999999"]) {
        cluster.run(&["submit", "--key", key, "--", "true"]).success();
        assert_eq!(cluster.run(&["--json", "status", key]).json()["job"]["id"], id);
        assert_eq!(cluster.run(&["wait", key]).success(), format!("job {id} succeeded\n"));
    }
    cluster.run(&["run", "--after", "20261225", "--", "true"]).success();
    assert_has(&cluster.run(&["status", "20261226"]).failure(), "there is no job 20261226");
}

#[test]
fn waiting_for_a_long_job_does_not_lose_a_short_one_that_is_deleted_meanwhile() {
    let (cluster, _) = without_workers("retention = '1s'");
    let long = cluster.submit(json!({"command": crate::tasks::until(&cluster, "go")}));
    let short = cluster.submit(json!({"command": "true"}));
    let wait = cluster.cli(&["wait", &long.to_string(), &short.to_string()]).spawn();
    wait.wait_for_log("no worker");
    cluster.worker("w1").start();
    let look = || cluster.try_request(json!({"op": "status", "job": short}));
    eventually("the short job is deleted", look, |answer| answer["error"]["code"] == "not_found");
    cluster.write("go", "");
    assert_eq!(wait.finish().success(), "job 1 succeeded\njob 2 succeeded\n");
}

#[test]
fn other_languages_ways_of_writing_a_job_work_or_are_named() {
    let cluster = Cluster::start();
    let mut inbox = cluster.inbox();
    let mut send = |body: &[u8]| {
        inbox.send("submit", body);
        inbox.receive()
    };
    assert_eq!(send(br#"{"command": "true", "env": [], "labels": [], "resources": []}"#)["ok"], true);
    assert_has(&send(b"\x78\x9c\xab\xae\x05\x00\x01\x75\x00\xf9").to_string(), "zlib");
    assert_eq!(send(b"\x00\x53\x77\xa1\x12{\"command\":\"true\"}")["ok"], true);
    assert_has(&send(b"\x00\x53\x77\xc1\x01\x00").to_string(), "AMQP 1.0 map");
    cluster.write(
        "tags.yaml",
        "name: é✓\nfunction: echo\ncpus: !!int 2\ninput: [!!int 2, !!float 1.5, !!str 3, !!bool true, !!null '']",
    );
    let id = cluster.run(&["submit", "tags.yaml"]).success().trim().parse().unwrap();
    assert_eq!(cluster.wait(id)["tasks"][0]["result"], json!([2, 1.5, "3", true, null]));
}

#[test]
fn a_dry_run_says_whom_it_would_displace_and_a_job_that_fits_nowhere_gives_every_reason() {
    let config = "users.bo.max_gpus = 1\nqueues.default.min_run_time = '0s'\nqueues.urgent = { rank = 1, preempts = ['default'] }";
    let (cluster, _) = without_workers(config);
    cluster.worker("w1").args(["--fake-gpus", "2x24GiB"]).start();
    let victim = cluster.submit(sleeper(json!({"gpus": 2, "user": "ana"})));
    cluster.wait_for_state(victim, "running");
    let said = cluster.run(&["submit", "--dry-run", "--queue", "urgent", "--gpus", "1", "--", "true"]).success();
    assert_eq!(said, "the job would start once others have stopped for it\n  - it would displace job 1 of ana\n");
    assert_has(&cluster.run(&["submit", "--dry-run", "--gpus", "1", "--", "true"]).success(), "would not start now");

    let capped = cluster.run(&["submit", "--user", "bo", "--gpus", "2", "--", "true"]);
    assert_has(&capped.stderr, "bo may hold 1 GPU at once (max_gpus), and it needs 2");
    let id = cluster.submit(json!({"command": "true", "gpus": 3, "cpus": 5, "memory": "9G", "labels": {"a": "b"}}));
    let why = cluster.run(&["why", &id.to_string()]).success();
    ["labels a=b", "fewer than 3 GPUs", "fewer than 5 cores", "less than 9GiB"]
        .iter()
        .for_each(|it| assert_has(&why, it));
}

#[test]
fn a_drained_worker_that_is_stopped_leaves_and_comes_back_drained() {
    let (cluster, scheduler) = without_workers("");
    let worker = cluster.worker("w1").start();
    cluster.run(&["drain", "--wait", "w1"]).success();
    worker.stop();
    eventually("it has left", || cluster.worker_view("w1"), Value::is_null);
    assert_eq!((events(&cluster, "worker.removed").len(), events(&cluster, "worker.lost").len()), (1, 0));
    scheduler.stop();
    scheduler.restart();
    assert_eq!(cluster.request(json!({"op": "summary"}))["workers"], json!({"ready": 0, "draining": 0, "lost": 0}));
    worker.restart();
    cluster.wait_for_worker("w1", "draining");

    worker.stop();
    eventually("it has left", || cluster.worker_view("w1"), Value::is_null);
    assert_has(&cluster.run(&["resume", "w1"]).success(), "not running");
    worker.restart();
    cluster.wait_for_worker("w1", "ready");
}

#[test]
fn status_shows_small_amounts_the_cards_after_an_exec_and_who_cancelled() {
    let (cluster, _) = without_workers("");
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    let id = cluster.submit(sleeper(json!({"gpus": 1, "cpus": 0.001})));
    let card = cluster.wait_for_state(id, "running")["tasks"][0]["gpus"][0].take();
    cluster.run(&["exec", "1", "--", "true"]).success();
    let status = cluster.run(&["status", "1"]).success();
    [card.as_str().unwrap(), "0.001 CPUs", "(exec)"].iter().for_each(|it| assert_has(&status, it));
    cluster.cli(&["cancel", "1"]).env("USER", "ana").run().success();
    assert_eq!(cluster.wait(id)["reason"]["message"], "cancelled by ana");
}
