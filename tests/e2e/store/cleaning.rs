//! Quotas, and what cleaning takes and leaves.

use super::*;
use crate::scheduling::without_workers;
use crate::surprises::assert_has;

/// Waits until cleaning has taken a blob that is younger than all that is there now.
fn wait_for_cleaning(cluster: &Cluster) {
    let bytes = noise(fastrand::u64(..), 10);
    put(cluster, &bytes);
    eventually("a blob that nothing needs is deleted", || blob_path(cluster, "ana", &bytes).exists(), |is| !is);
}

#[test]
fn cleaning_leaves_what_a_job_a_schedule_or_an_upload_needs_and_takes_the_rest() {
    let (cluster, scheduler) = without_workers("files_delay = '2s'\nretention = '3s'");
    cluster.worker("w1").start();
    cluster.write("app/a", "collected");
    let first = submit_app(&cluster, &["--user", "ana", "--collect", "b", "-c", "echo $(cat a) once > b"]);
    cluster.write("app/a", "uploaded");
    let inputs = format!("in={first}");
    let held = submit_app(&cluster, &["--user", "ana", LATER, "--inputs", &inputs, "--", "cat", "in/b", "a"]);
    cluster.write("app/a", "scheduled");
    let flags = ["--user", "ana", "--upload", "--", "cat", "a"];
    in_app(&cluster, &["schedule", "add", "leap", "0 0 29 2 *"]).args(flags).run().success();
    let is_kept = |id: u64| cluster.try_request(json!({"op": "status", "job": id}))["ok"] == true;
    eventually("the first job is forgotten", || is_kept(first), |is| !is);
    scheduler.restart();

    let (in_progress, unneeded) = (put(&cluster, "in progress"), blob_path(&cluster, "ana", b"collected"));
    put(&cluster, "given up");
    let renew = || {
        let missing = ask(&cluster.endpoint(), "ana", Op::Missing { blobs: vec![in_progress] }, &[]).unwrap().missing;
        assert_eq!(missing, Some(vec![]));
        unneeded.exists() || blob_path(&cluster, "ana", b"given up").exists()
    };
    eventually("the first job's snapshot is deleted", renew, |is_there| !is_there);
    wait_for_cleaning(&cluster);

    let_start(&cluster, held);
    succeeds(&cluster, held);
    assert_eq!(cluster.stdout(held), "collected once\nuploaded");
    cluster.run(&["schedule", "run", "leap", "--user", "ana"]).success();
    succeeds(&cluster, held + 1);
    assert_eq!(cluster.stdout(held + 1), "scheduled");
    cluster.run(&["schedule", "remove", "leap", "--user", "ana"]).success();
    eventually("only the store's name is left", || files_in(&cluster.store_dir()), |files| files.len() == 1);
}

#[test]
fn a_full_quota_fails_only_its_users_jobs_until_they_remove_files() {
    let (cluster, _scheduler) = without_workers("files_delay = '1s'\n[users.ana]\nfiles_quota = '3MiB'");
    cluster.worker("w1").start();
    let writes =
        |user| submit_app(&cluster, &["--user", user, "--collect", "*", "-c", "head -c 2000000 /dev/urandom > a"]);
    let first = writes("ana");
    succeeds(&cluster, first);
    let message = fails(&cluster, writes("ana"), "collect_failed");
    ["quota of 3MiB", "a (1.9MiB)", "they are still in"].iter().for_each(|words| assert_has(&message, words));
    cluster.write("large/b", noise(1, 2 << 20));
    assert_has(&cluster.run(&["submit", "--user", "ana", "--upload", "large", "--", "true"]).failure(), "--remove");
    (0..2).for_each(|_| drop(succeeds(&cluster, writes("bo"))));

    cluster.write("small/c", noise(2, 500_000));
    let upload = || cluster.run(&["run", "--user", "ana", "--upload", "small", "--key", "small", "--", "true"]);
    eventually("what was refused takes no room", upload, |output| output.code == 0);
    for id in
        [first, cluster.request(json!({"op": "status", "key": "small", "user": "ana"}))["job"]["id"].as_u64().unwrap()]
    {
        cluster.run(&["files", &id.to_string(), "--remove"]).success();
    }
    let used = || cluster.request(json!({"op": "store", "user": "ana"}))["used"].as_u64().unwrap();
    eventually("the room is free", used, |used| *used < 100_000);
    succeeds(&cluster, writes("ana"));
    let sparse = submit_app(&cluster, &["--user", "ana", "--collect", "*", "--", "truncate", "-s", "1T", "a"]);
    assert_has(&fails(&cluster, sparse, "collect_failed"), "the files take 1TiB, and the whole quota is 3MiB");
}

#[test]
fn a_store_that_cannot_be_written_fails_only_the_jobs_that_need_it() {
    let cluster = Cluster::new();
    cluster.scheduler().env("FAIRQ_FILES", cluster.write("a-file", "").join("store")).start();
    cluster.worker("w1").start();
    assert_has(&in_app(&cluster, &["run", "--upload", "--", "true"]).run().failure(), "file store");
    assert_has(
        &fails(&cluster, cluster.submit(json!({"command": "touch a", "collect": "a"})), "collect_failed"),
        "file store",
    );
    assert_has(&cluster.run(&["doctor"]).stdout, "file store");
    cluster.run(&["run", "--", "true"]).success();
}

#[test]
#[ignore = "needs root and mounts"]
fn the_store_leaves_room_on_its_disk() {
    let cluster = Cluster::new();
    fs::create_dir(cluster.store_dir()).unwrap();
    let line = r#"mount -t tmpfs -o size=16m small "$FAIRQ_FILES" && exec "$0" scheduler"#;
    let scheduler = cluster.program("unshare").args(["-m", "sh", "-c", line]).args([cluster.fairq()]);
    scheduler.env("FAIRQ_FILES", cluster.store_dir()).env("FAIRQ_REDIS", cluster.redis_server().url()).start();
    cluster.worker("w1").start();
    let id = cluster.submit(json!({"command": "head -c 30000000 /dev/urandom > a", "collect": "a"}));
    assert_has(&fails(&cluster, id, "collect_failed"), "the file store's disk is full");
    cluster.run(&["run", "--", "true"]).success();
}
