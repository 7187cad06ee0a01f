//! Jobs that write down each of their starts, and ways to check what the cluster made of them.

use crate::harness::*;
use crate::tasks::{pids, until};

/// A job whose attempts append their pids to the file `name`.
pub fn noting(cluster: &Cluster, name: &str) -> Value {
    json!({"name": name, "command": format!("echo $$ >> '{}'", cluster.path(name).display())})
}

/// Like [`noting`], but it runs until [`open_gate`].
pub fn gated(cluster: &Cluster, name: &str) -> Value {
    let mut job = noting(cluster, name);
    job["command"] = json!(format!("{}; {}", job["command"].as_str().unwrap(), until(cluster, &format!("{name}.end"))));
    job
}

pub fn open_gate(cluster: &Cluster, name: &str) {
    cluster.write(format!("{name}.end"), "");
}

/// Submits a [`gated`] job, and waits until it runs.
#[track_caller]
pub fn start_gated(cluster: &Cluster, name: &str) -> u64 {
    let id = cluster.submit(gated(cluster, name));
    cluster.wait_for_state(id, "running");
    pids(cluster, name, 1);
    id
}

/// Lets the job's first attempt end, and waits until its process is gone. It needs no scheduler.
#[track_caller]
pub fn let_exit(cluster: &Cluster, name: &str) {
    let pid = pids(cluster, name, 1)[0];
    open_gate(cluster, name);
    eventually("the task has exited", || is_alive(pid), |is_alive| !is_alive);
}

/// There must be one job of this name, and it must succeed, having been started once.
#[track_caller]
pub fn succeeds_once(cluster: &Cluster, name: &str) {
    open_gate(cluster, name);
    let look = || {
        let mut jobs = cluster.list(json!({"op": "jobs", "search": name}));
        jobs.retain(|job| job["name"] == name);
        jobs
    };
    let job = cluster.wait(eventually("it is admitted", look, |jobs| !jobs.is_empty())[0]["id"].as_u64().unwrap());
    assert!(job["state"] == "succeeded" && job["tasks"][0]["attempt"] == 1, "{job}");
    assert_eq!((look().len(), cluster.read(name).lines().count()), (1, 1), "admissions and starts of {name}");
}

/// The logged events of one type.
#[track_caller]
pub fn events(cluster: &Cluster, kind: &str) -> Vec<Value> {
    cluster.list(json!({"op": "events"})).into_iter().filter(|event| event["type"] == kind).collect()
}

/// A Redis command on one of the cluster's keys.
#[track_caller]
pub fn in_redis<T: redis::FromRedisValue>(cluster: &Cluster, command: &str, key: &str, arguments: &[&str]) -> T {
    redis::cmd(command).arg(format!("{}:{key}", cluster.namespace)).arg(arguments).query(&mut cluster.redis()).unwrap()
}

/// The state and the reason's code of each attempt of a job's first task.
pub fn attempts(job: &Value) -> Value {
    let attempts = job["tasks"][0]["attempts"].as_array().unwrap();
    attempts.iter().map(|attempt| json!([attempt["state"], attempt["reason"]["code"]])).collect()
}

/// In seconds.
pub fn between(from: &Value, to: &Value) -> f64 {
    let [from, to] = [from, to].map(|time| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    to.duration_since(from).as_secs_f64()
}
