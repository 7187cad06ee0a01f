//! Gangs: booked, started, stopped and retried as one.

use std::collections::BTreeMap;

use redis::Commands;

use crate::harness::*;

/// Workers `w1`, `w2`, … of four cores, at the addresses 127.0.0.1, 127.0.0.2, …
pub fn workers(cluster: &Cluster, count: usize) -> Vec<Daemon> {
    (1..=count).map(|n| worker(cluster, n).start()).collect()
}

fn worker(cluster: &Cluster, n: usize) -> Launch<'_> {
    cluster.worker(&format!("w{n}")).args(["--address", &format!("127.0.0.{n}")])
}

pub fn cluster_of(count: usize) -> Cluster {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    workers(&cluster, count);
    cluster
}

/// One field of each of a job's tasks.
pub fn each(job: &Value, field: &str) -> Value {
    job["tasks"].as_array().unwrap().iter().map(|task| task[field].clone()).collect()
}

pub fn output(cluster: &Cluster, job: u64, task: u64) -> String {
    String::from_utf8(cluster.logs(json!({"job": job, "task": task}))).unwrap()
}

pub const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.05; done";
const MARK: &str = "echo $FAIRQ_RANK.$FAIRQ_ATTEMPT >> started";

/// Submits it to run in the test's directory.
pub fn submit(cluster: &Cluster, mut job: Value) -> u64 {
    job["cwd"] = json!(cluster.path(""));
    cluster.submit(job)
}

fn marks(cluster: &Cluster) -> Vec<String> {
    let mut marks: Vec<String> = cluster.read("started").lines().map(Into::into).collect();
    marks.sort();
    marks
}

pub fn wait_for_pids(cluster: &Cluster, id: u64) -> Value {
    cluster.wait_until(id, "has started every task", |job| !each(job, "pid").as_array().unwrap().contains(&Value::Null))
}

fn ledger(cluster: &Cluster, table: &str) -> BTreeMap<String, String> {
    cluster.redis().hgetall(format!("{}:{table}", cluster.namespace)).unwrap()
}

#[track_caller]
pub fn assert_nothing_is_booked(cluster: &Cluster) {
    assert_eq!((ledger(cluster, "booked"), ledger(cluster, "bookings")), Default::default());
    let slots = ledger(cluster, "capacity");
    assert!(slots.contains_key("cpus:w1") && !slots.keys().any(|slot| slot.starts_with("port:")), "{slots:?}");
    assert!(cluster.list(json!({"op": "workers"})).iter().all(|worker| worker["cpus_allocated"] == 0.0));
}

#[test]
fn every_rank_is_told_the_same_peers_and_a_booked_port() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    for n in 1..=2 {
        worker(&cluster, n).args(["--fake-gpus", "2x1GiB"]).start();
    }
    let command = format!("env; sed s/^/line=/ $FAIRQ_HOSTFILE | paste -s; echo end=; {UNTIL_GO}");
    let env = json!({"FAIRQ_RANK": "9", "FAIRQ_HOSTS": "x", "OMPI_MCA_plm_rsh_agent": "ssh"});
    let id = submit(&cluster, json!({"command": command, "nodes": 2, "gpus": 2, "env": env}));
    let job = wait_for_pids(&cluster, id);
    let address = |rank: usize| job["tasks"][rank]["worker"].as_str().unwrap().replace('w', "127.0.0.");
    assert_ne!(address(0), address(1));
    let port = ledger(&cluster, "booked").into_keys().find_map(|slot| Some(slot.strip_prefix("port:")?.to_owned()));
    let port = port.unwrap();
    for rank in 0..2 {
        let text = eventually("it has printed", || output(&cluster, id, rank), |text| text.contains("end="));
        let env: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once('=')).collect();
        for (name, value) in [
            ("FAIRQ_RANK PET_NODE_RANK FAIRQ_TASK_INDEX", rank.to_string()),
            ("FAIRQ_SIZE PET_NNODES PET_NPROC_PER_NODE", "2".into()),
            ("FAIRQ_MEMBER", format!("task-{rank}")),
            ("FAIRQ_HOSTS", format!("{},{}", address(0), address(1))),
            ("MASTER_ADDR PET_MASTER_ADDR", address(0)),
            ("MASTER_PORT PET_MASTER_PORT", port.clone()),
            ("OMPI_MCA_plm_rsh_agent", "ssh".into()),
            ("line", format!("{} slots=2\tline={} slots=2", address(0), address(1))),
        ] {
            name.split(' ').for_each(|name| assert_eq!(env[name], value, "{name}"));
        }
        assert!(!text.contains("amqp://"), "{text}");
    }
    cluster.write("go", "");
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert_nothing_is_booked(&cluster);

    let alone = cluster.submit(json!({"command": "echo ${FAIRQ_RANK-none} ${MASTER_PORT-none}", "env": env}));
    cluster.wait(alone);
    assert_eq!(cluster.stdout(alone), "none none\n");
}

#[test]
fn a_gang_books_nothing_until_all_of_it_fits() {
    let cluster = cluster_of(2);
    let blocker = submit(&cluster, json!({"command": UNTIL_GO, "cpus": 4, "hosts": ["w2"]}));
    cluster.wait_for_state(blocker, "running");
    let id = submit(&cluster, json!({"command": MARK, "nodes": 2}));
    cluster.wait_until(id, "says why it waits", |job| job["state"] == "pending" && !job["reason"].is_null());
    assert_eq!(ledger(&cluster, "booked").into_keys().collect::<Vec<_>>(), ["cpus:w2"]);
    assert!(marks(&cluster).is_empty());
    cluster.write("go", "");
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert_eq!(marks(&cluster), ["0.1", "1.1"]);
}

/// A gang of two that is booked while `w2` hears nothing, though its heartbeats arrive.
fn stuck_launch(cluster: &Cluster) -> (u64, Proxy, Daemon) {
    let proxy = cluster.broker().proxy();
    worker(cluster, 1).start();
    let deaf = worker(cluster, 2).via(&proxy).start();
    proxy.stall_answers();
    let id = submit(cluster, json!({"command": MARK, "nodes": 2, "max_lost": 0}));
    cluster.wait_for_state(id, "starting");
    (id, proxy, deaf)
}

#[test]
fn a_host_that_disappears_during_launch_costs_no_attempt_and_leaves_nothing_booked() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (id, _proxy, deaf) = stuck_launch(&cluster);
    deaf.kill();
    let job = cluster.wait_for_state(id, "pending");
    assert_eq!(cluster.worker_view("w2")["state"], "ready", "the deadline comes before the worker is lost");
    assert_eq!(each(&job, "attempt"), json!([0, 0]));
    assert!(marks(&cluster).is_empty());
    assert_nothing_is_booked(&cluster);

    worker(&cluster, 3).start();
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert_eq!(marks(&cluster), ["0.1", "1.1"]);
    assert_nothing_is_booked(&cluster);
}

#[test]
fn a_launch_outlasts_its_scheduler() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    let (id, proxy, _) = stuck_launch(&cluster);
    scheduler.kill();
    proxy.heal();
    scheduler.restart();
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert_eq!(marks(&cluster), ["0.1", "1.1"]);
    assert_nothing_is_booked(&cluster);
}

#[test]
fn a_gang_that_is_cancelled_during_launch_never_starts() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (id, proxy, _) = stuck_launch(&cluster);
    cluster.cancel(id);
    assert_eq!(each(&cluster.wait(id), "state"), json!(["cancelled", "cancelled"]));
    assert_nothing_is_booked(&cluster);
    proxy.heal();
    assert_eq!(cluster.wait(cluster.submit(json!({"command": "true", "nodes": 2, "cpus": 4})))["state"], "succeeded");
    assert!(marks(&cluster).is_empty());
}

#[test]
fn a_failed_member_stops_the_rest_and_all_are_retried_as_one() {
    let cluster = cluster_of(2);
    let both_run = "until [ $(grep -c \\\\.$FAIRQ_ATTEMPT started) = 2 ]; do sleep 0.05; done";
    let command = format!("{MARK}; [ -e go ] && exit; {both_run}; [ $FAIRQ_RANK = 1 ] && exit 7; exec sleep 600");
    let id = submit(&cluster, json!({"command": command, "nodes": 2, "retries": 1}));
    let job = cluster.wait(id);
    assert_eq!((&job["state"], each(&job, "state")), (&json!("failed"), json!(["cancelled", "failed"])));
    assert_eq!((each(&job, "attempt"), &job["tasks"][1]["exit_code"]), (json!([2, 2]), &json!(7)));
    assert_eq!(job["tasks"][0]["reason"]["code"], "gang_stopped");
    let host = format!("task-1 (rank 1) on {}", job["tasks"][1]["worker"].as_str().unwrap());
    assert!(job["reason"]["message"].as_str().unwrap().starts_with(&host), "{job}");
    assert!(!is_alive(job["tasks"][0]["pid"].as_u64().unwrap()));
    assert_nothing_is_booked(&cluster);

    let alone = cluster.try_request(json!({"op": "retry", "job": id, "tasks": "1"}));
    assert_eq!(alone["error"]["field"], "tasks");
    cluster.write("go", "");
    cluster.request(json!({"op": "retry", "job": id}));
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    assert_eq!(marks(&cluster), ["0.1", "0.2", "0.3", "1.1", "1.2", "1.3"]);
}

#[test]
fn retry_runs_the_members_that_succeeded_too() {
    let cluster = cluster_of(2);
    let command = format!("{MARK}; [ $FAIRQ_RANK.$FAIRQ_ATTEMPT != 1.1 ] || {{ {UNTIL_GO}; exit 1; }}");
    let id = submit(&cluster, json!({"command": command, "nodes": 2}));
    cluster.wait_until(id, "has one rank left", |job| job["tasks"][0]["exit_code"] == 0);
    cluster.write("go", "");
    assert_eq!(each(&cluster.wait(id), "state"), json!(["succeeded", "failed"]));
    cluster.request(json!({"op": "retry", "job": id}));
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 2);
    assert_eq!(marks(&cluster), ["0.1", "0.2", "1.1", "1.2"]);
}

#[test]
fn a_lost_member_stops_the_rest_and_the_gang_starts_again_elsewhere() {
    let cluster = Cluster::new();
    cluster.scheduler().config("worker_timeout = '4s'").start();
    let workers = workers(&cluster, 2);
    let id = submit(&cluster, json!({"command": format!("{MARK}; {UNTIL_GO}"), "nodes": 2}));
    let first = wait_for_pids(&cluster, id);
    workers[1].kill();
    let job = cluster.wait_for_state(id, "pending");
    let reason = &job["tasks"][0]["reason"];
    assert!(reason["code"] == "worker_lost" && reason["message"].as_str().unwrap().contains("on w2"), "{job}");
    assert_nothing_is_booked(&cluster);
    let pids = each(&first, "pid");
    let runs = || pids.as_array().unwrap().iter().any(|pid| is_alive(pid.as_u64().unwrap()));
    eventually("the first attempt is gone", runs, |runs| !runs);

    cluster.write("go", "");
    worker(&cluster, 3).start();
    let job = cluster.wait(id);
    assert_eq!((&job["state"], each(&job, "attempt")), (&json!("succeeded"), json!([2, 2])));
}

#[test]
fn members_differ_and_a_service_ends_with_the_others() {
    let cluster = cluster_of(2);
    let gang = json!([
        {"name": "ps", "service": true, "hosts": ["w2"], "cpus": 3, "command": "touch up; exec sleep 600"},
        {"name": "trainer", "replicas": 2, "hosts": ["w1"], "env": {"ROLE": "learn"},
         "command": format!("echo $FAIRQ_MEMBER $FAIRQ_RANK $ROLE; cat $FAIRQ_HOSTFILE; {UNTIL_GO}")},
    ]);
    let id = submit(&cluster, json!({"gang": gang}));
    wait_for_pids(&cluster, id);
    assert_eq!(["w1", "w2"].map(|name| cluster.worker_view(name)["cpus_allocated"].take()), [2.0, 3.0]);
    cluster.write("go", "");
    let job = cluster.wait(id);
    assert_eq!((&job["state"], &job["counts"]["succeeded"]), (&json!("succeeded"), &json!(3)));
    assert_eq!(job["tasks"][0]["reason"]["code"], "service_ended");
    assert!(!is_alive(job["tasks"][0]["pid"].as_u64().unwrap()));
    assert_eq!(output(&cluster, id, 2), "trainer-1 2 learn\n127.0.0.2 slots=3\n127.0.0.1 slots=2\n");
    assert_nothing_is_booked(&cluster);

    let status = cluster.run(&["status", &id.to_string()]).success();
    let rows: Vec<String> =
        status.lines().map(|line| line.split_whitespace().take(5).collect::<Vec<_>>().join(" ")).collect();
    for row in ["0 ps succeeded 1 w2", "1 trainer succeeded 1 w1", "2 trainer succeeded 1 w1"] {
        assert!(rows.contains(&row.into()), "{status}");
    }
}

#[test]
fn a_service_that_fails_fails_its_gang() {
    let cluster = cluster_of(1);
    let gang = json!([{"name": "ps", "service": true, "command": "exit 3"}, {"name": "t", "command": "sleep 600"}]);
    let job = cluster.wait(cluster.submit(json!({"gang": gang})));
    assert_eq!((&job["state"], each(&job, "state")), (&json!("failed"), json!(["failed", "cancelled"])));
    assert_nothing_is_booked(&cluster);
}

#[test]
fn cancel_stops_every_member_and_no_retry_follows() {
    let cluster = cluster_of(2);
    let id = cluster.submit(json!({"command": "sleep 600", "nodes": 2, "retries": 3}));
    wait_for_pids(&cluster, id);
    cluster.cancel(id);
    let job = cluster.wait(id);
    assert_eq!((each(&job, "state"), each(&job, "attempt")), (json!(["cancelled", "cancelled"]), json!([1, 1])));
    assert!(each(&job, "pid").as_array().unwrap().iter().all(|pid| !is_alive(pid.as_u64().unwrap())));
    assert_nothing_is_booked(&cluster);
}

#[test]
fn run_shows_every_rank_and_exits_with_the_code_of_the_one_that_failed() {
    let cluster = cluster_of(2);
    let line = format!(
        "printf out$FAIRQ_RANK; echo err$FAIRQ_RANK >&2; [ $FAIRQ_RANK = 1 ] || {{ touch go; exec sleep 600; }}; \
         {UNTIL_GO}; exit 7"
    );
    let run = cluster.run(&["run", "--nodes", "2", "--", &line]);
    let mut lines: Vec<&str> = run.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!((run.code, lines), (7, vec!["[0] out0", "[1] out1"]));
    for text in ["[0] err0\n", "[1] err1\n", "task-1 (rank 1) on w"] {
        assert!(run.stderr.contains(text), "{}", run.stderr);
    }
}

#[test]
fn a_range_of_nodes_in_one_rack_takes_what_fits_at_each_launch() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    for (name, rack) in [("a1", "rack=a"), ("a2", "rack=a"), ("b1", "rack=b")] {
        cluster.worker(name).args(["--label", rack]).start();
    }
    let run = ["run", "--nodes", "1-8", "--same", "rack", "-c", "echo $FAIRQ_SIZE $FAIRQ_WORKERS; exit 3"];
    let said = cluster.run(&run);
    assert!(said.stdout.contains("] 2 a"), "{said:?}");
    let three = cluster.submit(json!({"command": "true", "nodes": 3, "same": "rack"}));
    assert!(cluster.run(&["why", &three.to_string()]).success().contains("rack"));

    scheduler.kill();
    cluster.scheduler().start();
    cluster.worker("a3").args(["--label", "rack=a"]).start();
    assert_eq!(cluster.wait(three)["state"], "succeeded");
    cluster.run(&["retry", "1"]).success();
    let job = cluster.wait(1);
    assert_eq!((&job["nodes"], &job["node_range"]), (&json!(3), &json!([1, 8])));
    assert_eq!(job["tasks"].as_array().unwrap().len(), 3);

    cluster.run(&["drain", "a2", "a3", "b1"]).success();
    cluster.run(&["retry", "1"]).success();
    let job = cluster.wait(1);
    assert_eq!((&job["nodes"], &job["tasks"][2]["reason"]["code"]), (&json!(1), &json!("not_launched")));
    assert!(cluster.run(&["logs", "1", "--task", "2"]).success().starts_with("3 a"));
    assert!(cluster.run(&["status", "1"]).success().contains("1 of 1-8, same rack"));
    assert!(cluster.run(&["submit", "--nodes", "2", "--same", "rack=a", "--", "true"]).failure().contains("labels"));
    assert!(cluster.run(&["submit", "--nodes", "2", "--near", "rak", "--", "true"]).stderr.contains("no worker has"));
}
