//! What a caller with a `reply_to` hears.

use fairq_common::amqp::short;
use lapin::BasicProperties;

use crate::harness::*;
use crate::scheduling::{all_end, column, with, without_workers};

/// All that comes before the answer to a new request.
fn rest(inbox: &mut Inbox) -> Vec<Value> {
    inbox.send("request", r#"{"op": "ping"}"#);
    std::iter::repeat_with(|| inbox.receive()).take_while(|answer| answer["leader"].is_null()).collect()
}

#[test]
fn acceptance_and_refusal_carry_the_correlation_id() {
    let cluster = Cluster::start();
    let mut inbox = cluster.inbox();
    for (id, body, ok) in [("a", r#"{"command": "true"}"#, true), ("b", r#"{"reply": "finished"}"#, false)] {
        inbox.send_with("submit", body, BasicProperties::default().with_correlation_id(short(id)));
        let reply = inbox.receive_within(DEADLINE).unwrap();
        assert_eq!((&reply.body["ok"], reply.properties.correlation_id()), (&json!(ok), &Some(short(id))));
    }
    cluster.wait(1);
    assert_eq!(rest(&mut inbox), [] as [Value; 0]);
}

#[test]
fn finished_sends_only_the_end_of_each_job_and_again_for_a_repeat() {
    let cluster = Cluster::start();
    let mut inbox = cluster.inbox();
    let jobs = json!([
        {"key": "a", "reply": "finished", "command": "exit 3"},
        {"key": "b", "reply": "finished", "function": "echo", "each": [1, 2]},
        {"key": "c", "reply": "finished", "command": "true", "after": ["a"]},
    ]);
    for _ in 0..2 {
        inbox.send("submit", jobs.to_string());
        let mut ends = [(); 3].map(|()| inbox.receive());
        ends.sort_by_key(|end| end["job"]["id"].as_u64());
        assert_eq!(ends, [1, 2, 3].map(|id| cluster.request(json!({"op": "wait", "job": id}))));
        assert_eq!(
            (&ends[0]["job"]["tasks"][0]["exit_code"], &ends[1]["job"]["tasks"][1]["result"]),
            (&json!(3), &json!(2))
        );
        assert_eq!(rest(&mut inbox), [] as [Value; 0]);
    }
}

#[test]
fn events_come_after_acceptance_and_in_each_tasks_order() {
    let cluster = Cluster::start();
    let mut inbox = cluster.inbox();
    let command = "[ $FAIRQ_TASK_INDEX.$FAIRQ_ATTEMPT != 7.1 ]";
    inbox.send("submit", json!({"command": command, "array": "0-39", "retries": 1, "reply": "events"}).to_string());
    assert_eq!(inbox.receive(), json!({"ok": true, "id": 1}));
    let events: Vec<Value> =
        std::iter::repeat_with(|| inbox.receive()).take_while(|event| event["type"] != "job.finished").collect();
    assert!(events.is_sorted_by_key(|event| event["seq"].as_u64().unwrap()));
    for index in 0..40 {
        let own: Vec<Value> = events.iter().filter(|event| event["task"] == index).cloned().collect();
        let kinds = ["task.started", "task.failed", "task.started", "task.finished"];
        assert_eq!(column(&own, "type"), json!(kinds[if index == 7 { 0 } else { 2 }..]), "task {index}");
        assert!(own[0]["worker"] == "w1" && own[0]["pid"].is_u64(), "{}", own[0]);
    }
    assert_eq!(rest(&mut inbox), [] as [Value; 0]);
}

#[test]
fn a_caller_that_went_away_catches_up() {
    let (cluster, _) = without_workers("");
    let job = json!({"function": "echo", "each": ["a", "b"], "key": "k", "user": "ana", "reply": "events"});
    let (mut first, mut second) = (cluster.inbox(), cluster.inbox());
    first.send("submit", job.to_string());
    assert_eq!(first.receive()["id"], 1);
    block_on(async { drop(first) });
    second.send("submit", job.to_string());
    assert_eq!(second.receive()["duplicate"], true);
    cluster.worker("w1").start();
    assert_eq!(cluster.request(json!({"op": "wait", "key": "k", "user": "ana"}))["job"]["state"], "succeeded");
    assert_eq!(column(&cluster.list(json!({"op": "tasks", "key": "k", "user": "ana"})), "result"), json!(["a", "b"]));
    let heard = rest(&mut second);
    assert_eq!((heard.len(), heard.iter().filter(|event| event["result"].is_string()).count()), (5, 2));
    second.send("submit", job.to_string());
    assert_eq!((&second.receive()["duplicate"], &second.receive()["type"]), (&json!(true), &json!("job.finished")));
}

#[test]
fn an_odd_reply_to_costs_its_neighbours_no_answer() {
    let (cluster, _) = without_workers("");
    let mut inbox = cluster.inbox();
    // The last is well formed. Its node, reply@2130706433, is unknown, and as a host it is loopback.
    let direct = ["xyz", "", "a.b", "g1h2ABByZXBseUAyMTMwNzA2NDMzAAAAAQAAAAAAAAAB.YQ=="];
    let odd = ["".into(), "missing".into(), "q".repeat(255), "two\nlines".into()];
    let odd: Vec<String> = odd.into_iter().chain(direct.map(|rest| format!("amq.rabbitmq.reply-to.{rest}"))).collect();
    // Their jobs all end in one step, so the answers go out together.
    let gate = cluster.submit(json!({"command": "true"}));
    let job = json!({"command": "true", "after": [gate]});
    for reply_to in &odd {
        let properties = BasicProperties::default().with_reply_to(short(reply_to));
        let followed = with(job.clone(), json!({"reply": "events"})).to_string();
        cluster.publish_to(&cluster.namespace, "submit", &followed, properties);
        inbox.send("submit", followed);
        assert_eq!(inbox.receive()["ok"], true, "after {reply_to:?}");
    }
    cluster.cancel(gate);
    for _ in &odd {
        assert_eq!(inbox.receive()["type"], "job.finished");
    }
    all_end(&cluster, &(1..=1 + 2 * odd.len() as u64).collect::<Vec<_>>(), "cancelled");
}

#[test]
fn no_answer_goes_to_one_of_the_schedulers_own_queues() {
    let (cluster, _) = without_workers("");
    for queue in ["submit", "request", "dead"] {
        let properties = BasicProperties::default().with_reply_to(short(&format!("{}.{queue}", cluster.namespace)));
        cluster.publish_to(&cluster.namespace, "submit", r#"{"command": "true"}"#, properties);
    }
    assert_eq!(cluster.submit(json!({"command": "true"})), 1);
    let errors = column(&cluster.list(json!({"op": "rejected"})), "error");
    assert_eq!(column(errors.as_array().unwrap(), "field"), json!(["reply_to", "reply_to", "reply_to"]));
}

#[test]
fn each_of_300_callers_who_wait_for_one_job_hears_its_end() {
    let cluster = Cluster::new();
    cluster.scheduler().start();
    let (id, mut inbox) = (cluster.submit(json!({"command": "true"})), cluster.inbox());
    inbox.send_all("request", (0..300).map(|_| json!({"op": "wait", "job": id})));
    // One client's requests take effect in order.
    inbox.send("request", json!({"op": "ping"}).to_string());
    assert!(inbox.receive()["leader"].is_string());
    cluster.cancel(id);
    (0..300).for_each(|_| assert_eq!(inbox.receive()["job"]["state"], "cancelled"));
}
