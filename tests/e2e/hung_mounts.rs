//! Workers on which a FUSE mount answers nothing. `scripts/test` runs these tests where it may mount.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;

use crate::harness::*;
use crate::tasks::{output, pids, until};

/// The worker `w1`, with mounts of its own so that they can hang nothing else.
pub struct Host {
    pub cluster: Cluster,
    worker: Daemon,
}

impl Host {
    /// `prepare` is a shell command that runs first, with the state directory as `$0`.
    pub fn start(prepare: &str) -> Self {
        let cluster = Cluster::new();
        cluster.scheduler().start();
        let state = cluster.state_dir("w1");
        fs::create_dir_all(&state).unwrap();
        let script = format!("{prepare} && exec \"$1\" worker --name w1 --cpus 8 --gpu-ids none --state-dir \"$0\"");
        let worker =
            cluster.program("unshare").args(["-m", "sh", "-c", &script]).args([state, cluster.fairq()]).spawn();
        cluster.wait_for_worker("w1", "ready");
        Self { cluster, worker }
    }

    pub fn program(&self, program: impl AsRef<OsStr>) -> Launch<'_> {
        self.cluster.program("nsenter").args(["-m", "-t", &self.worker.pid().to_string()]).args([program])
    }

    /// `kind` is `killable` or `stuck`. Stopping what this gives ends the hang.
    pub fn hang(&self, path: &Path, kind: &str) -> Daemon {
        let code = source("tests/e2e/stand_ins/hung_mount.c");
        self.cluster.program("cc").args(["-o", "hung_mount"]).args([code]).run().success();
        fs::create_dir_all(path).unwrap();
        let mount = self.program(self.cluster.path("hung_mount")).args([path.as_os_str(), kind.as_ref()]).spawn();
        mount.wait_for_stdout("mounted");
        mount
    }
}

fn stops_work_while_a_jobs_mount_hangs(kind: &str) {
    let host = Host::start("true");
    let (cluster, path) = (&host.cluster, host.cluster.path("mount"));
    let mount = host.hang(&path, kind);
    let mark = format!("touch '{}'", cluster.path("ran").display());
    let jobs = |name: &str| {
        let place = |what: &str| path.join(format!("{name}-{what}")).display().to_string();
        [
            ("cwd", json!({"command": mark, "cwd": place("cwd"), "cwd_optional": true})),
            ("path", json!({"command": ["sh", "-c", mark], "env": {"PATH": place("path") + ":/bin"}})),
            ("program", json!({"command": [place("program")]})),
            ("function", json!({"function": "pi", "input": {"samples": 1}, "cwd": place("function")})),
        ]
    };
    let limited = cluster.submit_all(jobs("limited").map(|(_, mut job)| {
        job["time_limit"] = json!(1);
        job
    }));
    let cancelled = jobs("cancelled").map(|(what, job)| {
        let id = cluster.submit(job);
        mount.wait_for_stdout(&format!("cancelled-{what}"));
        cluster.cancel(id);
        id
    });
    for id in cancelled {
        assert_eq!(cluster.wait(id)["state"], "cancelled");
    }
    let reasons: Vec<Value> = limited.iter().map(|id| cluster.wait(*id)["tasks"][0]["reason"].take()).collect();
    assert!(reasons.iter().all(|reason| reason["code"] == "time_limit"), "{reasons:?}");
    assert_eq!(reasons[0]["message"], "reached its time limit of 1s before it could start, waiting for its directory");
    assert_eq!(output(cluster, json!({"command": "echo all cores", "cpus": 8})), "all cores\n");

    mount.stop();
    host.worker.stop().success();
    eventually("every keeper and its children have ended", || cluster.processes(), |pids| pids.len() == 1);
    assert!(!cluster.path("ran").exists(), "a task started after it had ended");
}

#[test]
#[ignore = "needs root and mounts"]
fn cancel_and_time_limits_work_while_a_jobs_mount_hangs_as_nfs_does() {
    stops_work_while_a_jobs_mount_hangs("killable");
}

#[test]
#[ignore = "needs root and mounts"]
fn cancel_and_time_limits_work_while_a_jobs_mount_hangs_beyond_any_signal() {
    stops_work_while_a_jobs_mount_hangs("stuck");
}

#[test]
#[ignore = "needs root and mounts"]
fn a_task_starts_when_its_mount_comes_back() {
    let host = Host::start("true");
    let (cluster, path) = (&host.cluster, host.cluster.path("mount"));
    let mount = host.hang(&path, "stuck");
    let id = cluster.submit(json!({"command": "echo late", "cwd": path.join("slow"), "cwd_optional": true}));
    mount.wait_for_stdout("slow");
    // Only the standby can greet the restarted daemon.
    host.worker.signal(Signal::HUP);
    let log = host.worker.wait_for_log("adopted 1 running task");
    assert!(!log.contains("don't answer"), "{log}");
    mount.stop();
    let job = cluster.wait(id);
    assert!(job["state"] == "succeeded" && job["tasks"][0]["attempt"] == 1, "{job}");
    assert_eq!(cluster.stdout(id), "late\n");
}

#[test]
#[ignore = "needs root and mounts"]
fn cancel_and_time_limits_work_while_the_whole_state_directory_hangs() {
    let host = Host::start("true");
    let cluster = &host.cluster;
    let pid_file = cluster.path("pids");
    let start = |then: &str| {
        let command = format!("echo $$ >> '{}'; {}; {then}", pid_file.display(), until(cluster, "go"));
        let id = cluster.submit(json!({"command": command}));
        cluster.wait_for_state(id, "running");
        id
    };
    let [first, second, limited] = [(); 3].map(|()| start("echo output; exec sleep 600"));
    let done = start("true");
    let pids = pids(cluster, "pids", 4);
    let mount = host.hang(&cluster.state_dir("w1"), "stuck");
    let unstarted = cluster.submit(json!({"command": "true"}));
    cluster.write("go", "");

    cluster.cancel(first);
    assert_eq!(cluster.wait(first)["state"], "cancelled");
    cluster.request(json!({"op": "update", "job": limited, "time_limit": 1}));
    assert_eq!(cluster.wait(limited)["tasks"][0]["reason"]["code"], "time_limit");
    // By now the daemon has tried to start a keeper and to delete a record, and it still passes on orders.
    for id in [second, unstarted] {
        cluster.cancel(id);
    }
    assert_eq!(cluster.wait(second)["state"], "cancelled");
    assert_ne!(cluster.wait(unstarted)["state"], "succeeded");
    assert_eq!(cluster.wait(done)["state"], "succeeded");
    assert!(!pids.into_iter().any(is_alive));

    mount.stop();
    host.worker.wait_for_log("the host has recovered");
    assert_eq!(output(cluster, json!({"command": "echo back"})), "back\n");
}
