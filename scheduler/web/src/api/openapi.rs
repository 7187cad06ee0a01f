//! The OpenAPI document, derived from the table of routes, the operations' types and the job's schema.

use axum::http::Method;
use fairq_common::api::argument::{Duration, Parameter};
use fairq_common::api::{AnswerSchema, Description, Operation, Timing, op};
use fairq_common::{Refusal, spec};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::routes::{PREFIX, ROUTES, Route};

const SCHEMAS: &str = "#/components/schemas/";
/// Only HTTP has this argument, since an AMQP client can wait for as long as it likes.
static TIMEOUT: Parameter = Parameter::of::<Option<Duration>>("timeout", "30s by default");
const DESCRIPTION: &str = "The requests and answers are those that fairq takes and gives over AMQP. Log in with your \
    RabbitMQ account. On loopback, reads need no login unless the cluster requires identity. Ignore answer fields \
    and error codes that you don't know.";

/// The fields of a refusal, beside `"ok": false`.
#[derive(JsonSchema)]
#[expect(dead_code, reason = "only its schema is used")]
struct Refused {
    error: Refusal,
}

pub fn document() -> Value {
    // An answer's `default` would only say how fairq's own client fills in a missing field.
    let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    let mut generator = SchemaSettings::draft2020_12()
        .for_serialize()
        .with(|settings| settings.definitions_path = "/components/schemas".into())
        .with_transform(without_defaults)
        .into_generator();
    define_answer(&mut generator, AnswerSchema::of::<Refused>("Refused"), false);
    let mut paths = json!({});
    for route in ROUTES {
        define_answer(&mut generator, route.answer, true);
        paths[route.path][route.method.as_str().to_lowercase()] = describe(route, &mut generator);
    }
    super::files::paths().into_iter().for_each(|(path, entry)| paths[path] = entry);
    let mut schemas = generator.take_definitions(true);
    let mut job: Value = serde_json::from_str(&spec::SCHEMA.replace("#/$defs/", SCHEMAS)).expect("a test reads it");
    schemas.extend(job["$defs"].as_object_mut().map(std::mem::take).unwrap_or_default());
    schemas.insert("Submission".into(), json!({"oneOf": job["oneOf"]}));
    json!({
        "openapi": "3.1.0",
        "info": {"title": "fairq", "version": env!("CARGO_PKG_VERSION"), "description": DESCRIPTION},
        "servers": [{"url": PREFIX}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"rabbitmq": {"type": "http", "scheme": "basic"}}},
    })
}

/// Adds the schema of a whole answer: its fields, and `ok`.
fn define_answer(generator: &mut SchemaGenerator, answer: AnswerSchema, ok: bool) {
    let mut schema = (answer.fields)(generator).to_value();
    schema["properties"]["ok"] = json!({"const": ok});
    let required = schema["required"].as_array().into_iter().flatten().cloned();
    schema["required"] = std::iter::once(json!("ok")).chain(required).collect();
    generator.definitions_mut().insert(answer.name.into(), schema);
}

fn describe(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let content = |name: &str| json!({"application/json": {"schema": {"$ref": format!("{SCHEMAS}{name}")}}});
    let answer = |description: &str, name| json!({"description": description, "content": content(name)});
    let mut entry = json!({
        "operationId": match named_in_path(route) {
            Some("key") => format!("{}_by_key", route.name()),
            Some("queue") => format!("{}_queue", route.name()),
            _ => route.name().to_owned(),
        },
        "summary": route.summary,
        "security": if route.needs_login() { json!([{"rabbitmq": []}]) } else { json!([{"rabbitmq": []}, {}]) },
        "responses": {
            "200": answer("Done", route.answer.name),
            "4XX": answer("Refused. Only `busy` (429) is worth sending again", "Refused"),
            "5XX": answer("`unavailable` (503) is worth sending again; `unanswered` (504) may have taken effect", "Refused"),
        },
    });
    let Some(operation) = route.operation else {
        entry["responses"]["201"] = answer("Accepted", route.answer.name);
        entry["responses"]["200"] = answer("A key was repeated, or `reply` is `finished`", route.answer.name);
        entry["requestBody"] = json!({"required": true, "content": content("Submission")});
        return entry;
    };
    if operation.timing == Timing::AtTheEnd {
        entry["responses"]["202"] = answer("The job has not ended within the timeout", route.answer.name);
    }
    let (mut in_url, mut in_body, mut required) = (Vec::<Value>::new(), Map::new(), Vec::<&str>::new());
    for Parameter { name, about, is_required, schema } in parameters(route, operation) {
        let mut schema = schema(generator).to_value();
        if !about.is_empty() {
            schema["description"] = json!(about);
        }
        if named_in_path(route) == Some(name) {
            in_url.push(json!({"name": name, "in": "path", "required": true, "schema": schema}));
        } else if route.method == Method::GET {
            in_url.push(json!({"name": name, "in": "query", "schema": schema}));
        } else {
            in_body.insert(name.to_string(), schema);
            required.extend(is_required.then_some(*name));
        }
    }
    entry["parameters"] = in_url.into();
    if !in_body.is_empty() {
        let mut schema = json!({"type": "object", "properties": in_body, "additionalProperties": false});
        let is_update = operation.name == op::Update::DESCRIPTION.name;
        if is_update {
            schema["minProperties"] = json!(1);
        } else if !required.is_empty() {
            schema["required"] = json!(required);
        }
        let is_required = is_update || !required.is_empty();
        entry["requestBody"] = json!({"required": is_required, "content": {"application/json": {"schema": schema}}});
    }
    entry
}

/// The argument that a route's path gives, if any.
fn named_in_path(route: &Route) -> Option<&'static str> {
    route.path.split(['{', '}']).nth(1)
}

/// The parameters of a route's operation, less the other ways to name what its path names.
fn parameters(route: &Route, operation: &Description) -> Vec<&'static Parameter> {
    let ruled_out: &[&str] = match named_in_path(route) {
        Some("job") if operation.name == op::Spec::DESCRIPTION.name => &["key"],
        Some("job") => &["key", "user"],
        Some("key") => &["job"],
        Some("worker") => &["queue"],
        Some("queue") => &["worker"],
        _ => &[],
    };
    let own = operation.parameters.iter().filter(|parameter| !ruled_out.contains(&parameter.name));
    own.chain((operation.timing == Timing::AtTheEnd).then_some(&TIMEOUT)).collect()
}

#[test]
fn every_request_has_a_route_and_every_reference_a_schema() {
    for Description { name, .. } in fairq_common::api::OPERATIONS {
        assert!(ROUTES.iter().any(|route| route.name() == *name), "{name} has no route");
    }
    let document = document();
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some_and(Value::is_object), "{pointer} leads nowhere");
    }
}

#[test]
fn no_answer_takes_the_name_of_another_schema() {
    let schemas = &document()["components"]["schemas"];
    for AnswerSchema { name, .. } in ROUTES.iter().map(|route| route.answer) {
        assert_eq!(schemas[name]["properties"]["ok"], json!({"const": true}), "{name}");
        assert!(!schemas.to_string().contains(&format!("{SCHEMAS}{name}\"")), "a part of an answer is called {name}");
    }
    assert_eq!(schemas["Status"]["required"], json!(["ok", "job"]));
}
