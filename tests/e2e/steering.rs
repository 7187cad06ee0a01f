//! `show`, `rerun`, `retry` with changes, and choosing many jobs at once.

use crate::harness::*;
use crate::scheduling::{all_end, sleeper, without_workers};
use crate::surprises::assert_has;

fn as_user(cluster: &Cluster, user: &str, arguments: &[&str]) -> Output {
    cluster.cli(arguments).env("USER", user).run()
}

#[test]
fn a_shown_job_can_be_submitted_again_and_only_its_owner_sees_its_variables() {
    let (cluster, _) =
        without_workers("[queues.default.defaults]\nmemory = '1G'\ntime_limit = '1h'\nenv.OF_QUEUE = 'q'");
    cluster.worker("w1").start();
    cluster.write("job.sh", "echo $TOKEN $OF_QUEUE \"$@\"");
    as_user(&cluster, "ana", &["submit", "job.sh", "-e", "TOKEN=hunter2", "--grid", "lr=1e-4", "--", "{lr}"]).success();
    let shown = as_user(&cluster, "ana", &["show", "1"]).success();
    assert!(
        shown.contains("hunter2") && !["\"OF_QUEUE\"", "memory", "time_limit"].iter().any(|it| shown.contains(it)),
        "{shown}"
    );
    cluster.write("again.json", &shown);
    as_user(&cluster, "ana", &["submit", "again.json"]).success();
    all_end(&cluster, &[1, 2], "succeeded");
    assert_eq!(
        (cluster.stdout(2), as_user(&cluster, "ana", &["show", "2"]).success()),
        ("hunter2 q 1e-4\n".into(), shown)
    );

    let hidden = as_user(&cluster, "bo", &["show", "1"]).success();
    assert_has(&hidden, "\"TOKEN\":");
    cluster.write("hidden.json", &hidden);
    assert!(!hidden.contains("hunter2") && cluster.run(&["submit", "hidden.json"]).failure().contains("env has"));
    assert_has(&as_user(&cluster, "bo", &["rerun", "1"]).failure(), "are hidden");
    as_user(&cluster, "bo", &["rerun", "1", "--export", "none", "-e", "TOKEN=own"]).success();
    assert_eq!((&cluster.wait(3)["user"], cluster.stdout(3).as_str()), (&json!("bo"), "own q 1e-4\n"));
    let mut inbox = cluster.inbox();
    inbox.send("request", r#"{"op": "spec", "job": 1, "user": "ana"}"#);
    assert_eq!(inbox.receive()["spec"]["env"].get("TOKEN"), Some(&Value::Null));
}

#[test]
fn a_rerun_is_the_first_job_with_the_changes_and_nothing_of_this_shell() {
    let cluster = Cluster::start();
    cluster.write("first/job.sh", "echo ${PWD##*/} $A $B $PYTHONPATH $1");
    let first = ["submit", "job.sh", "--key", "k", "-e", "A=1", "-e", "B=1", "--array", "0-2", "--", "x"];
    cluster.cli(&first).current_dir(cluster.path("first")).run().success();
    cluster.write("first/job.sh", "echo mended $1");
    let rerun = |changes: &[&str]| {
        let output = cluster.cli(&["rerun", "k"]).args(changes).env("PYTHONPATH", "/here").run();
        let job = cluster.wait(output.stdout.trim().parse().unwrap());
        (
            job["counts"]["succeeded"].as_u64().unwrap(),
            job["tasks"][0]["stdout_tail"].as_str().unwrap().to_owned(),
            output.stderr,
        )
    };
    let (tasks, printed, said) = rerun(&["-e", "B=2", "--grid", "v=y,z", "--", "{v}"]);
    assert_eq!((tasks, printed.as_str()), (2, "first 1 2 y\n"));
    assert_has(&said, "job.sh has changed since");
    assert_eq!(rerun(&["--script", "first/job.sh"]), (3, "mended x\n".into(), String::new()));
}

#[test]
fn the_hint_after_running_out_of_memory_is_a_command_that_works_and_its_change_outlasts_a_takeover() {
    let (cluster, scheduler) = without_workers("");
    let worker = cluster.worker("w1").start();
    let hungry = "import time; held = b'x' * (100 << 20); time.sleep(2)";
    let said = cluster.run(&["run", "--memory", "90MiB", "--", "python3", "-c", hungry]).failure();
    let hint = Vec::from_iter(said.lines().find_map(|line| line.split_once("with more: fairq ")).unwrap().1.split(' '));
    assert_eq!(hint, ["retry", "1", "--memory", "180MiB"]);
    worker.stop();
    cluster.run(&hint).success();
    scheduler.kill();
    scheduler.restart();
    worker.restart();
    let job = cluster.wait(1);
    assert_eq!((&job["state"], &job["memory"]), (&json!("succeeded"), &json!(180 << 20)));
    assert_has(&cluster.run(&["show", "1"]).success(), "\"memory\": \"180MiB\"");
}

#[test]
fn update_changes_a_job_that_fits_nowhere_and_one_that_has_failed() {
    let cluster = Cluster::start();
    let large = cluster.submit(json!({"command": "true", "gpus": 9, "gpu_model": "H100", "cpus": 99}));
    cluster.run(&["update", "1", "--gpus", "0", "--cpus", "2"]).success();
    all_end(&cluster, &[large], "succeeded");
    assert_has(&cluster.run(&["update", "1", "--priority", "1"]).failure(), "has ended (succeeded)");

    let slow = cluster.submit(json!({"command": "sleep 0.5", "time_limit": "50ms"}));
    all_end(&cluster, &[slow], "failed");
    assert_has(&cluster.run(&["update", "2", "--time-limit", "1h"]).success(), "time limit 1h; `fairq retry 2`");
    assert_has(&cluster.run(&["retry", "2", "--queue", "none"]).failure(), "there is no queue");
    assert_eq!(cluster.status(slow)["state"], "failed");
    cluster.run(&["retry", "2"]).success();
    all_end(&cluster, &[slow], "succeeded");

    cluster.wait_for_state(cluster.submit(sleeper(json!({}))), "running");
    assert_has(&cluster.run(&["update", "3", "--memory", "1G"]).failure(), "has already started");
}

#[test]
fn a_retry_brings_back_what_was_cancelled_because_of_the_job_and_nothing_else() {
    let cluster = Cluster::start();
    let step = |key: &str, after: &[&str]| json!({"key": key, "after": after, "command": "test -e mended", "cwd": cluster.path("")});
    let chain = (0..100).map(|link| step(&format!("link {}", link + 1), &[&format!("link {link}")]));
    let others = [
        step("last", &["link 100", "link 3"]),
        step("link 0", &[]),
        step("other", &[]),
        step("both", &["link 0", "other"]),
    ];
    let ids = cluster.submit_all(others.into_iter().chain(chain).chain([step("apart", &["other"])]));
    ids.iter().for_each(|id| drop(cluster.wait(*id)));
    cluster.write("mended", "");
    let retried = cluster.run(&["retry", "2", "--downstream"]);
    assert!(retried.stdout.ends_with("retried 101 jobs downstream\n"), "{retried:?}");
    assert_has(&retried.stderr, "job 4 comes after job 3, which did not succeed");
    all_end(&cluster, &[1], "succeeded");
    all_end(&cluster, &[4, 105], "cancelled");

    cluster.run(&["retry", "3"]).success();
    all_end(&cluster, &[3], "succeeded");
    assert_eq!(
        cluster.request(json!({"op": "retry", "job": 3, "downstream": true}))["downstream"].as_array().unwrap().len(),
        2
    );
    all_end(&cluster, &[4, 105], "succeeded");
}

#[test]
fn selectors_choose_jobs_and_touch_other_peoples_only_where_they_are_named() {
    let (cluster, _) = without_workers("[queues.fast]");
    let job = |user, name, queue| json!({"command": "false", "user": user, "name": name, "queue": queue});
    cluster.submit_all([
        job("ana", "sweep-1", "default"),
        job("bo", "sweep-2", "default"),
        job("ana", "sweep-3", "fast"),
        job("ana", "other", "default"),
        job("bo", "other", "fast"),
    ]);
    let ana = |arguments: &str| as_user(&cluster, "ana", &Vec::from_iter(arguments.split(' ')));
    let ids = |filters: &str| ana(&format!("jobs --ids {filters}")).success().replace('\n', " ");
    assert_eq!(
        ["--mine", "--name sweep-?", "2-3 5", "--user bo --queue fast"].map(ids),
        ["4 3 1 ", "3 2 1 ", "5 3 2 ", "5 "]
    );
    let watch = cluster.cli(&["jobs", "--watch", "--state", "cancelled,failed"]).spawn();

    assert_eq!(ana("update --queue default --priority 5").success(), "updated 2 jobs\n");
    assert_eq!([1, 2, 3].map(|id| cluster.status(id)["priority"].take()), [5, 0, 0]);
    assert_has(&ana("update --mine --queue fast").failure(), "--move-to moves them");
    assert_has(&ana("cancel").failure(), "name a job");
    let cancelled = ana("cancel 1-3");
    assert_eq!((cancelled.stdout.as_str(), ids("--state cancelled")), ("cancelled 2 jobs\n", "3 1 ".into()));
    assert_has(&cancelled.stderr, "left out 1 job of other people");
    assert_eq!(ana("cancel --name sweep-*").success(), "cancelled 0 jobs\n");
    assert_eq!(ana("cancel --user bo --name sweep-* --json").json()["ids"], json!([2]));
    watch.wait_for_stdout("sweep-2");

    cluster.worker("w1").start();
    assert_eq!(ana("wait --name other").stdout, "job 4 failed: exited with code 1\n");
    assert_eq!(ana("retry --mine").success(), "retried 1 job\n");
    assert_eq!(ana("retry --mine --state cancelled").success(), "retried 2 jobs\n");
}

#[test]
fn one_command_cancels_more_jobs_than_a_page_holds() {
    let (cluster, _) = without_workers("");
    cluster.submit_all((0..2500).map(|_| json!({"command": "true", "user": "ana"})));
    assert_eq!(as_user(&cluster, "ana", &["cancel", "--mine"]).success(), "cancelled 2500 jobs\n");
    assert_eq!(cluster.request(json!({"op": "summary"}))["jobs"]["cancelled"], 2500);
}

#[test]
fn a_rerun_with_the_edited_script_takes_only_the_lines_that_changed_and_a_retry_says_that_it_does_not() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "#FAIRQ --time-limit 5m --retries 0\n#FAIRQ --memory 1G --priority 1\nexit 1");
    cluster.run(&["submit", "job.sh", "--priority", "7"]).success();
    cluster.wait(1);
    cluster.write("job.sh", "##FAIRQ --time-limit 5m\n#FAIRQ --retries 0 --memory 2G --priority 1\ntrue");
    assert_has(&cluster.run(&["retry", "1"]).stderr, "a retry runs the old text");
    assert_has(&cluster.run(&["rerun", "1", "--script", "job.sh"]).stderr, "changed its time_limit, memory\n");
    let job = cluster.wait(2);
    assert_eq!(
        json!([job["state"], job["time_limit"], job["memory"], job["priority"]]),
        json!(["succeeded", null, 2u64 << 30, 7])
    );
}
