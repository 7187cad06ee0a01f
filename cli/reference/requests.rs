//! Each request with its route and its answer, as the OpenAPI document has them.

use std::collections::BTreeSet;
use std::fmt::Write;

use fairq_common::api::{Description, OPERATIONS};
use serde_json::Value;

use super::{assert_page_ends_with, escaped};

/// The name of the object that a schema holds, alone or in a list.
fn object_in(schema: &Value) -> Option<&str> {
    let own = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next());
    own.or_else(|| ["items", "additionalProperties"].iter().find_map(|inner| object_in(schema.get(inner)?)))
        .or_else(|| schema["anyOf"].as_array()?.iter().find_map(object_in))
}

/// Each field's name, and what is said of it. The objects that they hold are added to `objects`.
fn fields<'a>(schemas: &'a Value, name: &str, objects: &mut BTreeSet<&'a str>) -> Vec<(&'a String, String)> {
    let all = schemas[name]["properties"].as_object().into_iter().flatten().filter(|(field, _)| *field != "ok");
    all.map(|(field, schema)| {
        let object = object_in(schema).filter(|name| schemas[name]["properties"].is_object());
        objects.extend(object);
        let link = object.map(|name| format!("[{name}](#{})", name.to_lowercase()));
        (field, Vec::from_iter(link.into_iter().chain(schema["description"].as_str().map(escaped))).join(": "))
    })
    .collect()
}

fn listed(items: impl Iterator<Item = (String, String)>) -> String {
    let item = |(name, about): (String, String)| if about.is_empty() { name } else { format!("{name} ({about})") };
    Vec::from_iter(items.map(item)).join(", ")
}

fn arguments(operation: &Description) -> String {
    let has = |name| operation.parameters.iter().any(|it| it.name == name);
    let shown = operation.parameters.iter().enumerate().filter(|(at, it)| match it.name {
        "key" | "user" if has("job") && *at < 3 => false,
        "cursor" | "limit" => false,
        _ => true,
    });
    let mut all = Vec::from_iter(shown.map(|(_, it)| {
        let stress = if it.is_required || it.name == "job" { "**" } else { "" };
        (format!("{stress}`{}`{stress}", it.name), escaped(it.about.trim()))
    }));
    all.extend(has("cursor").then(|| ("paged".into(), String::new())));
    listed(all.into_iter())
}

fn routes(document: &Value, operation: &Description) -> String {
    let ids = ["", "_by_key", "_queue"].map(|suffix| format!("{}{suffix}", operation.name));
    let mut routes = Vec::new();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let own = methods.as_object().unwrap().iter().filter(|(_, it)| ids.iter().any(|id| it["operationId"] == **id));
        routes.extend(own.map(|(method, _)| format!("`{} {path}`", method.to_uppercase())));
    }
    routes.join(", ")
}

#[test]
fn the_reference_has_every_request() {
    let (document, mut objects) = (fairq_web::openapi_document(), BTreeSet::new());
    let schemas = &document["components"]["schemas"];
    let mut page = String::from("\n| `op`, and its route | What it does | Arguments | Answer |\n|---|---|---|---|\n");
    for operation @ Description { name, summary, answer, .. } in OPERATIONS {
        let answer = fields(schemas, answer.name, &mut objects).into_iter().filter(|(field, _)| *field != "next");
        let answer = listed(answer.map(|(field, about)| (format!("`{field}`"), about)));
        let (routes, arguments) = (routes(&document, operation), arguments(operation));
        writeln!(page, "| `{name}`<br>{routes} | {summary} | {arguments} | {answer} |").unwrap();
    }
    page.push_str("\n## Objects\n");
    let mut written = BTreeSet::new();
    while let Some(&name) = objects.difference(&written).next() {
        written.insert(name);
        let about = schemas[name]["description"].as_str().map(|text| format!("{}\n\n", escaped(text)));
        let (described, plain): (Vec<_>, Vec<_>) =
            fields(schemas, name, &mut objects).into_iter().partition(|(_, about)| !about.is_empty());
        write!(page, "\n### {name}\n\n{}", about.unwrap_or_default()).unwrap();
        if !plain.is_empty() {
            writeln!(page, "- {}", Vec::from_iter(plain.iter().map(|(field, _)| format!("`{field}`"))).join(", "))
                .unwrap();
        }
        described.iter().for_each(|(field, about)| writeln!(page, "- `{field}`: {about}").unwrap());
    }
    assert_page_ends_with("requests.md", &page);
}
