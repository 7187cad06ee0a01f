//! Faults that long campaigns have found, and that are too rare for a short one.

use fairq_common::protocol::{Booking, Incarnation, Offer, Order, Orders, Report, Serial, Steer, Token};
use fairq_common::{State, spec};
use fairq_core::jobs::task::TaskRecord;
use fairq_core::jobs::{Job, Reopening};
use fairq_core::{Cluster, Sender};
use fairq_worker::reconciler::{Action, Reconciler};

#[test]
fn a_late_steer_does_not_bring_back_an_old_time_limit() {
    let (token, serial) = (Token(7), Serial { epoch: 1, number: 1 });
    let mut reconciler = Reconciler::new("w0".into(), Incarnation::default(), Offer::default());
    reconciler.adopt(serial, Booking::default(), Report { token, keep: 1, ..Report::default() });
    let steer = |limit| Steer { token, serial, time_limits_ms: vec![(1, limit)], ..Steer::default() };
    let orders = |sent_at, limit| Orders::new(1, None, sent_at, vec![Order::Steer(steer(limit))]);
    assert_eq!(reconciler.obey(orders(20, None)), [Action::Steer(steer(None))]);
    assert_eq!(reconciler.obey(orders(10, Some(5))), []);
}

#[test]
fn a_deposed_leader_survives_a_retry_page_that_its_successor_wrote() {
    let (mut cluster, sender) = (Cluster::new(1, 0, 0), Sender::default());
    cluster.submit(spec::parse(br#"{"command": "true"}"#).unwrap(), &sender, None).unwrap();
    let unknown = cluster.job(1).map(|job| Job::stored(2, job.spec.clone(), job.record.clone()));
    let records = vec![(0, TaskRecord { state: State::Failed, ..TaskRecord::default() })];
    let page = |stored| Reopening { stored, records: records.clone(), is_first: true, is_last: true };
    assert!(cluster.retry(1, None, page(None), &sender).is_ok());
    assert!(cluster.retry(2, None, page(unknown), &sender).is_err());
}
