//! The commands that people type.

use crate::harness::*;

/// Runs `fairq submit`, whose stdout must be one id.
#[track_caller]
pub fn submit(cluster: &Cluster, arguments: &[&str]) -> (u64, String) {
    let id = cluster.cli(&["submit"]).args(arguments).run().success();
    (id.trim_end().parse().unwrap(), id.trim_end().to_owned())
}

/// The words of the line that starts with `first`.
#[track_caller]
fn row<'a>(table: &'a str, first: &str) -> Vec<&'a str> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|words| words.first() == Some(&first)).unwrap_or_else(|| panic!("no {first} in\n{table}"))
}

#[test]
fn a_job_takes_the_callers_name_directory_and_virtualenv() {
    let cluster = Cluster::start();
    let run = |flags: &[&str]| {
        let line = r#"echo "$PWD|$VIRTUAL_ENV|$OTHER|$FAIRQ_AMQP$FAIRQ_REDIS""#;
        let run = cluster.cli(&["run", "-c", line]).args(flags).env("USER", "ana").env("FAIRQ_REDIS", "redis://:x@h");
        run.env("VIRTUAL_ENV", "/venv").env("OTHER", "o").run().success()
    };
    let here = cluster.path("").display().to_string();

    assert_eq!(run(&[]), format!("{here}|/venv||\n"));
    assert_eq!(run(&["--export", "all"]), format!("{here}|/venv|o|\n"));
    assert_eq!(run(&["--export", "none", "--cwd", "/"]), "/|||\n");
    assert_eq!(run(&["--env", "OTHER", "-e", "VIRTUAL_ENV=a=b"]), format!("{here}|a=b|o|\n"));
    assert!(cluster.list(json!({"op": "jobs"})).iter().all(|job| job["user"] == "ana"));
}

#[test]
fn only_a_directory_that_was_asked_for_must_exist_on_the_worker() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let gone = cluster.write("gone/file", "").with_file_name("");
    let implied = cluster.cli(&["submit", "--", "true"]).current_dir(&gone).run().success();
    let (asked, _) = submit(&cluster, &["--cwd", "gone", "--", "true"]);
    std::fs::remove_dir_all(gone).unwrap();
    cluster.worker("w1").start();

    assert_eq!(cluster.wait(implied.trim().parse().unwrap())["state"], "succeeded");
    assert_eq!(cluster.wait(asked)["reason"]["code"], "cwd_missing");
}

#[test]
fn where_identity_is_required_the_broker_login_is_the_user() {
    let cluster = Cluster::new();
    cluster.scheduler().config("require_identity = true\nadmins = ['ops']").start();
    let id = cluster.cli(&["submit", "--", "true"]).env("USER", "ana").run().success();
    assert_eq!(cluster.status(id.trim().parse().unwrap())["user"], "fairq");
}

#[test]
fn flags_become_the_jobs_fields_and_json_prints_the_answer() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let flags = "--name n --key k --priority -3 --cpus 0.5 --memory 2g --gpu-memory 1GiB --time-limit 1:30:00 -- true";
    let first = cluster.cli(&["submit", "--json"]).args(flags.split(' ')).run();
    let id = first.json()["id"].as_u64().unwrap();
    assert!(first.stderr.contains("warning"), "no worker could hold it: {}", first.stderr);

    let answer = cluster.run(&["status", "k", "--json"]).json();
    let expected = json!({"id": id, "name": "n", "key": "k", "priority": -3, "cpus": 0.5, "memory": 2u64 << 30,
        "gpus": 1, "gpu_memory": 1 << 30, "time_limit": 5400.0});
    assert_eq!(answer["ok"], true);
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&answer["job"][field], value, "{field}");
    }
    assert_eq!(submit(&cluster, &flags.split(' ').collect::<Vec<_>>()).0, id, "a repeat gives the first job");
    let missing = cluster.run(&["status", "999", "--json"]);
    assert_eq!((missing.code, &missing.json()["error"]["code"]), (1, &json!("not_found")));
}

#[test]
fn bash_completes_commands_and_flags() {
    let cluster = Cluster::new();
    cluster.write("fairq.bash", cluster.run(&["completions", "bash"]).success());
    let complete = r#". fairq.bash; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _fairq fairq "${@: -1}" "${@: -2:1}"
        echo "${COMPREPLY[@]}""#;
    let offered =
        |line: &str| cluster.program("bash").args(["-c", complete, "-"]).args(line.split(' ')).run().success();
    assert_eq!(offered("fairq summ"), "summary\n");
    assert_eq!(offered("fairq run --gpu-me"), "--gpu-memory\n");
}

#[test]
fn wait_exits_zero_only_if_every_job_succeeds() {
    let cluster = Cluster::start();
    let (_, good) = submit(&cluster, &["--", "true"]);
    let (_, bad) = submit(&cluster, &["--", "false"]);
    let (_, after) = submit(&cluster, &["--after", &format!("{good},{bad}"), "--", "true"]);

    assert_eq!(cluster.run(&["wait", &good]).success(), format!("job {good} succeeded\n"));
    let all = cluster.run(&["wait", &bad, &after, &good]);
    assert_eq!((all.code, all.stdout.lines().count()), (1, 3));
    assert!(all.stdout.contains(&format!("job {after} is cancelled: job {bad}")), "{}", all.stdout);
    assert!(cluster.run(&["wait", "999"]).failure().contains("999"));
}

#[test]
fn status_shows_every_attempt_and_retry_adds_one() {
    let cluster = Cluster::start();
    let (id, job) = submit(&cluster, &["-c", "echo try $FAIRQ_ATTEMPT; echo err >&2; exit $((4 - 2 * FAIRQ_ATTEMPT))"]);
    cluster.wait(id);
    cluster.run(&["retry", &job]).success();
    cluster.run(&["wait", &job]).success();

    let status = cluster.run(&["status", &job]).success();
    assert_eq!(row(&status, "State"), ["State", "succeeded"]);
    let attempts: Vec<&str> = status.lines().skip_while(|line| !line.contains("ATTEMPT")).skip(1).collect();
    assert!(attempts[0].contains("failed") && attempts[0].contains("code 2"), "{status}");
    assert!(attempts[1].contains("succeeded") && attempts[1].contains("w1"), "{status}");

    let latest = cluster.run(&["logs", &job]);
    assert_eq!((&*latest.stdout, &*latest.stderr), ("try 2\n", "err\n"));
    assert_eq!(cluster.run(&["logs", &job, "--attempt", "1"]).success(), "try 1\n");
    assert_eq!(cluster.run(&["logs", &job, "--stream", "stderr"]).success(), "err\n");
    assert_eq!(cluster.run(&["logs", &job, "--json"]).json()["text"], "try 2\n");
}

#[test]
fn update_and_cancel_change_waiting_jobs() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (id, job) = submit(&cluster, &["--", "true"]);

    let logs = cluster.run(&["logs", &job]);
    assert!(logs.stderr.contains(&format!("no output yet; job {job} is pending")), "{}", logs.stderr);
    let updated = cluster.run(&["update", &job, "--priority", "-2", "--time-limit", "90m", "--hold"]).success();
    assert_eq!(updated, format!("job {job}: queue default, priority -2, time limit 1h 30m, held\n"));
    cluster.run(&["update", &job, "--release"]).success();
    assert_eq!(cluster.status(id)["hold"], false);

    assert!(cluster.run(&["cancel", "999", &job]).failure().contains("999"));
    assert_eq!(cluster.status(id)["state"], "cancelled", "a bad id doesn't spare the next");
    assert!(cluster.run(&["wait", &job]).stdout.starts_with(&format!("job {job} is cancelled by ")));
}

#[test]
fn drain_can_wait_for_a_workers_tasks() {
    let cluster = Cluster::start();
    let (id, _) = submit(&cluster, &["-c", "until [ -e go ]; do sleep 0.05; done"]);
    cluster.wait_for_state(id, "running");

    let drain = cluster.cli(&["drain", "--wait", "w1"]).spawn();
    drain.wait_for_stdout("worker w1 is draining");
    assert_eq!(row(&cluster.run(&["workers"]).success(), "w1")[1], "draining");
    assert!(drain.is_running());
    cluster.write("go", "");
    drain.finish().success();

    assert_eq!(cluster.status(id)["state"], "succeeded");
    assert_eq!(row(&cluster.run(&["workers"]).success(), "w1")[1], "drained");
    assert_eq!(cluster.run(&["resume", "w1"]).success(), "worker w1 is ready\n");
}

#[test]
fn tables_show_what_is_booked_and_by_whom() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").args(["--fake-gpus", "2x24GiB:A10"]).start();
    let (id, job) = submit(&cluster, &["--user", "ana", "--gpu-memory", "12GiB", "--", "sleep", "600"]);
    cluster.wait_for_state(id, "running");
    let table = |arguments: &[&str]| cluster.run(arguments).success();

    assert_eq!(row(&table(&["jobs"]), &job)[1..5], ["sleep", "ana", "default", "running"]);
    assert_eq!(row(&table(&["workers"]), "w1")[1..7], ["ready", "1/4", "0B/8GiB", "0.5/2", "A10", "(fake)"]);
    assert!(table(&["workers", "--gpus"]).contains("12GiB/24GiB"));
    assert_eq!(row(&table(&["summary"]), "GPUs").join(" "), "GPUs 2 (2 fake): 1 in use, 1 free");
    assert_eq!(row(&table(&["users"]), "ana")[1..3], ["1", "100%"]);
}

#[test]
fn lists_are_joined_across_pages_and_say_where_they_stop() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let ids = cluster.submit_all((0..60).map(|n| json!({"command": "true", "user": format!("u{}", n % 20)})));
    let array = cluster.submit(json!({"command": "true", "array": "1-10050"})).to_string();

    let jobs = cluster.run(&["jobs"]);
    assert_eq!(jobs.stdout.lines().count(), 51);
    assert!(jobs.stderr.contains("--all"), "{}", jobs.stderr);
    let own = cluster.run(&["jobs", "--user", "u0", "--json"]).json();
    let own: Vec<_> = own["jobs"].as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect();
    assert_eq!(own, [ids[40], ids[20], ids[0]]);
    let tasks = cluster.run(&["tasks", &array, "--all", "--json"]).json();
    assert!(tasks["tasks"].as_array().unwrap().iter().map(|task| task["index"].as_u64().unwrap()).eq(1..=10050));
}

#[test]
fn rejected_messages_are_listed_as_harmless_text() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.publish("submit", "\x1b[2Jnonsense");

    let look = || cluster.run(&["jobs", "--rejected"]).success();
    let table = eventually("it is listed", look, |table| table.contains("not JSON"));
    assert!(table.contains(r"\u{1b}[2Jnonsense") && !table.contains('\x1b'), "{table}");
}

#[test]
fn a_missing_broker_or_scheduler_is_named() {
    let cluster = Cluster::new();
    let unset = cluster.cli(&["jobs"]).without_env("FAIRQ_AMQP").run().failure();
    assert!(unset.contains("no broker is set") && unset.contains("fairq dev"), "{unset}");

    let proxy = cluster.broker().proxy();
    proxy.refuse();
    let password = proxy.url().rsplit([':', '@']).nth(2).unwrap();
    for command in [&["jobs"][..], &["run", "true"], &["wait", "1"], &["logs", "-f", "1"]] {
        let no_broker = cluster.cli(command).via(&proxy).run().failure();
        assert!(
            no_broker.contains("can't connect to the RabbitMQ broker") && !no_broker.contains(password),
            "{no_broker}"
        );
        let no_scheduler = cluster.run(command).failure();
        assert!(no_scheduler.contains("no scheduler"), "{no_scheduler}");
    }

    cluster.scheduler().start().kill();
    let dead = cluster.run(&["submit", "--", "true"]).failure();
    assert!(dead.contains("is up, but no scheduler"), "{dead}");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let cluster = Cluster::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = cluster.command(cluster.fairq()).args(["completions", "bash"]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]));
}

#[test]
fn the_scheduler_hides_its_redis_password_and_refuses_an_http_address_without_a_port() {
    let cluster = Cluster::new();
    let help = cluster.cli(&["scheduler", "--help"]).env("FAIRQ_REDIS", "redis://:hunter2@h").run().success();
    assert!(help.contains("FAIRQ_REDIS") && !help.contains("hunter2"), "{help}");
    assert!(cluster.scheduler().args(["--http", "127.0.0.1"]).run().failure().contains("write a port"));
}

#[test]
fn cancel_and_retry_take_some_of_a_jobs_tasks() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (_, job) = submit(&cluster, &["--array", "0-9", "--", "true"]);

    cluster.run(&["cancel", &job, "--tasks", "2-5"]).success();
    cluster.run(&["retry", &job, "--tasks", "3-4"]).success();

    let cancelled = cluster.run(&["tasks", &job, "--state", "cancelled"]).success();
    let indices: Vec<_> = cancelled.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(indices, ["2", "5"]);
    assert_eq!(row(&cluster.run(&["status", &job]).success(), "Tasks").join(" "), "Tasks 8 pending, 2 cancelled");
}

#[test]
fn habits_from_slurm_get_a_hint() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.write("plain.sh", "#!/bin/sh\necho '#SBATCH'\n");
    cluster.write("batch.sh", "#!/bin/sh\r\n#SBATCH --gres=gpu:1\r\ntrue\r\n");
    for way in [&["submit", "batch.sh"][..], &["submit", "--script", "batch.sh"]] {
        let output = cluster.run(way);
        assert!(output.stderr.contains("batch.sh: #SBATCH lines are only comments"), "{}", output.stderr);
        output.success();
    }
    assert!(!cluster.run(&["submit", "plain.sh"]).stderr.contains("SBATCH"));
    assert!(cluster.run(&["run", "-c", "8", "python", "train.py"]).failure().contains("--cpus"));
    assert!(cluster.run(&["submit", "--array", "0-9%2", "plain.sh"]).failure().contains("max_parallel"));
}
