//! The OpenAPI document: the table of routes, each request's arguments as the parser lists them, the
//! job's schema, and the schemas of `schemas.json`.

use axum::http::Method;
use fairq_common::request::OPS;
use fairq_common::spec;
use serde_json::{Map, Value, json};

use super::routes::{PREFIX, ROUTES, Route, SUBMIT};

const DESCRIPTION: &str = "The requests and answers are those that fairq takes and gives over AMQP. Log in with your \
    RabbitMQ account. On loopback, reads need no login unless the cluster requires identity. Ignore answer fields \
    and error codes that you don't know.";

pub fn document() -> Value {
    let read = |text: &str| serde_json::from_str::<Value>(text).expect("a test reads it");
    let mut known = read(include_str!("schemas.json"));
    let mut job = read(&spec::SCHEMA.replace("#/$defs/", "#/components/schemas/"));
    let mut schemas = known["answers"].take();
    for (name, schema) in job["$defs"].as_object_mut().into_iter().flatten() {
        schemas[name] = schema.take();
    }
    schemas["Submission"] = json!({"oneOf": job["oneOf"]});
    let mut paths = json!({});
    for route in ROUTES {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &known);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "fairq", "version": env!("CARGO_PKG_VERSION"), "description": DESCRIPTION},
        "servers": [{"url": PREFIX}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"rabbitmq": {"type": "http", "scheme": "basic"}}},
    })
}

fn operation(route: &Route, known: &Value) -> Value {
    let content =
        |name: &str| json!({"application/json": {"schema": {"$ref": format!("#/components/schemas/{name}")}}});
    let answer = |description: &str, name| json!({"description": description, "content": content(name)});
    let mut operation = json!({
        "operationId": match route.path.split('/').nth(1) {
            Some("keys") => "status_by_key".into(),
            Some("queues") if route.op != "queues" => format!("{}_queue", route.op),
            _ => route.op.to_owned(),
        },
        "summary": route.summary,
        "security": if route.needs_login() { json!([{"rabbitmq": []}]) } else { json!([{"rabbitmq": []}, {}]) },
        "responses": {
            "200": answer("Done", route.answer),
            "4XX": answer("Refused. Only `busy` (429) is worth sending again", "Refused"),
            "5XX": answer("`unavailable` (503) is worth sending again; `unanswered` (504) may have taken effect", "Refused"),
        },
    });
    if route.op == SUBMIT {
        operation["responses"]["201"] = answer("Accepted", route.answer);
        operation["responses"]["200"] = answer("A key was repeated, or `reply` is `finished`", route.answer);
        operation["requestBody"] = json!({"required": true, "content": content("Submission")});
        return operation;
    }
    if route.op == "wait" {
        operation["responses"]["202"] = answer("The job has not ended within the timeout", route.answer);
    }
    let (mut parameters, mut fields) = (Vec::new(), Map::new());
    for name in arguments(route) {
        let schema = known["arguments"][name].clone();
        if route.path.contains(&format!("{{{name}}}")) {
            parameters.push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        } else if route.method == Method::GET {
            parameters.push(json!({"name": name, "in": "query", "schema": schema}));
        } else {
            fields.insert(name.into(), schema);
        }
    }
    operation["parameters"] = parameters.into();
    if !fields.is_empty() {
        let mut schema = json!({"type": "object", "properties": fields, "additionalProperties": false});
        let rules = known["bodies"][route.op].as_object();
        rules.into_iter().flatten().for_each(|(rule, value)| schema[rule] = value.clone());
        operation["requestBody"] =
            json!({"required": rules.is_some(), "content": {"application/json": {"schema": schema}}});
    }
    operation
}

/// Those of its request, less the other ways to name what its path names.
fn arguments(route: &Route) -> impl Iterator<Item = &'static str> {
    let ruled_out: &[&str] = match route.path.split(['{', '}']).nth(1) {
        Some("job") => &["key", "user"],
        Some("key") => &["job"],
        Some("worker") => &["queue"],
        Some("queue") => &["worker"],
        _ => &[],
    };
    let all = OPS.iter().filter(|(op, _)| *op == route.op).flat_map(|(_, lists)| lists.concat());
    all.filter(|name| !ruled_out.contains(name)).chain((route.op == "wait").then_some("timeout"))
}

#[test]
fn every_request_has_a_route_and_every_argument_and_reference_a_schema() {
    for (op, _) in OPS {
        assert!(ROUTES.iter().any(|route| route.op == *op), "{op} has no route");
    }
    let known: Value = serde_json::from_str(include_str!("schemas.json")).unwrap();
    for name in ROUTES.iter().flat_map(arguments) {
        assert!(known["arguments"][name].is_object(), "the argument {name} has no schema");
    }
    let document = document();
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some_and(Value::is_object), "{pointer} leads nowhere");
    }
}
