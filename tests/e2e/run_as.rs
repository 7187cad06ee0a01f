//! Tasks under other Unix accounts. `scripts/test` runs the ignored tests when it is root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::containers_engine::Rig;
use crate::harness::*;
use crate::tasks::{failure, output, pids, until, with_worker};

const WHO: &str = "id -un; id -G; echo $HOME $USER";

/// What [`WHO`] prints for a login of that account.
fn who(cluster: &Cluster, name: &str) -> String {
    let ask = format!("echo {name}; id -G {name}; echo $(getent passwd {name} | cut -d: -f6) {name}");
    cluster.program("sh").args(["-c", &ask]).run().success()
}

fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// The test's own login is an admin, who may name any user.
pub fn identity(cluster: &Cluster) -> String {
    let url = cluster.amqp_url();
    let (login, _) = url.strip_prefix("amqp://").unwrap().split_once(':').unwrap();
    format!("require_identity = true\nadmins = ['{login}']")
}

#[test]
fn an_unknown_account_stops_the_worker() {
    let refusal = Cluster::new().worker("w1").args(["--run-as", "fairq-no-one"]).run().failure();
    assert!(refusal.contains("no account named \"fairq-no-one\""), "{refusal}");
}

#[test]
#[ignore = "needs root"]
fn commands_scripts_and_functions_run_as_the_account() {
    let function = r#"who=while read -r line; do echo "{\"id\": $(echo "$line" | tr -dc '0-9,' | cut -d, -f1), \"result\": \"$(id -un)\"}"; done"#;
    let (cluster, _worker) = with_worker(&["--run-as", "daemon", "--function", function]);
    assert_eq!(output(&cluster, json!({"command": WHO})), who(&cluster, "daemon"));
    let script = "head -c 2 $FAIRQ_INPUT_FILE > $PWD/file; cat file > /dev/stdout";
    assert_eq!(output(&cluster, json!({"script": script, "input": "z".repeat(70_000)})), "zz");
    assert_eq!(cluster.wait(cluster.submit(json!({"function": "who"})))["tasks"][0]["result"], "daemon");
    let task = cluster.wait(cluster.submit(json!({"function": "pi", "input": {"samples": 10}})))["tasks"][0].take();
    assert_eq!(task["state"], "succeeded", "{task}");
    let status = fs::read_to_string(format!("/proc/{}/status", task["pid"])).unwrap();
    assert!(status.contains("Uid:\t1\t1\t1\t1\n"), "{status}");

    let inner = cluster.write("closed/open/file", "");
    set_mode(cluster.path("closed"), 0o700);
    let message = failure(&cluster, json!({"command": "ls", "cwd": inner.parent()}), "cwd_missing");
    assert!(message.contains("Permission denied"), "{message}");
    let path = format!("{}:/usr/bin:/bin", cluster.path("closed").display());
    set_mode(cluster.write("closed/id", "#!/bin/sh\necho wrong"), 0o755);
    assert_eq!(output(&cluster, json!({"command": ["id", "-un"], "env": {"PATH": path}})), "daemon\n");
}

#[test]
#[ignore = "needs root"]
fn a_state_directory_that_tasks_cannot_reach_is_refused() {
    let cluster = Cluster::new();
    cluster.write("closed/file", "");
    set_mode(cluster.path("closed"), 0o700);
    let refusal = cluster.worker("w1").args(["--run-as", "nobody", "--state-dir", "closed/state"]).run().failure();
    assert!(refusal.contains(&format!("can't enter {}", cluster.path("closed").display())), "{refusal}");
}

#[test]
#[ignore = "needs root"]
fn a_submitter_must_be_verified_known_and_not_root() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").args(["--run-as", "submitter"]).start();
    let refusal = |user: &str| failure(&cluster, json!({"command": "id", "user": user}), "run_as_refused");
    assert!(refusal("nobody").contains("require_identity"));

    scheduler.stop();
    cluster.scheduler().config(&identity(&cluster)).start();
    for user in ["nobody", "daemon"] {
        assert_eq!(output(&cluster, json!({"command": WHO, "user": user})), who(&cluster, user));
    }
    assert!(refusal("root").contains("never runs a task as root"));
    assert!(refusal("fairq-no-one").contains("no account named"));
    cluster.request(json!({"op": "retry", "job": 1}));
    let job =
        cluster.wait_until(1, "has failed again", |job| job["state"] == "failed" && job["tasks"][0]["attempt"] == 2);
    assert_eq!(job["tasks"][0]["reason"]["code"], "run_as_refused", "anyone could have submitted it");
}

#[test]
#[ignore = "needs root"]
fn a_task_sees_nothing_of_the_worker_or_of_other_users() {
    let cluster = Cluster::new();
    cluster.scheduler().config(&identity(&cluster)).start();
    let worker = cluster.worker("w1").args(["--run-as", "submitter"]).start();
    let script = format!("echo private | tee notes; echo $0 >&2; {}", until(&cluster, "end"));
    let other = cluster.submit(json!({"script": script, "user": "daemon"}));
    let script = eventually("the other task runs", || cluster.stderr(other), |path| path.ends_with('\n'));
    let scratch = cluster.wait_for_state(other, "running")["tasks"][0]["cwd"].as_str().unwrap().to_owned();

    let state = cluster.state_dir("w1");
    let mut closed = vec![state.clone(), script.trim().into(), format!("{scratch}/notes").into()];
    closed.extend(["environ", "mem", "fd"].map(|name| PathBuf::from(format!("/proc/{}/{name}", worker.pid()))));
    for folder in [state.clone(), state.join("logs"), state.join("keepers"), state.join("runs")] {
        closed.extend(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    }
    assert!(closed.iter().all(|path| path.exists()), "{closed:?}");
    let check = r#"for path in "$@" /proc/$PPID/environ /etc/passwd; do [ -r "$path" ] || [ -w "$path" ] && echo "$path"; done
        kill -0 $PPID 2> /dev/null && echo keeper; env | grep amqp; true"#;
    let command: Vec<&str> =
        ["sh", "-c", check, "sh"].into_iter().chain(closed.iter().map(|path| path.to_str().unwrap())).collect();
    assert_eq!(output(&cluster, json!({"command": command, "user": "nobody"})), "/etc/passwd\n");
    cluster.write("end", "");
    assert_eq!(cluster.wait(other)["state"], "succeeded");
}

#[test]
#[ignore = "needs root"]
fn another_accounts_task_is_limited_adopted_and_cancelled() {
    let (cluster, worker) = with_worker(&["--run-as", "nobody"]);
    set_mode(cluster.path(""), 0o777);
    failure(&cluster, json!({"command": "sleep 600", "time_limit": 0.1}), "time_limit");
    let hog = "(head -c 300000000 /dev/zero; sleep 600) | tail -c 300000000";
    failure(&cluster, json!({"command": hog, "memory": "64MiB"}), "out_of_memory");

    let command = "setsid sleep 600 & echo $! >> pids; echo $$ >> pids; wait";
    let id = cluster.submit(json!({"command": command, "cwd": cluster.path("")}));
    let pids = pids(&cluster, "pids", 2);
    cluster.wait_for_state(id, "running");
    worker.restart();
    worker.wait_for_log("adopted 1 running task");
    assert!(pids.iter().all(|pid| is_alive(*pid)));
    cluster.cancel(id);
    assert_eq!(cluster.wait(id)["state"], "cancelled");
    assert!(!pids.iter().any(|pid| is_alive(*pid)));
}

#[test]
#[ignore = "needs root and a Docker engine"]
fn containers_run_as_the_account_too() {
    let rig = Rig::new();
    rig.worker("w1").args(["--run-as", "daemon"]).start();
    let script = "id -u; id -G; echo $USER; touch $HOME/file";
    let id = rig.submit(rig.job(json!({"script": script, "cwd": null})));
    let task = rig.wait(id)["tasks"][0].take();
    let groups = who(&rig, "daemon").lines().nth(1).unwrap().to_owned();
    assert_eq!(rig.stdout(id), format!("1\n{groups}\ndaemon\n"), "{task}");
    assert_eq!(fs::metadata(format!("{}/file", task["cwd"].as_str().unwrap())).unwrap().uid(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_tasks_output_file_temporary_folder_and_result_have_only_its_own_rights() {
    let (cluster, _worker) = with_worker(&["--run-as", "daemon"]);
    let (closed, open) = (cluster.write("closed", "root's"), cluster.write("open/other", ""));
    set_mode(open.parent().unwrap(), 0o777);
    assert!(
        failure(&cluster, json!({"command": "true", "stdout": closed}), "output_file").contains("Permission denied")
    );
    let line = "stat -c %U:%a $TMPDIR; echo 1 > $FAIRQ_RESULT_FILE";
    let job =
        cluster.wait(cluster.submit(json!({"command": line, "stdout": cluster.path("open/out"), "umask": "027"})));
    assert_eq!((&job["tasks"][0]["result"], cluster.read("open/out").as_str()), (&json!(1), "daemon:700\n"));
    let written = fs::metadata(cluster.path("open/out")).unwrap();
    assert!(written.uid() != 0 && written.mode() & 0o777 == 0o640 && cluster.read("closed") == "root's");
}
