//! The steps of docs/upgrades.md, on a cluster of release 1 that is at work. `scripts/test-upgrade` runs them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use super::install;
use super::work::{Work, release_1};
use crate::examples::python;
use crate::fault_run::admin_url;
use crate::harness::*;

const NEW: &str = env!("CARGO_PKG_VERSION");

/// A host, on which the program can be replaced.
fn host(cluster: &Cluster, name: &str, program: &Path) -> PathBuf {
    let path = cluster.fairq().with_file_name(format!("fairq-on-{name}"));
    install(program, &path);
    path
}

fn wait_for_version(cluster: &Cluster, worker: &str) {
    eventually(
        "it runs the new program",
        || cluster.worker_view(worker),
        |it| it["version"] == NEW && it["state"] == "ready",
    );
}

fn the_old_examples_work(work: &Work) {
    let (cluster, example) = (work.cluster, |name: &str| release_1("examples").join(name));
    assert_eq!(python(cluster).args([example("pika_client.py")]).args(["echo pika"]).run().success(), "pika\n");
    assert_eq!(cluster.program(example("amqp_publish.sh")).run().json()["job"]["state"], "succeeded");
    assert!(python(cluster).args([example("live_pi.py")]).args(["0.002"]).run().success().contains("pi = 3.1"));
    let placer = python(cluster).args([example("external_scheduler.py")]).args(["outside"]).spawn();
    work.old(&["run", "--queue", "outside", "--", "true"]).run().success();
    placer.kill();
    let primes = ["run", "--function", "count_primes", "--input", r#"{"below": 100}"#];
    assert!(work.old(&primes).run().success().ends_with("25\n"));
    assert_eq!(work.old(&["run", "--function", "sentiment", "--input", "happy"]).run().success(), "2\n");
}

#[test]
#[ignore = "scripts/test-upgrade runs it"]
fn without_docker() {
    let (cluster, old) = (&Cluster::new(), release_1("target/release/fairq"));
    let folder = cluster.path("");
    let work = Work { cluster, cwd: folder.display().to_string(), folder, gang: json!({"nodes": 2}) };
    let [head, w1, w2] = ["head", "w1", "w2"].map(|name| host(cluster, name, &old));
    let config = cluster.write("cluster.toml", "[queues.outside]\npolicy = 'external'");
    let scheduler = || cluster.program(&head).args(["scheduler"]).env("FAIRQ_REDIS", cluster.redis_server().url());
    let leader = scheduler().args([Path::new("--config"), &config]).spawn();
    leader.wait_for_log("leading");
    let standby = scheduler().spawn();
    standby.wait_for_log("standing by");

    let functions = [
        format!("--function=note={}", cluster.path("note").display()),
        format!("--function=sentiment=python3 {}", release_1("examples/warm_function.py").display()),
    ];
    let start = |worker: Launch, name: &str| {
        let flags = ["--name", name, "--cpus", "8", "--fake-gpus", "1x24GiB", "--address", "127.0.0.1", "--state-dir"];
        let daemon = worker.args(flags).args([cluster.state_dir(name)]).args(&functions).spawn();
        daemon.wait_for_log("joined the cluster");
        daemon
    };
    let workers = [(&w1, "w1"), (&w2, "w2")]
        .map(|(path, name)| (start(cluster.program(path).args(["worker"]), name), path, name));
    // One that someone has built on the library of release 1 is never upgraded.
    start(cluster.program(release_1("target/release/examples/worker")), "own");

    work.survives(|| {
        install(&cluster.fairq(), &head);
        for old in [standby, leader] {
            old.stop().success();
            let new =
                scheduler().env("FAIRQ_FILES", cluster.store_dir()).args(["--secret-key"]).args([cluster.secret_key()]);
            let new = new.spawn();
            eventually("it has started", || new.log(), |log| log.contains("standing by") || log.contains("leading"));
            work.goes_on();
        }
        assert_eq!(cluster.request(json!({"op": "ping"}))["version"], NEW);
        work.the_old_command_line_works();
        the_old_examples_work(&work);
        let new_kinds = work.new_kinds_wait();

        for (daemon, path, name) in workers {
            install(&cluster.fairq(), path);
            daemon.signal(Signal::HUP);
            wait_for_version(cluster, name);
            for job in new_kinds.iter().map(|id| cluster.wait(*id)) {
                assert!(job["state"] == "succeeded" && job["tasks"][0]["worker"] == "w1", "{job}");
            }
            // This gang has members on both releases.
            assert_eq!(cluster.run(&["run", "--nodes", "3", "--", "echo", "here"]).success().lines().count(), 3);
            work.goes_on();
        }
    });
}

#[test]
#[ignore = "scripts/test-upgrade runs it"]
fn with_compose() {
    let folder = PathBuf::from(env::var("FAIRQ_WORK").unwrap());
    let cluster = &Cluster::reaching(&admin_url(&folder.join("admin.toml")));
    let work = Work { cluster, folder, cwd: "/work".into(), gang: json!({"gang": [{"name": "half", "replicas": 2}]}) };
    let follow = |line: &str| {
        assert!(Command::new("sh").args(["-c", line]).current_dir(source("")).status().unwrap().success(), "{line}")
    };
    let page = fs::read_to_string(source("docs/upgrades.md")).unwrap();
    let steps = Vec::from_iter(page.lines().filter(|line| line.starts_with("docker compose ")));
    // The script has built the images, from a program that was built already.
    let ["docker compose build", schedulers, drain, workers, resume] = steps[..] else { panic!("{steps:?}") };

    work.old(&["run", "--key", "talkative", "--", "seq", "2000"]).run().success();
    work.survives(|| {
        follow(schedulers);
        work.goes_on();
        assert_eq!(cluster.request(json!({"op": "ping"}))["version"], NEW);
        assert_ne!(cluster.worker_view("worker-1")["version"], NEW);
        work.the_old_command_line_works();
        let new_kinds = work.new_kinds_wait();

        std::thread::scope(|scope| {
            scope.spawn(|| follow(drain));
            cluster.wait_for_worker("worker-1", "draining");
            work.open_gate();
        });
        follow(workers);
        follow(resume);
        wait_for_version(cluster, "worker-1");
        new_kinds.iter().for_each(|id| assert_eq!(cluster.wait(*id)["state"], "succeeded", "job {id}"));
    });
    assert_eq!(cluster.run(&["logs", "talkative"]).success().lines().count(), 2000, "the worker's volume has its logs");
}
