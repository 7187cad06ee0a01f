//! What is stored and remembered follows what has changed, and has a bound.

use fairq_common::protocol::{End, Outcome};
use fairq_common::request::Update;
use fairq_common::time::DAY_MS;
use fairq_common::{JobId, State, spec};
use fairq_core::store::{Entry, Set};
use fairq_core::{Caller, Command, JobChange, Message, Notice, RECEIPTS_KEPT, Sender};

use super::{Lab, ending};

/// Ends the one running task, and gives the bytes of the commit that follows.
fn cost_of_an_end(lab: &mut Lab) -> usize {
    lab.end(0, || Outcome { micros: 200_000, ..ending(End::Succeeded) });
    lab.pass(300);
    let commit = &lab.commit;
    let puts = commit.puts.values().flatten().map(|(_, record)| record.len());
    let (insertions, removals) =
        (commit.insertions.values().flatten().map(Vec::len), commit.removals.values().flatten().map(String::len));
    puts.chain(insertions).chain(removals).sum::<usize>() + commit.events.len()
}

#[test]
fn a_tasks_end_writes_no_more_for_an_array_with_many_holes() {
    let cost = |holes: u64| {
        let mut lab = Lab::new("", &[(1, &[])]);
        let id = lab.submit(r#""array": "0-29999""#);
        lab.change(id, JobChange::Cancel(Some(format!("10-{}:2", 8 + 2 * holes).parse().unwrap()))).unwrap();
        lab.pass(300);
        let cost = cost_of_an_end(&mut lab);
        lab.take_over();
        assert_eq!(lab.cluster.query().job(id).unwrap().record.dropped.count(), holes);
        cost
    };
    let (few, many) = (cost(1), cost(10_000));
    assert!(many < few + 200, "{many} bytes against {few}");
}

#[test]
fn a_jobs_end_writes_no_more_for_a_dependent_with_many_others() {
    let cost = |count: usize| {
        let mut lab = Lab::new("", &[(1, &[])]);
        let ids = lab.submit_all((0..count).map(|_| r#""max_lost": 0"#.into()));
        let last = lab.submit(&format!(r#""after": {ids:?}"#));
        let cost = cost_of_an_end(&mut lab);
        lab.take_over();
        assert_eq!(lab.cluster.query().job(last).unwrap().record.after.len(), count - 1);
        cost
    };
    let (few, many) = (cost(2), cost(9999));
    assert!(many < few + 200, "{many} bytes against {few}");
}

#[test]
fn every_caller_who_waits_hears_the_end_or_a_refusal() {
    let mut lab = Lab::new("", &[(1, &[])]);
    let id = lab.submit(r#""cpus": 1"#);
    for number in 0..5000 {
        let sender =
            Sender { caller: Some(Caller { reply_to: format!("q{number}"), correlation: None }), ..Sender::default() };
        lab.cluster.apply(Command::Job { id, sender, change: JobChange::Wait }).unwrap();
    }
    lab.pass(1);
    lab.take_over();
    lab.end(0, || ending(End::Succeeded));
    lab.pass(1);
    let (mut refused, mut answered) = (0, 0);
    for notice in &lab.notices {
        match notice {
            Notice::Refused(_, refusal) if refusal.code == "busy" => refused += 1,
            Notice::Finished(callers, _) => answered += callers.len(),
            other => panic!("{other:?}"),
        }
    }
    assert_eq!((answered, refused), (4096, 904));
}

#[test]
fn a_user_without_work_is_forgotten_once_nothing_of_them_matters() {
    let mut lab = Lab::new("retention = '1d'\nhalf_life = '10m'\nusers.named.weight = 2", &[(2, &[])]);
    for user in ["gone", "named"] {
        lab.submit(&format!(r#""user": "{user}""#));
        lab.end(0, || ending(End::Succeeded));
    }
    lab.submit(r#""user": "waiting", "cpus": 3"#);
    lab.submit(r#""user": "running""#);
    let users = |lab: &Lab| {
        lab.cluster.query().state.accounts.iter().map(|(_, account)| account.name.clone()).collect::<Vec<_>>()
    };
    lab.pass(DAY_MS / 2);
    assert_eq!(users(&lab), ["named", "gone", "waiting", "running"]);
    lab.pass(DAY_MS);
    assert_eq!(users(&lab), ["named", "waiting", "running"]);
    assert!(lab.commit.ledger.contains(&Entry::Forget { user: "gone".into() }));
}

#[test]
fn a_receipt_outlasts_a_flood_after_a_takeover_and_then_leaves() {
    fn send(lab: &mut Lab, digest: String, is_redelivered: bool) -> Vec<JobId> {
        let job = spec::parse(br#"{"command": "x"}"#).unwrap();
        lab.send(job, Message { digest, has_id: true, is_redelivered }).unwrap()
    }
    let mut lab = Lab::new("", &[]);
    let first = send(&mut lab, "held by a dead node".into(), false);
    lab.pass(1);
    lab.take_over();
    for number in 0..RECEIPTS_KEPT + 2000 {
        send(&mut lab, number.to_string(), false);
        if number % 1000 == 999 {
            lab.pass(30_000);
        }
    }
    assert_eq!(send(&mut lab, "held by a dead node".into(), true), first);
    assert_eq!(lab.store.members(Set::Receipts, "").count(), RECEIPTS_KEPT + 1);
    lab.pass(15 * 60_000);
    assert_eq!(lab.store.members(Set::Receipts, "").count(), RECEIPTS_KEPT);
}

#[test]
fn two_steers_of_one_millisecond_have_an_order() {
    let mut lab = Lab::new("", &[(1, &[])]);
    let id = lab.submit(r#""cpus": 1"#);
    for ms in [5000, 9000] {
        lab.change(id, JobChange::Update(Update { time_limit_ms: Some(Some(ms)), ..Update::default() })).unwrap();
        lab.pass(0);
    }
    let [first, second] = &lab.steers[..] else { panic!("{:?}", lab.steers) };
    assert!(first.number < second.number && second.time_limits_ms == [(id, Some(9000))]);
}

#[test]
fn a_cancel_keeps_the_successes_that_came_before_it_and_no_later_one() {
    for (ends_after_ms, state) in [(0, State::Succeeded), (50, State::Cancelled)] {
        let mut lab = Lab::new("", &[(1, &[])]);
        let id = lab.submit(r#""cpus": 1"#);
        lab.pass(20);
        lab.change(id, JobChange::Cancel(None)).unwrap();
        lab.pass(100);
        lab.end(0, || Outcome { micros: ends_after_ms * 1000, ..ending(End::Succeeded) });
        lab.pass(1);
        assert_eq!(lab.record(id).state, state);
    }
}
