//! `run`, `logs -f` and `wait`: the commands that stay with a job.

use crate::cli::submit;
use crate::harness::*;

const TWO_HALVES: &str = "echo before; until [ -e go ]; do sleep 0.05; done; echo after";

fn only_job(cluster: &Cluster) -> u64 {
    let jobs = eventually("there is a job", || cluster.list(json!({"op": "jobs"})), |jobs| jobs.len() == 1);
    jobs[0]["id"].as_u64().unwrap()
}

#[test]
fn run_passes_on_arguments_bytes_and_the_exit_code() {
    let cluster = Cluster::start();
    let script = r#"printf '%s\377\0' "$1"; echo warning >&2; exit 7"#;
    let output = cluster.run(&["run", "--", "sh", "-c", script, "sh", "a 'b' && --json"]);
    assert_eq!((output.code, &output.stdout_bytes[..]), (7, &b"a 'b' && --json\xFF\0"[..]));
    assert!(output.stderr.contains("warning\n") && output.stderr.contains("failed"), "{}", output.stderr);

    let numbers: String = (1..=200_000).map(|n| format!("{n}\n")).collect();
    assert!(cluster.run(&["run", "seq 200000 | cat"]).success() == numbers);
    assert!(cluster.run(&["run", "no-such-program"]).failure().contains("no-such-program"));
    assert_eq!(cluster.run(&["run", "--json", "echo", "hi"]).json()["job"]["tasks"][0]["stdout_tail"], "hi\n");
}

#[test]
fn a_task_that_is_stopped_fails_run_even_if_it_exits_zero() {
    let cluster = Cluster::start();
    let run = cluster.cli(&["run", "-c", "trap 'exit 0' TERM; echo up; sleep 600 & wait"]).spawn();
    run.wait_for_stdout("up");
    cluster.cancel(only_job(&cluster));
    assert!(run.finish().failure().contains("cancelled"));
}

#[test]
fn ctrl_c_cancels_run_and_shows_the_tasks_last_words() {
    let cluster = Cluster::start();
    let run = cluster.cli(&["run", "-c", "trap 'echo saved; exit' TERM; echo up; sleep 600 & wait"]).spawn();
    run.wait_for_stdout("up");
    run.signal(Signal::INT);

    let output = run.finish();
    assert_eq!((output.code, &*output.stdout), (130, "up\nsaved\n"));
    assert_eq!(cluster.status(only_job(&cluster))["state"], "cancelled");
}

#[test]
fn run_says_why_it_waits_and_ctrl_c_cancels_a_job_that_has_not_started() {
    let cluster = Cluster::start();
    let run = cluster.cli(&["run", "--gpus", "1", "true"]).spawn();
    run.wait_for_log("is pending");
    run.signal(Signal::INT);
    assert_eq!(run.finish().code, 130);
    assert_eq!(cluster.status(only_job(&cluster))["state"], "cancelled");
}

#[test]
fn ctrl_c_only_detaches_logs_and_wait() {
    let cluster = Cluster::start();
    let (id, job) = submit(&cluster, &["-c", TWO_HALVES]);
    let watchers = [cluster.cli(&["wait", &job]).spawn(), cluster.cli(&["logs", "-f", &job]).spawn()];
    watchers[1].wait_for_stdout("before");
    for watcher in watchers {
        watcher.signal(Signal::INT);
        assert_ne!(watcher.finish().code, 0);
    }
    cluster.write("go", "");
    assert_eq!(cluster.wait(id)["state"], "succeeded");
}

#[test]
fn run_follows_a_task_across_its_attempts() {
    let cluster = Cluster::start();
    let output = cluster.run(&["run", "--retries", "1", "-c", "echo try $FAIRQ_ATTEMPT; [ $FAIRQ_ATTEMPT = 2 ]"]);
    assert!(output.stderr.contains("attempt 2"), "{}", output.stderr);
    assert_eq!(output.success(), "try 1\ntry 2\n");
}

#[test]
fn run_follows_a_task_to_another_worker_when_the_first_is_lost() {
    let cluster = Cluster::new();
    cluster.scheduler().config("worker_timeout = '3s'").start();
    let first = cluster.worker("w1").start();
    let run = cluster.cli(&["run", "-c", "echo on $FAIRQ_WORKER; [ $FAIRQ_WORKER = w2 ] || sleep 600"]).spawn();
    run.wait_for_stdout("on w1");
    first.kill();
    cluster.worker("w2").start();
    assert_eq!(run.finish().success(), "on w1\non w2\n");
}

#[test]
fn run_logs_and_wait_outlast_the_broker_and_the_scheduler() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    let proxy = cluster.broker().proxy();
    let run = cluster.cli(&["run", "-c", TWO_HALVES]).via(&proxy).spawn();
    let job = only_job(&cluster).to_string();
    let logs = cluster.cli(&["logs", "-f", &job]).via(&proxy).spawn();
    // It says so once it is attached, as this job waits for the first.
    let (_, next) = submit(&cluster, &["--after", &job, "--", "true"]);
    let wait = cluster.cli(&["wait", &next]).via(&proxy).spawn();
    wait.wait_for_log("is pending");
    run.wait_for_stdout("before");
    logs.wait_for_stdout("before");

    proxy.refuse();
    scheduler.kill();
    cluster.write("go", "");
    run.wait_for_log("still trying");
    proxy.heal();
    scheduler.restart();

    assert_eq!(run.finish().success(), "before\nafter\n");
    assert_eq!(logs.finish().success(), "before\nafter\n");
    assert_eq!(wait.finish().success(), format!("job {next} succeeded\n"));
}

#[test]
fn run_prints_many_tasks_in_index_order() {
    let cluster = Cluster::start();
    let line =
        "[ $FAIRQ_TASK_INDEX != 7 ] || exit 5; [ $FAIRQ_TASK_INDEX != 9 ] || seq 2000; echo task $FAIRQ_TASK_INDEX";
    let output = cluster.run(&["run", "--array", "1-250", "-c", line]);
    let long: String = (1..=2000).map(|n| format!("{n}\n")).collect();
    let task = |n| format!("{}task {n}\n", if n == 9 { &long } else { "" });
    assert_eq!(output.stdout, (1..=250).filter(|n| *n != 7).map(task).collect::<String>());
    assert!(output.code == 5 && output.stderr.contains("task 7 failed"), "{}", output.stderr);
}

#[test]
fn run_prints_a_functions_results() {
    let cluster = Cluster::start();
    let input = r#"{"z":12345678901234567890123,"a":1}"#;
    assert_eq!(cluster.run(&["run", "--function", "echo", "--input", input]).success(), format!("{input}\n"));
    cluster.write("in.jsonl", "1\n\n{\"a\": []}\n\"x\"");
    assert_eq!(cluster.run(&["run", "--function", "echo", "--each", "in.jsonl"]).success(), "1\n{\"a\":[]}\n\"x\"\n");
}

#[test]
fn a_terminal_shows_a_progress_bar() {
    let cluster = Cluster::start();
    let task = "case $FAIRQ_TASK_INDEX in 0) exit 1;; 3) until [ -e go ]; do sleep 0.05; done;; esac";
    let (_, job) = submit(&cluster, &["--array", "0-3", "-c", task]);
    let on_terminal = format!("stty cols 100 rows 24; {} wait {job}", cluster.fairq().display());
    let wait = cluster.program("script").args(["-qefc", &on_terminal, "/dev/null"]).env("TERM", "xterm").spawn();

    wait.wait_for_stdout("3/4");
    wait.wait_for_stdout("1 running, 1 failed");
    cluster.write("go", "");
    assert_eq!(wait.finish().code, 1);
}

#[test]
fn a_flag_of_fairq_that_lands_in_the_command_is_pointed_out() {
    let cluster = Cluster::start();
    let late = cluster.run(&["run", "echo", "--gpus", "1"]);
    assert!(late.stdout == "--gpus 1\n" && late.stderr.contains("so --gpus goes to it"), "{late:?}");
    let pattern = cluster.run(&["run", "--collect", "out/a", "out/b", "--", "true"]).failure();
    assert!(pattern.contains(r#"the command begins at "out/b""#), "{pattern}");
    assert!(!cluster.run(&["run", "--", "echo", "--gpus", "--"]).stderr.contains("goes to it"));
}
