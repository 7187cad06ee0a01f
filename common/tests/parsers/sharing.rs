//! What a gang's members and a run's tasks share is held, stored and sent once.

use std::collections::BTreeMap;
use std::sync::Arc;

use fairq_common::json::to_bytes;
use fairq_common::protocol::{
    Assignment, Call, Capability, Decoder, Encoder, Gang, Leg, Order, Orders, Peer, Serial, Token,
};
use fairq_common::shared::SharedMap;
use fairq_common::spec::{self, JobSpec, Program, TaskSpec};
use fairq_common::{Json, text};
use proptest::collection::btree_map;
use proptest::prelude::*;
use serde_json::{Value, json};

const KIB: usize = 1024;

fn parse(job: &Value) -> JobSpec {
    spec::parse(&to_bytes(job)).unwrap().jobs.remove(0).0
}

/// Every field that members inherit is large, and each member adds to the maps.
fn gang(members: usize, script_bytes: usize) -> Value {
    let member = |at| json!({"name": format!("m{at}"), "env": {"RANK": at}, "labels": {"rack": at}, "resources": {"r0": 0, "own": 1}});
    json!({
        "script": format!("true #{}", "x".repeat(script_bytes)),
        "input": "i".repeat(10 * KIB),
        "env": {"BIG": "e".repeat(10 * KIB), "SMALL": "1"},
        "labels": {"big": "l".repeat(10 * KIB)},
        "resources": Value::from_iter((0..50).map(|at| (format!("r{at}"), 1))),
        "hosts": Value::from_iter((0..1000).map(|at| format!("host-{at}"))),
        "cwd": format!("/{}", "d".repeat(4000)),
        "image": "m".repeat(255),
        "gang": Value::from_iter((0..members).map(member)),
    })
}

fn assert_shared(a: &TaskSpec, b: &TaskSpec) {
    let (Program::Script(first), Program::Script(second)) = (&a.program, &b.program) else { panic!("no script") };
    assert!(first.is_same(second) && a.demand.hosts.is_same(&b.demand.hosts));
    assert!(a.cwd.as_ref().unwrap().is_same(b.cwd.as_ref().unwrap()));
    assert!(a.image.as_ref().unwrap().is_same(b.image.as_ref().unwrap()));
    assert!(std::ptr::eq(a.env.get("BIG").unwrap(), b.env.get("BIG").unwrap()));
    assert!(std::ptr::eq(a.demand.labels.get("big").unwrap(), b.demand.labels.get("big").unwrap()));
    assert!(std::ptr::eq(a.demand.resources.get("r1").unwrap(), b.demand.resources.get("r1").unwrap()));
}

#[test]
fn a_gang_is_held_and_stored_in_about_the_bytes_that_were_sent() {
    let job = gang(1024, 600 * KIB);
    let spec = parse(&job);
    let stored = to_bytes(&spec);
    assert!(stored.len() < to_bytes(&job).len() + 1024 * 150, "{} bytes", stored.len());
    let loaded: JobSpec = serde_json::from_slice(&stored).unwrap();
    assert_eq!(to_bytes(&loaded), stored);
    for spec in [spec, loaded] {
        let last = spec.task_at(1023);
        assert_shared(spec.task_at(0), last);
        assert_eq!(Vec::from_iter(last.env.keys()), ["BIG", "RANK", "SMALL"]);
        assert_eq!(last.env.get("RANK").unwrap(), "1023");
        assert_eq!((last.demand.resources.get("r0"), last.demand.resources.get("own")), (None, Some(&1)));
        assert!(std::ptr::eq(spec.input_at(0).unwrap().text(), spec.input_at(1023).unwrap().text()));
    }
}

#[test]
fn a_queues_variables_are_shared_too_and_the_jobs_own_stand() {
    let mut spec = parse(&gang(1024, KIB));
    let before = to_bytes(&spec).len();
    let defaults = [("QUEUE", "q".repeat(100 * KIB)), ("SMALL", "2".into()), ("RANK", "none".into())];
    spec.fill_tasks(Some(500), None, &defaults.into_iter().map(|(name, value)| (name.to_owned(), value)).collect());
    assert!(to_bytes(&spec).len() < before + 120 * KIB);
    let task = spec.task_at(7);
    assert_shared(spec.task_at(0), task);
    assert_eq!([task.env.get("SMALL").unwrap(), task.env.get("RANK").unwrap()], ["1", "7"]);
    assert_eq!((task.env.get("QUEUE").unwrap().len(), task.demand.cpus), (100 * KIB, Some(500)));
}

#[test]
fn a_gang_of_release_1_is_shared_when_loaded_and_keeps_its_key() {
    let spec = parse(&gang(3, KIB));
    let member = |at: u64| {
        let task = serde_json::to_string(spec.task_at(at)).unwrap();
        format!(r#"{{"name":"m{at}","replicas":1,"task":{task}}}"#)
    };
    let (task, members) = (serde_json::to_string(&spec.task).unwrap(), [0, 1, 2].map(member).join(","));
    let old = format!(r#"{{"task":{task},"tasks":{{"gang":[{members}]}},"input":{:?}}}"#, spec.input_at(0).unwrap());
    assert_eq!(old.matches(&"e".repeat(10 * KIB)).count(), 4);
    let loaded: JobSpec = serde_json::from_str(&old).unwrap();
    assert_eq!(loaded, spec);
    assert_shared(loaded.task_at(0), loaded.task_at(2));

    let other = parse(&gang(3, KIB + 1));
    for fingerprint in [text::fingerprint(old.as_bytes()), loaded.fingerprint()] {
        assert!(spec.has_fingerprint(&fingerprint) && !other.has_fingerprint(&fingerprint));
    }
}

#[test]
fn a_gang_whose_members_book_too_many_resources_is_refused() {
    let mut job = gang(1024, KIB);
    job["resources"] = Value::from_iter((0..200).map(|at| (format!("r{at}"), 1)));
    let refusal = spec::parse(&to_bytes(&job)).unwrap_err();
    assert_eq!(refusal.message, "gang has members that name more than 100000 resources in all");
}

fn assignments(spec: &JobSpec) -> Orders {
    let peer =
        |rank| Peer { name: format!("m{rank}"), worker: "w".into(), address: "::1".into(), slots: 1, engine: None };
    let peers: Arc<[Peer]> = (0..spec.task_count()).map(peer).collect();
    let vars = SharedMap::from_iter([("CLUSTER".to_owned(), "v".repeat(10 * KIB))]);
    let assign = |rank: u64| {
        let calls = vec![Call(rank, 1, spec.input_at(rank))];
        Order::Assign(Box::new(Assignment {
            token: Token(rank),
            vars: vars.clone(),
            gang: Some(Gang { id: Token(1), rank: rank as u32, port: 20_000, peers: peers.clone() }),
            legs: vec![Leg { job: 1, spec: spec.task_at(rank).clone(), calls, ..Leg::default() }],
            ..Assignment::default()
        }))
    };
    Orders::new(1, Some(Token(u64::MAX)), 5, (0..spec.task_count()).map(assign).collect())
}

fn encode(orders: &Orders) -> Vec<Vec<u8>> {
    Encoder::new(1).encode(orders).collect()
}

fn assignment(order: &Order) -> &Assignment {
    let Order::Assign(assignment) = order else { panic!("{order:?}") };
    assignment
}

#[test]
fn a_worker_gets_what_its_assignments_share_once() {
    let job = gang(1024, 600 * KIB);
    let sent = assignments(&parse(&job)).for_worker(&[Capability::SharedParts].into());
    let [body] = &encode(&sent)[..] else { panic!("more than one message") };
    assert!(body.len() < to_bytes(&job).len() + 1024 * 500, "{} bytes", body.len());
    let got = Decoder::default().decode(body).unwrap();
    assert_eq!((got.epoch, got.to, got.sent_at, got.orders.len()), (1, sent.to, 5, 1024));
    let (first, last) = (assignment(&got.orders[0]), assignment(&got.orders[1023]));
    assert!(last == assignment(&sent.orders[1023]));
    assert_shared(&first.legs[0].spec, &last.legs[0].spec);
    assert!(first.vars.is_same(&last.vars));
    assert!(Arc::ptr_eq(&first.gang.as_ref().unwrap().peers, &last.gang.as_ref().unwrap().peers));
    assert!(std::ptr::eq(
        first.legs[0].calls[0].2.as_ref().unwrap().text(),
        last.legs[0].calls[0].2.as_ref().unwrap().text()
    ));
}

#[test]
fn a_worker_of_release_1_gets_plain_orders_in_messages_of_a_bounded_size() {
    let sent = assignments(&parse(&gang(12, 600 * KIB)));
    let bodies = encode(&sent);
    assert_eq!(bodies.len(), 2);
    let mut orders = Vec::new();
    for body in bodies {
        let plain: Orders = serde_json::from_slice(&body).unwrap();
        assert!(body.len() < 5 << 20 && to_bytes(&plain) == body);
        orders.extend(plain.orders);
    }
    assert!(orders == sent.orders);
}

#[test]
fn each_message_of_several_has_its_own_parts_and_no_others() {
    let mut sent = assignments(&parse(&gang(3, KIB))).for_worker(&[Capability::SharedParts].into());
    for (at, order) in sent.orders.iter_mut().enumerate() {
        let Order::Assign(assignment) = order else { unreachable!() };
        let input = Json::of(&at.to_string().repeat(3 << 20));
        assignment.legs[0].calls =
            vec![Call(0, 1, Some(input.clone())), Call(1, 1, Some(input)), Call(2, 1, Some(Json::of(&0)))];
    }
    let bodies = encode(&sent);
    assert_eq!(Vec::from_iter(bodies.iter().map(|body| body.len() >> 20)), [6, 3]);
    let mut decoder = Decoder::default();
    assert!(bodies.iter().flat_map(|body| decoder.decode(body).unwrap().orders).eq(sent.orders));
}

/// One task of an array, as the assignment with this serial number.
fn task_of(array: &JobSpec, worker: u64, number: u64) -> Orders {
    let calls = vec![Call(number, 1, array.input_at(number))];
    let legs = vec![Leg { job: 1, spec: array.task.clone(), calls, ..Leg::default() }];
    let assignment = Assignment { serial: Serial { epoch: 1, number }, legs, ..Assignment::default() };
    Orders::new(1, Some(Token(worker)), 0, vec![Order::Assign(Box::new(assignment))])
        .for_worker(&[Capability::SharedParts].into())
}

fn array(script: &str) -> JobSpec {
    let (env, input) = (json!({"BIG": "e".repeat(10 * KIB)}), "i".repeat(10 * KIB));
    parse(&json!({"script": script, "env": env, "input": input, "array": "0-99"}))
}

/// Sends one message to a worker that can read it, and gives its size.
#[track_caller]
fn deliver(encoder: &mut Encoder, decoder: &mut Decoder, orders: &Orders) -> usize {
    let body = encoder.encode(orders).next().unwrap();
    assert!(decoder.decode(&body).unwrap().orders == orders.orders);
    body.len()
}

#[test]
fn each_worker_gets_an_arrays_script_variables_and_input_once() {
    let (array, mut encoder) = (array(&"x".repeat(100 * KIB)), Encoder::new(1));
    let mut decoders = [Decoder::default(), Decoder::default()];
    for number in 1..=10 {
        for (worker, decoder) in (1..).zip(&mut decoders) {
            let bytes = deliver(&mut encoder, decoder, &task_of(&array, worker, number));
            assert_eq!(bytes / KIB, if number == 1 { 120 } else { 0 }, "{number}");
        }
    }
}

#[test]
fn after_a_lost_message_an_assignment_that_is_sent_again_is_whole() {
    let (array, mut encoder, mut decoder) = (array(&"x".repeat(100 * KIB)), Encoder::new(1), Decoder::default());
    assert_eq!(encoder.encode(&task_of(&array, 1, 1)).count(), 1);
    let second = encoder.encode(&task_of(&array, 1, 2)).next().unwrap();
    assert_eq!(decoder.decode(&second).unwrap().orders, [Order::Hello]);
    let sizes = [2, 3].map(|number| deliver(&mut encoder, &mut decoder, &task_of(&array, 1, number)) / KIB);
    assert_eq!(sizes, [120, 0]);
}

#[test]
fn what_is_remembered_has_a_bound_and_is_never_taken_for_another_leaders() {
    let (mut encoder, mut decoder) = (Encoder::new(1), Decoder::default());
    let script = |letter: u64| char::from(b'a' + letter as u8).to_string().repeat(3 << 20);
    for number in 1..=7 {
        deliver(&mut encoder, &mut decoder, &task_of(&array(&script(number)), 1, number));
    }
    assert!(deliver(&mut encoder, &mut decoder, &task_of(&array(&script(7)), 1, 8)) < KIB);
    assert!(deliver(&mut encoder, &mut decoder, &task_of(&array(&script(1)), 1, 9)) > 3 << 20, "it is forgotten");

    let (other, mut next_leader) = (array(&"y".repeat(10 * KIB)), Encoder::new(1000));
    assert_eq!(next_leader.encode(&task_of(&other, 1, 1)).count(), 1);
    let after_a_lost_one = next_leader.encode(&task_of(&other, 1, 2)).next().unwrap();
    assert_eq!(decoder.decode(&after_a_lost_one).unwrap().orders, [Order::Hello]);
}

#[test]
fn an_order_that_cannot_be_read_costs_only_itself() {
    let assign = |token: u64, program: Value| {
        let legs = json!([{"job": 1, "spec": {"program": program}, "grace_ms": 0, "calls": [[0, 1, null]]}]);
        json!({"assign": {"token": token, "serial": {"epoch": 1, "number": token}, "user": "u", "booking": {}, "legs": legs}})
    };
    let programs = [json!({"wasm": "x"}), json!({"shell": 9}), json!({"shell": 0}), json!({"shell": "true"})];
    let mut orders = Vec::from_iter((0..).zip(programs).map(|(token, program)| assign(token, program)));
    orders.extend([json!({"dance": 1}), json!("hello")]);
    let got = Decoder::default()
        .decode(&to_bytes(&json!({"epoch": 1, "sent_at": 0, "orders": orders, "parts": [0]})))
        .unwrap();
    let refused = |number| Order::Unreadable { assignment: Some((Token(number), Serial { epoch: 1, number })) };
    assert_eq!(got.orders[..3], [0, 1, 2].map(refused));
    assert_eq!(assignment(&got.orders[3]).legs[0].spec.program, Program::Shell("true".into()));
    assert_eq!(got.orders[4..], [Order::Unreadable { assignment: None }, Order::Hello]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_map_with_changes_is_the_map_that_they_make(
        base in btree_map("[a-e]", 0..3u64, 0..5),
        first in btree_map("[a-e]", proptest::option::of(0..3u64), 0..5),
        second in btree_map("[a-e]", proptest::option::of(0..3u64), 0..5),
    ) {
        let (mut map, mut model) = (SharedMap::from(base.clone()), base.clone());
        for changes in [first, second] {
            map = map.with(changes.clone());
            model.retain(|name, _| !changes.contains_key(name));
            model.extend(changes.into_iter().filter_map(|(name, value)| Some((name, value?))));
            prop_assert_eq!(Vec::from_iter(&map), Vec::from_iter(&model));
            prop_assert_eq!(&serde_json::from_slice::<BTreeMap<String, u64>>(&to_bytes(&map)).unwrap(), &model);
            let flat = SharedMap::from(model.clone());
            prop_assert_eq!((&map, map.weight(), map.is_empty()), (&flat, flat.weight(), model.is_empty()));
            prop_assert_eq!(&flat.as_changes_to(&base.clone().into()), &map);
        }
    }
}
