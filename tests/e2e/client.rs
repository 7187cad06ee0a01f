//! The client and the CLI, against a stand-in for a scheduler whose answers the test chooses.

use std::pin::pin;

use fairq_common::amqp::short;
use fairq_common::{Client, State};
use futures_util::FutureExt;
use lapin::options::ExchangeDeclareOptions;
use lapin::{BasicProperties, ExchangeKind};

use crate::harness::*;

/// Runs `caller` while a stand-in answers each `ping` itself, and the other requests with `answers` in
/// turn. Gives the caller's result and those other requests.
fn answering<T: Send>(cluster: &Cluster, answers: &[Value], caller: impl FnOnce() -> T + Send) -> (T, Vec<Value>) {
    let (link, options) = (cluster.link(), ExchangeDeclareOptions { durable: true, ..Default::default() });
    let exchange = short(&cluster.namespace);
    block_on(link.channel.exchange_declare(exchange, ExchangeKind::Direct, options, Default::default())).unwrap();
    let mut requests = cluster.listen(&cluster.namespace, &["request"]);
    let pong = json!({"ok": true, "leader": "stand-in", "version": "9", "require_identity": false, "http": null});
    std::thread::scope(|scope| {
        let (caller, mut asked) = (scope.spawn(caller), Vec::new());
        while asked.len() < answers.len() {
            let request = requests.receive_within(DEADLINE).expect("no request came");
            let answer = if request.body["op"] == "ping" { &pong } else { &answers[asked.len()] };
            let (to, id) = (request.properties.reply_to().clone(), request.properties.correlation_id().clone());
            let properties = BasicProperties::default().with_correlation_id(id.unwrap());
            block_on(link.send("", to.unwrap().as_str(), answer.to_string().as_bytes(), properties)).unwrap();
            asked.extend(Some(request.body).filter(|body| body["op"] != "ping"));
        }
        (caller.join().unwrap(), asked)
    })
}

#[test]
fn a_wait_that_is_told_busy_asks_again_and_gives_the_end() {
    let cluster = Cluster::new();
    let busy = json!({"ok": false, "error": {"code": "busy", "message": "too many callers wait for job 7"}});
    let answers = [busy.clone(), busy, json!({"ok": true, "job": {"id": 7, "state": "succeeded"}})];
    let (job, asked) = answering(&cluster, &answers, || block_on(cluster.client().wait(7)));
    assert_eq!(job.unwrap().state, State::Succeeded);
    assert_eq!(asked, vec![json!({"op": "wait", "job": 7}); 3]);
}

#[test]
fn a_call_that_is_no_longer_polled_holds_up_no_other() {
    let cluster = Cluster::new();
    let answers = [json!({"ok": true, "job": {"id": 7, "state": "cancelled"}})];
    let caller = || {
        block_on(async {
            let client = Client::connect(&cluster.endpoint()).await.unwrap();
            let ping = json!({"op": "ping"});
            let mut suspended = pin!(client.request::<Value>(&ping));
            let _ = suspended.as_mut().now_or_never();
            client.cancel(7).await
        })
    };
    assert_eq!(answering(&cluster, &answers, caller).0.unwrap().state, State::Cancelled);
}

#[test]
fn json_output_keeps_the_fields_of_a_newer_scheduler() {
    let cluster = Cluster::new();
    let run = |answers: &[Value], arguments: &[&str]| answering(&cluster, answers, || cluster.run(arguments));
    let job = |id: u64| json!({"id": id, "colour": "red"});
    let pages = [json!({"ok": true, "jobs": [job(2)], "next": "2"}), json!({"ok": true, "jobs": [job(1)], "total": 2})];
    let (output, asked) = run(&pages, &["--json", "jobs", "--limit", "5"]);
    assert_eq!(output.json(), json!({"ok": true, "jobs": [job(2), job(1)], "total": 2}));
    assert_eq!(asked[1], json!({"op": "jobs", "cursor": "2", "limit": 4}));

    let config = json!({"ok": true, "config": {"a_later_setting": 1}});
    assert_eq!(run(std::slice::from_ref(&config), &["--json", "config", "show"]).0.json(), config);
    let queue = json!({"name": "q", "policy": "lottery", "defaults": {"later": 1}});
    assert!(run(&[json!({"ok": true, "queues": [queue]})], &["queues"]).0.success().contains("lottery"));
}
