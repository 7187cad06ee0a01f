//! Snapshots, events and external schedulers.

use std::collections::BTreeSet;

use crate::examples::python;
use crate::harness::*;
use crate::scheduling::{all_end, assert_nothing_is_booked, assert_waits, column, sleeper, with, without_workers};

/// The cluster as an outside program knows it. [`Mirror::apply`] follows the rules of docs/feed.md.
#[derive(Debug, PartialEq)]
struct Mirror {
    seq: u64,
    config: Value,
    resources: Value,
    workers: Value,
    jobs: Value,
}

impl Mirror {
    /// `between` runs after each page.
    fn take(cluster: &Cluster, limit: u64, mut between: impl FnMut()) -> Self {
        let mut page = cluster.request(json!({"op": "snapshot", "limit": limit}));
        let (seq, config, resources) = (page["seq"].as_u64().unwrap(), page["config"].take(), page["resources"].take());
        let mut mirror = Self { seq, config, resources, workers: json!({}), jobs: json!({}) };
        loop {
            for worker in page["workers"].as_array().unwrap() {
                mirror.workers[worker["name"].as_str().unwrap()] = worker.clone();
            }
            for job in page["jobs"].as_array().unwrap() {
                mirror.jobs[job["id"].to_string()] = job.clone();
            }
            if page["next"].is_null() {
                return mirror;
            }
            between();
            page = cluster.request(json!({"op": "snapshot", "limit": limit, "cursor": page["next"]}));
        }
    }

    fn apply(&mut self, mut event: Value) {
        let mut take = |field: &str| event.as_object_mut().unwrap().remove(field).unwrap_or_default();
        let [seq, kind, job, worker, resource, _] = ["seq", "type", "job", "worker", "resource", "time"].map(&mut take);
        self.seq += 1;
        assert_eq!(seq, self.seq, "a gap");
        let (job, worker) = (job.to_string(), worker.as_str().unwrap_or_default());
        let resource = resource.as_str().unwrap_or_default();
        let remove = |from: &mut Value, key: &str| drop(from.as_object_mut().unwrap().remove(key));
        let update = |item: &mut Value, fields: &Value| {
            item.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        };
        match kind.as_str().unwrap() {
            "job.submitted" | "job.retried" => self.jobs[job] = event,
            "job.updated" => self.jobs.get_mut(job).into_iter().for_each(|job| update(job, &event)),
            "job.finished" => remove(&mut self.jobs, &job),
            "worker.joined" | "worker.updated" | "worker.lost" => self.workers[worker] = event,
            "worker.removed" => remove(&mut self.workers, worker),
            "resource.updated" => self.resources[resource] = event,
            "resource.removed" => remove(&mut self.resources, resource),
            "config.updated" => self.config = event["config"].take(),
            "allocation.booked" | "allocation.released" => {
                let Some(worker) = self.workers.get_mut(worker) else { return };
                for field in ["cpus_allocated", "memory_allocated", "resources", "allocations"] {
                    worker[field] = event[field].take();
                }
                for card in worker["gpus"].as_array_mut().unwrap() {
                    let changed =
                        event["gpus"].as_array().unwrap().iter().find(|change| change["uuid"] == card["uuid"]);
                    changed.into_iter().for_each(|change| update(card, change));
                }
            }
            _ => {}
        }
    }

    /// Follows the log up to a new snapshot, which it must then equal.
    #[track_caller]
    fn catch_up(&mut self, cluster: &Cluster) {
        let later = Self::take(cluster, 2000, || panic!("it is one page, and so one moment"));
        while self.seq < later.seq {
            let mut page = cluster.request(json!({"op": "events", "after": self.seq, "limit": later.seq - self.seq}));
            page["events"].as_array_mut().unwrap().drain(..).for_each(|event| self.apply(event));
        }
        assert_eq!(*self, later);
    }
}

#[test]
fn a_paged_snapshot_under_load_and_the_events_after_it_equal_any_later_snapshot() {
    let config = "worker_timeout = '3s'\n[resources]\nmatlab = 2\nold = 1\n[queues.old]\n[vars]\nTOKEN = 'hush-var'";
    let (cluster, scheduler) = without_workers(config);
    let mut live = cluster.listen(&format!("{}.events", cluster.namespace), &[""]);
    let first_live = cluster.request(json!({"op": "snapshot"}))["seq"].as_u64().unwrap();
    cluster.worker("w1").args(["--fake-gpus", "2x24GiB", "--resource", "scope=1"]).start();
    let parked = cluster.submit_all(vec![sleeper(json!({"not_before": "1h"})); 8]);
    let endless = cluster.submit(json!({"command": ["sleep", "0.01"], "array": "0-", "max_parallel": 2}));
    let batch = || {
        cluster.submit_all([
            json!({"command": "echo hush-command", "name": "a", "gpu_memory": "8GiB", "resources": {"matlab": 1}}),
            json!({"command": "exit 1", "retries": 1, "env": {"A": "hush-env"}, "resources": {"scope": 1}}),
            json!({"command": ["hush-missing"], "name": "b", "memory": "1GiB"}),
            json!({"function": "echo", "array": "0-99", "input": "hush-input"}),
        ])
    };
    let (mut ids, mut pages) = (batch(), 0);
    // Jobs end and come back on pages that have been read, and on pages that are still to come.
    let mut mirror = Mirror::take(&cluster, 3, || {
        if pages < 3 {
            ids.extend(batch());
            cluster.cancel(parked[pages]);
            cluster.request(json!({"op": "update", "job": parked[7 - pages], "priority": 5}));
            cluster.cancel(parked[7 - pages]);
            cluster.request(json!({"op": "retry", "job": parked[pages]}));
        }
        pages += 1;
    });
    assert!(pages >= 2);
    mirror.catch_up(&cluster);

    let [leaving, dying] = ["w2", "w3"].map(|name| cluster.worker(name).start());
    let doomed = cluster.submit(sleeper(json!({"hosts": ["w3"], "resources": {"old": 1}})));
    cluster.wait_for_state(doomed, "running");
    for request in [
        json!({"op": "drain", "worker": "w3"}),
        json!({"op": "drain", "queue": "old"}),
        json!({"op": "set_resource", "name": "scope", "total": 3, "worker": "w1"}),
        json!({"op": "apply_config", "text": config.replace("old = 1\n[queues.old]", "")}),
        json!({"op": "cancel", "job": endless}),
    ] {
        cluster.request(request);
        mirror.catch_up(&cluster);
    }
    dying.kill();
    leaving.stop();
    cluster.wait_for_worker("w3", "lost");
    for id in ids {
        cluster.wait(id);
        mirror.catch_up(&cluster);
    }

    let log = cluster.list(json!({"op": "events", "after": first_live}));
    let kinds: BTreeSet<&str> = log.iter().map(|event| event["type"].as_str().unwrap()).collect();
    let all = "job.submitted job.updated job.retried job.finished task.started task.failed task.finished \
               allocation.booked allocation.released worker.joined worker.updated worker.lost worker.removed \
               resource.updated resource.removed queue.updated queue.removed config.updated";
    let missing: Vec<&str> = all.split_whitespace().filter(|kind| !kinds.contains(kind)).collect();
    assert!(missing.is_empty(), "{missing:?}");
    let mut heard: Vec<Value> = Vec::new();
    while heard.len() < log.len() {
        let mut message = live.receive();
        heard.extend(
            message["events"].as_array_mut().unwrap().drain(..).filter(|e| e["seq"].as_u64() > Some(first_live)),
        );
    }
    assert!(heard[..log.len()] == log[..], "the exchange and the log differ");
    assert_eq!(log.iter().find(|event| event.to_string().contains("hush")), None);
    assert!(!format!("{mirror:?}").contains("hush"), "{mirror:?}");

    scheduler.stop();
    scheduler.restart();
    all_end(&cluster, &batch()[..1], "succeeded");
    mirror.catch_up(&cluster);
}

#[test]
fn a_log_that_no_longer_reaches_back_says_gone() {
    let (cluster, _) = without_workers("event_log_size = '2KiB'");
    let ids: Vec<u64> = (0..30).map(|_| cluster.submit(sleeper(json!({})))).collect();
    let seq = cluster.request(json!({"op": "snapshot"}))["seq"].as_u64().unwrap();
    for after in [0, seq + 1] {
        assert_eq!(cluster.try_request(json!({"op": "events", "after": after}))["error"]["code"], "gone");
    }
    assert!(cluster.run(&["events", "-f", "--after", "0"]).failure().contains("no longer reaches back"));
    let recent = cluster.run(&["events"]).success();
    assert!(
        recent.ends_with(&format!("job.submitted job={} user=fairq queue=default state=pending\n", ids[29])),
        "{recent}"
    );
    let last = cluster.run(&["--json", "events", "--after", &(seq - 1).to_string()]).json();
    assert_eq!(column(last["events"].as_array().unwrap(), "seq"), json!([seq]));
}

#[test]
fn following_events_outlasts_outages_without_a_gap() {
    let (cluster, scheduler) = without_workers("");
    let proxy = cluster.broker().proxy();
    let follower = cluster.cli(&["events", "-f", "--after", "0"]).via(&proxy).spawn();
    let submit = || format!("job.submitted job={} ", cluster.submit(sleeper(json!({}))));
    follower.wait_for_stdout(&submit());
    proxy.refuse();
    proxy.cut();
    submit();
    scheduler.stop();
    scheduler.restart();
    submit();
    proxy.heal();
    let printed = follower.wait_for_stdout(&submit());
    let seqs: Value = printed.lines().map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).collect();
    assert_eq!(seqs, column(&cluster.list(json!({"op": "events"})), "seq"));
}

#[test]
fn a_placement_is_checked_and_made_whole_or_not_at_all() {
    let (cluster, _) = without_workers("[resources]\nmatlab = 1\n[queues.outside]\npolicy = 'external'");
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    cluster.worker("w2").start();
    let outside = |fields| cluster.submit(with(sleeper(json!({"queue": "outside"})), fields));
    let cards = outside(json!({"gpus": 1, "array": "0-1"}));
    let gang = outside(json!({"nodes": 2}));
    let licensed = outside(json!({"resources": {"matlab": 1}, "array": "0-1"}));
    let ordinary = cluster.submit(sleeper(json!({"not_before": "1h"})));
    let place =
        |job: u64, workers: &[&str]| cluster.try_request(json!({"op": "place", "job": job, "workers": workers}));
    for (job, workers, code) in [
        (cards, &["w1", "w2"][..], "no_room"),
        (cards, &["w1", "w1"], "no_room"),
        (cards, &["w1", "w9"], "not_found"),
        (licensed, &["w1", "w2"], "no_room"),
        (gang, &["w1"], "invalid_request"),
        (gang, &["w1", "w1"], "invalid_request"),
        (ordinary, &["w1"], "conflict"),
    ] {
        assert_eq!(place(job, workers)["error"]["code"], code, "job {job} on {workers:?}");
    }
    assert_nothing_is_booked(&cluster);
    assert_waits(&cluster, gang, "external", "no program has placed");

    assert_eq!([place(gang, &["w2", "w1"])["ok"].take(), place(cards, &["w1"])["ok"].take()], [true, true]);
    let job = cluster.wait_until(gang, "runs whole", |job| job["state"] == "running" && job["counts"]["running"] == 2);
    assert_eq!(column(job["tasks"].as_array().unwrap(), "worker"), json!(["w2", "w1"]));
    assert_eq!(place(gang, &["w2", "w1"])["error"]["code"], "conflict");
    assert_eq!(place(cards, &["w1"])["error"]["code"], "no_room");
}

#[test]
fn the_example_scheduler_joins_late_places_jobs_and_may_leave() {
    let (cluster, _) = without_workers("[queues.outside]\npolicy = 'external'");
    cluster.worker("w1").args(["--fake-gpus", "1x24GiB"]).start();
    let outside = |fields| cluster.submit(with(json!({"command": "true", "queue": "outside"}), fields));
    let early = outside(json!({"gpus": 1, "array": "0-2"}));
    let program = python(&cluster).args([source("examples/external_scheduler.py")]).args(["outside"]).spawn();
    all_end(&cluster, &[early], "succeeded");
    let later = [outside(json!({"nodes": 2})), outside(json!({"array": "0-2", "max_parallel": 1, "hosts": ["w2"]}))];
    cluster.worker("w2").start();
    all_end(&cluster, &later, "succeeded");

    program.kill();
    let (left, ordinary) = (outside(json!({})), cluster.submit(json!({"command": "true"})));
    all_end(&cluster, &[ordinary], "succeeded");
    assert_waits(&cluster, left, "external", "no program has placed");
    program.restart();
    all_end(&cluster, &[left], "succeeded");
}
