use fairq_common::protocol::{Call, Card, Condition, Decoder, Leg, Reading};

use super::*;

fn reconciler() -> Reconciler {
    let cards = vec![Card { uuid: "a".into(), memory: 10, ..Card::default() }];
    Reconciler::new("w".into(), Incarnation::default(), Offer { cards, ..Offer::default() })
}

fn starts(reconciler: &mut Reconciler, booking: Booking, totals: &[(&str, u64)]) -> bool {
    let number = reconciler.held.len() as u64;
    let leg = Leg { job: 1, calls: vec![Call(0, 1, None)], ..Leg::default() };
    let totals = totals.iter().map(|(name, total)| (name.to_string(), *total)).collect();
    let (token, serial) = (Token(number), Serial { epoch: 1, number });
    reconciler
        .assign(Box::new(Assignment { token, serial, booking, totals, legs: vec![leg], ..Assignment::default() }), 0)
        .is_some()
}

fn state(outside: u64, fault: Option<&str>, celsius: u32) -> Vec<CardState> {
    let condition = Condition { outside, fault: fault.map(|code| Reason::new(Code::named(code).unwrap(), "")) };
    vec![CardState { condition, reading: Some(Reading { celsius: Some(celsius), ..Reading::default() }) }]
}

#[test]
fn a_named_resource_is_not_overbooked() {
    let (mut reconciler, seat) =
        (reconciler(), Booking { resources: [("seat".into(), 1)].into(), ..Booking::default() });
    let started = [2, 2, 2, 3].map(|total| starts(&mut reconciler, seat.clone(), &[("seat", total)]));
    assert_eq!(started, [true, true, false, true]);
}

#[test]
fn nothing_starts_in_an_outsiders_memory_or_on_a_withdrawn_card() {
    let (mut reconciler, share) =
        (reconciler(), |bytes| Booking { cards: vec![("a".into(), bytes)], ..Booking::default() });
    reconciler.set_cards(state(6, None, 0));
    assert_eq!([5, 3].map(|bytes| starts(&mut reconciler, share(bytes), &[])), [false, true]);
    reconciler.set_cards(state(0, Some("gpu_lost"), 0));
    assert!(!starts(&mut reconciler, share(1), &[]));
}

#[test]
fn steers_are_ordered_by_epoch_then_number_then_time() {
    let mut reconciler = reconciler();
    assert!(starts(&mut reconciler, Booking::default(), &[]));
    let mut obeys = |epoch, number, sent_at| {
        let orders = vec![Order::Steer(Steer { number, ..Steer::default() })];
        !reconciler.obey(Orders::new(epoch, None, sent_at, orders)).is_empty()
    };
    assert_eq!([obeys(1, 0, 20), obeys(1, 0, 10), obeys(1, 0, 20)], [true, false, true], "without numbers");
    assert_eq!([obeys(2, 8, 5), obeys(2, 7, 5), obeys(2, 7, 6), obeys(2, 9, 4)], [true, false, false, true]);
    assert!(obeys(3, 1, 1), "a new leader counts from the start, by a clock of its own");
}

#[test]
fn a_sick_host_says_so_at_once_and_refuses_work_until_it_recovers() {
    let (mut reconciler, sickness) = (reconciler(), Reason::new(Code::Sick, "its disk is full"));
    reconciler.next_message();
    reconciler.set_sickness(Some(sickness.clone()));
    assert!(!starts(&mut reconciler, Booking::default(), &[]));
    let message = reconciler.next_message().unwrap();
    assert_eq!(message.reports[0].trouble, Some(Trouble::Refused(sickness.clone())));
    assert_eq!(message.heartbeat.unwrap().sickness, Some(sickness));
    reconciler.set_sickness(None);
    assert_eq!(reconciler.next_message().unwrap().heartbeat.unwrap().sickness, None);
    assert!(starts(&mut reconciler, Booking::default(), &[]));
}

#[test]
fn an_assignment_of_a_later_release_is_refused_and_its_neighbours_start() {
    let assign = |number: u64, spec: &str| {
        format!(
            r#"{{"assign": {{"token": {number}, "serial": {{"epoch": 1, "number": {number}}}, "user": "ana",
            "booking": {{}}, "legs": [{{"job": 1, "spec": {spec}, "grace_ms": 0, "calls": [[0, 1, null]]}}]}}}}"#
        )
    };
    let orders = [
        assign(1, r#"{"program": {"wasm": "secret"}}"#),
        r#"{"checkpoint": 7}"#.into(),
        assign(2, r#"{"program": {"shell": "true"}, "needs": ["time_travel"]}"#),
        assign(3, r#"{"program": {"shell": "true"}}"#),
    ];
    let message = format!(r#"{{"epoch": 1, "to": null, "sent_at": 0, "orders": [{}]}}"#, orders.join(","));
    let mut reconciler = reconciler();
    let actions = reconciler.obey(Decoder::default().decode(message.as_bytes()).unwrap());
    assert!(matches!(&actions[..], [Action::Start { assignment, .. }] if assignment.token == Token(3)));
    let refusal = |report: Report| match report.trouble {
        Some(Trouble::Refused(reason)) if reason.is(Code::Unreadable) => (report.token.0, reason.message),
        other => panic!("{other:?}"),
    };
    let refusals: Vec<_> = reconciler.next_message().unwrap().reports.into_iter().map(refusal).collect();
    assert!(matches!(&refusals[..], [(1, a), (2, b)] if a.contains("can't read") && b.contains("capability")));
}

#[test]
fn a_new_reading_alone_sends_no_message() {
    let mut reconciler = reconciler();
    let sends = [state(0, None, 40), state(0, None, 41), state(1, None, 41)].map(|cards| {
        reconciler.set_cards(cards);
        reconciler.next_message().is_some()
    });
    assert_eq!(sends, [true, false, true]);
}
