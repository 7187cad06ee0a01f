//! Budgets of GPU-hours. Their periods are tried on virtual time, in `scheduler/replay`.

use crate::harness::*;
use crate::scheduling::{assert_waits, column, events};
use crate::surprises::assert_has;
use crate::web::page_with;

#[test]
fn a_spent_budget_holds_new_work_is_shown_and_told_once_and_outlasts_a_takeover() {
    // It is 0.36 seconds of a card.
    let config = "[users.'*']\ngpu_hours = '0.0001/month'\n[users.lead]\ngpu_hours = 'none'";
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().config(config).start();
    cluster.worker("w1").args(["--fake-gpus", "2x10GiB"]).start();
    let job = |user, command| json!({"user": user, "gpus": 1, "command": command});
    for id in cluster.submit_all([job("ana", "sleep 0.5"), job("lead", "sleep 0.5")]) {
        assert_eq!(cluster.wait(id)["state"], "succeeded");
    }
    let answer = cluster.try_submit(job("ana", "true"));
    assert_has(&answer["warnings"].to_string(), "ana has used the budget of 0.0001 GPU-hours a month");
    let held = answer["id"].as_u64().unwrap();

    scheduler.kill();
    let scheduler = cluster.scheduler().config(config).args(["--http", "0"]).start();
    for free in [job("lead", "true"), job("bo", "true"), json!({"user": "ana", "command": "true"})] {
        assert_eq!(cluster.wait(cluster.submit(free))["state"], "succeeded");
    }
    let users = cluster.list(json!({"op": "users"}));
    let returns = &users.iter().find(|user| user["name"] == "ana").unwrap()["budgets"][0]["renews_at"];
    assert_waits(&cluster, held, "budget", &format!("returns at {}", returns.as_str().unwrap()));
    for command in ["users", "usage"] {
        assert_has(&cluster.run(&[command]).success(), "0 of 0.0001 GPU-hours left this month (spent; returns");
    }
    page_with(&scheduler.http(), "/users", "0 of 0.0001 GPU-hours left this month");
    eventually("it is told", || events(&cluster, "budget.spent"), |told| !told.is_empty());

    scheduler.kill();
    cluster.scheduler().config(config).start();
    assert_waits(&cluster, held, "budget", "ana");
    cluster.write("more.toml", "[users.'*']\ngpu_hours = '1/month'");
    cluster.run(&["config", "apply", "more.toml"]).success();
    assert_eq!(cluster.wait(held)["state"], "succeeded");
    assert_eq!(column(&events(&cluster, "budget.spent"), "user"), json!(["ana"]));
}
