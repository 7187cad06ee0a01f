//! What a gang's members share costs the cluster once.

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
