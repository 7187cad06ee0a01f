//! One client's many messages wait behind each other, and nobody else's wait behind them.

use fairq_common::Client;
use fairq_common::amqp::{EXPRESS_BACKLOG, EXPRESS_REQUEST_KEY, EXPRESS_SUBMIT_KEY, Names, short};
use futures_util::future::try_join_all;

use crate::harness::*;

const FLOOD: usize = 4000;

fn job() -> Value {
    json!({"command": "true", "not_before": "1h"})
}

/// The answers to [`Inbox::send_all`], by position.
fn answers(inbox: &mut Inbox, count: usize) -> Vec<Value> {
    let mut answers = vec![Value::Null; count];
    for _ in 0..count {
        let Reply { body, properties } = inbox.receive_within(DEADLINE).expect("an answer is missing");
        answers[properties.correlation_id().as_ref().unwrap().as_str().parse::<usize>().unwrap()] = body;
    }
    answers
}

fn ids(answers: &[Value]) -> Vec<u64> {
    answers.iter().filter_map(|answer| answer["id"].as_u64()).collect()
}

#[test]
fn express_messages_pass_the_floods_that_wait_at_the_plain_keys() {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    let id = cluster.submit(job());
    scheduler.stop().success();
    let (mut submitter, updater, mut other) = (cluster.inbox(), cluster.inbox(), cluster.inbox());
    submitter.send_all("submit", vec![job(); FLOOD]);
    updater.send_all("request", (1..=FLOOD).map(|priority| json!({"op": "update", "job": id, "priority": priority})));
    other.send(EXPRESS_SUBMIT_KEY, job().to_string());
    other.send(EXPRESS_REQUEST_KEY, json!({"op": "status", "job": id}).to_string());
    scheduler.restart();

    for answer in [other.receive(), other.receive()] {
        let flood_so_far = answer["id"].as_u64().or(answer["job"]["priority"].as_u64());
        assert!(flood_so_far.unwrap() < FLOOD as u64 / 2, "{answer}");
    }
    let flood = ids(&answers(&mut submitter, FLOOD));
    assert!(flood.len() == FLOOD && flood.is_sorted());
    cluster.wait_until(id, "has its last update", |job| job["priority"] == FLOOD);
}

#[test]
fn one_clients_changes_take_effect_in_the_order_sent() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let id = cluster.submit(json!({"command": "true", "not_before": "1h", "key": "k", "user": "ana"}));
    let mut updater = cluster.inbox();
    // A key has to be looked up first, and the changes behind it must not pass meanwhile.
    let update = |priority: usize| match priority % 100 {
        0 => json!({"op": "update", "key": "k", "user": "ana", "priority": priority}),
        _ => json!({"op": "update", "job": id, "priority": priority}),
    };
    updater.send_all("request", (0..FLOOD).map(update));
    for (sent, answer) in answers(&mut updater, FLOOD).iter().enumerate() {
        assert!(answer["job"]["priority"].as_u64().unwrap() >= sent as u64, "update {sent} was undone: {answer}");
    }

    // A retry takes several turns.
    let requests = ["cancel", "retry", "cancel"].map(|op| json!({"op": op, "job": id}));
    updater.send_all("request", requests);
    assert!(answers(&mut updater, 3).iter().all(|answer| answer["ok"] == true));
    assert_eq!(cluster.status(id)["state"], "cancelled");
}

#[test]
fn the_rust_client_keeps_its_own_flood_to_itself_and_in_order() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (job, flooder) = (job(), block_on(Client::connect(&cluster.endpoint())).unwrap());
    let first = block_on(flooder.submit(&job)).unwrap().ids[0];
    let flood = || block_on(tokio::task::unconstrained(try_join_all((0..FLOOD).map(|_| flooder.submit(&job)))));
    let (flood, other) = std::thread::scope(|scope| {
        let flood = scope.spawn(flood);
        eventually("the flood has begun", || cluster.submit(job.clone()), |id| *id > first + 200);
        let other = cluster.submit(job.clone());
        (flood.join().unwrap().unwrap(), other)
    });
    let flood: Vec<u64> = flood.iter().map(|accepted| accepted.ids[0]).collect();
    assert!(flood.is_sorted() && other < flood[FLOOD - 1], "{other} came after the flood");

    // A wait is answered only at its job's end, and must not keep the cancel behind it from going.
    let waits = try_join_all(flood[..300].iter().map(|id| flooder.wait(*id)));
    let cancels = try_join_all(flood[..300].iter().map(|id| flooder.cancel(*id)));
    let (ends, _) = block_on(async { tokio::try_join!(waits, cancels) }).unwrap();
    assert!(ends.iter().all(|job| job.state == fairq_common::State::Cancelled));
}

#[test]
fn a_flood_at_an_express_key_is_refused_and_others_are_not() {
    let cluster = Cluster::new();
    let redis = cluster.redis_server().proxy();
    cluster.scheduler().via(&redis).start();
    let (mut flooder, mut other) = (cluster.inbox(), cluster.inbox());
    redis.stall();
    flooder.send_all(EXPRESS_SUBMIT_KEY, vec![job(); 2 * EXPRESS_BACKLOG as usize]);
    other.send(EXPRESS_SUBMIT_KEY, job().to_string());
    assert_eq!(flooder.receive()["error"]["code"], "busy");
    redis.heal();

    assert!(other.receive()["id"].as_u64().unwrap() < 600);
    let rest: Vec<Value> = (1..2 * EXPRESS_BACKLOG).map(|_| flooder.receive()).collect();
    assert!(rest.iter().all(|answer| answer["ok"] == true || answer["error"]["code"] == "busy"));
    assert!(ids(&rest).len() >= EXPRESS_BACKLOG as usize && ids(&rest).is_sorted());
}

#[test]
fn a_client_uses_the_plain_keys_until_a_leader_has_bound_the_express_keys() {
    let cluster = Cluster::new();
    let leader = cluster.scheduler().start();
    // That is how a leader of release 1 leaves them.
    let (link, names) = (cluster.link(), Names::new(&cluster.namespace));
    for key in [EXPRESS_SUBMIT_KEY, EXPRESS_REQUEST_KEY] {
        let (queue, exchange) = (short(&names.express_queue), short(&names.intake));
        block_on(link.channel.queue_unbind(queue, exchange, short(key), Default::default())).unwrap();
    }
    cluster.scheduler().spawn().wait_for_log("standing by");
    let mut plain = cluster.listen(&cluster.namespace, &["submit"]);
    let client = block_on(Client::connect(&cluster.endpoint())).unwrap();
    block_on(client.submit(&job())).unwrap();
    assert_eq!(plain.receive(), job());

    leader.stop().success();
    let goes_plainly = || {
        block_on(client.submit(&job())).unwrap();
        plain.receive_within(std::time::Duration::from_millis(500)).is_some()
    };
    eventually("the same client uses the express keys", goes_plainly, |goes_plainly| !goes_plainly);
}
