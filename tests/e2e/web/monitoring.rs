use std::collections::BTreeMap;

use super::{Http, start};
use crate::harness::*;

fn scrape(http: &Http) -> BTreeMap<String, f64> {
    let text = http.get("/metrics").expect(200).text;
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

#[test]
fn metrics_count_what_happened_and_their_labels_are_bounded() {
    let (cluster, http) = start("worker_timeout = '2s'\n[resources]\nmatlab = 2");
    let job = json!({"command": "sleep 600", "user": "a\"b\\", "gpu_memory": "6GiB", "hosts": "w1", "resources": {"matlab": 1}});
    cluster.wait_for_state(cluster.submit(job), "running");
    cluster.submit_all((0..80).map(|n| json!({"command": "true", "gpus": 9, "user": format!("user-{n}")})));
    cluster.try_submit(json!({"command": 1}));
    cluster.worker("w2").start().kill();
    cluster.wait_for_worker("w2", "lost");

    let metrics = scrape(&http);
    for (series, value) in [
        ("fairq_leader", 1.0),
        (r#"fairq_jobs{queue="default",state="pending"}"#, 80.0),
        (r#"fairq_jobs{queue="default",state="running"}"#, 1.0),
        ("fairq_job_wait_seconds_count", 1.0),
        ("fairq_gpus", 2.0),
        ("fairq_gpus_booked", 0.25),
        (r#"fairq_resources_booked{resource="matlab"}"#, 1.0),
        (r#"fairq_user_usage_ratio{user="a\"b\\"}"#, 1.0),
        (r#"fairq_user_pending_jobs{user=" others"}"#, 31.0),
        (r#"fairq_workers{state="lost"}"#, 1.0),
        ("fairq_lost_workers_total", 1.0),
        ("fairq_rejected_messages_total", 1.0),
        ("fairq_redis_max_bytes", 2_147_483_648.0),
    ] {
        assert_eq!(metrics.get(series), Some(&value), "{series} in {metrics:#?}");
    }
    assert!(metrics["fairq_scheduling_seconds_sum"] > 0.0 && metrics["fairq_commit_seconds_sum"] > 0.0);
    assert!(metrics["fairq_redis_used_bytes"] > 100_000.0);
    assert_eq!(metrics.keys().filter(|series| series.starts_with("fairq_user_share_ratio")).count(), 51);

    // Only real cards have a reading.
    let served =
        |name: &str| name == "fairq_gpus_used" || metrics.keys().any(|series| series.split('{').next() == Some(name));
    let alerts = std::fs::read_to_string(source("deploy/alerts.yml")).unwrap();
    let words = alerts.split(|c: char| !c.is_alphanumeric() && c != '_');
    assert_eq!(words.filter(|word| word.starts_with("fairq_") && !served(word)).collect::<Vec<_>>(), [""; 0]);
    let manual = std::fs::read_to_string(source("docs/monitoring.md")).unwrap();
    for series in metrics.keys() {
        let name = series.split('{').next().unwrap();
        let name = ["_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
        assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual");
    }
}

#[test]
fn without_the_broker_a_scheduler_is_alive_and_not_ready() {
    let cluster = Cluster::new();
    let proxy = cluster.broker().proxy();
    let http = cluster.scheduler().args(["--http", "0"]).via(&proxy).start().http();
    let owner = http.as_owner(&cluster);
    let until = |path, status| eventually(path, || owner.get(path).status, |seen| *seen == status);
    until("/api/v1/ping", 200);
    until("/readyz", 200);

    proxy.refuse();
    until("/readyz", 503);
    until("/", 503);
    http.get("/healthz").expect(200);
    assert_eq!(owner.get("/api/v1/summary").expect(503).header("retry-after"), "2");
    eventually("it no longer leads", || scrape(&owner)["fairq_leader"], |leads| *leads == 0.0);

    proxy.heal();
    until("/readyz", 200);
    until("/", 200);
}

#[test]
fn logs_can_be_json_to_the_last_line() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().args(["--log-format", "json", "--http", "off"]).start();
    let worker = cluster.worker("w1").env("FAIRQ_LOG_FORMAT", "json").start();
    let failed = cluster.scheduler().args(["--log-format", "json", "--config", "missing.toml"]).run().failure();
    let lines = |log: String| log.lines().map(|line| serde_json::from_str(line).expect(line)).collect::<Vec<Value>>();
    let leading =
        lines(scheduler.wait_for_log("leading")).into_iter().find(|line| line["message"] == "leading").unwrap();
    assert_eq!(
        (&leading["level"], leading["epoch"].is_u64(), leading["timestamp"].is_string()),
        (&json!("INFO"), true, true)
    );
    assert!(!lines(worker.wait_for_log("joined")).is_empty());
    assert_eq!(lines(failed).last().unwrap()["level"], "ERROR");
    assert_eq!(cluster.request(json!({"op": "ping"}))["http"], Value::Null);
}

#[test]
fn at_debug_level_a_schedulers_lines_name_the_job_its_user_and_its_worker() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().args(["--log-format", "json"]).env("RUST_LOG", "fairq_scheduler=debug").start();
    cluster.worker("w1").start();
    let id = cluster.submit(json!({"command": "true", "user": "ana"}));
    cluster.wait(id);
    cluster.logs(json!({"job": id, "task": 0}));

    let lines: Vec<Value> = scheduler.log().lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let has = |message: &str, fields: Value| {
        let matches =
            |line: &Value| fields.as_object().unwrap().iter().all(|(name, value)| line["span"][name] == *value);
        assert!(lines.iter().any(|line| line["message"] == message && matches(line)), "{message} in {lines:#?}");
    };
    let login = cluster.endpoint().login().to_owned();
    has("accepted a job", json!({"job": id, "user": "ana"}));
    has("took a report", json!({"worker": "w1"}));
    has("carried out a request", json!({"job": id, "task": 0, "user": login}));
}
