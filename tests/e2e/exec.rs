//! `exec`: further tasks inside a running job's allocation.

use crate::gangs::{UNTIL_GO, assert_nothing_is_booked, cluster_of, each, output, submit, wait_for_pids, workers};
use crate::harness::*;

/// A running gang on `w1` and `w2`, which ends when the file `go` appears.
fn gang(cluster: &Cluster) -> u64 {
    let member = |name, host| json!({"name": name, "hosts": [host], "command": UNTIL_GO});
    let id = submit(cluster, json!({"gang": [member("a", "w1"), member("b", "w2")], "env": {"OWN": "x"}}));
    wait_for_pids(cluster, id);
    id
}

fn exec(cluster: &Cluster, id: u64, hosts: &[&str], command: Value) -> (Value, Inbox) {
    let mut inbox = cluster.inbox();
    inbox.send("request", json!({"op": "exec", "job": id, "hosts": hosts, "command": command}).to_string());
    (inbox.receive(), inbox)
}

#[test]
fn start_and_finish_come_back_for_each_host_and_the_jobs_result_is_its_own() {
    let cluster = cluster_of(2);
    let id = gang(&cluster);
    let line = "echo $$ $FAIRQ_MEMBER $OWN; exit $FAIRQ_RANK";
    let (answer, mut inbox) = exec(&cluster, id, &["w1", "127.0.0.2"], json!(line));
    assert_eq!(answer["tasks"], json!([{"host": "w1", "task": 2}, {"host": "127.0.0.2", "task": 3}]));
    let events: Vec<Value> = (0..4).map(|_| inbox.receive()).collect();
    for (task, worker, member, state) in [(2, "w1", "a-0", "succeeded"), (3, "w2", "b-0", "failed")] {
        let own: Vec<_> = events.iter().filter(|event| event["task"] == task && event["worker"] == worker).collect();
        assert_eq!([&own[0]["type"], &own[1]["type"], &own[1]["state"]], ["task.started", "task.finished", state]);
        assert_eq!(own[1]["exit_code"], task - 2);
        assert_eq!(output(&cluster, id, task), format!("{} {member} x\n", own[0]["pid"]));
    }

    let (_, mut inbox) = exec(&cluster, id, &["b-0"], json!(["no-such-program"]));
    let failure = inbox.receive();
    assert_eq!([&failure["worker"], &failure["state"], &failure["reason"]["code"]], ["w2", "failed", "spawn_failed"]);

    cluster.write("go", "");
    let job = cluster.wait(id);
    assert_eq!((&job["state"], &job["counts"]["failed"]), (&json!("succeeded"), &json!(0)));
    assert_eq!(each(&job, "exec"), json!([null, null, true, true, true]));
    assert_eq!(exec(&cluster, id, &["w1"], json!("true")).0["error"]["code"], "conflict");
}

#[test]
fn one_bad_host_is_named_and_nothing_starts() {
    let cluster = Cluster::new();
    cluster.scheduler().config("worker_timeout = '4s'").start();
    workers(&cluster, 4)[3].kill();
    cluster.wait_for_worker("w4", "lost");
    let id = gang(&cluster);
    for (host, code) in [("w9", "unknown_host"), ("w4", "host_unavailable"), ("w3", "host_not_held")] {
        let error = exec(&cluster, id, &["w1", host], json!("true")).0["error"].take();
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(host), "{error}");
    }
    assert_eq!(each(&cluster.status(id), "index"), json!([0, 1]));
}

#[test]
fn it_shares_a_full_workers_booking_and_ends_with_its_job() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").args(["--fake-gpus", "1x1GiB"]).start();
    let id = submit(&cluster, json!({"command": UNTIL_GO, "cpus": 4, "gpus": 1}));
    let card = wait_for_pids(&cluster, id)["tasks"][0]["gpus"][0].take();
    let (_, mut inbox) = exec(&cluster, id, &["w1"], json!("printf $CUDA_VISIBLE_DEVICES; exec sleep 600"));
    let pid = inbox.receive()["pid"].as_u64().unwrap();
    eventually("it sees the job's card", || output(&cluster, id, 1), |text| card == *text);
    assert_eq!(cluster.worker_view("w1")["cpus_allocated"], 4.0);
    cluster.write("go", "");
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert!(!is_alive(pid));
    assert_eq!(inbox.receive()["reason"]["code"], "job_ended");
    assert_nothing_is_booked(&cluster);
}

#[test]
fn it_outlasts_a_scheduler_and_its_caller_still_hears_the_end() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    workers(&cluster, 2);
    let id = gang(&cluster);
    let (_, mut inbox) = exec(&cluster, id, &["w2"], json!("until [ -e on ]; do sleep 0.05; done; exit 5"));
    assert_eq!(inbox.receive()["type"], "task.started");
    scheduler.kill();
    cluster.write("on", "");
    scheduler.restart();
    assert_eq!(inbox.receive()["exit_code"], 5);
}

#[test]
fn a_worker_that_adopts_it_does_not_count_the_booking_twice() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let worker = cluster.worker("w1").start();
    let id = submit(&cluster, json!({"command": UNTIL_GO, "cpus": 2}));
    wait_for_pids(&cluster, id);
    assert_eq!(exec(&cluster, id, &["w1"], json!("sleep 600")).1.receive()["type"], "task.started");
    worker.kill();
    worker.restart();
    assert_eq!(cluster.wait(cluster.submit(json!({"command": "true", "cpus": 2})))["state"], "succeeded");
    assert_eq!(each(&cluster.status(id), "state"), json!(["running", "running"]));
}

#[test]
fn the_command_prefixes_each_host_and_exits_with_the_failure() {
    let cluster = cluster_of(2);
    let id = gang(&cluster).to_string();
    let run = cluster.run(&["exec", &id, "--", "echo $FAIRQ_MEMBER; exit $((FAIRQ_RANK * 6))"]);
    let mut lines: Vec<&str> = run.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!((run.code, lines), (6, vec!["[w1] a-0", "[w2] b-0"]));
    assert!(run.stderr.starts_with("fairq: w2: "), "{}", run.stderr);
    assert_eq!(cluster.run(&["exec", &id, "--hosts", "w2", "--", "echo", "a  $b"]).success(), "[w2] a  $b\n");
    assert_eq!(cluster.run(&["exec", &id, "--json", "--hosts", "w2", "--", "true"]).json()["tasks"][0]["index"], 5);
    assert!(cluster.run(&["exec", &id, "--hosts", "w9", "--", "true"]).failure().contains("w9"));
    assert!(cluster.run(&["exec", "--", "true"]).failure().contains("name the job"));
}

#[test]
fn ctrl_c_cancels_its_tasks_and_not_the_job() {
    let cluster = cluster_of(2);
    let id = gang(&cluster);
    let command = cluster.cli(&["exec", &id.to_string(), "--", "echo up; exec sleep 600"]).spawn();
    command.wait_for_stdout("[w1] up");
    command.wait_for_stdout("[w2] up");
    command.signal(Signal::INT);
    assert_eq!(command.finish().code, 130);
    assert_eq!(each(&cluster.status(id), "state"), json!(["running", "running", "cancelled", "cancelled"]));
}

/// Runs it on two nodes, with what a task needs to call `fairq` itself.
fn run_on_two_nodes(cluster: &Cluster, what: &[&str]) -> String {
    let path = format!("{}:{}", cluster.fairq().parent().unwrap().display(), std::env::var("PATH").unwrap());
    let settings = format!("amqp = '{}'\nnamespace = '{}'\n", cluster.amqp_url(), cluster.namespace);
    cluster.write(cluster.home().join(".config/fairq/config.toml"), settings);
    cluster.cli(&["run", "--nodes", "2"]).args(what).env("PATH", path).run().success()
}

#[test]
fn a_rank_reaches_the_host_of_one_that_has_ended_as_if_by_ssh() {
    let cluster = cluster_of(2);
    let line = "[ $FAIRQ_RANK = 1 ] && exit; \
        until fairq status $FAIRQ_JOB_ID --json | grep -q '\"exit_code\":0'; do sleep 0.05; done; \
        $OMPI_MCA_plm_rsh_agent ${FAIRQ_HOSTS#*,} echo -n '$FAIRQ_RANK' --json ';' exit 4; echo \" $?\"";
    assert_eq!(run_on_two_nodes(&cluster, &["--", line]), "[0] 1 --json 4\n");
    assert_nothing_is_booked(&cluster);
}
