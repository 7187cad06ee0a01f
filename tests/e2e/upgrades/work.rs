//! The work that a cluster has while it is upgraded from release 1, and the judgement of what became of it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::fault_run::SetOnDrop;
use crate::harness::*;

/// The function `note`, which workers offer from the shared folder.
const FUNCTION: &str = r#"#!/bin/sh
cd "$(dirname "$0")"
field() { echo "$call" | sed "s/.*\"$1\": *\([0-9]*\).*/\1/"; }
while read -r call; do
    echo "$(field job).$(field task)" >>witness
    case $call in *gated*) until [ -e gate ]; do sleep 0.05; done ;; esac
    echo "{\"id\": $(field id), \"result\": 1}"
done
"#;
const NOTE: &str = "echo $FAIRQ_JOB_ID.$FAIRQ_TASK_INDEX >>witness";
/// Each has a field that a worker of release 1 would get wrong.
const NEW_KINDS: [&[&str]; 5] = [
    &["--upload", "--collect", "out", "-c", "echo > out"],
    &["--secret", "TOKEN", "-c", "test $TOKEN = sealed"],
    &["--grid", "n=1,2", "-c", "echo {n} > $FAIRQ_RESULT_FILE"],
    &["--port", "web", "-c", "test -n \"$FAIRQ_PORT_WEB\""],
    &["--signal", "USR1", "--time-limit", "1h", "-c", "true"],
];

/// A file of the source of release 1, which `scripts/test-upgrade` has built.
pub fn release_1(path: &str) -> PathBuf {
    Path::new(&std::env::var("RELEASE_1").expect("scripts/test-upgrade sets RELEASE_1")).join(path)
}

pub struct Work<'a> {
    pub cluster: &'a Cluster,
    /// A folder that tasks share with the test.
    pub folder: PathBuf,
    /// Where the tasks see it.
    pub cwd: String,
    /// The fields that make a gang of two.
    pub gang: Value,
}

impl Work<'_> {
    /// Runs the command line of release 1.
    pub fn old(&self, arguments: &[&str]) -> Launch<'_> {
        self.cluster.program(release_1("target/release/fairq")).args(arguments)
    }

    /// Does the upgrade while tasks of each kind run, others wait, and new jobs keep coming. Each task must run once.
    pub fn survives(&self, upgrade: impl FnOnce()) {
        fs::write(self.folder.join("note"), FUNCTION).unwrap();
        fs::write(self.folder.join("witness"), "").unwrap();
        for name in ["note", "witness"] {
            fs::set_permissions(self.folder.join(name), fs::Permissions::from_mode(0o777)).unwrap();
        }
        self.start_long_jobs();
        let is_over = AtomicBool::new(false);
        let arrived = thread::scope(|scope| {
            let load = scope
                .spawn(|| (0..).take_while(|_| !is_over.load(Ordering::Relaxed)).map(|at| self.arrive(at)).count());
            let end = SetOnDrop(&is_over);
            self.goes_on();
            upgrade();
            self.goes_on();
            drop(end);
            load.join().unwrap()
        });
        self.open_gate();
        self.judge(arrived + 8);
    }

    /// Lets the long tasks end.
    pub fn open_gate(&self) {
        fs::write(self.folder.join("gate"), "").unwrap();
    }

    pub fn goes_on(&self) {
        let before = self.starts().len();
        eventually("further tasks have run", || self.starts().len(), |starts| *starts > before + 20);
    }

    /// Submits a job of each new kind, and checks that each waits for a newer worker.
    pub fn new_kinds_wait(&self) -> Vec<u64> {
        self.cluster.cli(&["secret", "set", "TOKEN"]).stdin("sealed").run().success();
        let empty = self.cluster.write("project/file", "").with_file_name("");
        let submit = |flags: &&[&str]| self.cluster.cli(&["submit"]).args(*flags).current_dir(&empty).run().success();
        let ids = Vec::from_iter(NEW_KINDS.iter().map(submit).map(|id| id.trim().parse().unwrap()));
        self.goes_on();
        for id in &ids {
            let job = self.cluster.status(*id);
            assert!(job["state"] == "pending" && job["started_at"].is_null(), "{job}");
            assert!(job["reason"]["code"] == "no_fit" && job["reason"].to_string().contains("capabilities"), "{job}");
        }
        ids
    }

    pub fn the_old_command_line_works(&self) {
        let failed = self.old(&["run", "--key", "old", "-c", "echo out; exit 3"]).run();
        assert_eq!((failed.code, failed.stdout.as_str()), (3, "out\n"));
        assert_eq!(self.old(&["logs", "old"]).run().success(), "out\n");
        assert_eq!(self.old(&["run", "--function", "echo", "--input", "7"]).run().success(), "7\n");
        assert!(self.old(&["why", "work-waiting-array"]).run().success().contains("waiting for job"));
        let held = self.old(&["submit", "--not-before", "1h", "--", "true"]).run().success();
        for line in ["update JOB --priority 3", "status JOB", "tasks JOB", "cancel JOB", "retry old", "jobs", "summary"]
            .into_iter()
            .chain(["workers --gpus", "users", "usage", "queues", "resources", "events", "config show"])
        {
            self.old(&Vec::from_iter(line.replace("JOB", held.trim()).split(' '))).run().success();
        }
        let client = self.cluster.program(release_1("target/release/examples/client"));
        assert_eq!(client.args(["echo client"]).run().success(), "client\n");
    }

    fn start_long_jobs(&self) {
        let gated = format!("{NOTE}; until [ -e gate ]; do sleep 0.05; done");
        let job = |key: &str, fields: Value| {
            crate::scheduling::with(json!({"key": format!("work-{key}"), "cwd": self.cwd}), fields)
        };
        let gang = |key, command: &str, after: Value| {
            crate::scheduling::with(job(key, json!({"command": command, "after": after})), self.gang.clone())
        };
        let jobs = json!([
            job("array", json!({"command": gated, "array": "0-39", "max_parallel": 3})),
            gang("gang", &gated, json!([])),
            job("function", json!({"function": "note", "each": vec!["gated"; 20], "max_parallel": 2})),
            job("licence", json!({"command": gated, "resources": {"licence": 1}})),
            job("waiting-for-room", json!({"command": NOTE, "array": "0-9", "resources": {"licence": 1}})),
            job("waiting-array", json!({"command": NOTE, "array": "0-99", "after": ["work-array"]})),
            gang("waiting-gang", NOTE, json!(["work-gang"])),
            job("waiting-function", json!({"function": "note", "array": "0-99", "after": ["work-function"]})),
        ]);
        self.old(&["resources", "set", "licence", "1"]).run().success();
        self.cluster.write("jobs.json", jobs.to_string());
        self.old(&["submit", "jobs.json"]).run().success();
        eventually("the long tasks run", || self.starts().len(), |starts| *starts == 8);
    }

    /// The key makes it safe to send again while no scheduler answers.
    fn arrive(&self, number: usize) {
        let kinds: [&[&str]; 3] = [&["-c", NOTE], &["--array", "0-2", "-c", NOTE], &["--function", "note"]];
        let flags = ["submit", "--key", &format!("work-{number}"), "--cwd", &self.cwd];
        let submit = || self.old(&flags).args(kinds[number % kinds.len()]).run();
        eventually_within(5 * DEADLINE, "a job is accepted", submit, |output| output.code == 0);
    }

    fn starts(&self) -> Vec<String> {
        fs::read_to_string(self.folder.join("witness")).unwrap().lines().map(Into::into).collect()
    }

    fn judge(&self, submitted: usize) {
        let (jobs, mut wanted) = (self.cluster.list(json!({"op": "jobs", "search": "work-"})), Vec::new());
        assert_eq!(jobs.len(), submitted);
        for id in jobs.iter().map(|job| job["id"].as_u64().unwrap()) {
            assert_eq!(self.cluster.wait(id)["state"], "succeeded", "job {id}");
            for task in self.cluster.list(json!({"op": "tasks", "job": id})) {
                assert!(task["state"] == "succeeded" && task["attempt"] == 1, "job {id}: {task}");
                wanted.push(format!("{id}.{}", task["index"]));
            }
        }
        let mut starts = self.starts();
        starts.sort();
        wanted.sort();
        assert!(starts == wanted, "{} starts of {} tasks", starts.len(), wanted.len());
        println!("{submitted} jobs with {} tasks ran once each", wanted.len());
    }
}
