//! The job's JSON Schema against the parser. `scripts/test-api` goes further, with generated jobs.

use std::collections::BTreeSet;

use fairq_common::spec::{self, Level, SCHEMA};
use serde_json::{Map, Value, json};

fn definitions() -> Value {
    serde_json::from_str::<Value>(&SCHEMA).unwrap()["$defs"].take()
}

fn properties() -> Map<String, Value> {
    let mut all = definitions()["TaskSpec"]["properties"].as_object().unwrap().clone();
    all.extend(definitions()["JobSpec"]["properties"].as_object().unwrap().clone());
    all
}

fn accepts(field: &str, value: Value) -> bool {
    let mut job = match field {
        "command" | "function" | "serve" => json!({}),
        "batch" => json!({"serve": "true"}),
        "same" | "near" => json!({"script": "true", "nodes": 2}),
        "stdin" => json!({"script": "true"}),
        "checkpoint_every" => json!({"script": "true", "checkpoint": "ckpt"}),
        _ => json!({"script": "true", "on_time_limit": "requeue"}),
    };
    job[field] = value;
    spec::parse(job.to_string().as_bytes()).is_ok()
}

#[test]
fn the_schema_has_the_fields_that_the_parser_has() {
    let fields: BTreeSet<String> =
        spec::fields_of(Level::Job).map(|field| field.name).chain(["$schema"]).map(String::from).collect();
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

#[test]
fn the_parser_takes_the_examples_of_a_members_fields() {
    for (field, schema) in definitions()["Member"]["properties"].as_object().unwrap() {
        for value in schema["examples"].as_array().unwrap() {
            let mut member = json!({"name": "second"});
            member[field] = value.clone();
            assert!(accepts("gang", json!([{"name": "first"}, member])), "{field}: {value}");
        }
    }
}

#[test]
fn the_parser_refuses_each_pair_that_the_schema_excludes() {
    let (definitions, properties) = (definitions(), properties());
    let pairs = ["TaskSpec", "JobSpec"].map(|name| definitions[name]["not"]["anyOf"].as_array().unwrap().clone());
    assert!(pairs.iter().all(|pairs| !pairs.is_empty()));
    for pair in pairs.concat() {
        let names: Vec<String> = serde_json::from_value(pair["required"].clone()).unwrap();
        let mut job = Value::from_iter(names.iter().map(|name| (name, properties[name]["examples"][0].clone())));
        if !spec::PROGRAMS.iter().any(|program| job.get(program).is_some()) {
            job["command"] = "true".into();
        }
        let refusal = spec::parse(job.to_string().as_bytes()).unwrap_err();
        assert!(names.contains(&refusal.field.unwrap()), "{job}: {}", refusal.message);
    }
}

#[test]
fn descriptions_are_the_references_words_without_markdown() {
    let expected = "One of the cluster's queues, which may set other defaults. Default: default";
    assert_eq!(properties()["queue"]["description"], expected);
}
