//! `collect`, `get` and `inputs`.

use super::*;
use crate::surprises::assert_has;
use crate::tasks::until;

#[test]
fn run_brings_the_files_back_however_the_attempt_ends() {
    let cluster = Cluster::start();
    cluster.write("app/in.bin", noise(1, (2 << 20) + 1));
    for (name, end, flags, code) in [
        ("succeeded", "true", &[][..], 0),
        ("failed", "exit 3", &[], 3),
        ("killed", "kill -9 $$", &[], 137),
        ("late", "sleep 600", &["--time-limit", "1s"], 143),
    ] {
        let line =
            format!("mkdir -p out/deep; cp in.bin out/deep/{name}; chmod 750 out/deep/{name}; touch other; {end}");
        let output = in_app(&cluster, &["run", "--upload", "--collect", "out/**", "-c", &line]).args(flags).run();
        assert_eq!(output.code, code, "{}", output.stderr);
        assert_eq!(
            shell(&cluster, &format!("cmp in.bin out/deep/{name}; stat -c %a out/deep/{name}; ls")),
            "750\nin.bin\nout\n"
        );
    }
    let id = submit_app(&cluster, &["--collect", "*.txt", "-c", "echo so far > a.txt; echo ready; sleep 600"]);
    eventually("it has written", || cluster.stdout(id), |said| said == "ready\n");
    assert_has(&cluster.run(&["get", &id.to_string()]).failure(), "has stored no files yet");
    cluster.cancel(id);
    cluster.wait(id);
    cluster.run(&["get", &id.to_string(), "got"]).success();
    assert_eq!(cluster.read("got/a.txt"), "so far\n");
}

#[test]
fn a_file_that_the_user_changed_meanwhile_stays() {
    let cluster = Cluster::start();
    shell(&cluster, "echo old > edited; echo old > untouched");
    let line = format!("for name in edited untouched made; do echo job > $name; done; {}", until(&cluster, "go"));
    let run = in_app(&cluster, &["run", "--upload", "--collect", "*", "-c", &line]).spawn();
    eventually("it is submitted", || cluster.list(json!({"op": "jobs"})).len(), |jobs| *jobs == 1);
    cluster.wait_for_state(1, "running");
    shell(&cluster, "echo mine > edited; echo mine > made; touch ../go");
    assert_has(&run.finish().stderr, "edited here differs from the job's and stays");
    let expected = "edited:mine\nedited.job-1:job\nmade:mine\nmade.job-1:job\nuntouched:job\n";
    assert_eq!(shell(&cluster, "grep '' *"), expected);
    assert_eq!(in_app(&cluster, &["get", "1", "--json"]).run().json()["kept"], json!(["edited", "made"]));
    assert_eq!(shell(&cluster, "grep '' *"), expected);
    // A rerun is younger than the edit, and its snapshot older.
    cluster.run(&["rerun", "1"]).success();
    succeeds(&cluster, 2);
    in_app(&cluster, &["get", "2"]).run().success();
    assert_eq!(shell(&cluster, "cat edited edited.job-2"), "mine\njob\n");
    in_app(&cluster, &["get", "1", "--force"]).run().success();
    assert_eq!(shell(&cluster, "cat edited made"), "job\njob\n");
}

#[test]
fn a_pattern_that_matches_nothing_is_said_and_a_job_without_an_upload_collects_too() {
    let cluster = Cluster::start();
    let output = in_app(&cluster, &["run", "--collect", "*.png", "--collect", "a.txt", "-c", "echo a > a.txt"]).run();
    assert_has(&output.stderr, "the pattern \"*.png\" of collect matched no file");
    output.success();
    assert_eq!(shell(&cluster, "grep -H '' *"), "a.txt:a\n");
    assert_has(&cluster.run(&["status", "1"]).success(), "matched no file");
    assert_has(&cluster.run(&["files", "1"]).success(), "a.txt");
    cluster.run(&["run", "--", "true"]).success();
    assert_has(&cluster.run(&["get", "2"]).failure(), "has no --collect");
    for (pattern, cause) in [("../x", "`..`"), ("/etc/*", "is absolute"), ("a[", "is no pattern")] {
        assert_has(&cluster.run(&["run", "--collect", pattern, "--", "true"]).failure(), cause);
    }
}

#[test]
fn each_task_of_an_array_and_each_member_of_a_gang_has_its_own_files() {
    let cluster = Cluster::start();
    cluster.worker("w2").start();
    cluster.write("app/word", "task");
    let line = "echo $(cat word) $FAIRQ_TASK_INDEX > out";
    let array = submit_app(&cluster, &["--array", "1-40", "--collect", "out", "-c", line]);
    succeeds(&cluster, array);
    cluster.run(&["get", &array.to_string(), "all"]).success();
    (1..=40).for_each(|index| assert_eq!(cluster.read(format!("all/{index}/out")), format!("task {index}\n")));
    cluster.run(&["get", &array.to_string(), "one", "--task", "7"]).success();
    assert_eq!((cluster.read("one/out").as_str(), files_in(&cluster.path("one")).len()), ("task 7\n", 1));
    assert_has(&cluster.run(&["get", &array.to_string(), "--task", "0"]).failure(), "task 0 of job 1 has no files");

    in_app(&cluster, &["run", "--upload", "--nodes", "2", "--collect", "out", "-c", line]).run().success();
    assert_eq!(shell(&cluster, "cat 0/out 1/out"), "task 0\ntask 1\n");

    let in_one_folder =
        |pattern| cluster.run(&["run", "--array", "0-1", "--collect", pattern, "-c", "touch n$FAIRQ_TASK_INDEX"]);
    assert_has(&in_one_folder("n*").failure(), "would take the other tasks' files too");
    in_one_folder("n{index}").success();
    assert_eq!(files_in(&cluster.path("1")), [cluster.path("1/n1")]);
}

#[test]
fn inputs_bring_the_files_of_earlier_jobs_and_wait_for_them() {
    let cluster = Cluster::start();
    let pipeline = "
- {name: report, files: ., inputs: {scores: train, data: prepare}, command: 'cat title data/set scores/*/score > report', collect: report}
- {name: prepare, command: 'echo set > set', files: ., collect: set}
- {name: split, array: 0-2, inputs: {data: prepare}, command: 'echo $(cat data/set) $FAIRQ_TASK_INDEX > part', collect: part}
- {name: train, array: 0-2, inputs: {.: split}, after: {name: split, on: each}, command: 'cp part score', collect: score}";
    cluster.write("app/pipeline.yaml", pipeline);
    cluster.write("app/title", "title\n");
    cluster.write("app/scores/9/score", "stale\n");
    in_app(&cluster, &["run", "pipeline.yaml"]).run().success();
    assert_has(&cluster.stderr(1), "the input scores takes the place of the upload's folder");
    cluster.run(&["get", "1", "got"]).success();
    assert_eq!(cluster.read("got/report"), "title\nset\nset 0\nset 1\nset 2\n");
    assert_eq!(cluster.run(&["run", "--inputs", "old=2", "--", "cat", "old/set"]).success(), "set\n");

    assert_has(&cluster.run(&["run", "--inputs", "x=5", "--", "true"]).failure(), "has no `collect`");
    assert_has(
        &cluster.run(&["run", "--user", "bo", "--inputs", "x=2", "--", "true"]).failure(),
        "files stay with their user",
    );
    cluster.run(&["files", "2", "--remove"]).success();
    assert_has(&cluster.run(&["run", "--inputs", "old=2", "--", "true"]).failure(), "no longer in the file store");
}

#[test]
fn a_program_uploads_and_downloads_over_http() {
    let cluster = Cluster::new();
    let visitor = cluster.scheduler().start().http();
    cluster.worker("w1").start();
    let http = visitor.as_owner(&cluster);
    let put = |bytes: String| http.post("/api/v1/blobs", bytes).expect(200).json()["digest"].take();
    let blob = put("hello".into());
    let tree = put(json!({"entries": [{"path": "in.txt", "size": 5}], "blobs": [[blob, 5]]}).to_string());
    let job = json!({"files": tree, "command": "mkdir out; tr a-z A-Z < in.txt > 'out/<a b>.html'", "collect": "out"});
    succeeds(&cluster, http.post("/api/v1/jobs", job).json()["id"].as_u64().unwrap());

    let path = "/api/v1/jobs/1/files/0/out/%3Ca%20b%3E.html";
    let file = http.get(path).expect(200);
    assert_eq!((file.text.as_str(), file.header("content-type")), ("HELLO", "application/octet-stream"));
    assert_eq!(http.get(&format!("/api/v1/blobs/{}", blob.as_str().unwrap())).text, "hello");
    let tree = http.get("/api/v1/jobs/1/files").expect(200).json()["files"][0]["digest"].take();
    assert_eq!(http.get(&format!("/api/v1/blobs/{}", tree.as_str().unwrap())).json()["entries"][1]["size"], 5);
    visitor.get(path).expect(401);
    http.get("/api/v1/jobs/1/files/0/in.txt").expect(404);
    http.get("/api/v1/blobs/xyz").expect(400);
    http.post("/api/v1/blobs", "x".repeat((1 << 20) + 1)).expect(413);
}
