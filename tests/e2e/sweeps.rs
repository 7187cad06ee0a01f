//! Scripts with arguments and `#FAIRQ` lines, `--grid`, `--rows`, results and failures.

use crate::harness::*;
use crate::scheduling::{column, without_workers};
use crate::surprises::assert_has;
use crate::tasks::failure;

fn tasks(cluster: &Cluster, id: u64) -> Vec<Value> {
    cluster.wait(id);
    cluster.list(json!({"op": "tasks", "job": id}))
}

#[test]
fn a_scripts_own_lines_are_flags_and_the_command_line_wins() {
    let cluster = Cluster::start();
    let script = "\u{feff}#!/bin/sh\r\n# fairq runs this\r\n#FAIRQ --cpus 2 --name 'my job'  # why\r\n\r\n\
        #fairq -e A=1 -e B=2\r\n#FAIRQ --grid n=1,2\r\necho $A $B $1\r\n#FAIRQ --gpus 1\r\n";
    cluster.write("job.sh", script);
    let submitted = cluster.run(&["submit", "job.sh", "--cpus", "3", "-e", "B=4", "--", "n{n}"]);
    assert_eq!(
        submitted.stderr,
        "fairq: job.sh: line 8 is only a comment, since #FAIRQ lines end at the first line that is no comment\n"
    );
    assert_eq!(column(&tasks(&cluster, 1), "stdout_tail"), json!(["1 4 n1\n", "1 4 n2\n"]));
    let job = cluster.status(1);
    assert_eq!((&job["name"], &job["cpus"]), (&json!("my job"), &json!(3.0)));
    assert_eq!(cluster.run(&["run", "--script", "job.sh", "--array", "5", "--", "{index}"]).success(), "1 2 5\n");

    for (line, words) in
        [("--gpsu 1", "line 2: unexpected argument '--gpsu'"), ("-c 4", "use --cpus"), ("--name 'a", "line 2: a quote")]
    {
        cluster.write("bad.sh", format!("#!/bin/sh\n#FAIRQ {line}\ntrue"));
        assert_has(&cluster.run(&["submit", "bad.sh"]).failure(), words);
    }
}

#[test]
fn values_stay_data_in_arguments_shell_lines_and_scripts() {
    let cluster = Cluster::start();
    let values = ["two  words", "it's \"so\"", "$(touch pwned) `touch pwned`", "a;b *", "{v}", "=1+1", "007", "3.10"];
    let (grid, printed) = (format!("v={}", values.join(",")), values.map(|value| format!("<{value}>")).concat());
    let quoted = values.map(|value| format!("\"{}\";x\r\n;\r\n", value.replace('"', "\"\"")));
    cluster.write("Rows.CSV", format!("\u{feff}v;other\r\n{}", quoted.concat()));
    cluster.write("job.sh", "printf '<%s>' \"$@\"");
    for source in [["--grid", &grid], ["--rows", "Rows.CSV"]] {
        for program in
            [&["--", "printf", "<%s>", "{v}"][..], &["-c", "printf '<%s>' {v}"], &["--script", "job.sh", "--", "{v}"]]
        {
            assert_eq!(
                cluster.cli(&["run"]).args(source).args(program).run().success(),
                printed,
                "{source:?} {program:?}"
            );
        }
    }
    assert!(!cluster.path("pwned").exists());
    let refused = cluster.run(&["submit", "--grid", &grid, "--", "python3", "-c", "print('{v}')"]).failure();
    assert_has(&refused, "task 0 has a value for {v} that would be read as code");
    assert_has(&cluster.run(&["submit", "--grid", "lr=1", "--", "echo", "{lrr}"]).failure(), "did you mean \"lr\"?");
    assert_eq!(
        cluster.run(&["run", "--function", "echo", "--grid", "a=1", "--grid", "b=x"]).success(),
        "{\"a\":1,\"b\":\"x\"}\n"
    );
}

#[test]
fn results_stand_beside_their_inputs_in_every_format() {
    let cluster = Cluster::start();
    let line = r#"[ {n} = 2 ] && exit 1; printf '{"loss": -%s, "note": "=cmd|%s"}' {n} {n} > "$FAIRQ_RESULT_FILE""#;
    cluster.run(&["submit", "--grid", "n=1,2,3", "--grid", "model=a b", "-c", line]).success();
    cluster.wait(1);
    let csv =
        "index,state,n,model,loss,note\n0,succeeded,1,a b,-1,'=cmd|1\n1,failed,2,a b,,\n2,succeeded,3,a b,-3,'=cmd|3\n";
    assert_eq!(cluster.run(&["results", "1", "--csv"]).success(), csv);
    let table = "index  state   n  model\n1      failed  2  a b\n";
    assert_eq!(cluster.run(&["results", "1", "--state", "failed"]).success(), table);
    let last = json!({"index": 2, "state": "succeeded", "input": {"n": 3, "model": "a b"}, "result": {"loss": -3, "note": "=cmd|3"}});
    assert_eq!(cluster.run(&["results", "1", "--json"]).json()["results"][2], last);

    let many = cluster.submit(json!({"function": "echo", "each": Vec::from_iter(0..9000)}));
    cluster.wait(many);
    let expected = String::from_iter((0..9000).map(|index| format!("{index},succeeded,{index},{index}\n")));
    assert!(
        cluster.run(&["results", &many.to_string(), "--csv"]).success()
            == format!("index,state,input,result\n{expected}")
    );
    let endless = cluster.submit(json!({"command": "sleep 600", "array": "0-"}));
    assert_has(&cluster.run(&["results", &endless.to_string()]).stderr, "more results may come");
}

#[test]
fn a_result_that_cannot_be_taken_fails_its_task_and_none_passes_to_the_next() {
    let cluster = Cluster::start();
    for (line, code, words) in [
        (r#"echo '{"loss": NaN}' > $FAIRQ_RESULT_FILE"#, "result_invalid", r#"write null; it holds: {"loss": NaN}"#),
        ("ln -s /etc/passwd $FAIRQ_RESULT_FILE", "result_invalid", "can't be read"),
        ("mkfifo $FAIRQ_RESULT_FILE", "result_invalid", "not a plain file"),
        ("truncate -s 1T $FAIRQ_RESULT_FILE", "result_too_large", "the limit is 1MiB"),
    ] {
        assert_has(&failure(&cluster, json!({"command": line}), code), words);
    }
    let line =
        r"case $FAIRQ_TASK_INDEX in 0) printf '\357\273\277[1]\r\n';; 2) :;; *) exit;; esac > $FAIRQ_RESULT_FILE";
    let id = cluster.submit(json!({"command": line, "array": "0-2", "max_parallel": 1}));
    assert_eq!(column(&tasks(&cluster, id), "result"), json!([[1], null, null]));
}

#[test]
fn max_failures_stops_a_broken_sweep_also_after_a_takeover_and_counts_anew_at_a_retry() {
    let (cluster, scheduler) = without_workers("");
    let line = "[ -e mended ] || [ $FAIRQ_TASK_INDEX -lt 40 ]";
    let id = cluster.submit(
        json!({"command": line, "cwd": cluster.path(""), "array": "0-299", "max_parallel": 1, "max_failures": 3}),
    );
    scheduler.kill();
    scheduler.restart();
    cluster.worker("w1").start();
    let job = cluster.wait(id);
    assert_eq!(job["counts"], json!({"pending": 0, "running": 0, "succeeded": 40, "failed": 3, "cancelled": 257}));
    assert!(job["state"] == "failed" && job["tasks"][43]["reason"]["code"] == "max_failures", "{job}");
    assert_has(job["reason"]["message"].as_str().unwrap(), "max_failures cancelled the rest");

    cluster.run(&["retry", "1", "--tasks", "100-199"]).success();
    assert_eq!(cluster.wait(id)["counts"]["failed"], 6);
    cluster.write("mended", "");
    cluster.run(&["retry", "1"]).success();
    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 300);
}

#[test]
fn equal_failures_are_shown_once_and_a_tail_is_cut_at_a_line() {
    let cluster = Cluster::start();
    let line =
        "case {n} in 0) exit;; 4) seq 300000; exit 2;; esac; echo starting {n} >&2; echo 'no such model' >&2; exit 1";
    cluster.run(&["submit", "--grid", "n=0,1,2,3,4,5", "-c", line]).success();
    cluster.wait(1);
    assert_eq!(
        cluster.run(&["logs", "1", "--failed", "--tail", "1"]).success(),
        "==> 4 tasks (1-3,5): exited with code 1\n==> input of task 1: {\"n\":1}\nno such model\n\n\
         ==> task 4: exited with code 2\n==> input of task 4: {\"n\":4}\n300000\n"
    );
    let last = |count: u64| String::from_iter((300_001 - count..=300_000).map(|number| format!("{number}\n")));
    assert!(
        cluster
            .run(&["logs", "1", "--failed", "--tail", "1000"])
            .success()
            .contains(&format!("4}}\n{}\n==>", last(1000)))
    );
    for count in [0, 2, 200_000] {
        assert!(cluster.run(&["logs", "1", "--task", "4", "--tail", &count.to_string()]).success() == last(count));
    }
}

#[test]
fn output_goes_to_the_named_files_too() {
    let cluster = Cluster::start();
    let (out, err) = ("logs/{name}.{job}.{index}.out", "logs/{index}.{attempt}.err");
    cluster.write("logs/.._a.1.0.out", "of an earlier run\n");
    let line = "echo out $FAIRQ_ATTEMPT; echo err >&2; [ $FAIRQ_ATTEMPT = 2 ]";
    cluster
        .run(&[
            "submit",
            "--name",
            "../a",
            "--array",
            "0-1",
            "--retries",
            "1",
            "--stdout",
            out,
            "--stderr",
            err,
            "-c",
            line,
        ])
        .success();
    assert_eq!(cluster.wait(1)["state"], "succeeded");
    assert_eq!(["logs/.._a.1.0.out", "logs/1.2.err"].map(|file| cluster.read(file)), ["out 1\nout 2\n", "err\n"]);
    assert_eq!(cluster.stdout(1), "out 2\n");
    cluster.run(&["run", "--stdout", "new/both", "--stderr", "new/both", "-c", "echo a; echo a >&2"]).success();
    assert_eq!(cluster.read("new/both"), "a\na\n");

    assert_has(
        &failure(&cluster, json!({"command": "true", "stdout": "/etc/passwd/x"}), "output_file"),
        "/etc/passwd/x",
    );
    assert_has(
        &failure(&cluster, json!({"command": "echo a; sleep 600", "stdout": "/dev/full"}), "output_file"),
        "No space",
    );
    assert_eq!(cluster.worker_view("w1")["state"], "ready");
    for (path, words) in [("all.out", "put {index} in it"), ("{lr}.out", "only {job}")] {
        assert_has(&cluster.run(&["submit", "--array", "0-1", "--stdout", path, "--", "true"]).failure(), words);
    }
}
