//! The job's JSON Schema against the parser. `scripts/test-api` goes further, with generated jobs.

use std::collections::BTreeSet;

use fairq_common::spec::{self, FIELDS, SCHEMA};
use serde_json::{Map, Value, json};

fn definitions() -> Value {
    serde_json::from_str::<Value>(SCHEMA).unwrap()["$defs"].take()
}

fn properties() -> Map<String, Value> {
    let mut all = definitions()["TaskSpec"]["properties"].as_object().unwrap().clone();
    all.extend(definitions()["JobSpec"]["properties"].as_object().unwrap().clone());
    all
}

fn accepts(field: &str, value: Value) -> bool {
    let mut job = if ["script", "function"].contains(&field) { json!({}) } else { json!({"command": "true"}) };
    job[field] = value;
    spec::parse(job.to_string().as_bytes()).is_ok()
}

#[test]
fn the_schema_has_the_fields_that_the_parser_has() {
    let fields: BTreeSet<String> = FIELDS.concat().into_iter().chain(["$schema"]).map(String::from).collect();
    assert_eq!(properties().keys().cloned().collect::<BTreeSet<_>>(), fields);
    let allowed = definitions()["JobSpec"]["propertyNames"]["enum"].take();
    assert_eq!(serde_json::from_value::<BTreeSet<String>>(allowed).unwrap(), fields);
}

#[test]
fn the_parser_takes_the_schemas_examples_and_choices_and_has_its_bounds() {
    for (field, schema) in properties().iter().filter(|(field, _)| *field != "$schema") {
        let choices = schema["enum"].as_array().into_iter().flatten();
        for value in schema["examples"].as_array().unwrap().iter().chain(choices) {
            assert!(accepts(field, value.clone()), "{field}: {value}");
        }
        for (bound, step) in [("minimum", -1.0), ("maximum", 1.0)] {
            let Some(bound) = schema[bound].as_f64() else { continue };
            assert!(accepts(field, json!(bound)) && !accepts(field, json!(bound + step)), "{field}: {bound}");
        }
    }
}
