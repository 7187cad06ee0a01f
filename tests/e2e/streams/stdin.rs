//! `--stdin`.

use std::io::Write;
use std::process::Stdio;

use super::*;
use crate::store::noise;
use crate::tasks::until;

#[test]
fn every_byte_goes_in_and_comes_back_with_its_end() {
    let cluster = Cluster::start();
    let bytes = noise(1, 20 << 20);
    let output = cluster.cli(&["run", "--stdin", "-c", "cat; echo said >&2; exit 4"]).stdin(&bytes).run();
    assert!(output.code == 4 && output.stdout_bytes == bytes && output.stderr.contains("said"), "{}", output.stderr);
    assert!(cluster.logs(json!({"job": 1})) == bytes);
    cluster.write("src/a b", "x");
    assert_eq!(line(&cluster, "tar c -C src . | fairq run --stdin -- tar t").run().success(), "./\n./a b\n");
    assert_eq!(cluster.run(&["run", "--stdin", "--", "wc", "-c"]).success(), "0\n");
    assert_eq!(line(&cluster, "(yes || true) | fairq run --stdin -- head -1").run().success(), "y\n");
    assert_eq!(cluster.cli(&["run", "--", "wc", "-c"]).stdin("unsent").run().success(), "0\n");
    assert_has(&cluster.run(&["run", "--stdin", "--retries", "1", "--", "cat"]).failure(), "can be read only once");

    let id = running(&cluster, json!({})).to_string();
    assert!(cluster.cli(&["exec", &id, "--stdin", "--", "cat"]).stdin(&bytes).run().stdout_bytes == bytes);
    assert_eq!(cluster.cli(&["exec", &id, "--stdin", "--", "read code; exit $code"]).stdin("9\n").run().code, 9);
}

#[test]
fn a_task_that_does_not_read_holds_back_the_writer() {
    let cluster = Cluster::start();
    let command = format!("{}; wc -c", until(&cluster, "go"));
    let run =
        line(&cluster, &format!("head -c 50000000 /dev/zero | tee sent | fairq run --stdin -c \"{command}\"")).spawn();
    let sent = || cluster.path("sent").metadata().map_or(0, |file| file.len());
    eventually("the window is full", sent, |sent| *sent > 1 << 20);
    assert_eq!(
        cluster.cli(&["run", "--stdin", "--", "cat"]).stdin(noise(1, 9 << 20)).run().stdout_bytes.len(),
        9 << 20
    );
    assert!(sent() < 5 << 20, "{}", sent());
    cluster.write("go", "");
    assert_eq!(run.finish().success(), "50000000\n");
}

#[test]
fn a_task_never_takes_a_part_of_its_input_for_the_whole() {
    let cluster = Cluster::start();
    let start = |id: u64| {
        let mut command = cluster.command(cluster.fairq());
        command
            .args(["run", "--stdin", "-c", "cat; touch whole"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut run = command.spawn().unwrap();
        run.stdin.as_mut().unwrap().write_all(b"part\n").unwrap();
        eventually(
            "it has read",
            || cluster.try_request(json!({"op": "logs", "job": id}))["text"].take(),
            |text| *text == "part\n",
        );
        run
    };
    let mut requeued = start(1);
    cluster.run(&["requeue", "1"]).success();
    assert_eq!(cluster.wait(1)["reason"]["code"], "stdin_lost");

    let mut left = start(2);
    assert_has(&cluster.run(&["attach", "2"]).failure(), "has a client already");
    drop(left.stdout.take());
    // A child that another test is starting holds the pipe open for a moment, so one line may not find it closed.
    eventually("it has left", || left.stdin.as_mut().unwrap().write_all(b"more\n").is_err(), |has_left| *has_left);
    assert_eq!(cluster.wait(2)["reason"]["code"], "stdin_lost");
    for run in [&mut requeued, &mut left] {
        assert!(!eventually("it exits", || run.try_wait().unwrap(), Option::is_some).unwrap().success());
    }
    assert!(!cluster.path("whole").exists());
}

#[test]
fn ctrl_c_on_a_pipeline_is_not_the_end_of_stdin() {
    let cluster = Cluster::start();
    running(&cluster, json!({"cwd": cluster.path("")}));
    for command in ["exec 1", "run"] {
        let pipeline = format!("(echo begun; sleep 600) | fairq {command} --stdin -- 'cat; touch whole'");
        let mut screen = Screen::open(&cluster, &format!("trap : INT; {pipeline}"));
        assert_eq!(screen.expect("begun").press_here("\x03").finish(), 130);
        assert!(!cluster.path("whole").exists(), "{command}");
    }
}
