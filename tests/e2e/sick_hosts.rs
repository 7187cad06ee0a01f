//! Workers whose disk is full or hangs, or that have no processes or descriptors left. `scripts/test`
//! runs the ignored tests where it may mount.

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::harness::*;
use crate::hung_mounts::Host;
use crate::tasks::{failure, output, with_worker};

/// The message of the worker's sickness, once it has these words.
#[track_caller]
fn sickness(cluster: &Cluster, words: &str) -> String {
    let is_sick = |worker: &Value| worker["reason"]["message"].as_str().is_some_and(|message| message.contains(words));
    let worker = eventually("w1 is sick", || cluster.worker_view("w1"), is_sick);
    assert!(worker["state"] == "draining" && worker["reason"]["code"] == "sick", "{worker}");
    worker["reason"]["message"].as_str().unwrap().into()
}

/// A job that fails if it uses a retry or is lost even once.
fn fragile() -> Value {
    json!({"script": "echo $FAIRQ_WORKER", "retries": 0, "max_lost": 0})
}

#[track_caller]
fn succeed_on(cluster: &Cluster, jobs: &[u64], worker: &str) {
    for id in jobs {
        let job = cluster.wait(*id);
        assert!(job["state"] == "succeeded" && job["tasks"][0]["worker"] == worker, "{job}");
    }
}

#[test]
#[ignore = "needs root and mounts"]
fn a_task_whose_scratch_hangs_can_be_cancelled_or_goes_elsewhere() {
    let host = Host::start("true");
    let cluster = &host.cluster;
    let mount = host.hang(&cluster.state_dir("w1").join("scratch"), "stuck");
    let [cancelled, moved] = [(); 2].map(|()| cluster.submit(fragile()));
    cluster.cancel(cancelled);
    assert_eq!(cluster.wait(cancelled)["state"], "cancelled");
    sickness(cluster, "has not answered for 10s");
    cluster.worker("w2").start();
    succeed_on(cluster, &[moved], "w2");
    mount.stop();
    cluster.wait_for_worker("w1", "ready");
}

#[test]
#[ignore = "needs root and mounts"]
fn a_full_disk_takes_the_worker_out_until_there_is_room_and_costs_no_job_anything() {
    let host = Host::start("mount -t tmpfs -o size=16m small \"$0\"");
    let cluster = &host.cluster;
    let filler = cluster.state_dir("w1").join("filler");
    let fill = format!("cat /dev/zero > '{}' 2> /dev/null; true", filler.display());
    let filling = cluster.submit(json!({"command": fill, "cpus": 8}));
    let jobs = cluster.submit_all(vec![fragile(); 40]);
    let message = sickness(cluster, "No space left");
    assert!(!message.contains(&cluster.namespace), "a public message has no path: {message}");
    cluster.worker("w2").start();
    succeed_on(cluster, &[filling], "w1");
    succeed_on(cluster, &jobs, "w2");

    assert_eq!(cluster.worker_view("w1")["state"], "draining");
    host.program("rm").args([filler]).run().success();
    cluster.wait_for_worker("w1", "ready");
    assert_eq!(output(cluster, json!({"script": "echo back", "hosts": ["w1"]})), "back\n");
}

/// Gives the daemon, and so its later keepers, this soft limit. `None` is the usual one.
fn limit(worker: &Daemon, resource: Resource, soft: Option<u64>) {
    let usual = getrlimit(resource);
    prlimit(Pid::from_raw(worker.pid().cast_signed()), resource, Rlimit { current: soft.or(usual.current), ..usual })
        .unwrap();
}

/// The kernel refuses a process only to an account that already has more than its limit.
fn keep_a_process_as(cluster: &Cluster, account: &str) {
    let arguments = ["--reuid", account, "sh", "-c", "echo up; exec sleep 600"];
    cluster.program("setpriv").args(arguments).spawn().wait_for_stdout("up");
}

fn is_out_while_it_lacks(flags: &[&str], resource: Resource, soft: u64, words: &str) {
    let (cluster, worker) = with_worker(flags);
    if resource == Resource::Nproc {
        keep_a_process_as(&cluster, "nobody");
    }
    limit(&worker, resource, Some(soft));
    let jobs = cluster.submit_all(vec![fragile(); 20]);
    sickness(&cluster, words);
    cluster.worker("w2").start();
    succeed_on(&cluster, &jobs, "w2");

    assert_eq!(cluster.worker_view("w1")["state"], "draining");
    limit(&worker, resource, None);
    cluster.wait_for_worker("w1", "ready");
    assert_eq!(output(&cluster, json!({"command": "echo back", "hosts": ["w1"]})), "back\n");
}

#[test]
fn a_worker_without_descriptors_is_out_until_it_has_some_and_costs_no_job_anything() {
    is_out_while_it_lacks(&[], Resource::Nofile, 3, "Too many open files");
}

#[test]
#[ignore = "needs root"]
fn a_worker_without_processes_is_out_until_it_has_some_and_costs_no_job_anything() {
    is_out_while_it_lacks(&["--run-as", "nobody"], Resource::Nproc, 0, "it can't start processes");
}

#[test]
#[ignore = "needs root"]
fn a_task_that_got_the_last_process_and_cannot_fork_uses_no_retry() {
    // No other test uses this account, so its processes can be counted.
    let (cluster, worker) = with_worker(&["--run-as", "games"]);
    keep_a_process_as(&cluster, "games");
    limit(&worker, Resource::Nproc, Some(2));
    let id = cluster.submit(json!({"command": "(true) && echo forked", "retries": 0}));
    sickness(&cluster, "it can't start processes");
    assert!(!worker.log().contains("could not be started"), "{}", worker.log());
    cluster.worker("w2").start();
    succeed_on(&cluster, &[id], "w2");
}

#[test]
#[ignore = "needs root"]
fn a_submitter_at_their_own_limit_of_processes_takes_no_worker_out() {
    let cluster = Cluster::new();
    cluster.scheduler().config(&crate::run_as::identity(&cluster)).start();
    let worker = cluster.worker("w1").args(["--run-as", "submitter"]).start();
    limit(&worker, Resource::Nproc, Some(0));
    keep_a_process_as(&cluster, "nobody");
    let message = failure(&cluster, json!({"command": "true", "user": "nobody"}), "spawn_failed");
    assert!(message.contains("your account has reached its limit of processes"), "{message}");
    assert!(!worker.log().contains("taking no tasks"), "{}", worker.log());
}

#[test]
fn a_jobs_own_faults_take_no_worker_out() {
    let (cluster, worker) = with_worker(&[]);
    failure(&cluster, json!({"command": ["/no/such/program"]}), "spawn_failed");
    failure(&cluster, json!({"command": "true", "cwd": "/no/such/dir"}), "cwd_missing");
    assert_eq!(output(&cluster, json!({"command": "echo on"})), "on\n");
    assert!(!worker.log().contains("taking no tasks"), "{}", worker.log());
}
