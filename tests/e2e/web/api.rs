use super::start;
use crate::harness::*;

#[test]
fn a_job_lives_its_life_over_http_with_the_answers_of_amqp() {
    let (cluster, anonymous) = start("");
    let http = anonymous.as_owner(&cluster);
    let job = json!({"command": "echo hi; sleep 600", "key": "a/b c", "gpu_memory": "6GiB"});
    let accepted = http.post("/api/v1/jobs", &job).expect(201);
    assert_eq!((accepted.json(), accepted.header("location")), (json!({"ok": true, "id": 1}), "/api/v1/jobs/1"));
    assert_eq!(http.post("/api/v1/jobs", &job).expect(200).json()["duplicate"], true);
    assert_eq!(http.get("/api/v1/keys/a%2Fb%20c").json()["job"]["user"], cluster.endpoint().login());

    assert_eq!(anonymous.get("/api/v1/jobs/1/logs?wait=10s").expect(200).json()["text"], "hi\n");
    let booking = anonymous.get("/api/v1/bookings").json()["bookings"][0].take();
    let card = cluster.status(1)["tasks"][0]["gpus"][0].as_str().unwrap().to_owned();
    assert_eq!(
        (&booking["worker"], &booking["job"], &booking["gpus"]),
        (&json!("w1"), &json!(1), &json!({card: 6u64 << 30}))
    );
    assert_eq!(http.send("PATCH", "/api/v1/jobs/1", json!({"priority": 4})).expect(200).json()["job"]["priority"], 4);
    let exec = http.post("/api/v1/jobs/1/exec", json!({"hosts": ["w1"], "command": "true"}));
    assert_eq!(exec.expect(200).json()["tasks"][0]["host"], "w1");
    assert_eq!(anonymous.get("/api/v1/jobs/1/wait?timeout=0").expect(202).json()["job"]["state"], "running");
    http.post("/api/v1/jobs/1/cancel", "").expect(200);
    assert_eq!(anonymous.get("/api/v1/jobs/1/wait").expect(200).json()["job"]["state"], "cancelled");

    for (path, request) in [
        ("jobs/1", json!({"op": "status", "job": 1})),
        ("jobs/1/tasks?limit=1", json!({"op": "tasks", "job": 1, "limit": 1})),
        ("jobs?state=cancelled&search=B+C", json!({"op": "jobs", "state": "cancelled", "search": "B C"})),
        ("workers", json!({"op": "workers"})),
        ("summary", json!({"op": "summary"})),
    ] {
        assert_eq!(anonymous.get(&format!("/api/v1/{path}")).expect(200).json(), cluster.request(request), "{path}");
    }

    let call = r#"{"function": "echo", "input": 12345678901234567890123, "reply": "finished"}"#;
    assert!(http.post("/api/v1/jobs", call).expect(200).text.contains(r#""result":12345678901234567890123"#));
    assert_eq!(
        http.post("/api/v1/jobs", "\u{feff}[{\"command\": \"true\"}]\r\n").expect(201).json()["ids"],
        json!([3])
    );
    assert_eq!(anonymous.get("/api/v1/job.schema.json").json(), cluster.run(&["schema"]).json());
    assert!(anonymous.get("/api/v1/openapi.json").json()["paths"]["/jobs/{job}"]["patch"].is_object());
}

#[test]
fn a_refusal_has_the_error_of_amqp_and_a_fitting_status() {
    let (cluster, http) = start("max_pending = 1");
    let http = http.as_owner(&cluster);
    let bad = json!({"command": "true", "gpu": 1});
    assert_eq!(http.post("/api/v1/jobs", &bad).expect(400).json(), cluster.try_submit(bad));
    cluster.submit(json!({"command": "true", "key": "k", "gpus": 9}));

    let too_large = "x".repeat((4 << 20) + 1);
    for (method, path, body, status, code) in [
        ("POST", "jobs", "{", 400, "invalid_job"),
        ("POST", "jobs", r#"{"command": "false", "key": "k"}"#, 409, "key_conflict"),
        ("POST", "jobs", r#"{"command": "true"}"#, 429, "busy"),
        ("POST", "jobs", &too_large, 413, "too_large"),
        ("POST", "jobs", r#"[{"command": "a"}, {"command": "b", "reply": "finished"}]"#, 400, "invalid_job"),
        ("GET", "jobs/7", "", 404, "not_found"),
        ("GET", "jobs/%FF", "", 400, "invalid_request"),
        ("GET", "jobs/1?op=cancel", "", 400, "invalid_request"),
        ("GET", "jobs/1/wait?timeout=soon", "", 400, "invalid_request"),
        ("GET", "events?after=999999", "", 410, "gone"),
        ("POST", "jobs/1/retry", "", 409, "conflict"),
        ("PUT", "config", r#"{"text": "nme = 1"}"#, 400, "invalid_config"),
        ("GET", "jobs/1/cancel", "", 405, "unknown_op"),
        ("GET", "job", "", 404, "unknown_op"),
    ] {
        let answer = http.send(method, &format!("/api/v1/{path}"), body);
        assert_eq!((answer.status, answer.json()["error"]["code"].take()), (status, json!(code)), "{method} {path}");
    }
    assert_eq!(cluster.status(1)["state"], "pending");
    assert!(cluster.list(json!({"op": "rejected"})).iter().any(|rejected| rejected["body"] == "{"));
}

#[test]
fn schedulers_share_a_host_and_a_standby_serves_through_a_takeover() {
    let cluster = Cluster::new();
    let leader = cluster.scheduler().without_env("FAIRQ_HTTP").start();
    let standby = cluster.scheduler().without_env("FAIRQ_HTTP").spawn();
    standby.wait_for_log("standing by");
    let http = standby.http().as_owner(&cluster);
    assert_eq!(http.get("/api/v1/ping").json()["http"], leader.http().url);
    assert_ne!(http.url, leader.http().url);
    let busy = cluster.scheduler().args(["--http", &http.url.replace("http://", "")]).run().failure();
    assert!(busy.contains("can't listen on 127.0.0.1:"), "{busy}");

    http.post("/api/v1/jobs", json!({"command": "true", "name": "kept"})).expect(201);
    assert!(http.get("/jobs").expect(200).text.contains(">kept<"));
    assert!(http.get("/metrics").text.contains("\nfairq_leader 0"));
    http.get("/readyz").expect(200);
    leader.stop();
    eventually("it leads", || http.get("/metrics").text, |text| text.contains("\nfairq_leader 1"));
    assert_eq!(http.get("/api/v1/jobs/1").expect(200).json()["job"]["name"], "kept");
}
