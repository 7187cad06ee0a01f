//! `cp`.

use super::*;
use crate::store::noise;

#[test]
fn files_and_folders_go_both_ways_as_with_cp() {
    let cluster = Cluster::start();
    let there = cluster.write("there/old", "old").with_file_name("");
    running(&cluster, json!({"cwd": there, "key": "train", "user": cluster.login_name()}));
    cluster.write("tree/sub/-a $(b).bin", noise(1, 3 << 20));
    let check = |commands: &str| line(&cluster, &format!("set -e; {commands}")).run().success();
    check("mkdir tree/empty back; ln -s sub tree/link; echo one > 'a file'; chmod 751 'a file'");
    check(
        "fairq cp tree train:; fairq cp tree 1:renamed; fairq cp tree/. 1:; diff -r tree there/tree; diff -r tree there/renamed; test -L there/link",
    );
    check("fairq cp 'a file' 1:sub; fairq cp 'a file' 1:old; cmp 'a file' there/old; test -x 'there/sub/a file'");
    check(
        "fairq cp 1:tree back; fairq cp 1:tree back; fairq cp 1:tree/ copy; diff -r tree back/tree; diff -r tree copy",
    );
    check(&format!("fairq cp 1:{}old new; cmp new 'a file'; fairq cp 1: whole; diff -r there whole", there.display()));
    check("(cd tree; fairq cp . 1:made); diff -r tree there/made; fairq cp 1:made/. flat; diff -r tree flat");
    assert_eq!(check("find . -name '.fairq*'"), "");

    assert_has(&cluster.run(&["cp", "1:missing", "."]).failure(), "No such file");
    assert_has(&cluster.run(&["cp", "tree", "1:no/such/place"]).failure(), "No such file");
    assert_has(&cluster.run(&["cp", "1:old", "no/such/place"]).failure(), "can't write to no/such");
    assert_has(&cluster.run(&["cp", "missing", "1:"]).failure(), "can't read missing");
    assert_has(&cluster.run(&["cp", "a", "b"]).failure(), "JOB:PATH");
    cluster.cancel(1);
    cluster.wait(1);
    assert_has(&cluster.run(&["cp", "1:old", "."]).failure(), "cancelled");
}

#[test]
fn a_task_in_its_scratch_directory_gets_its_copy_there() {
    let cluster = Cluster::start();
    cluster.write("sent", "arrived");
    let command = "until [ -e copy ]; do sleep 0.02; done; cat copy";
    for place in [json!({}), json!({"cwd": "/no/such/place", "cwd_optional": true})] {
        let id = running(&cluster, crate::scheduling::with(place, json!({"command": format!("{command}; sleep 600")})));
        cluster.run(&["cp", "sent", &format!("{id}:copy")]).success();
        eventually("it has the copy", || cluster.stdout(id), |said| said == "arrived");
    }
}

#[test]
fn a_copy_that_fails_halfway_replaces_nothing() {
    let cluster = Cluster::start();
    cluster.write(
        "bin/tar",
        "#!/bin/sh\ncase $2$3 in *other) exec /bin/tar -cf - ./model;; *shrunk) /bin/tar \"$@\"; exit 1;; esac\n/bin/tar \"$@\" | head -c 50000; exit 2",
    );
    line(&cluster, "chmod +x bin/tar").run().success();
    cluster.write("there/model", noise(1, 1 << 20));
    cluster.write("model", "mine");
    running(
        &cluster,
        json!({"cwd": cluster.path("there"), "env": {"PATH": format!("{}:/bin", cluster.path("bin").display())}}),
    );
    cluster.run(&["cp", "1:model", "."]).failure();
    cluster.write("there/shrunk", "padded");
    cluster.run(&["cp", "1:shrunk", "model"]).failure();
    assert_has(&cluster.run(&["cp", "1:other", "."]).failure(), "the task sent");
    assert_eq!(cluster.read("model"), "mine");
}

#[test]
#[ignore = "needs root"]
fn a_copy_and_a_terminal_have_the_tasks_rights() {
    let (cluster, _worker) = crate::tasks::with_worker(&["--run-as", "daemon"]);
    running(&cluster, json!({}));
    line(&cluster, "echo closed > closed; chmod 600 closed").run().success();
    let closed = format!("1:{}", cluster.path("closed").display());
    assert_has(&cluster.run(&["cp", &closed, "copy"]).failure(), "Permission denied");
    assert_has(&cluster.run(&["cp", "closed", &closed]).failure(), "Permission denied");
    assert!(!cluster.path("copy").exists());
    let said = cluster.run(&["exec", "1", "--pty", "--", "stat -c %U $(tty); echo opened > /dev/tty"]).success();
    assert_eq!(said, "daemon\r\nopened\r\n");
}
