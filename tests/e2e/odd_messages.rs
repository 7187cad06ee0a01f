//! Properties that other client libraries send and lapin can't parse. None may stall a queue.

use fairq_common::amqp::{correlation_of, short};
use lapin::BasicProperties;

use crate::harness::*;
use crate::witness::*;

const BINARY_ID: &[u8] = b"\xFF\x00\xFE\x80id";

/// With a scheduler that has declared its queues and stopped, so that all that is sent reaches it
/// in one go when it is restarted.
fn between_schedulers() -> (Cluster, Daemon) {
    let cluster = Cluster::new();
    let scheduler = cluster.scheduler().start();
    scheduler.stop().success();
    (cluster, scheduler)
}

const NAMES: [&str; 5] = ["first", "binary-id", "latin-1", "deep", "last"];

/// Sends a message for each of [`NAMES`], with the answers going to `inbox`.
fn send_all(cluster: &Cluster, inbox: &Inbox, key: &str, body: impl Fn(&str) -> Value) {
    let [first, binary_id, latin_1, deep, last] = NAMES.map(|name| body(name).to_string());
    let raw = |id: &[u8]| RawProperties {
        reply_to: Some(inbox.queue().into()),
        correlation_id: Some(id.into()),
        ..RawProperties::default()
    };
    cluster.publish_raw(key, first, &raw(b"first"));
    cluster.publish_raw(key, binary_id, &RawProperties { message_id: Some(BINARY_ID.into()), ..raw(BINARY_ID) });
    let headers = vec![(b"caf\xE9".into(), b"cr\xE8me".into())];
    cluster.publish_raw(key, latin_1, &RawProperties { headers, ..raw(b"latin-1") });
    cluster.publish_raw(key, deep, &RawProperties { nesting: 500, ..raw(b"deep") });
    cluster.publish_raw(key, last, &raw(b"last"));
}

/// One answer to each message of [`send_all`], with its correlation id unchanged.
fn answers(inbox: &mut Inbox) -> [Value; 5] {
    let replies = NAMES.map(|_| inbox.receive_within(DEADLINE).expect("an answer is missing"));
    let mut ids: Vec<Vec<u8>> = replies.iter().filter_map(|reply| correlation_of(&reply.properties)).collect();
    ids.sort();
    assert_eq!(ids, [&b"deep"[..], b"first", b"last", b"latin-1", BINARY_ID]);
    replies.map(|reply| reply.body)
}

#[test]
fn odd_submissions_and_their_neighbours_run_once() {
    let (cluster, scheduler) = between_schedulers();
    let mut inbox = cluster.inbox();
    send_all(&cluster, &inbox, "submit", |name| noting(&cluster, name));
    let nowhere = RawProperties { reply_to: Some(b"caf\xE9".into()), ..RawProperties::default() };
    cluster.publish_raw("submit", noting(&cluster, "odd-reply-to").to_string(), &nowhere);
    scheduler.restart();
    cluster.worker("w1").start();

    answers(&mut inbox).iter().for_each(|answer| assert_eq!(answer["ok"], true, "{answer}"));
    NAMES.iter().chain(&["odd-reply-to"]).for_each(|name| succeeds_once(&cluster, name));
    assert_eq!(cluster.list(json!({"op": "rejected"})), [json!(null); 0]);
}

#[test]
fn odd_requests_and_their_neighbours_are_answered() {
    let (cluster, scheduler) = between_schedulers();
    let mut inbox = cluster.inbox();
    send_all(&cluster, &inbox, "request", |_| json!({"op": "summary"}));
    scheduler.restart();
    answers(&mut inbox).iter().for_each(|answer| assert!(answer["leader"].is_string(), "{answer}"));
}

#[test]
fn odd_dead_letters_are_listed_as_rejected() {
    let (cluster, scheduler) = between_schedulers();
    let (link, mut inbox) = (cluster.link(), cluster.inbox());
    let (dead, exchange) = (short(&format!("{}.dead", cluster.namespace)), short(&cluster.namespace));
    block_on(link.channel.queue_bind(dead, exchange, short("dead"), Default::default(), Default::default())).unwrap();
    send_all(&cluster, &inbox, "dead", |name| noting(&cluster, name));
    let expiring = BasicProperties::default().with_expiration(short("1"));
    cluster.publish_to(&cluster.namespace, "submit", noting(&cluster, "expired").to_string(), expiring);
    let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
    let dead =
        || link.channel.queue_declare(short(&format!("{}.dead", cluster.namespace)), passive, Default::default());
    eventually("it has expired", || block_on(dead()).unwrap().message_count(), |count| *count == 6);
    scheduler.restart();

    answers(&mut inbox).iter().for_each(|answer| assert_eq!(answer["error"]["code"], "undeliverable", "{answer}"));
    let rejected = eventually("all are listed", || cluster.list(json!({"op": "rejected"})), |list| list.len() == 6);
    assert!(rejected.iter().any(|entry| entry["body"].as_str().unwrap().contains("expired")), "{rejected:?}");
    assert_eq!(cluster.list(json!({"op": "jobs"})), [json!(null); 0]);
}
