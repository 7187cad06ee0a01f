//! RabbitMQ and Redis that are late, cut off, full or down.

use std::thread::sleep;
use std::time::Duration;

use fairq_common::amqp::short;
use lapin::options::BasicConsumeOptions;

use crate::harness::*;
use crate::witness::*;

const CONFIG: &str = "worker_timeout = '3s'";
const PAST_THE_WORKER_TIMEOUT: Duration = Duration::from_secs(5);

#[test]
fn daemons_can_start_before_the_broker_and_redis() {
    let cluster = Cluster::new();
    let (broker, redis) = (cluster.broker().proxy(), cluster.redis_server().proxy());
    broker.refuse();
    redis.refuse();
    cluster.worker("w1").via(&broker).spawn().wait_for_log("can't connect");
    let scheduler = cluster.scheduler().via(&broker).via(&redis).spawn();
    scheduler.wait_for_log("waiting for Redis");
    redis.heal();
    scheduler.wait_for_log("waiting for the broker");
    broker.heal();
    cluster.submit(noting(&cluster, "first"));
    succeeds_once(&cluster, "first");
}

#[test]
fn work_resumes_unaided_after_a_burst_of_cuts() {
    let cluster = Cluster::new();
    let (broker, redis) = (cluster.broker().proxy(), cluster.redis_server().proxy());
    cluster.scheduler().via(&broker).via(&redis).start();
    cluster.worker("w1").via(&broker).start();
    start_gated(&cluster, "long");
    let names: Vec<String> = (0..10).map(|number| format!("during-{number}")).collect();
    for (number, name) in names.iter().enumerate() {
        let mut job = noting(&cluster, name);
        job["key"] = json!(name);
        cluster.publish("submit", job.to_string());
        [&broker, &redis][number % 2].cut();
        sleep(Duration::from_millis(250));
    }
    names.iter().for_each(|name| succeeds_once(&cluster, name));
    succeeds_once(&cluster, "long");
}

#[test]
fn tasks_outlive_a_crash_of_redis_and_their_results_arrive_after_it() {
    let cluster = Cluster::with_private_redis("");
    cluster.scheduler().config(CONFIG).start();
    cluster.worker("w1").start();
    outlives(&cluster, cluster.redis_server(), || cluster.publish("submit", noting(&cluster, "sent").to_string()));
    succeeds_once(&cluster, "sent");
}

/// Kills a server for longer than the worker timeout. One task ends meanwhile, and one runs on.
fn outlives(cluster: &Cluster, server: &Service, meanwhile: impl FnOnce()) {
    start_gated(cluster, "runs-on");
    start_gated(cluster, "ends-unseen");
    server.kill();
    let_exit(cluster, "ends-unseen");
    meanwhile();
    sleep(PAST_THE_WORKER_TIMEOUT);
    server.restart();
    succeeds_once(cluster, "ends-unseen");
    succeeds_once(cluster, "runs-on");
    assert_eq!(events(cluster, "worker.lost"), [json!(null); 0]);
}

#[test]
fn a_full_redis_holds_back_new_jobs_and_still_stores_results_and_cancels() {
    let cluster = Cluster::with_private_redis("");
    let limit = |bytes| redis::cmd("CONFIG").arg(&["SET", "maxmemory", bytes]).exec(&mut cluster.redis()).unwrap();
    let scheduler = cluster.scheduler().start();
    cluster.worker("w1").start();
    start_gated(&cluster, "finishes");
    let cancelled = start_gated(&cluster, "cancelled");

    limit("1");
    let submit = || cluster.try_submit(json!({"command": "true"}));
    eventually("a job is turned away", submit, |answer| answer["error"]["code"] == "busy");
    cluster.publish("submit", noting(&cluster, "unanswerable").to_string());
    succeeds_once(&cluster, "finishes");
    scheduler.stop().success();
    scheduler.restart();
    cluster.cancel(cancelled);
    assert_eq!(cluster.wait(cancelled)["state"], "cancelled");
    assert_eq!(cluster.read("unanswerable"), "");

    limit("0");
    succeeds_once(&cluster, "unanswerable");
    assert_eq!(submit()["ok"], true);
}

/// These share one broker, since it is slow to start.
#[test]
fn tasks_outlive_the_brokers_consumer_timeout_its_disk_alarm_and_its_crash() {
    let cluster = Cluster::private_with("consumer_timeout = 2000", "");
    // It looks for late acknowledgements only once a minute otherwise.
    cluster.broker().rabbitmqctl(&["eval", "application:set_env(rabbit, channel_tick_interval, 200)."]);
    cluster.scheduler().config(CONFIG).start();
    cluster.worker("w1").start();
    outlives_the_consumer_timeout(&cluster);
    outlives_a_disk_alarm(&cluster);
    outlives(&cluster, cluster.broker(), || {});
}

fn outlives_the_consumer_timeout(cluster: &Cluster) {
    let running = start_gated(cluster, "running");
    let mut waiting = noting(cluster, "waiting");
    waiting["cpus"] = json!(4);
    let waiting = cluster.submit(waiting);

    // A delivery that the test itself leaves unacknowledged shows when the timeout has struck.
    let (link, queue) = (cluster.link(), format!("{}.canary", cluster.namespace));
    let durable = lapin::options::QueueDeclareOptions { durable: true, ..Default::default() };
    let mut quorum = lapin::types::FieldTable::default();
    quorum.insert(short("x-queue-type"), lapin::types::AMQPValue::LongString("quorum".into()));
    block_on(link.channel.queue_declare(short(&queue), durable, quorum)).unwrap();
    let consumer = block_on(link.consume(&queue, BasicConsumeOptions::default())).unwrap();
    cluster.publish_to("", &queue, "", Default::default());
    let ended = futures_util::StreamExt::count(consumer);
    block_on(async { tokio::time::timeout(DEADLINE, ended).await }).expect("the consumer timeout never struck");

    assert!(cluster.status(running)["state"] == "running" && cluster.status(waiting)["state"] == "pending");
    succeeds_once(cluster, "running");
    succeeds_once(cluster, "waiting");
}

fn outlives_a_disk_alarm(cluster: &Cluster) {
    start_gated(cluster, "before-the-alarm");
    let link = cluster.link();
    cluster.broker().rabbitmqctl(&["set_disk_free_limit", "1000000GB"]);
    let is_blocked = || {
        block_on(link.send("", "nowhere", b"", link.properties())).ok();
        link.is_blocked()
    };
    eventually("the broker blocks publishers", is_blocked, |is_blocked| *is_blocked);
    let_exit(cluster, "before-the-alarm");
    let mut job = noting(cluster, "during-the-alarm");
    job["key"] = json!("k");
    std::thread::scope(|scope| {
        scope.spawn(|| cluster.publish("submit", job.to_string()));
        sleep(PAST_THE_WORKER_TIMEOUT);
        cluster.broker().rabbitmqctl(&["set_disk_free_limit", "1MB"]);
    });
    succeeds_once(cluster, "before-the-alarm");
    succeeds_once(cluster, "during-the-alarm");
}
