//! Job files and scripts, as people and Windows save them.

use crate::cli::submit;
use crate::harness::*;

const JSON: &str = r#"{
  "command": ["sh", "-c", "echo $PY $OK é $1", "sh", 1e-4],
  "memory": "1gib", "priority": "2",
  "env": {"PY": 3.10, "OK": "no"}
}
"#;
const TOML: &str = r#"# A comment.
command = ["sh", "-c", "echo $PY $OK é $1", "sh", 1e-4]
memory = "1G"
priority = 2
not_before = 2020-01-01T00:00:00Z

[env]
PY = 3.10
OK = "no"
"#;
const YAML: &str = r#"# A comment.
command: [sh, -c, echo $PY $OK é $1, sh, 1e-4]
memory: 1 GiB
priority: 2
env:
  PY: 3.10
  OK: no
"#;
const SCRIPT: &str = "#!/bin/sh\nPY=3.10\necho $PY no é \\\n  1e-4\n";

fn as_saved(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.into(),
        format!("\n{}", text.trim_end()).into(),
        windows.clone().into(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

#[test]
fn every_format_reads_alike_however_it_was_saved() {
    let cluster = Cluster::start();
    for (extension, text) in [("json", JSON), ("toml", TOML), ("YML", YAML), ("sh", SCRIPT)] {
        let files =
            as_saved(text).into_iter().enumerate().map(|(n, bytes)| cluster.write(format!("{n}.{extension}"), bytes));
        let ids = cluster.cli(&["submit", "-"]).args(files).stdin(&as_saved(text)[3]).run().success();
        assert_eq!(ids.lines().count(), 6);
        for id in ids.lines().map(|id| id.parse().unwrap()) {
            let job = cluster.wait(id);
            assert_eq!(cluster.stdout(id), "3.10 no é 1e-4\n", "{extension}: {job}");
            assert!(extension == "sh" || (job["memory"] == 1 << 30 && job["priority"] == 2), "{job}");
        }
    }
}

#[test]
fn a_list_goes_in_one_message_and_flags_override_it() {
    let cluster = Cluster::start();
    cluster.write("two.yaml", "- {key: a, command: echo $A$B, env: {A: 1, B: 2}}\n- {after: [a], command: echo $B}\n");
    cluster.write("two.toml", "[[jobs]]\ncommand = 'echo 1$B'\n[[jobs]]\nfunction = 'echo'\ninput = {n = 1.5}\n");

    let ids = cluster.run(&["submit", "two.yaml", "two.toml", "--env", "B=3"]).success();

    let ids: Vec<u64> = ids.lines().map(|id| id.parse().unwrap()).collect();
    let jobs: Vec<Value> = ids.iter().map(|id| cluster.wait(*id)).collect();
    assert_eq!(ids[..3].iter().map(|id| cluster.stdout(*id)).collect::<String>(), "13\n3\n13\n");
    assert_eq!(jobs[3]["tasks"][0]["result"], json!({"n": 1.5}));
}

#[test]
fn each_takes_a_value_from_every_line() {
    let cluster = Cluster::start();
    for (name, bytes) in
        as_saved("a b\n\n007  \n\u{feff}$(é)\n").map(|bytes| ("values.txt", bytes)).into_iter().chain([
            ("list.json", "[\n  \"a b\",\n  \"007\", \"$(é)\"\n]".into()),
            ("lines.jsonl", "\"a b\"\n\"007\"\n\"$(é)\"".into()),
        ])
    {
        cluster.write(name, bytes);
        let (id, _) = submit(&cluster, &["--each", name, "--function", "echo"]);
        let results: Vec<_> =
            cluster.wait(id)["tasks"].as_array().unwrap().iter().map(|task| task["result"].clone()).collect();
        assert_eq!(results, ["a b", "007", "$(é)"]);
    }
}

#[test]
fn an_input_reaches_its_task_as_it_was_spelled() {
    let cluster = Cluster::start();
    cluster.write("a.json", r#"{"each": [3.10, 1e-4, "007", true, {"n": 2.50}], "env": {"input": 1.10}}"#);
    cluster.write("a.toml", "each = [3.10, 1e-4, '007', true, {n = 2.50}]\nenv = {input = 1.10}");
    cluster.write("a.yaml", "each: [3.10, 1e-4, 007, true, {n: 2.50}]\nenv: {input: 1.10}");
    for file in ["a.json", "a.toml", "a.yaml"] {
        let (id, _) = submit(&cluster, &[file, "-c", "printf '%s ' $FAIRQ_INPUT $input"]);
        let job = cluster.wait(id);
        let seen: String = (0..5).map(|index| job["tasks"][index]["stdout_tail"].as_str().unwrap()).collect();
        assert_eq!(seen, r#"3.10 1.10 1e-4 1.10 007 1.10 true 1.10 {"n":2.50} 1.10 "#, "{file}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_name_and_the_cause_before_any_broker_is_needed() {
    let cluster = Cluster::new();
    let deep = format!("{{\"function\": \"echo\", \"input\": {}{}}}", "[".repeat(10_000), "]".repeat(10_000));
    let cases: &[(&str, &[u8], &str)] = &[
        ("unit.yaml", b"command: x\nmemory: 16\n", "has no unit"),
        ("typo.toml", b"command = 'x'\ngpu = 1\n", r#"did you mean "gpus""#),
        ("syntax.toml", b"command = 'x'\ngpus = = 1\n", "line 2"),
        ("syntax.json", b"{\n\"command\": \"x\",\n}", "line 3"),
        ("syntax.yaml", b"command: x\nenv: [\n", "line "),
        ("comment.json", b"// mine\n{}", r#"in "// mine""#),
        ("space.toml", b"command =\xC2\xA0'x'\n", r"\u{a0}"),
        ("tab.yaml", b"env:\n\tA: 1\n", r"\tA: 1"),
        ("two.yaml", b"command: x\n---\ncommand: y\n", "list"),
        ("twice.json", br#"{"command": "x", "gpus": 1, "gpus": 2}"#, "gpus is given twice"),
        ("twice.yaml", b"command: x\ngpus: 1\ngpus: 2\n", "gpus"),
        ("second.json", br#"[{"command": "x"}, {"command": "x", "gpus": -1}]"#, "job [1] of the list: gpus"),
        ("env.json", br#"{"command": "x", "env": ["A=1"]}"#, "env is"),
        ("array.yaml", b"command: x\narray: 100\n", "0-99"),
        ("latin1.yaml", b"name: x\ncommand: caf\xE9\n", "line 2 is not UTF-8"),
        ("empty.yaml", b"\n", "is empty"),
        ("words.yaml", b"just words\n", "not a job"),
        ("train.py", b"import torch\n", "#!"),
        ("deep.json", deep.as_bytes(), "nested"),
        ("deep.yaml", deep.as_bytes(), "line 1"),
    ];
    for (name, bytes, cause) in cases {
        cluster.write(name, bytes);
        let error = cluster.cli(&["submit", name]).without_env("FAIRQ_AMQP").run().failure();
        assert!(error.starts_with(&format!("fairq: {name}: ")) && error.contains(cause), "{error}");
    }
    for (arguments, cause) in [
        (&["python", "train.py"][..], "a command and its arguments go after --"),
        (&["absent.yaml"], "absent.yaml: No such file"),
        (&[], "nothing to run"),
        (&["--array", "9-1", "--", "true"], "array is \"9-1\""),
        (&["--function", "echo", "--input", "{a: 1}"], "is not JSON"),
        (&["--each", "empty.yaml", "--", "true"], "empty.yaml: it has no values"),
    ] {
        let error = cluster.cli(&["submit"]).args(arguments).without_env("FAIRQ_AMQP").run().failure();
        assert!(error.contains(cause), "{error}");
    }
}
