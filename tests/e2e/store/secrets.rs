//! `secret` and `secrets`.

use super::*;
use crate::identity::Site;
use crate::surprises::assert_has;
use crate::tasks::until;

pub const VALUE: &str = "hunter2-Zq7 '$(x)\"\né";
/// How the value begins, in plain text and in base64.
pub const TRACES: [&str; 2] = ["hunter2-Zq7", "aHVudGVyMi1acT"];

#[track_caller]
pub fn assert_no_trace(place: impl std::fmt::Debug, bytes: impl AsRef<[u8]>) {
    let text = String::from_utf8_lossy(bytes.as_ref());
    assert!(!TRACES.iter().any(|trace| text.contains(trace)), "{place:?} has the secret");
}

#[test]
fn a_secret_reaches_its_task_and_nothing_else() {
    let cluster = Cluster::private_with("", "rdbcompression no");
    let scheduler = cluster.scheduler().env("RUST_LOG", "trace").start();
    let worker = cluster.worker("w1").env("RUST_LOG", "trace").start();
    let http = scheduler.http().as_owner(&cluster);
    let set = cluster.cli(&["secret", "set", "TOKEN"]).env("RUST_LOG", "trace").stdin(format!("{VALUE}\r\n")).run();
    assert_no_trace("the CLI's log", &set.stderr);
    set.success();
    let expected = cluster.write("expected", VALUE);
    let line = format!("printf %s \"$TOKEN\" | cmp - {} && {}", expected.display(), until(&cluster, "go"));
    cluster.run(&["submit", "--secret", "TOKEN", "--array", "0-1", "--cpus", "4", "-c", &line]).success();
    cluster.wait_for_state(1, "running");
    let search_disk = || {
        files_in(&cluster.state_dir("w1"))
            .iter()
            .for_each(|path| assert_no_trace(path, fs::read(path).unwrap_or_default()))
    };
    search_disk();
    worker.restart();
    scheduler.restart();
    let served = |url: &String| *url != http.url;
    let http = crate::web::Http::at(&eventually("it serves again", || scheduler.http().url, served)).as_owner(&cluster);
    cluster.write("go", "");
    succeeds(&cluster, 1);
    search_disk();

    http.send("PUT", "/api/v1/secrets/BY_HTTP", json!({"value": VALUE})).expect(200);
    files_in(&cluster.broker().dir()).iter().for_each(|path| assert_no_trace(path, fs::read(path).unwrap_or_default()));

    let mut inbox = cluster.inbox();
    for (key, message) in [
        ("request", json!({"op": "set_secret", "name": VALUE, "value": VALUE})),
        ("files", json!({"op": "set_secret", "name": "A", "value": [VALUE]})),
        ("request", json!({"op": "set_secret", "name": "A", "value": VALUE.repeat(5000)})),
        ("submit", json!({"op": "set_secret", "name": "A", "value": VALUE})),
        ("submit", json!({"command": "true", "secrets": {"A": VALUE}})),
        ("submit", json!({"command": "true", "secrets": [format!("A={VALUE}")]})),
    ] {
        inbox.send(key, message.to_string());
        let answer = inbox.receive();
        assert_eq!(answer["ok"], false);
        assert_no_trace(&answer, answer.to_string());
    }
    assert_no_trace("a refusal", cluster.run(&["secret", "set", "A", VALUE]).failure());
    for command in [&["show", "1"][..], &["status", "1"], &["secret", "list"], &["config", "show"]] {
        assert_no_trace(command, cluster.run(&[&["--json"], command].concat()).success());
    }
    for op in ["events", "rejected"] {
        assert_no_trace(op, json!(cluster.list(json!({"op": op}))).to_string());
    }
    for page in ["/jobs/1", "/jobs/1/spec", "/api/v1/secrets", "/metrics"] {
        assert_no_trace(page, http.get(page).expect(200).text);
    }
    assert_no_trace("a daemon's log", scheduler.log() + &worker.log());
    redis::cmd("SAVE").exec(&mut cluster.redis()).unwrap();
    let stored =
        Vec::from_iter(files_in(&cluster.redis_server().dir()).iter().flat_map(|path| fs::read(path).unwrap()));
    assert_has(&String::from_utf8_lossy(&stored), "TOKEN");
    assert_no_trace("Redis", stored);
}

#[test]
fn secrets_are_their_users_own_and_a_task_gets_only_those_that_it_names() {
    let site = Site::start();
    let cluster = &site.cluster;
    cluster.worker("w2").env("FAIRQ_AMQP", site.url("w2")).start();
    let set =
        |user, name, value| cluster.cli(&["secret", "set", name]).env("FAIRQ_AMQP", site.url(user)).stdin(value).run();
    set("ana", "TOKEN", "old").success();
    set("ana", "TOKEN", "ana's").success();
    set("ana", "OTHER", "other").success();
    let echo = ["run", "--secret", "TOKEN", "-c", "echo $TOKEN$OTHER"];
    assert_eq!(site.cli("ana", &echo).success(), "ana's\n");
    site.cli("ana", &["run", "--nodes", "2", "--secret", "TOKEN", "-c", "test \"$TOKEN\" = \"ana's\""]).success();
    assert_eq!(site.cli("ana", &["run", "-c", "echo $TOKEN"]).success(), "\n");
    assert_has(&site.cli("bo", &echo).failure(), "doesn't have");
    for command in [&["secret", "list"][..], &["secret", "remove", "TOKEN"]] {
        let answer = site.cli("bo", &[command, &["--json", "--user", &site.login("ana")]].concat()).json();
        assert_eq!(answer["error"]["code"], "forbidden");
    }
    set("bo", "TOKEN", "bo's").success();
    assert_eq!(site.cli("bo", &echo).success(), "bo's\n");
    assert_has(&set("bo", "FAIRQ_JOB_ID", "1").failure(), "starts with FAIRQ_");

    let held = site.cli("ana", &["submit", LATER, "--secret", "TOKEN", "--", "true"]).success();
    site.cli("ana", &["secret", "remove", "TOKEN"]).success();
    assert_eq!(
        crate::scheduling::column(
            site.cli("ana", &["secret", "list", "--json"]).json()["secrets"].as_array().unwrap(),
            "name"
        ),
        json!(["OTHER"])
    );
    let_start(cluster, held.trim().parse().unwrap());
    assert_has(&fails(cluster, held.trim().parse().unwrap(), "secret_missing"), "TOKEN");
}

#[test]
fn a_scheduler_with_another_key_fails_the_task_and_the_right_key_still_opens_it() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    cluster.cli(&["secret", "set", "TOKEN"]).stdin("kept").run().success();
    let (key, run) =
        (fs::read_to_string(cluster.secret_key()).unwrap(), ["run", "--secret", "TOKEN", "-c", "echo $TOKEN"]);
    fs::write(cluster.secret_key(), "k".repeat(32)).unwrap();
    scheduler.restart();
    assert_has(&cluster.run(&run).failure(), "TOKEN");
    fs::write(cluster.secret_key(), format!("\u{feff}{key}\r\n")).unwrap();
    scheduler.restart();
    assert_eq!(cluster.run(&run).success(), "kept\n");
    fs::write(cluster.secret_key(), "short").unwrap();
    assert_has(&cluster.scheduler().run().failure(), "fewer than 32 characters");
}
