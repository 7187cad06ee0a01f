use super::{page_with, start};
use crate::harness::*;

const READS: [&str; 10] = [
    "/",
    "/jobs",
    "/jobs/1",
    "/jobs/1/output",
    "/workers/w1",
    "/users",
    "/queues",
    "/metrics",
    "/api/v1/jobs/1",
    "/api/v1/summary",
];

#[test]
fn on_loopback_reads_are_open_changes_need_a_login_and_other_sites_get_nothing() {
    let (cluster, http) = start("");
    cluster.submit(json!({"command": "true", "gpus": 9}));
    page_with(&http, "/workers", ">w1<");
    READS.iter().for_each(|path| drop(http.get(path).expect(200)));
    READS.iter().for_each(|path| drop(http.with("host", "other.example").get(path).expect(403)));
    READS.iter().for_each(|path| drop(http.with("x-forwarded-for", "192.0.2.1").get(path).expect(401)));
    http.get("/api/v1/config").expect(401);

    let endpoint = cluster.endpoint();
    let log_in =
        |password: &str| http.post("/login", format!("login={}&password={password}&next=//x", endpoint.login()));
    log_in("wrong").expect(401);
    let welcome = log_in(endpoint.password()).expect(303);
    assert_eq!(welcome.header("location"), "/");
    let session = http.with("cookie", welcome.cookie());
    let changes = [
        ("/api/v1/jobs", r#"{"command": "true"}"#),
        ("/api/v1/jobs/1/cancel", ""),
        ("/submit", "command=true"),
        ("/act", "op=cancel&job=1"),
    ];
    for (path, body) in changes {
        http.post(path, body).expect(401);
        http.as_user(endpoint.login(), "wrong").post(path, body).expect(401);
        session.with("origin", "http://other.example").post(path, body).expect(403);
        http.as_owner(&cluster).with("sec-fetch-site", "cross-site").post(path, body).expect(403);
    }
    assert_eq!(cluster.request(json!({"op": "summary"}))["jobs"]["pending"], 1);

    let session = session.with("origin", &http.url);
    session.post("/act", "op=cancel&job=1").expect(303);
    assert_eq!(cluster.status(1)["state"], "cancelled");
    session.post("/logout", "").expect(303);
    session.post("/act", "op=retry&job=1").expect(401);
}

#[test]
fn on_another_address_everything_but_health_needs_a_login() {
    let cluster = Cluster::new();
    let http = cluster.scheduler().env("FAIRQ_HTTP", "0.0.0.0:0").start().http();
    READS.iter().for_each(|path| drop(http.get(path).expect(401)));
    assert!(http.get("/metrics").header("www-authenticate").starts_with("Basic"));
    assert!(http.as_user("guest", "guest").get("/metrics").expect(401).text.contains("only on loopback"));
    ["/healthz", "/readyz", "/login"].iter().for_each(|path| drop(http.get(path).expect(200)));
    let owner = http.as_owner(&cluster).with("host", "cluster.example");
    ["/", "/metrics", "/api/v1/summary"].iter().for_each(|path| drop(owner.get(path).expect(200)));
}

#[test]
fn with_identity_each_visitor_is_their_broker_account() {
    let cluster = Cluster::new();
    let roles = [("ana", "client"), ("bo", "client"), ("machine", "worker"), ("leader", "scheduler")];
    let login = |name: &str| format!("{}-{name}", cluster.namespace);
    let users = roles.map(|(name, _)| json!({"name": login(name), "password": "sésame:1", "tags": ""}));
    let permissions = roles.map(|(name, role)| {
        cluster.run(&["--json", "permissions", role, &login(name)]).json()["permissions"][0].take()
    });
    let file = cluster.write("definitions.json", json!({"users": users, "permissions": permissions}).to_string());
    cluster.broker().rabbitmqctl(&["import_definitions", file.to_str().unwrap()]);
    let url = format!("amqp://{}:s%C3%A9same%3A1@127.0.0.1:{}", login("leader"), cluster.broker().port());
    // Even a scheduler that is an admin lends nobody its rights.
    let config = format!("require_identity = true\nadmins = {}", json!([cluster.endpoint().login(), login("leader")]));
    let scheduler = cluster.scheduler().args(["--http", "0"]).config(&config).env("FAIRQ_AMQP", url).start();
    cluster.worker("w1").start();
    let http = scheduler.http();
    let [ana, bo, machine] = ["ana", "bo", "machine"].map(|name| http.as_user(&login(name), "sésame:1"));

    ana.post("/api/v1/jobs", json!({"command": "sleep 600", "name": "private"})).expect(201);
    assert_eq!(cluster.status(1)["user"], login("ana"));
    page_with(&ana, "/workers/w1", "/jobs/1");
    for path in READS {
        http.get(path).expect(401);
        ana.get(path).expect(200);
        machine.get(path).expect(403);
        let seen = bo.get(path).expect(if path.contains("jobs/1") { 403 } else { 200 });
        assert!(!seen.text.contains("private"), "{path}");
    }
    bo.post("/api/v1/jobs/1/cancel", "").expect(403);
    bo.post("/act", "op=drain&worker=w1").expect(403);
    bo.post("/api/v1/jobs", json!({"command": "true", "user": login("ana")})).expect(403);
    http.as_owner(&cluster).post("/api/v1/workers/w1/drain", "").expect(200);
    assert!(!scheduler.log().contains("same:1"));
}
