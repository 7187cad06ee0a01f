//! Allocations of format 1, whose roles were optional fields.

use fairq_common::State;
use fairq_common::protocol::End;
use fairq_common::spec::Program;
use fairq_core::JobChange;
use fairq_core::store::Table;
use serde_json::{Value, json};

use super::{Lab, ending};

#[test]
fn a_gang_and_exec_tasks_of_format_1_keep_their_roles() {
    let mut lab = Lab::new("", &[(2, &[]), (1, &[])]);
    let jobs = [lab.submit(r#""nodes": 2"#), lab.submit(r#""cpus": 1"#)];
    for id in jobs {
        lab.change(
            id,
            JobChange::Exec(fairq_common::request::Exec {
                hosts: vec!["w0".into()],
                command: Program::Shell("top".into()),
                ..Default::default()
            }),
        )
        .unwrap();
        lab.pass(1);
    }
    let allocations = |lab: &Lab| -> Vec<(String, Value)> {
        lab.store
            .table(Table::Allocations)
            .map(|(token, bytes)| (token.clone(), serde_json::from_slice(bytes).unwrap()))
            .collect()
    };
    let before = allocations(&lab);
    for (token, _) in &before {
        lab.store.edit(Table::Allocations, token, |record| {
            let role = record.as_object_mut().unwrap().remove("role").unwrap();
            let (name, fields) = role.as_object().unwrap().iter().next().unwrap();
            if name == "exec" {
                record["exec"] =
                    json!({"host": fields["host"], "rank": fields["rank"], "spec": {"program": {"shell": "top"}}});
            } else {
                (record["kept_for"], record["port"]) = (fields["job"].clone(), fields["port"].clone());
            }
        });
    }
    lab.take_over();
    lab.pass(1);
    assert_eq!((before.len(), allocations(&lab)), (5, before));
    while !lab.held.is_empty() {
        lab.end(0, || ending(End::Succeeded));
    }
    lab.pass(1);
    assert_eq!(jobs.map(|id| lab.record(id).state), [State::Succeeded; 2]);
    assert!(lab.store.ledger.bookings.is_empty() && !lab.store.ledger.has_ports());
}
