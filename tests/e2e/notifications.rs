//! Notifications, to a real mail server and an HTTP server on loopback.

use crate::examples::python;
use crate::harness::*;
use crate::scheduling::{all_end, with};
use crate::surprises::assert_has;
use crate::tasks::output;

const SECRET: &str = "hunter2";

struct Rig {
    cluster: Cluster,
    scheduler: Daemon,
    worker: Daemon,
    endpoints: Daemon,
}

impl Rig {
    fn start() -> Self {
        let cluster = Cluster::new();
        let endpoints = python(&cluster).args([source("tests/e2e/stand_ins/endpoints.py")]).spawn();
        let ports: Value = serde_json::from_str(&endpoints.wait_for_stdout("}\n")).unwrap();
        let hook = |name: &str, more: &str| {
            format!(
                "[channels.{name}]\nwebhook = 'http://127.0.0.1:{}/{name}/{SECRET}'\ninterval = '1s'\n{more}\n",
                ports["http"]
            )
        };
        let config = [
            "name = 'lab'\ndashboard_url = 'https://fairq.example/'\nworker_timeout = '5s'\n".into(),
            format!(
                "[channels.mail]\nsmtp = 'smtp://127.0.0.1:{}'\nfrom = 'fairq@lab.example'\nto = ['a@lab.example', 'b@lab.example']\n",
                ports["smtp"]
            ),
            hook("team", ""),
            hook("flaky", ""),
            hook("hung", ""),
            hook("money", "users = ['cy']\non = ['budget']"),
            "[users.cy]\ngpu_hours = '1/month'\n".into(),
            hook("admins", "users = ['root']\non = ['worker_lost', 'gpu_withdrawn']"),
        ];
        let scheduler = cluster.scheduler().args(["--http", "0"]).config(&config.concat()).start();
        let worker = cluster.worker("w1").start();
        Self { cluster, scheduler, worker, endpoints }
    }

    fn messages(&self, to: &str, is_enough: impl Fn(&str) -> bool) -> Vec<Value> {
        let taken = || {
            Vec::from_iter(
                self.endpoints
                    .stdout()
                    .lines()
                    .filter_map(|line| serde_json::from_str::<Value>(line).ok())
                    .filter(|it| it["to"] == to),
            )
        };
        eventually(&format!("{to} is told"), taken, |all| !all.is_empty() && is_enough(&json!(all).to_string()))
    }

    fn channel(&self, name: &str) -> Value {
        self.cluster.request(json!({"op": "channels"}))["channels"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name)
            .unwrap()
            .clone()
    }
}

#[test]
fn a_message_says_what_ended_why_and_where_to_look_and_users_text_stays_text() {
    let rig = Rig::start();
    let cluster = &rig.cluster;
    let name = "<!channel> `@all` [x](y) é Bcc: c@lab.example";
    let job = json!({"name": name, "user": "ana", "command": [format!("/{SECRET}/missing")], "env": {"A": SECRET}});
    output(cluster, json!({"command": "true", "notify": "team"}));
    for channel in ["team", "mail"] {
        cluster.wait(cluster.submit(with(job.clone(), json!({"notify": {"channel": channel}}))));
    }
    let what = |id| format!("lab: job {id} `‹!channel› '@all' [x](y) é Bcc: c@lab.example` of `ana` failed");
    let text =
        |id| format!("{}: `spawn_failed`. See `fairq logs {id} --failed` or https://fairq.example/jobs/{id}", what(id));
    let [hook] = &rig.messages("team", |_| true)[..] else { panic!("a success was told") };
    assert_eq!(*hook, json!({"to": "team", "type": "application/json", "text": text(2), "unfurl_links": false}));
    let mail = rig.messages("mail", |_| true).remove(0);
    assert_eq!((&mail["rcpt"], &mail["subject"]), (&json!(["a@lab.example", "b@lab.example"]), &json!(what(3))));
    assert_eq!(mail["text"].as_str().unwrap().trim_end(), text(3));

    cluster
        .run(&[
            "submit",
            "--array",
            "0-49",
            "--notify",
            "team:start,end",
            "--name",
            "sweep",
            "-c",
            "exit $((FAIRQ_TASK_INDEX % 2))",
        ])
        .success();
    let told = json!(rig.messages("team", |text| text.contains("25 of 50 tasks failed"))).to_string();
    assert_eq!((told.matches("job 4 `sweep`").count(), told.matches(" started.").count()), (2, 1), "{told}");
    for (notify, words) in [
        (json!({"channel": "http://127.0.0.1:1/x"}), "names a URL"),
        (json!({"channel": "team", "webhook": "x"}), "webhook"),
        (json!("teem"), "use flaky, hung, mail, team"),
        (json!("team:always"), "start, success"),
        (json!("admins"), "not open to ana"),
    ] {
        assert_has(&cluster.try_submit(with(job.clone(), json!({"notify": notify})))["error"].to_string(), words);
    }
}

#[test]
fn a_storm_becomes_a_digest_that_still_names_anothers_job_and_a_lost_worker_is_told() {
    let rig = Rig::start();
    let failure = |user| json!({"command": "true", "user": user, "gpus": 9, "notify": "team", "after": 1});
    rig.cluster.submit(json!({"command": "true", "gpus": 9}));
    rig.cluster.submit_all(std::iter::repeat_n(failure("ana"), 500).chain([failure("bo")]));
    rig.cluster.cancel(1);
    let [digest] = &rig.messages("team", |_| true)[..] else { panic!("a storm came as several messages") };
    let lines = Vec::from_iter(digest["text"].as_str().unwrap().lines());
    assert_eq!((lines.len(), lines[0], lines[7]), (8, "lab: 501 notifications", "• 495 more of `ana`"));
    assert_has(lines[6], "of `bo` was cancelled: `job 1, which had to succeed first, was cancelled`");
    rig.worker.kill();
    assert_has(&rig.messages("admins", |_| true)[0].to_string(), "worker `w1` is lost");
}

#[test]
fn a_dead_endpoint_delays_nothing_shows_in_doctor_and_the_metrics_and_is_told_after_a_takeover() {
    let rig = Rig::start();
    let cluster = &rig.cluster;
    let fail = |channel| cluster.wait(cluster.submit(json!({"command": "false", "notify": channel})));
    fail("hung");
    rig.messages("hung", |_| true);
    fail("flaky");
    fail("team");
    rig.messages("team", |_| true);
    all_end(cluster, &[cluster.submit(json!({"command": "true"}))], "succeeded");
    eventually("the failure shows", || rig.channel("flaky"), |it| it["error"] == "it answered 503 Service Unavailable");
    assert_has(&cluster.run(&["doctor"]).stdout, "flaky takes no messages: it answered 503");
    let http = rig.scheduler.http();
    crate::web::page_with(&http, "/metrics", "fairq_channel_failing{channel=\"flaky\"} 1");
    let public = ["events", "snapshot", "channels"].map(|path| http.get(&format!("/api/v1/{path}")).expect(200).text);
    assert!(!public.concat().contains(SECRET) && !rig.scheduler.log().contains(SECRET));

    rig.scheduler.kill();
    cluster.write("mended", "");
    rig.scheduler.restart();
    assert_has(&rig.messages("flaky", |_| true)[0].to_string(), "job 2 ");
    eventually(
        "it has recovered",
        || rig.channel("flaky"),
        |it| it["error"].is_null() && it["sent"] == 1 && it["waiting"] == 0,
    );
    eventually("the hung one times out", || rig.channel("hung"), |it| it["error"] == "it did not answer in time");
}

#[test]
fn a_bad_channel_is_refused_without_its_address() {
    let cluster = Cluster::new();
    for (lines, words) in [
        (format!("webhook = 'chat.example/{SECRET}'"), "line 2: channels.a.webhook: is not a URL"),
        (format!("smtp = 'smtps://a:{SECRET}@mail.example'\nfrom = 'a@b'"), "channels.a.to: must be mail addresses"),
        (format!("webhook = 'https://chat.example/{SECRET}'\non = 'failure'"), "line 3: channels.a.on"),
    ] {
        cluster.write("cluster.toml", format!("[channels.a]\n{lines}"));
        let said = cluster.run(&["config", "check", "cluster.toml"]).failure();
        assert!(said.contains(words) && !said.contains(SECRET), "{said}");
    }
}

#[test]
fn a_budget_that_runs_out_is_told_to_the_channel_of_its_user() {
    let rig = Rig::start();
    let cluster = &rig.cluster;
    cluster.worker("w2").args(["--fake-gpus", "1x10GiB"]).start();
    cluster.wait(cluster.submit(json!({"user": "cy", "gpus": 1, "command": "sleep 0.1"})));
    cluster.write("less.toml", cluster.read("cluster.toml").replace("1/month", "0.00001/month"));
    cluster.run(&["config", "apply", "less.toml"]).success();
    assert_has(&rig.messages("money", |_| true)[0].to_string(), "the budget of `cy` is spent");
}
