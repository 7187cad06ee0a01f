//! More people and hosts: `fairq setup`, `fairq accounts`, `fairq dev --listen`, and TLS to RabbitMQ.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use crate::harness::*;

/// A command with no settings but those in this file.
fn with_config<'a>(cluster: &'a Cluster, file: &str, arguments: &[&str]) -> Launch<'a> {
    cluster.cli(arguments).without_env("FAIRQ_AMQP").without_env("FAIRQ_NAMESPACE").env("FAIRQ_CONFIG", file)
}

pub fn free_port() -> u16 {
    // Below the ports of outgoing connections.
    (0..100)
        .map(|_| fastrand::u16(10_000..32_000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}

#[test]
fn an_open_dev_cluster_takes_people_and_hosts_through_tls() {
    let (cluster, address) = (Cluster::new(), format!("127.0.0.1:{}", free_port()));
    let admin = |arguments: &[&str]| cluster.cli(arguments).without_env("FAIRQ_AMQP").without_env("FAIRQ_NAMESPACE");
    let dev = admin(&["dev", "--dir", "dev", "--listen", &address]).spawn();
    let is_settled = || !dev.is_running() || dev.stdout().contains("accounts add-user");
    eventually_within(Duration::from_secs(240), "it is ready or has failed", is_settled, |done| *done);

    cluster.write("ana.toml", admin(&["accounts", "add-user", "ana@lab"]).run().success());
    assert!(cluster.read("ana.toml").contains(&format!("@{address}?cacert=")));
    assert!(admin(&["accounts", "add-user", "ana@lab"]).run().failure().contains("has an account already"));
    let ana = |arguments: &[&str]| with_config(&cluster, "ana.toml", arguments).run();

    let line = admin(&["accounts", "add-host", "gpu-1"]).run().success();
    let path = format!("{}:/usr/bin:/bin", cluster.fairq().parent().unwrap().display());
    let on_host = |line: &str| cluster.program("sh").args(["-c", line]).env("PATH", &path);
    let stranger = on_host(&line.replace("--name gpu-1", "--name gpu-2")).run().failure();
    assert!(stranger.contains("host.gpu-1 can't join as gpu-2"), "{stranger}");
    let worker = on_host(&line).spawn();
    let (variable, _) = line.split_once(" fairq worker").unwrap();
    let checked = on_host(&format!("{variable} fairq doctor --namespace fairq")).run().success();
    assert!(checked.contains("host.gpu-1 is a worker") && checked.contains("a scheduler is listening"), "{checked}");

    // More than a TLS record, in both directions.
    let big = "x".repeat(100_000);
    let output = ana(&["run", "--hosts", "gpu-1", "--key", "k", "-c", &format!("echo $FAIRQ_WORKER {big}")]).success();
    assert!(output == format!("gpu-1 {big}\n"));
    assert_eq!(ana(&["--json", "status", "k"]).json()["job"]["user"], "ana@lab");
    assert!(ana(&["drain", "gpu-1"]).failure().contains("admin"));
    assert!(ana(&["accounts"]).failure().contains("set management"));
    let checked = ana(&["doctor"]).success();
    assert!(checked.contains("with TLS") && checked.contains("ana@lab is a client"), "{checked}");

    let roles = [("ana@lab", "client"), ("fairq", "other"), ("host.gpu-1", "worker")];
    let listed = admin(&["--json", "accounts"]).run().json();
    assert_eq!(listed["accounts"], json!(roles.map(|(login, role)| json!({"login": login, "role": role}))));
    assert!(admin(&["accounts", "remove", "fairq"]).run().failure().contains("own account"));
    assert_eq!(admin(&["accounts", "remove", "gpu-1"]).run().success(), "removed host.gpu-1\n");
    worker.wait_for_log("trying again");
    admin(&["accounts", "remove", "ana@lab"]).run().success();
    assert!(ana(&["doctor"]).stdout.contains("check the login and password"));
}

#[test]
fn a_cluster_runs_on_what_setup_makes_and_trusts_only_its_own_authority() {
    let (files, port) = (Cluster::new(), free_port());
    let broker = format!("127.0.0.1:{port}");
    let setup = |dir: &str| files.run(&["setup", dir, "--broker", &broker, "--address", "head.example"]).success();
    setup("secrets");
    let first = files.read("secrets/scheduler/admin.toml");
    setup("secrets");
    setup("other");
    assert_eq!(files.read("secrets/scheduler/admin.toml"), first);
    assert_ne!(files.read("other/admin.password"), files.read("secrets/admin.password"));
    for folder in ["secrets", "secrets/worker"] {
        assert_eq!(fs::metadata(files.path(folder)).unwrap().permissions().mode() & 0o777, 0o700);
    }

    let shipped = fs::read_to_string(source("deploy/rabbitmq.conf")).unwrap();
    let config = shipped.replace("/etc/rabbitmq/fairq", files.path("secrets/rabbitmq").to_str().unwrap());
    let cluster = Cluster::private_with(&config.replace("= 5671", &format!("= {broker}")), "");
    let part = |file: &str, arguments: &[&str]| with_config(&files, &format!("secrets/{file}.toml"), arguments);
    let settings = source("deploy/cluster.toml");
    let scheduler = part("scheduler/scheduler", &["scheduler", "--config", settings.to_str().unwrap()]);
    scheduler.env("FAIRQ_REDIS", cluster.redis_server().url()).spawn().wait_for_log("leading");
    part("worker/worker", &["worker", "--gpu-ids", "none"]).spawn();
    assert_eq!(part("scheduler/admin", &["run", "--user", "bo", "echo", "hi"]).run().success(), "hi\n");

    let policies = cluster.broker().rabbitmqctl(&["list_queues", "--silent", "name", "policy"]);
    assert_eq!(policies.lines().filter(|line| line.ends_with(".intake")).count(), 3, "{policies}");

    let password = files.read("secrets/admin.password");
    let ask = |host: &str, query: &str| {
        let url = format!("amqps://admin:{password}@{host}:{port}{query}");
        files.cli(&["summary"]).env("FAIRQ_AMQP", url).run()
    };
    ask("127.0.0.1", "?cacertfile=secrets/scheduler/ca.pem").success();
    for (host, query, cause) in [
        ("127.0.0.1", "", "UnknownIssuer"),
        ("127.0.0.1", "?cacertfile=other/scheduler/ca.pem", "invalid peer certificate"),
        ("localhost", "?cacertfile=secrets/scheduler/ca.pem", "not valid for name"),
        ("127.0.0.1", "?cacertfile=secrets/admin.password", "holds no certificate"),
        ("127.0.0.1", "?cacertfile=missing.pem", "missing.pem: "),
    ] {
        let error = ask(host, query).failure();
        assert!(error.contains(cause) && !error.contains(&password), "{query}: {error}");
    }
    let guest = format!("amqp://guest:guest@127.0.0.1:{}", cluster.broker().port());
    assert!(files.cli(&["summary"]).env("FAIRQ_AMQP", guest).run().failure().contains("ACCESS_REFUSED"));

    let doctor = |flags: &[&str]| {
        part("scheduler/admin", &["doctor"]).args(flags).env("FAIRQ_REDIS", cluster.redis_server().url()).run()
    };
    doctor(&[]).success();
    assert!(doctor(&["--namespace", "another"]).stdout.contains("admin has none of the roles"));
    cluster.broker().rabbitmqctl(&["set_vm_memory_high_watermark", "0"]);
    let alarmed = doctor(&[]);
    assert!(alarmed.code == 1 && alarmed.stdout.contains("has raised a memory or disk alarm"), "{}", alarmed.stdout);
}

#[test]
fn settings_that_cannot_work_are_refused_with_the_cause() {
    let cluster = Cluster::new();
    assert!(with_config(&cluster, "missing.toml", &["jobs"]).run().failure().contains("missing.toml"));
    assert!(cluster.run(&["accounts", "add-user", "host.a"]).failure().contains("kept for hosts"));
    assert!(cluster.run(&["accounts", "add-host", "a'b"]).failure().contains("write a letter or digit"));
    cluster.write("used/notes.txt", "");
    assert!(cluster.run(&["setup", "used"]).failure().contains("holds other files"));
    assert!(cluster.run(&["dev", "--listen", "0.0.0.0"]).failure().contains("by which others reach"));
    cluster.write("api.toml", format!("management = 'http://a:hunter2@127.0.0.1:{}'", free_port()));
    let error = cluster.cli(&["accounts"]).env("FAIRQ_CONFIG", "api.toml").run().failure();
    assert!(error.contains("rabbitmq_management") && !error.contains("hunter2"), "{error}");
}

#[test]
fn a_silent_or_closed_broker_does_not_keep_a_client_from_the_next() {
    let cluster = Cluster::start();
    let (silent, closed) = (cluster.broker().proxy(), cluster.broker().proxy());
    silent.stall();
    closed.refuse();
    let run = |urls: &[String]| cluster.cli(&["run", "echo", "hi"]).env("FAIRQ_AMQP", urls.join(",")).run();
    assert_eq!(run(&[silent.url().into(), closed.url().into(), cluster.amqp_url()]).success(), "hi\n");
    let error = run(&[silent.url().into(), closed.url().into()]).failure();
    assert!(error.contains("no answer in") && error.contains(" or 127.0.0.1:"), "{error}");
}
