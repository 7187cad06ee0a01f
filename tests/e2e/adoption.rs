//! What becomes of running tasks when a worker's daemon or keepers are stopped, killed or replaced.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::process::{Pid, kill_process};

use crate::harness::*;
use crate::tasks::{output, pids, stand_in, until, with_worker};

/// A task that prints, waits for the file `end`, prints again and exits 7.
struct Patient {
    id: u64,
    pid: u32,
    keeper: u32,
}

impl Patient {
    fn start(cluster: &Cluster) -> Self {
        let command =
            format!("echo before; echo $$ >> pids; echo $PPID >> pids; {}; echo after; exit 7", until(cluster, "end"));
        let id = cluster.submit(json!({"command": command, "cwd": cluster.path("")}));
        let pids = pids(cluster, "pids", 2);
        cluster.wait_for_state(id, "running");
        Self { id, pid: pids[0], keeper: pids[1] }
    }

    #[track_caller]
    fn ends_once(&self, cluster: &Cluster) {
        cluster.write("end", "");
        let task = cluster.wait(self.id)["tasks"][0].take();
        assert!(task["exit_code"] == 7 && task["attempt"] == 1 && task["pid"] == self.pid, "{task}");
        assert_eq!(cluster.stdout(self.id), "before\nafter\n");
        assert_eq!(cluster.read("pids").lines().count(), 2, "it was started twice");
    }

    /// The first attempt must have ended with this code, and be gone, when a second one runs.
    #[track_caller]
    fn runs_again(&self, cluster: &Cluster, code: &str) {
        pids(cluster, "pids", 4);
        assert!(!is_alive(self.pid), "two copies run");
        cluster.write("end", "");
        let task = cluster.wait(self.id)["tasks"][0].take();
        assert!(task["exit_code"] == 7 && task["attempts"][0]["reason"]["code"] == code, "{task}");
    }
}

fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

#[track_caller]
fn wait_until_gone(pid: u32) {
    eventually(&format!("process {pid} is gone"), || is_alive(pid), |is_alive| !is_alive);
}

#[track_caller]
fn wait_for_joins(worker: &Daemon, count: usize) {
    eventually(
        "the worker has joined again",
        || worker.log(),
        |log| log.matches("joined the cluster").count() >= count,
    );
}

#[test]
fn a_killed_daemon_adopts_its_task_even_in_a_deep_state_directory() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let state = cluster.path("deep ".repeat(40));
    let worker = cluster.worker("w1").args(["--cpus", "1", "--state-dir", state.to_str().unwrap()]).start();
    let patient = Patient::start(&cluster);
    for joins in 2..=3 {
        worker.restart();
        wait_for_joins(&worker, joins);
    }
    assert_eq!(cluster.worker_view("w1")["cpus_allocated"], 1.0);
    patient.ends_once(&cluster);
    let left = || ["runs", "keepers"].map(|folder| state.join(folder).read_dir().unwrap().count());
    eventually("the confirmed result and the old keeper are gone", left, |left| *left == [0, 0]);
}

#[test]
fn a_task_that_ends_while_no_daemon_runs_keeps_its_exit_code() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    worker.kill();
    cluster.write("end", "");
    wait_until_gone(patient.keeper);
    worker.restart();
    patient.ends_once(&cluster);
}

#[test]
fn an_adopted_task_can_be_cancelled() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    worker.kill();
    cluster.cancel(patient.id);
    worker.restart();
    wait_until_gone(patient.pid);
    assert_eq!(cluster.wait(patient.id)["state"], "cancelled");
}

#[test]
fn a_keeper_that_is_slow_to_answer_is_adopted_by_its_record() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    send(patient.keeper, Signal::STOP);
    worker.restart();
    wait_for_joins(&worker, 2);
    cluster.write("end", "");
    wait_until_gone(patient.pid);
    send(patient.keeper, Signal::CONT);
    patient.ends_once(&cluster);
}

#[test]
fn sighup_starts_the_upgraded_program_and_keeps_the_tasks() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    let (program, aside) = (cluster.fairq(), cluster.fairq().with_extension("old"));
    fs::rename(&program, &aside).unwrap();
    worker.signal(Signal::HUP);
    worker.wait_for_log("can't restart");
    assert_eq!(output(&cluster, json!({"command": "echo old"})), "old\n");

    // Copied by another process: a file that this one has open can leak into another test's child.
    cluster.program("cp").args([&aside, &program]).run().success();
    worker.signal(Signal::HUP);
    wait_for_joins(&worker, 2);
    let keepers_program = output(&cluster, json!({"command": "stat -L -c %i /proc/$PPID/exe"}));
    assert_eq!(keepers_program.trim(), fs::metadata(&program).unwrap().ino().to_string());
    patient.ends_once(&cluster);
    assert!(worker.is_running());
}

#[test]
fn sigterm_lets_running_tasks_finish_and_starts_no_more() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    worker.signal(Signal::TERM);
    cluster.wait_for_worker("w1", "draining");
    let later = cluster.submit(json!({"command": "true"}));
    cluster.write("end", "");
    worker.finish().success();
    let task = cluster.wait(patient.id)["tasks"][0].take();
    assert!(task["exit_code"] == 7 && task["stdout_tail"] == "before\nafter\n", "{task}");
    assert_eq!(cluster.status(later)["tasks"][0]["attempt"], 0);
    wait_until_gone(patient.keeper);
}

#[test]
fn a_task_that_a_second_signal_stops_is_interrupted_even_if_it_exits_0() {
    let (cluster, worker) = with_worker(&[]);
    let command = "[ $FAIRQ_ATTEMPT = 2 ] && exit; trap 'exit 0' TERM; echo $$ > pid; sleep 600 & wait";
    let id = cluster.submit(json!({"command": command, "cwd": cluster.path("")}));
    pids(&cluster, "pid", 1);
    worker.signal(Signal::INT);
    worker.wait_for_log("draining");
    worker.stop().success();
    let job = cluster.wait_for_state(id, "pending");
    assert_eq!(job["tasks"][0]["attempts"][0]["reason"]["code"], "worker_stopped", "{job}");
    worker.restart();
    let job = cluster.wait(id);
    assert!(job["state"] == "succeeded" && job["tasks"][0]["attempt"] == 2, "{job}");
}

#[test]
fn a_worker_that_drains_without_a_broker_exits_and_reports_at_its_next_start() {
    let cluster = Cluster::new();
    cluster.scheduler().config("worker_timeout = '5m'").start();
    let proxy = cluster.broker().proxy();
    let worker = cluster.worker("w1").via(&proxy).start();
    let patient = Patient::start(&cluster);
    proxy.stall();
    worker.signal(Signal::TERM);
    cluster.write("end", "");
    assert!(worker.finish().stderr.contains("they are sent at the next start"));
    proxy.cut();
    proxy.heal();
    worker.restart();
    patient.ends_once(&cluster);
}

#[test]
fn a_killed_keepers_processes_are_swept_before_the_task_runs_again() {
    let cluster = Cluster::start();
    let script = r#"
        if [ $FAIRQ_ATTEMPT = 2 ]; then
            for pid in $(cat pids); do grep -s '^State:.[^Z]' /proc/$pid/status; done; exit 0
        fi
        echo $PPID >> pids
        (setsid sh -c 'echo $$ >> pids; exec sleep 600' &)
        (env -i sh -c 'echo $$ >> pids; exec sleep 600' &)
        setsid env -i sh -c 'echo $$ >> pids; exec sleep 600' &
        echo $$ >> pids; wait"#;
    let id = cluster.submit(json!({"script": script, "cwd": cluster.path("")}));
    send(pids(&cluster, "pids", 5)[0], Signal::KILL);
    let task = cluster.wait(id)["tasks"][0].take();
    assert!(task["state"] == "succeeded" && task["attempts"][0]["reason"]["code"] == "keeper_lost", "{task}");
    assert_eq!(cluster.stdout(id), "");
}

#[test]
fn processes_that_lost_daemon_and_keeper_are_swept_at_start_up() {
    let (cluster, worker) = with_worker(&[]);
    let patient = Patient::start(&cluster);
    worker.kill();
    send(patient.keeper, Signal::KILL);
    wait_until_gone(patient.keeper);
    assert!(is_alive(patient.pid));
    worker.restart();
    patient.runs_again(&cluster, "keeper_lost");
}

#[test]
fn a_keeper_that_nobody_adopts_stops_its_task() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    let worker = cluster.worker("w1").start();
    let patient = Patient::start(&cluster);
    cluster.request(json!({"op": "apply_config", "text": "worker_timeout = '3s'"}));
    worker.wait_for_log("worker_timeout=3s");
    // A keeper that ends later tasks has read what the daemon wrote before them.
    output(&cluster, json!({"command": "true"}));
    scheduler.kill();
    worker.kill();
    wait_until_gone(patient.pid);
    wait_until_gone(patient.keeper);
    worker.restart();
    scheduler.restart();
    patient.runs_again(&cluster, "worker_stopped");
}

#[test]
fn a_state_directory_serves_one_worker_at_a_time() {
    let cluster = Cluster::start();
    let state = cluster.state_dir("w1");
    let refusal = cluster.worker("w2").args(["--state-dir", state.to_str().unwrap()]).run().failure();
    assert!(refusal.contains("another worker is already running") && refusal.contains("workers/w1"), "{refusal}");
    assert_eq!(output(&cluster, json!({"command": "echo $FAIRQ_WORKER"})), "w1\n");
}

#[test]
fn a_worker_can_start_before_any_scheduler() {
    let cluster = Cluster::new();
    cluster.worker("w1").spawn().wait_for_log("no scheduler");
    cluster.scheduler().start();
    assert_eq!(output(&cluster, json!({"command": "echo late"})), "late\n");
}

#[test]
fn a_jump_of_the_workers_wall_clock_changes_no_limit_and_no_time() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (library, shift) = (stand_in(&cluster, "clock.c", "clock.so"), cluster.write("shift", "0"));
    let worker = cluster.worker("w1").env("LD_PRELOAD", library).env("CLOCK_SHIFT_FILE", shift).start();
    let id = cluster.submit(json!({"command": until(&cluster, "end"), "time_limit": "1h"}));
    cluster.wait_for_state(id, "running");
    let time = |text: &str| text.parse::<jiff::Timestamp>().unwrap().as_second();
    let is_right = |task: &Value| {
        let [started, finished] = ["started_at", "finished_at"].map(|field| time(task[field].as_str().unwrap()));
        started <= finished
            && [started, finished].iter().all(|at| (at - jiff::Timestamp::now().as_second()).abs() < 600)
    };
    for hours in [9, -9] {
        cluster.write("shift", (hours * 3600).to_string());
        let task =
            cluster.wait(cluster.submit(json!({"command": "sleep 600", "time_limit": "200ms"})))["tasks"][0].take();
        assert!(task["reason"]["code"] == "time_limit" && is_right(&task), "{task}");
    }
    cluster.write("end", "");
    let task = cluster.wait(id)["tasks"][0].take();
    assert!(task["state"] == "succeeded" && task["attempt"] == 1 && is_right(&task), "{task}");

    let log = worker.stop().stderr;
    let logged_at = time(log.lines().last().unwrap().split(' ').next().unwrap());
    assert!(logged_at < jiff::Timestamp::now().as_second() - 8 * 3600, "the clock never moved: {log}");
}
