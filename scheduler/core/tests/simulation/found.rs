//! Faults that long campaigns have found, and that are too rare for a short one.

use fairq_common::protocol::{Booking, Incarnation, Offer, Order, Orders, Report, Serial, Steer, Token};
use fairq_common::{State, spec};
use fairq_core::jobs::Job;
use fairq_core::jobs::task::TaskRecord;
use fairq_core::{Cluster, Command, JobChange, Message, Reopening, Sender};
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
    let (mut cluster, submission) = (Cluster::new(1, 0, 0), spec::parse(br#"{"command": "true"}"#).unwrap());
    cluster.apply(Command::Submit { submission, sender: Sender::default(), message: Message::default() }).unwrap();
    let unknown = cluster.query().job(1).map(|job| Job::stored(2, job.spec.to_arc(), job.record.clone()));
    let records = vec![(0, TaskRecord { state: State::Failed, ..TaskRecord::default() })];
    let mut retry = |id, stored| {
        let page = Box::new(Reopening {
            stored,
            records: records.clone(),
            is_first: true,
            is_last: true,
            update: Default::default(),
        });
        cluster.apply(Command::Job { id, sender: Sender::default(), change: JobChange::Retry(None, page) })
    };
    assert!(retry(1, None).is_ok());
    assert_eq!(retry(2, unknown).unwrap_err().code, "not_found");
}
