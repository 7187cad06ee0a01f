//! A task's output: its bytes, following it, and the caps on what a worker keeps.

use std::fs;

use crate::harness::*;
use crate::tasks::{output, until, with_worker};

#[test]
fn any_bytes_come_back_unchanged() {
    let cluster = Cluster::start();
    let mut rng = fastrand::Rng::with_seed(9);
    let bytes: Vec<u8> = b"\0\xff\xfe\r\n".iter().copied().chain((0..1_200_000).map(|_| rng.u8(..))).collect();
    let file = cluster.write("noise", &bytes);
    let id = cluster.submit(json!({"command": format!("cat '{}'; printf 'a\\0\\377' >&2", file.display())}));
    cluster.wait(id);
    assert!(cluster.logs(json!({"job": id})) == bytes);
    assert_eq!(cluster.logs(json!({"job": id, "stream": "stderr"})), b"a\0\xff");
}

#[test]
fn a_flood_of_output_keeps_its_start_and_end_and_marks_the_cut() {
    let (cluster, _) = with_worker(&["--max-log", "1MiB"]);
    let command = "echo first; head -c 500000000 /dev/zero; echo last; grep VmHWM /proc/$PPID/status >&2";
    let id = cluster.submit(json!({"command": command}));
    assert_eq!(cluster.wait(id)["state"], "succeeded");
    let log = cluster.stdout(id);
    let words = log.replace('\0', "");
    let cut: usize = words.split(' ').nth(1).unwrap().parse().unwrap();
    let mark = format!("\n[fairq: {cut} bytes of output were cut here]\n");
    assert_eq!(words, format!("first\n{mark}last\n"));
    assert_eq!(log.len() - mark.len() + cut, 500_000_011);

    let files = fs::read_dir(cluster.state_dir("w1").join("logs")).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() < (1 << 20) + 200);
    let keeper_kib: u64 = cluster.stderr(id).split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(keeper_kib < 100_000, "the keeper held the output in memory: {keeper_kib} KiB");
}

#[test]
fn a_follower_gets_output_while_the_task_runs_and_then_its_end() {
    let cluster = Cluster::start();
    let command = format!("{}; echo one; {}", until(&cluster, "speak"), until(&cluster, "end"));
    let id = cluster.submit(json!({"command": command}));
    cluster.wait_for_state(id, "running");
    let mut inbox = cluster.inbox();
    let mut follow = |offset: u64, then: &str| {
        inbox.send("request", json!({"op": "logs", "job": id, "offset": offset, "wait": 10}).to_string());
        assert!(inbox.receive_within(std::time::Duration::from_millis(200)).is_none(), "it did not wait");
        cluster.write(then, "");
        inbox.receive()
    };
    let first = follow(0, "speak");
    assert!(first["text"] == "one\n" && first["eof"] == false, "{first}");
    assert_eq!(follow(4, "end")["text"], "");
    cluster.wait(id);
    assert_eq!(cluster.request(json!({"op": "logs", "job": id, "offset": 4, "wait": 10}))["eof"], true);
}

#[test]
fn old_logs_and_scratch_are_deleted_but_never_a_running_tasks() {
    for caps in [&["--retention", "1s"][..], &["--max-logs", "150KiB", "--max-scratch", "150KiB"]] {
        let (cluster, _) = with_worker(caps);
        let write = "head -c 100000 /dev/urandom | tee data";
        let running = cluster.submit(json!({"command": format!("{write}; {}; test -s data", until(&cluster, "end"))}));
        eventually("it has written", || cluster.logs(json!({"job": running})).len(), |bytes| *bytes == 100_000);
        cluster.wait_for_state(cluster.submit(json!({"command": write})), "succeeded");

        let jobs_in = |folder| {
            let names =
                fs::read_dir(cluster.state_dir("w1").join(folder)).unwrap().map(|file| file.unwrap().file_name());
            names.map(|name| name.to_str().unwrap().split('.').next().unwrap().parse().unwrap()).collect::<Vec<u64>>()
        };
        eventually(
            "only the running task's are left",
            || ["logs", "scratch"].map(jobs_in),
            |left| *left == [[running]; 2],
        );
        assert_eq!(cluster.logs(json!({"job": running})).len(), 100_000);
        cluster.write("end", "");
        assert_eq!(cluster.wait(running)["state"], "succeeded");
        assert_eq!(output(&cluster, json!({"command": "echo still here"})), "still here\n");
    }
}
