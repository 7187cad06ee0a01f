//! Others can read a refusal and what is kept of its message, so neither holds private text.

use fairq_common::limits;
use fairq_common::spec::{self, FIELDS, redacted};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use crate::as_saved;

const SECRET: &str = "hunter2";

#[track_caller]
fn assert_hidden(body: &[u8]) {
    let (kept, refusal) = (redacted(body), spec::parse(body).err());
    assert!(!format!("{kept} {refusal:?}").contains(SECRET), "{kept} {refusal:?}");
    assert_eq!(redacted(kept.as_bytes()), kept);
}

fn private_fields() -> Value {
    json!({
        "command": ["login", "--key", SECRET], "script": SECRET, "input": {"a": SECRET}, "each": [SECRET],
        "env": {"TOKEN": SECRET}, "gang": [{"name": "a", "command": format!("LANG=C TOKEN={SECRET} run"), "input": SECRET}],
    })
}

#[test]
fn what_is_public_stays_readable() {
    let job = r#"[{"command": "python train.py --key hunter2", "gpus": -1, "hosts": ["a"], "labels": {"k": "v"},
        "env": {"TOKEN": "hunter2"}, "gpu": 1, "gang": [{"name": "m", "command": ["sh", "hunter2"], "replicas": 2}]}]"#;
    let expected = r#"[{"command":"python…","gpus":-1,"hosts":["a"],"labels":{"k":"v"},"env":{"TOKEN":"…"},"gpu":"…","#;
    for body in as_saved(job) {
        assert_eq!(
            redacted(&body),
            format!(r#"{expected}"gang":[{{"name":"m","command":["sh","…"],"replicas":2}}]}}]"#)
        );
    }
    assert_eq!(redacted(b"python train.py"), "python…");
}

#[test]
fn a_private_field_of_any_wrong_shape_is_named_but_not_quoted() {
    let pair = format!("TOKEN={SECRET}");
    let shapes = json!([
        pair, [pair], [[pair]], [null, pair], {"A": [SECRET]}, {"A": {"B": SECRET}}, {&pair: null}, {&pair: ""},
        {"A": format!("{SECRET}\0")}, format!("run {SECRET}\0"), format!("run {SECRET} {}", "x".repeat(200_000)),
    ]);
    for field in FIELDS.iter().filter(|field| field.is_private).map(|field| field.name) {
        for shape in shapes.as_array().unwrap() {
            let mut job = json!({"command": "true"});
            job[field] = shape.clone();
            assert_hidden(job.to_string().as_bytes());
            job["name"] = "member".into();
            assert_hidden(json!([{"gang": [job]}]).to_string().as_bytes());
        }
    }
    let message = |job: Value| spec::parse(job.to_string().as_bytes()).unwrap_err().message;
    assert_eq!(message(json!({"command": "true", "env": [pair]})), "env is not an object");
    assert_eq!(message(json!({"env": {"A": [SECRET]}})), "env has A, whose value is not a string or a number");
    assert_eq!(message(json!({"env": {&pair: ""}})), r#"env has "TOKEN=…", which can't be the name of a variable"#);
}

#[test]
fn private_fields_in_the_wrong_place_stay_hidden() {
    let (job, pair) = (private_fields(), format!("TOKEN={SECRET}"));
    let mut bodies = vec![
        json!(job.to_string()),
        json!([job.to_string()]),
        json!([[job]]),
        json!(["login", SECRET]),
        json!({"job": job}),
        json!({"command": "true", "Env": {"TOKEN": SECRET}}),
        json!({"command": "true", "TOKEN": SECRET}),
        json!({"command": "true", &pair: null}),
    ];
    for field in FIELDS.iter().map(|field| field.name) {
        for (name, value) in job.as_object().unwrap() {
            bodies.extend([json!({field: {name: value}}), json!({field: [{name: value}]})]);
        }
    }
    for body in bodies {
        assert_hidden(body.to_string().as_bytes());
    }
}

#[test]
fn a_message_that_is_not_json_shows_a_word_at_most() {
    let large = json!({"env": {"TOKEN": SECRET}, "input": "x".repeat(limits::MESSAGE_BYTES)}).to_string();
    for body in ["TOKEN=hunter2 run", "env:\n  TOKEN: hunter2", "{'env':{'T':'hunter2'}}", "{env:{T:hunter2}}", &large]
    {
        assert_hidden(body.as_bytes());
    }
    assert_hidden(b"\x81\xa3env\x81\xa1T\xa7hunter2");
    assert_eq!(redacted(b"eyJlbnYiOnsiQSI6IngifX0"), "…");
}

#[test]
fn a_long_message_is_cut_to_the_limit_and_is_still_json() {
    let names = Value::from_iter((0..2000).map(|at| (format!("{at}{}", "\u{1}".repeat(100)), "v".repeat(290))));
    for body in [Value::from(vec![private_fields(); 5000]), json!([{"gang": [{"labels": names}]}])] {
        let kept = redacted(body.to_string().as_bytes());
        assert!((limits::REJECTED_BYTES / 2..=limits::REJECTED_BYTES).contains(&kept.len()), "{}", kept.len());
        serde_json::from_str::<Value>(&kept).unwrap();
        assert_hidden(body.to_string().as_bytes());
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_message_keeps_its_secrets(start: Index, length in 0..4usize, sign in r#"[{}\[\]",: ]?"#) {
        let mut text = private_fields().to_string();
        let start = start.index(text.len());
        text.replace_range(start..text.len().min(start + length), &sign);
        assert_hidden(text.as_bytes());
    }
}
