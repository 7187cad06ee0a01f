//! Jobs and requests.

use fairq_common::api::OPERATIONS;
use fairq_common::json::to_bytes;
use fairq_common::request::{self, JobOp, JobRef, Request, Update};
use fairq_common::spec::{self, JobSpec, Level, Program};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::as_saved;

/// Any JSON, with many values that some field takes.
fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        select(&["1", "0", "-1", "0-9", "0-", "2GiB", "90s", "none", "/tmp", "", "\0", "failed", "2026-12-25"][..])
            .prop_map(Value::from),
        r"\PC{0,8}".prop_map(Value::from),
        (-2..5i64).prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 4, 2, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map(r"[a-z=]{0,3}", inner, 0..3).prop_map(Value::from_iter)
        ]
    })
}

fn field_names() -> Vec<&'static str> {
    spec::fields_of(Level::Job).map(|field| field.name).collect()
}

fn one_job(body: &[u8]) -> JobSpec {
    spec::parse(body).unwrap().jobs.remove(0).0
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_job_says_what_was_written_however_it_was_saved(
        command in r"[a-z]\PC{0,20}", cores in 1..64u64, gib in 1..999u64, priority: i16, minutes in 1..9999u64, last in 0..1_000_000u64,
    ) {
        let job = |number: fn(i64) -> Value| json!({
            "command": command, "cpus": number(cores as i64), "memory": format!("{gib}GiB"), "priority": number(priority.into()),
            "time_limit": number(minutes as i64 * 60), "array": format!("0-{last}"),
        });
        let spec = one_job(&to_bytes(&job(Value::from)));
        prop_assert_eq!(&spec.task.program, &Program::Shell(command.as_str().into()));
        prop_assert_eq!((spec.task.demand.cpus, spec.task.demand.memory), (Some(cores * 1000), Some(gib << 30)));
        prop_assert_eq!((spec.priority, spec.time_limit_ms, spec.task_count()), (Some(priority.into()), Some(minutes * 60_000), last + 1));
        for body in as_saved(&format!("{:#}\n", job(|number| number.to_string().into()))) {
            prop_assert_eq!(&one_job(&body), &spec);
        }
    }

    #[test]
    fn any_field_value_is_refused_by_name_or_survives_storing(field in select(field_names()), value in value()) {
        let mut job = json!({"command": "true"});
        job[field] = value;
        match spec::parse(&to_bytes(&json!([{"command": "true"}, job]))) {
            Ok(submission) => {
                let spec = &submission.jobs[1].0;
                prop_assert_eq!(&serde_json::from_slice::<JobSpec>(&to_bytes(spec)).unwrap(), spec);
                prop_assert!(spec.task_count() > 0 && !spec.label().is_empty());
            }
            Err(refusal) => {
                prop_assert_eq!((&*refusal.code, refusal.index), ("invalid_job", Some(1)));
                prop_assert!(refusal.field.is_some() && refusal.message.contains(field), "{:?}", refusal);
            }
        }
    }

    #[test]
    fn an_unknown_field_is_refused_by_name(field in select(field_names())) {
        let typo = format!("{field}x");
        let refusal = spec::parse(&to_bytes(&json!({"command": "true", &typo: 1}))).unwrap_err();
        prop_assert_eq!(refusal.field, Some(typo));
    }

    #[test]
    fn a_message_that_is_cut_short_or_is_noise_is_refused(cut: Index, noise in vec(any::<u8>(), 0..40)) {
        let job = r#"{"command": ["echo", "żółw"], "env": {"A": 1}}"#.as_bytes();
        let update = br#"{"op": "update", "job": 7, "hold": true}"#;
        for body in [&job[..cut.index(job.len())], &update[..cut.index(update.len())], &noise] {
            prop_assert_eq!(spec::parse(body).unwrap_err().code, "invalid_job");
            prop_assert_eq!(request::parse(body).unwrap_err().code, "invalid_request");
        }
    }

    #[test]
    fn an_update_says_what_was_written(job in 1..1u64 << 53, priority: i16, hold: bool, seconds in proptest::option::of(1..99_999u64)) {
        let limit = seconds.map_or("None".into(), |seconds| format!("{seconds}s"));
        let update = Update { priority: Some(priority.into()), hold: Some(hold), time_limit_ms: Some(seconds.map(|s| s * 1000)), ..Update::default() };
        let text = format!("{:#}", json!({"op": "update", "job": job, "priority": priority.to_string(), "hold": hold, "time_limit": limit}));
        for body in as_saved(&text) {
            prop_assert_eq!(request::parse(&body).unwrap(), Request::Job(JobRef::Id(job), JobOp::Update(update.clone())));
        }
    }

    #[test]
    fn a_refused_request_names_its_field(operation in select(OPERATIONS), values in vec((any::<Index>(), value()), 0..3)) {
        let arguments: Vec<_> = operation.parameters.iter().map(|parameter| parameter.name).collect();
        let (op, mut body) = (operation.name, json!({"op": operation.name}));
        if arguments.contains(&"job") {
            body["job"] = 1.into();
        }
        for (at, value) in values.into_iter().filter(|_| !arguments.is_empty()) {
            body[*at.get(&arguments)] = value;
        }
        if let Err(refusal) = request::parse(&to_bytes(&body)) {
            let is_named = arguments.iter().any(|argument| refusal.message.contains(argument));
            prop_assert!(op == "dry_run" || (refusal.code == "invalid_request" && is_named), "{}: {:?}", body, refusal);
        }
    }
}
