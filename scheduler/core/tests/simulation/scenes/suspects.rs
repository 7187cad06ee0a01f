//! What makes a leader panic is set aside after a few tries, and the rest goes on.
//!
//! No known input does that, so these scenes use values that the parser refuses, and edited records. Most of
//! those panic by an overflow, which only a debug build checks.
#![cfg(debug_assertions)]

use fairq_common::State;
use fairq_common::protocol::End;
use fairq_common::spec::{self, Submission};
use fairq_core::store::Table;
use fairq_core::{Message, Sender};
use serde_json::json;

use super::{Lab, ending};

fn edited(change: impl FnOnce(&mut spec::JobSpec)) -> Submission {
    let mut submission = spec::parse(br#"{"command": "x"}"#).unwrap();
    change(&mut submission.jobs[0].0);
    submission
}

/// Delivers a message after each failure, as the broker does, with an innocent one before it.
fn deliver(lab: &mut Lab, submission: &Submission) -> Result<Vec<u64>, fairq_common::Refusal> {
    let message = |digest: &str, crashes| Message { digest: digest.into(), has_id: true, is_redelivered: crashes > 0 };
    loop {
        let crashes = lab.crashes;
        lab.send(edited(|_| {}), message("innocent", crashes)).unwrap();
        let answer = lab.send(submission.clone(), message("guilty", crashes));
        lab.pass(1);
        if lab.crashes == crashes {
            return answer;
        }
    }
}

#[test]
fn a_message_that_panics_is_refused_and_its_neighbour_is_admitted_once() {
    let mut lab = Lab::new("", &[(2, &[])]);
    lab.pass(1);
    let refusal =
        deliver(&mut lab, &edited(|spec| spec.not_before = Some(fairq_common::time::When::DelayMs(u64::MAX))))
            .unwrap_err();
    lab.pass(1);
    assert!(refusal.code == "internal" && refusal.message.contains("set aside"), "{refusal:?}");
    assert_eq!((lab.crashes, lab.running(), lab.store.table(Table::Jobs).count()), (3, vec![1], 1));
}

#[test]
fn a_job_whose_placement_panics_is_held_with_a_reason_and_has_one_try_when_released() {
    let mut lab = Lab::new("", &[(3, &[])]);
    lab.submit(r#""memory": "1KiB""#);
    let id = deliver(&mut lab, &edited(|spec| std::sync::Arc::make_mut(&mut spec.task).demand.memory = Some(u64::MAX)))
        .unwrap()[0];
    (0..5).for_each(|_| lab.pass(1));
    let why = lab.cluster.query().why(id, &Sender::default()).unwrap().unwrap();
    assert_eq!((lab.crashes, lab.running(), &*why.reasons[0].code), (4, vec![1, 2], "set_aside"), "{why:?}");
    let release = fairq_common::request::Update { hold: Some(false), ..Default::default() };
    lab.change(id, fairq_core::JobChange::Update(release)).unwrap();
    (0..5).for_each(|_| lab.pass(1));
    assert_eq!((lab.crashes, lab.record(id).hold), (5, true));
}

#[test]
fn a_job_whose_record_panics_when_a_task_ends_is_failed_and_its_worker_stays() {
    let mut lab = Lab::new("", &[(4, &[])]);
    let (gang, other) = (lab.submit(r#""nodes": 1"#), lab.submit(r#""cpus": 1"#));
    lab.store.edit(Table::Jobs, &gang.to_string(), |record| record["launch"]["gang"]["peers"] = json!([]));
    lab.take_over();
    while lab.record(gang).state != State::Failed {
        let member = lab.held[0].clone();
        lab.end(0, || ending(End::Succeeded));
        lab.held.insert(0, member);
        lab.pass(1);
    }
    assert_eq!((lab.crashes, &*lab.record(gang).reason.unwrap().code), (3, "set_aside"));
    lab.end(1, || ending(End::Succeeded));
    lab.pass(1);
    assert_eq!((lab.record(other).state, lab.store.ledger.bookings.len()), (State::Succeeded, 0));
}

#[test]
fn a_record_that_panics_while_it_is_loaded_is_set_aside_and_its_dependent_is_told() {
    let mut lab = Lab::new("", &[]);
    let first = lab.submit(r#""cpus": 1"#);
    let (second, other) = (lab.submit(&format!(r#""after": [{first}]"#)), lab.submit(r#""cpus": 1"#));
    lab.store.edit(Table::Jobs, &first.to_string(), |record| record["shelved"] = json!([u64::MAX, u64::MAX, 0]));
    lab.take_over();
    lab.pass(1);
    let ends = [first, second, other].map(|id| lab.record(id).reason.map(|reason| reason.code));
    assert_eq!((lab.crashes, ends), (3, [Some("set_aside".into()), Some("dependency_failed".into()), None]));
}
