//! Variables, arguments and passwords stay out of what others can read.

use std::fs;

use redis::Commands;

use crate::harness::*;
use crate::web::page_with;

const SECRET: &str = "hunter2";

#[test]
fn a_refused_submission_is_kept_and_shown_without_its_private_text() {
    let cluster = Cluster::new();
    let http = cluster.scheduler().args(["--http", "0"]).start().http();
    let submit = cluster.cli(&["submit", "-e", "TOKEN", "--queue", "nosuch", "--", "login", SECRET]);
    assert!(submit.env("TOKEN", SECRET).run().failure().contains("there is no queue"));
    cluster.try_submit(json!({"script": SECRET, "input": SECRET, "env": [format!("TOKEN={SECRET}")]}));
    cluster.publish("submit", format!(r#"{{"command": "true", "env": {{"TOKEN": "{SECRET}"}},}}"#));

    let listed = eventually("all are listed", || cluster.list(json!({"op": "rejected"})), |list| list.len() == 3);
    let first: Value = serde_json::from_str(listed[2]["body"].as_str().unwrap()).unwrap();
    assert_eq!(
        json!([first["command"], first["env"]["TOKEN"], first["queue"]]),
        json!([["login", "…"], "…", "nosuch"])
    );
    let key = format!("{}:rejected", cluster.namespace);
    let stored: Vec<String> = cluster.redis().zrange(&key, 0, -1).unwrap();
    assert!(stored.len() == 3 && !stored.concat().contains(SECRET), "{stored:?}");

    let mut of_release_1 = listed[2].clone();
    of_release_1["body"] = json!({"name": "older", "env": {"TOKEN": SECRET}}).to_string().into();
    let _: () = cluster.redis().zadd(&key, format!("{:014}{of_release_1}", 4), 0).unwrap();
    assert!(!http.get("/rejected").expect(200).text.contains(SECRET));
    let page = page_with(&http.as_owner(&cluster), "/rejected", "older");
    for shown in [page, cluster.run(&["--json", "jobs", "--rejected"]).success()] {
        assert!(shown.contains("nosuch") && shown.contains("older") && !shown.contains(SECRET), "{shown}");
    }
}

#[test]
fn passwords_are_blanked_in_the_arguments_of_every_command_that_stays() {
    let cluster = Cluster::new();
    let (amqp, redis) = (cluster.amqp_url(), cluster.redis_server().url());
    let sentinels = format!("redis+sentinel://:{SECRET}@127.0.0.1:{}/main", cluster.redis_server().port());
    let scheduler = cluster.scheduler().args(["--amqp", &amqp, "--redis", &redis]).start();
    let function = format!("f=true {sentinels}");
    let worker = cluster.worker("w1").args(["--amqp", &amqp, "--function", &function]).start();
    let client = cluster.cli(&["--amqp", &amqp, "run", "-c", "echo $0; sleep 600"]).spawn();
    client.wait_for_stdout("sh");

    let password = |url: &str| url.rsplit_once('@').unwrap().0.rsplit_once(':').unwrap().1.to_owned();
    for process in [scheduler, worker, client] {
        let arguments = fs::read_to_string(format!("/proc/{}/cmdline", process.pid())).unwrap();
        assert!(arguments.contains("***@"), "{arguments}");
        assert!([&amqp, &redis, &sentinels].iter().all(|url| !arguments.contains(&password(url))), "{arguments}");
    }
}

#[test]
fn an_error_that_quotes_a_misplaced_url_blanks_its_password() {
    let cluster = Cluster::new();
    let url = format!("redis+sentinel://:{SECRET}@127.0.0.1/main");
    for arguments in [
        &["users", &url][..],
        &["scheduler", "--http", &url],
        &["users", "--namespace", &url],
        &["config", "check", &url],
        &["submit", &url],
    ] {
        let error = cluster.run(arguments).failure();
        assert!(error.contains("redis+sentinel://:*******@") && !error.contains(SECRET), "{error}");
    }
}

#[test]
fn what_stopped_a_gang_is_shown_to_its_owner_and_in_no_event() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").args(["--cpus", "2"]).start();
    let members = json!([{"name": "a", "command": [format!("no-{SECRET}")]}, {"name": "b", "command": "sleep 600"}]);
    let job =
        cluster.wait(cluster.submit(json!({"name": "n", "gang": members, "env": {"PATH": format!("/bin:/{SECRET}")}})));
    let stopped = &job["tasks"][1]["reason"];
    assert!(stopped["code"] == "gang_stopped" && stopped.to_string().contains(SECRET), "{job}");
    let events = json!(cluster.list(json!({"op": "events"}))).to_string();
    assert!(events.contains("gang_stopped") && !events.contains(SECRET), "{events}");
}
