//! What a job's tasks or members share costs the cluster once.

use std::collections::BTreeSet;

use fairq_common::amqp::Names;
use fairq_common::protocol::Token;
use redis::Commands;

use crate::gangs::output;
use crate::harness::*;

const SCRIPT_BYTES: usize = 600 << 10;

fn gang(members: usize) -> Value {
    let member = |at| json!({"name": format!("m{at}"), "env": {"OWN": at}});
    json!({
        "key": format!("gang of {members}"),
        "script": format!("echo $OWN $OF_JOB $OF_QUEUE\n#{}", "x".repeat(SCRIPT_BYTES)),
        "env": {"OF_JOB": "job", "PADDING": "p".repeat(1000)},
        "cpus": 0.1,
        "gang": Value::from_iter((0..members).map(member)),
    })
}

#[test]
fn a_gang_costs_redis_one_script_and_each_member_runs_it_after_a_restart() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().config("[queues.default.defaults.env]\nOF_QUEUE = 'queue'").start();
    cluster.request(json!({"op": "dry_run", "jobs": gang(1024)}));
    let (large, small) = (cluster.submit(gang(1024)), cluster.submit(gang(3)));
    let stored: Vec<u8> = cluster.redis().hget(format!("{}:specs", cluster.namespace), large).unwrap();
    assert!(stored.len() < SCRIPT_BYTES + 1024 * 200, "{} bytes", stored.len());

    scheduler.restart();
    assert_eq!(cluster.try_submit(gang(1024))["duplicate"], true);
    cluster.worker("w1").start();
    assert_eq!(cluster.wait(small)["state"], "succeeded");
    assert_eq!([0, 2].map(|task| output(&cluster, small, task)), ["0 job queue\n", "2 job queue\n"]);
}

#[test]
fn a_worker_is_sent_an_arrays_script_once_and_every_task_runs_it() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    cluster.worker("w1").start();
    let worker: String = cluster.redis().hget(format!("{}:workers", cluster.namespace), "w1").unwrap();
    let incarnation = Token(serde_json::from_str::<Value>(&worker).unwrap()["incarnation"]["id"].as_u64().unwrap());
    let mut orders = cluster.listen(&Names::new(&cluster.namespace).orders, &[&incarnation.to_string()]);

    let script = format!("echo $FAIRQ_TASK_INDEX ${{#PADDING}}\n#{}", "x".repeat(SCRIPT_BYTES));
    let env = json!({"PADDING": "p".repeat(50_000)});
    // With these two fields, each task travels in a message of its own.
    let id = cluster.submit(json!({"script": script, "env": env, "array": "0-19", "max_parallel": 1, "max_lost": 0}));

    assert_eq!(cluster.wait(id)["counts"]["succeeded"], 20);
    assert_eq!([0, 19].map(|task| output(&cluster, id, task)), ["0 50000\n", "19 50000\n"]);
    // On a busy machine an assignment may be sent twice, and the second time it is whole.
    let (mut assigned, mut bytes) = (BTreeSet::new(), 0);
    while assigned.len() < 20 {
        let message = orders.receive();
        let calls = message["orders"].as_array().unwrap().iter().map(|order| &order["assign"]["legs"][0]["calls"]);
        if calls.filter_map(|calls| calls[0][0].as_u64()).filter(|index| assigned.insert(*index)).count() > 0 {
            bytes += message.to_string().len();
        }
    }
    assert!((SCRIPT_BYTES..SCRIPT_BYTES + 100_000).contains(&bytes), "{bytes} bytes");
}

#[test]
fn a_list_that_flags_would_blow_up_is_refused_before_it_is_built() {
    let cluster = Cluster::new();
    cluster.write("big.sh", "#".repeat(SCRIPT_BYTES));
    cluster.write("jobs.json", Value::from(vec![json!({}); 10_000]).to_string());
    let error = cluster.run(&["submit", "--dry-run", "jobs.json", "--script", "big.sh"]).failure();
    assert!(error.contains("jobs.json: the first 7 of its jobs are over the limit of 4MiB"), "{error}");
}
