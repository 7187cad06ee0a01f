//! The spool folder.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::harness::*;

const SPOOL: [&str; 6] = ["spool", "s", "--pattern", "*.job", "--settle", "0s"];

/// Runs each file as a shell script.
fn spool(cluster: &Cluster) -> Daemon {
    cluster.cli(&SPOOL).args(["--", "sh", "{}"]).spawn()
}

#[track_caller]
fn exit_status(cluster: &Cluster, name: &str) -> String {
    let read = || cluster.read(format!("s/{name}.out/exitstatus"));
    eventually(&format!("{name} has results"), read, |status| !status.is_empty())
}

/// Oldest first.
fn jobs(cluster: &Cluster) -> Vec<Value> {
    cluster.list(json!({"op": "jobs"})).into_iter().rev().collect()
}

fn names(cluster: &Cluster) -> Vec<String> {
    jobs(cluster).iter().map(|job| job["name"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn job_of(cluster: &Cluster, name: &str) -> u64 {
    let find = || jobs(cluster).iter().find(|job| job["name"] == name).and_then(|job| job["id"].as_u64());
    eventually(&format!("{name} is submitted"), find, Option::is_some).unwrap()
}

/// Puts a new file through, which shows that the spool has looked at everything else as well.
#[track_caller]
fn full_round(cluster: &Cluster, name: &str) {
    cluster.write(format!("s/zed/{name}.job"), "");
    exit_status(cluster, &format!("zed/{name}"));
}

#[test]
fn folders_are_users_and_files_are_jobs_in_natural_order_with_results_beside_them() {
    let cluster = Cluster::start();
    let skipped =
        ["loose.job", "ana/notes.txt", "ana/.hidden.job", "ana/.git/x.job", "ana/old.out/x.job", "ana/old.job"];
    for name in ["ana/run10.job", "ana/run2.job", "ana/a/deep.job"].iter().chain(&skipped) {
        cluster.write(format!("s/{name}"), "");
    }
    cluster.write("s/bo/x.job", "pwd; seq 3000; echo oops >&2; exit 3");
    let spool = cluster.cli(&SPOOL).args(["--priority", "4", "--", "sh", "{}"]).spawn();

    assert_eq!([exit_status(&cluster, "bo/x"), exit_status(&cluster, "ana/run10")], ["3\n", "0\n"]);
    assert_eq!(names(&cluster), ["ana/a/deep.job", "ana/run2.job", "ana/run10.job", "bo/x.job"]);
    let last = jobs(&cluster).pop().unwrap();
    assert_eq!((&last["user"], &last["priority"]), (&json!("bo"), &json!(4)));
    let result = |name| cluster.read(format!("s/bo/x.out/{name}"));
    let numbers: String = (1..=3000).map(|n| format!("{n}\n")).collect();
    assert_eq!(result("stdout.txt"), format!("{}\n{numbers}", cluster.path("s/bo").display()));
    assert_eq!([result("stderr.txt"), result("host")], ["oops\n", "w1\n"]);
    assert_eq!(result("start").trim(), cluster.status(last["id"].as_u64().unwrap())["tasks"][0]["started_at"]);
    assert!(result("duration").trim().parse::<f64>().unwrap() >= 0.0);
    spool.wait_for_log("\"loose.job\" is skipped");
}

#[test]
fn a_file_waits_until_it_has_stopped_changing() {
    let cluster = Cluster::start();
    let mut file = fs::File::create(cluster.write("s/ana/slow.job", "")).unwrap();
    cluster.write("s/zed/still.job", "");
    cluster.cli(&["spool", "s", "--pattern", "*.job", "--", "tail", "-n", "1", "{}"]).spawn();

    let grow = || writeln!(file, "more").map(|()| cluster.read("s/zed/still.out/exitstatus")).unwrap();
    eventually("the file that keeps still has run", grow, |status| !status.is_empty());
    writeln!(file, "end").unwrap();

    exit_status(&cluster, "ana/slow");
    assert_eq!(cluster.read("s/ana/slow.out/stdout.txt"), "end\n");
}

#[test]
fn a_file_runs_once_across_rescans_and_restarts_until_its_results_are_deleted() {
    let cluster = Cluster::start();
    cluster.write("s/ana/done.job", "echo run >> ../../done");
    // As mumax3 does, it makes its result folder anew.
    cluster.write(
        "s/ana/long.job",
        "rm -rf long.out; mkdir long.out; echo 1 > long.out/table; until [ -e go ]; do sleep 0.05; done",
    );
    let spool = spool(&cluster);
    exit_status(&cluster, "ana/done");
    cluster.wait_for_state(job_of(&cluster, "ana/long.job"), "running");
    assert!(cluster.cli(&SPOOL).args(["--", "true"]).run().failure().contains("another fairq spool"));

    spool.signal(Signal::HUP);
    spool.wait_for_log("scanning again");
    spool.restart();
    cluster.write("s/ana/go", "");
    exit_status(&cluster, "ana/long");
    full_round(&cluster, "one");
    assert_eq!(names(&cluster), ["ana/done.job", "ana/long.job", "zed/one.job"]);
    assert_eq!(cluster.read("s/ana/long.out/table"), "1\n");

    fs::remove_dir_all(cluster.path("s/ana/done.out")).unwrap();
    exit_status(&cluster, "ana/done");
    assert_eq!(cluster.read("done"), "run\nrun\n");
    spool.stop().success();
}

#[test]
fn a_submission_whose_answer_was_never_stored_is_not_repeated() {
    let cluster = Cluster::start();
    for name in ["sent", "unsent"] {
        cluster.write(format!("s/ana/{name}.job"), "echo from the file");
        cluster.write(
            format!("s/.fairq/{name}.json"),
            json!({"path": format!("ana/{name}.job"), "key": name}).to_string(),
        );
    }
    cluster.submit(json!({"command": "echo before the crash", "user": "ana", "key": "sent"}));
    spool(&cluster);

    exit_status(&cluster, "ana/sent");
    exit_status(&cluster, "ana/unsent");
    assert_eq!(cluster.read("s/ana/sent.out/stdout.txt"), "before the crash\n");
    assert_eq!(jobs(&cluster).len(), 2);
}

#[test]
fn nothing_runs_again_when_the_cluster_has_forgotten_its_jobs() {
    let cluster = Cluster::start();
    cluster.write("s/ana/done.job", "");
    cluster.write("s/ana/open.job", "sleep 600");
    let first = spool(&cluster);
    exit_status(&cluster, "ana/done");
    first.stop();

    // A new cluster knows as little as one whose retention has ended.
    let forgetful = Cluster::start();
    forgetful.cli(&SPOOL).args(["--", "sh", "{}"]).current_dir(cluster.path("")).spawn();

    assert_eq!(exit_status(&cluster, "ana/open"), "unknown\n");
    full_round(&cluster, "one");
    assert_eq!(names(&forgetful), ["zed/one.job"]);
}

#[test]
fn deleting_a_file_cancels_its_job_also_while_no_spool_runs() {
    let cluster = Cluster::start();
    let files = ["ana/1.job", "bo/2.job"].map(|name| cluster.write(format!("s/{name}"), "sleep 600"));
    let spool = spool(&cluster);
    let ids = ["ana/1.job", "bo/2.job"].map(|name| job_of(&cluster, name));
    cluster.wait_for_state(ids[0], "running");

    fs::remove_file(&files[0]).unwrap();
    assert_eq!(cluster.wait(ids[0])["state"], "cancelled");
    spool.kill();
    fs::remove_dir_all(cluster.path("s/bo")).unwrap();
    spool.restart();
    assert_eq!(cluster.wait(ids[1])["state"], "cancelled");
    assert!(!cluster.path("s/ana/1.out").exists());
}

#[test]
fn an_unreadable_folder_or_a_missing_share_is_reported_and_cancels_nothing() {
    let cluster = Cluster::start();
    cluster.write("s/ana/long.job", "sleep 600");
    // Root reads any folder, unless it gives up the right to.
    let drop_rights = rustix::process::geteuid().is_root().then_some("--bounding-set=-dac_override,-dac_read_search");
    let spool = cluster
        .program("setpriv")
        .args(drop_rights)
        .args([cluster.fairq()])
        .args(SPOOL)
        .args(["--", "sh", "{}"])
        .spawn();
    let id = job_of(&cluster, "ana/long.job");
    cluster.wait_for_state(id, "running");

    fs::set_permissions(cluster.path("s/ana"), Permissions::from_mode(0o000)).unwrap();
    spool.wait_for_log("Permission denied");
    full_round(&cluster, "one");
    full_round(&cluster, "two");
    fs::set_permissions(cluster.path("s/ana"), Permissions::from_mode(0o755)).unwrap();

    fs::rename(cluster.path("s"), cluster.path("unmounted")).unwrap();
    fs::create_dir(cluster.path("s")).unwrap();
    // It says so again after each SIGHUP, which lets the test count rounds until a cancel would be due.
    let start = std::time::Instant::now();
    let rounds = || {
        spool.signal(Signal::HUP);
        spool.log().matches("the spool folder is away").count()
    };
    eventually("it has looked for a while", rounds, |rounds| *rounds > 3 && start.elapsed().as_secs() >= 2);
    fs::rename(cluster.path("unmounted"), cluster.path("s")).unwrap();

    full_round(&cluster, "three");
    assert_eq!(cluster.status(id)["state"], "running");
}

#[test]
fn links_that_leave_the_root_are_neither_run_nor_written_through() {
    let cluster = Cluster::start();
    let outside = cluster.write("outside/secret.job", "untouched");
    cluster.write("s/ana/sly.job", format!("mkdir sly.out; ln -s {} sly.out/stdout.txt; echo out", outside.display()));
    cluster.write("s/ana/slier.job", "ln -s ../../outside slier.out");
    symlink(&outside, cluster.path("s/ana/link.job")).unwrap();
    symlink(cluster.path("outside"), cluster.path("s/eve")).unwrap();
    symlink(cluster.write("s/ana/inside.txt", ""), cluster.path("s/ana/inside.job")).unwrap();
    let spool = spool(&cluster);

    spool.wait_for_log(r#""ana/link.job" is skipped: it is a link that leaves"#);
    spool.wait_for_log(r#""eve" is skipped: it is a link that leaves"#);
    spool.wait_for_log(r#"can't make the folder "ana/slier.out""#);
    exit_status(&cluster, "ana/sly");
    assert_eq!(names(&cluster), ["ana/inside.job", "ana/slier.job", "ana/sly.job"]);
    assert_eq!(cluster.read("s/ana/sly.out/stdout.txt"), "out\n");
    assert_eq!(cluster.read("outside/secret.job"), "untouched");
    assert_eq!(fs::read_dir(cluster.path("outside")).unwrap().count(), 1);
}

#[test]
fn a_files_name_never_reaches_a_shell_as_code() {
    let cluster = Cluster::start();
    let name = "ana/-x $(touch bad) `touch bad`;'\"\n{} touch bad";
    cluster.write(format!("s/{name}.job"), "text");
    for command in [&["--", "cat", "{}"][..], &["--", "sh", "-c", "cat '{}'"], &["-c", "cat {}"]] {
        let spool = cluster.cli(&SPOOL).args(command).spawn();
        assert_eq!(exit_status(&cluster, name), "0\n");
        assert_eq!(cluster.read(format!("s/{name}.out/stdout.txt")), "text");
        spool.stop();
        fs::remove_dir_all(cluster.path(format!("s/{name}.out"))).unwrap();
    }
    assert!(!cluster.path("s/ana/bad").exists());
    let refused = cluster.cli(&SPOOL).args(["--", "python3", "-c", "open('{}')"]).run().failure();
    assert!(refused.contains("$FAIRQ_INPUT"), "{refused}");
}

#[test]
fn the_spool_can_start_before_the_scheduler() {
    let cluster = Cluster::new();
    cluster.write("s/ana/early.job", "");
    spool(&cluster).wait_for_log("no scheduler");
    cluster.scheduler().start();
    cluster.worker("w1").start();
    assert_eq!(exit_status(&cluster, "ana/early"), "0\n");
    assert_eq!(jobs(&cluster).len(), 1);
}
