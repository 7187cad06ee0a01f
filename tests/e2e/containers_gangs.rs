//! Gangs of containers, their networks, and `exec` in a container.

use crate::containers::kill_keeper_of;
use crate::containers_engine::Rig;
use crate::harness::*;
use crate::tasks::until;

fn two_workers() -> Rig {
    let rig = Rig::new();
    for name in ["w1", "w2"] {
        rig.worker(name).args(["--address", "localhost"]).start();
    }
    rig
}

#[track_caller]
fn stdout_of(rig: &Rig, id: u64, task: u64) -> String {
    String::from_utf8(rig.logs(json!({"job": id, "task": task}))).unwrap()
}

/// Gives the task's index.
#[track_caller]
fn exec(rig: &Rig, id: u64, host: &str, command: &str) -> u64 {
    rig.request(json!({"op": "exec", "job": id, "hosts": [host], "command": command}))["tasks"][0]["task"]
        .as_u64()
        .unwrap()
}

#[test]
#[ignore = "needs a Docker engine"]
fn members_on_one_engine_reach_each_other_by_name_on_a_bridge() {
    let rig = two_workers();
    let calls = "for host in ps ps-0 $MASTER_ADDR; do tcp call $host $MASTER_PORT; done";
    let trainer = format!("{}; {calls}; echo $FAIRQ_HOSTS; tail -n 1 $FAIRQ_HOSTFILE", until(&rig, "go"));
    let id = rig.submit(rig.job(json!({"gang": [
        {"name": "ps", "command": "tcp listen $MASTER_PORT ready 6", "hosts": ["w1"]},
        {"name": "trainer", "replicas": 2, "command": trainer, "hosts": ["w2", "w1"]},
    ]})));
    rig.wait_for_file("ready");
    rig.write("go", "");
    let job = rig.wait(id);
    assert_eq!(job["state"], "succeeded", "{job}");
    assert_eq!(stdout_of(&rig, id, 2), "hello\nhello\nhello\nps-0,trainer-0,trainer-1\ntrainer-1 slots=1\n");
    rig.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a Docker engine"]
fn a_container_among_processes_uses_the_hosts_network_with_names_mapped() {
    let rig = two_workers();
    let calls = "for host in ps ps-0 $MASTER_ADDR; do tcp call $host $MASTER_PORT; done; echo $FAIRQ_HOSTS";
    let id = rig.submit(json!({"cwd": rig.path(""), "gang": [
        {"name": "ps", "command": "root/bin/tcp listen $MASTER_PORT ready 3"},
        {"name": "trainer", "image": rig.engine.image, "command": format!("{}; {calls}", until(&rig, "ready"))},
    ]}));
    let job = rig.wait(id);
    assert_eq!(job["state"], "succeeded", "{job}");
    assert_eq!(stdout_of(&rig, id, 1), "hello\nhello\nhello\nlocalhost,localhost\n");
    rig.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a Docker engine"]
fn the_network_is_released_however_a_gang_ends() {
    let rig = two_workers();
    let ends_as = |id, state: &str| {
        let job = rig.wait(id);
        assert_eq!(job["state"], state, "{job}");
        rig.assert_nothing_is_left();
    };
    ends_as(rig.submit(rig.job(json!({"gang": [{"name": "brief", "replicas": 4, "command": "true"}]}))), "succeeded");
    let members =
        json!([{"name": "a", "command": "sleep 600"}, {"name": "b", "command": "true", "image": "fairq-test-missing"}]);
    ends_as(rig.submit(rig.job(json!({"gang": members}))), "failed");

    let running = || {
        let id = rig.submit(
            rig.job(json!({"nodes": 2, "command": "touch $FAIRQ_JOB_ID.$FAIRQ_RANK; sleep 600", "max_lost": 0})),
        );
        (0..2).for_each(|rank| rig.wait_for_file(&format!("{id}.{rank}")));
        assert_eq!(rig.engine.networks().len(), 1);
        id
    };
    let id = running();
    rig.cancel(id);
    ends_as(id, "cancelled");
    let id = running();
    let job = rig.wait_until(id, "has a pid", |job| job["tasks"][1]["pid"].is_u64());
    kill_keeper_of(job["tasks"][1]["pid"].as_u64().unwrap() as u32);
    ends_as(id, "failed");
}

#[test]
#[ignore = "needs a Docker engine"]
fn exec_runs_in_the_members_container_or_else_in_its_own() {
    let rig = two_workers();
    let id = rig.submit(rig.job(json!({"gang": [
        {"name": "main", "command": format!("echo inside > /dev/shm/mark; touch began; {}", until(&rig, "end")), "hosts": ["w1"]},
        {"name": "brief", "command": "true", "hosts": ["w2"]},
    ]})));
    rig.wait_for_file("began");
    rig.wait_until(id, "has lost its brief member", |job| job["tasks"][1]["exit_code"] == 0);
    let task = |index: u64| rig.list(json!({"op": "tasks", "job": id})).into_iter().find(|task| task["index"] == index);
    let ended = |index| {
        let is_final = |task: &Option<Value>| task.as_ref().is_some_and(|task| !task["finished_at"].is_null());
        eventually("the exec task has ended", || task(index), is_final).unwrap()
    };

    let inside = exec(&rig, id, "w1", "cat /dev/shm/mark; head -n 1 $FAIRQ_HOSTFILE; exit 5");
    assert_eq!(ended(inside)["exit_code"], 5);
    assert_eq!(stdout_of(&rig, id, inside), "inside\nmain-0 slots=1\n");
    let own = exec(&rig, id, "w2", "cat /etc/hostname");
    assert_eq!(ended(own)["exit_code"], 0);
    assert_eq!(stdout_of(&rig, id, own), "brief-0\n");

    let endless = exec(&rig, id, "w1", "trap 'echo asked; exit' TERM; touch waits; while :; do sleep 0.05; done");
    rig.wait_for_file("waits");
    rig.request(json!({"op": "cancel", "job": id, "tasks": endless.to_string()}));
    assert_eq!(ended(endless)["state"], "cancelled");
    assert_eq!(stdout_of(&rig, id, endless), "asked\n");

    rig.write("end", "");
    assert_eq!(rig.wait(id)["state"], "succeeded");
    rig.assert_nothing_is_left();
}
