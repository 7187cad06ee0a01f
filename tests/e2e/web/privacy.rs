use super::start;
use crate::harness::*;

const SECRET: &str = "hunter2";

#[test]
fn a_visitor_without_a_login_reads_no_command_or_variable() {
    let (cluster, anonymous) = start("[queues.default.defaults.env]\nTOKEN = 'hunter2'");
    let (command, env) = (json!([format!("/{SECRET}/missing")]), json!({"PATH": format!("/bin:/{SECRET}")}));
    cluster.wait(cluster.submit(json!({"name": "single", "command": command})));
    cluster.wait(cluster.submit(json!({"name": "array", "command": ["missing"], "env": env, "array": "0-1"})));
    let members =
        json!([{"name": "a", "command": "sleep 600", "cpus": 0.1}, {"name": "b", "command": command, "cpus": 0.1}]);
    cluster.wait(cluster.submit(json!({"name": "gang", "gang": members})));
    cluster.try_submit(json!({"command": format!("{SECRET} x"), "env": {"TOKEN": SECRET}, "queue": "nosuch"}));
    cluster.try_submit(json!({"command": {"token": SECRET}}));

    let of_jobs = (1..=3).flat_map(|id| {
        ["/jobs/ID", "/jobs/ID?task=1", "/api/v1/jobs/ID", "/api/v1/jobs/ID/tasks", "/api/v1/jobs/ID/why"]
            .into_iter()
            .chain(["/api/v1/jobs/ID/wait", "/api/v1/jobs/ID/spec", "/jobs/ID/spec", "/jobs/ID/results"])
            .map(move |path| path.replace("ID", &id.to_string()))
    });
    let lists = ["jobs", "rejected", "workers", "users", "queues"];
    let pages = lists.iter().chain(&["", "workers/w1", "metrics"]).map(|name| format!("/{name}"));
    let others = ["events", "snapshot", "summary", "bookings", "usage", "ping"];
    let answers = lists.iter().chain(&others).map(|name| format!("/api/v1/{name}"));
    for path in of_jobs.chain(pages).chain(answers) {
        let seen = anonymous.get(&path).expect(200).text;
        assert!(!seen.contains(SECRET), "{path}: {seen}");
    }
    let reason = anonymous.get("/api/v1/jobs/1").json()["job"]["reason"].take();
    assert_eq!(reason, json!({"code": "spawn_failed", "message": "log in to see the details"}));
    let rejected = anonymous.get("/api/v1/rejected").json()["rejected"].take();
    assert_eq!([&rejected[0]["error"]["field"], &rejected[1]["error"]["field"]], ["command", "queue"]);

    let owner = anonymous.as_owner(&cluster);
    for path in ["/jobs", "/jobs/1", "/jobs/2", "/jobs/3", "/api/v1/jobs/1", "/api/v1/jobs/2/spec"] {
        assert!(owner.get(path).expect(200).text.contains(SECRET), "{path}");
    }
    assert!(owner.get("/rejected").text.contains("nosuch"));
}
