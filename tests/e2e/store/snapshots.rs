//! `--upload`.

use super::*;
use crate::scheduling::without_workers;
use crate::surprises::assert_has;

const DESCRIBE: &str = "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec cksum {} + | LC_ALL=C sort | od -c";
const LIST: &str = "find . -type f | LC_ALL=C sort | xargs";

#[test]
fn a_task_starts_in_a_private_copy_of_the_folder_as_it_was_at_submission() {
    let (cluster, _scheduler) = without_workers("");
    cluster.write("app/data/large.bin", noise(1, (3 << 20) + 5));
    shell(
        &cluster,
        r#"mkdir -p empty/inner closed; echo 'echo ran' > tool; chmod 751 tool; : > nothing; chmod 400 nothing
        echo x > closed/x; chmod 555 closed; ln -s data/large.bin link; ln -s missing dangling; ln -s data folder
        for name in 'a b' -rf '$(x)' 'é' "$(printf 'not\377utf')" "$(printf 'two\nlines')" 'back\slash'; do echo "$name" > "./$name"; done"#,
    );
    let expected = shell(&cluster, DESCRIBE);
    let line = format!("{DESCRIBE}; echo changed > tool; rm data/large.bin");
    let id = submit_app(&cluster, &["--array", "0-1", "--cpus", "4", "-c", &line]);
    shell(&cluster, "chmod 755 closed; rm -r ./*; echo later > tool");
    cluster.worker("w1").start();
    succeeds(&cluster, id);
    for task in [0, 1] {
        assert_eq!(String::from_utf8(cluster.logs(json!({"job": id, "task": task}))).unwrap(), expected);
    }
    let again: u64 = cluster.run(&["rerun", &id.to_string()]).success().trim().parse().unwrap();
    succeeds(&cluster, again);
    assert_eq!(cluster.stdout(again), expected);
}

#[test]
fn only_what_is_missing_is_sent_and_a_worker_fetches_it_once() {
    let cluster = Cluster::start();
    cluster.write("app/large.bin", noise(1, 4 << 20));
    (0..500).for_each(|number| drop(cluster.write(format!("app/src/{number}.py"), noise(number, 2000))));
    let first = in_app(&cluster, &["run", "--upload", "--array", "0-19", "--", "test", "-s", "src/499.py"]).run();
    assert_has(&first.stderr, "uploaded 501 files of 5MiB");
    first.success();
    let received = usage(&cluster, "received");
    assert_eq!(usage(&cluster, "sent"), received);

    assert_has(&in_app(&cluster, &["run", "--upload", "--", "true"]).run().stderr, "which the cluster had already");
    cluster.write("app/src/250.py", "new");
    assert_eq!(in_app(&cluster, &["run", "--upload", "--", "cat", "src/250.py"]).run().success(), "new");
    let more = usage(&cluster, "received") - received;
    assert!(more < 600_000, "{more}");
    assert_eq!(usage(&cluster, "sent"), received + more);
}

#[test]
fn ignore_files_apply_as_people_save_them_and_a_task_that_misses_a_file_gets_a_hint() {
    let cluster = Cluster::start();
    shell(
        &cluster,
        "mkdir -p .git env/bin lib/__pycache__ data; touch .git/HEAD env/pyvenv.cfg env/bin/python lib/__pycache__/a.pyc
        touch lib/a.py lib/b.tmp c.tmp data/train.csv run.log keep.log; echo '*.tmp' > lib/.gitignore",
    );
    cluster.write("app/.gitignore", "*.log\n");
    let rules = "# comment\r\ndata/\r\n!keep.log\r\n";
    let utf16 = Vec::from_iter(format!("\u{feff}{rules}").encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [format!("\u{feff}{rules}").into_bytes(), utf16] {
        cluster.write("app/.fairqignore", saved);
        let listed = in_app(&cluster, &["run", "--upload", "-c", LIST]).run().success();
        assert_eq!(listed, "./.fairqignore ./.gitignore ./c.tmp ./keep.log ./lib/.gitignore ./lib/a.py\n");
    }
    let missed = in_app(&cluster, &["run", "--upload", "--", "cat", "data/train.csv"]).run().failure();
    assert_has(&missed, "was left out of the upload");
    let other = in_app(&cluster, &["run", "--upload", "--", "cat", "other.csv"]).run().failure();
    assert!(!other.contains("left out"), "{other}");
    cluster.write("app/.fairqignore", "ok\n[z-a]\n");
    assert_has(&in_app(&cluster, &["run", "--upload", "--", "true"]).run().failure(), ".fairqignore, line 2");
}

#[test]
fn a_script_finds_its_neighbours_in_the_copy_also_from_a_job_file_and_a_schedule() {
    let cluster = Cluster::start();
    cluster.write("app/bin/job.py", "#!/usr/bin/env python3\nimport helper\n");
    cluster.write("app/bin/helper.py", "print('as submitted')");
    cluster.write("app/job.yaml", "command: python3 bin/job.py\nfiles: .\n");
    let held = [submit_app(&cluster, &[LATER, "bin/job.py"]), submit_app(&cluster, &[LATER, "job.yaml"])];
    in_app(&cluster, &["schedule", "add", "leap", "0 0 29 2 *", "job.yaml"]).run().success();
    cluster.write("app/bin/helper.py", "print('changed')");
    cluster.run(&["schedule", "run", "leap"]).success();
    for id in held {
        let_start(&cluster, id);
    }
    for id in 1..=3 {
        succeeds(&cluster, id);
        assert_eq!(cluster.stdout(id), "as submitted\n");
    }
}

#[test]
fn an_upload_that_is_too_large_is_refused_with_its_largest_paths_before_anything_is_sent() {
    let (cluster, _scheduler) = without_workers("max_upload = '1MiB'");
    cluster.write("app/data/a.bin", noise(1, 2 << 20));
    cluster.write("app/train.py", "print()");
    let refusal = in_app(&cluster, &["submit", "--upload", "--", "true"]).run().failure();
    ["max_upload is 1MiB", "the largest paths are data (2MiB)", ".fairqignore"]
        .iter()
        .for_each(|words| assert_has(&refusal, words));
    cluster.write("app/.fairqignore", "data");
    assert_has(
        &in_app(&cluster, &["submit", "--dry-run", "--upload", "--", "true"]).run().stderr,
        "would upload 2 files",
    );
    assert_eq!((usage(&cluster, "received"), cluster.list(json!({"op": "jobs"}))), (0, vec![]));
    assert_has(&cluster.run(&["run", "--upload", "python", "x.py"]).failure(), "--upload python is not there");
    assert_has(&cluster.run(&["run", "--upload", "app", "--cwd", "/", "--", "true"]).failure(), "exclude one another");
    assert_has(
        &cluster.run(&["spool", "s", "--pattern", "*", "--upload", "app", "--", "true"]).failure(),
        "can't be used with spool",
    );
}

#[test]
fn a_cluster_without_a_store_or_a_key_refuses_what_needs_them_with_the_remedy() {
    let cluster = Cluster::new();
    cluster.bare_scheduler().start();
    for flags in [["--upload", "."], ["--collect", "out"], ["--checkpoint", "ckpt"]] {
        let refusal = in_app(&cluster, &["submit"]).args(flags).args(["--", "true"]).run().failure();
        assert_has(&refusal, "fairq scheduler --files DIR");
    }
    assert_has(&cluster.run(&["submit", "--secret", "A", "--", "true"]).failure(), "--secret-key FILE");
    assert_has(&cluster.cli(&["secret", "set", "A"]).stdin("x").run().failure(), "--secret-key FILE");
}

#[test]
fn a_workers_cache_stays_within_its_size_and_a_damaged_copy_is_fetched_again() {
    let (cluster, _worker) = crate::tasks::with_worker(&["--max-cache", "3MiB"]);
    let cached = || files_in(&cluster.state_dir("w1").join("cache"));
    for size in [8 << 20, 1 << 20, 1 << 20] {
        cluster.write("app/a.bin", noise(1, size));
        let sum = in_app(&cluster, &["run", "--upload", "--", "cksum", "a.bin"]).run().success();
        assert_eq!(sum, shell(&cluster, "cksum a.bin"));
        let bytes: u64 = cached().iter().map(|path| path.metadata().unwrap().len()).sum();
        assert!((1 << 20..=3 << 20).contains(&bytes), "{bytes}");
        cached().iter().for_each(|path| fs::write(path, "damaged").unwrap());
    }
}
