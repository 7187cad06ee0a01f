//! The JSON Schema of a message, made from [`super::table`].

use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::field::{Field, Level};
use super::kinds::{self, defined};
use super::parse::SCHEMA_FIELD;
use super::table::{FIELDS, PROGRAMS, fields_of};
use crate::limits;

/// The schema has the usual way to write each field. The parser takes more, such as quoted numbers.
pub static SCHEMA: LazyLock<String> = LazyLock::new(|| {
    let mut definitions = kinds::definitions();
    definitions["JobSpec"] = job();
    definitions["Member"] = member();
    definitions["TaskSpec"] = task();
    let list = json!({"type": "array", "items": defined("JobSpec"), "minItems": 1, "maxItems": limits::JOBS_IN_LIST});
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A fairq job, or a list of jobs",
        "oneOf": [defined("JobSpec"), list],
        "$defs": definitions,
    });
    format!("{schema:#}\n")
});

fn job() -> Value {
    let mut properties = properties(Level::Job);
    properties.insert(SCHEMA_FIELD.into(), json!({"type": "string"}));
    let names = Vec::from_iter(fields_of(Level::Job).map(|field| field.name).chain([SCHEMA_FIELD]));
    let programs = Vec::from_iter(PROGRAMS.into_iter().chain(["gang"]).map(|name| json!({"required": [name]})));
    json!({
        "type": "object",
        "$ref": "#/$defs/TaskSpec",
        "properties": properties,
        "propertyNames": {"enum": names},
        "anyOf": programs,
        "not": any_pair(exclusions().filter(|pair| !is_of_tasks(pair)).chain([["function", "nodes"]])),
    })
}

fn member() -> Value {
    let names = Vec::from_iter(fields_of(Level::Member).map(|field| field.name).filter(|name| *name != "function"));
    json!({
        "type": "object",
        "$ref": "#/$defs/TaskSpec",
        "properties": properties(Level::Member),
        "required": ["name"],
        "propertyNames": {"enum": names},
    })
}

fn task() -> Value {
    let has_a_card = json!({"properties": {"gpus": {"minimum": 1}}});
    json!({
        "type": "object",
        "properties": properties(Level::Task),
        "not": any_pair(exclusions().filter(is_of_tasks).chain([["function", "image"]])),
        "dependentSchemas": {"gpu_memory": has_a_card, "gpu_model": has_a_card},
    })
}

fn properties(level: Level) -> Map<String, Value> {
    let property = |field: &Field| {
        let mut schema = field.schema.clone();
        schema["description"] = description(field).into();
        schema["examples"] = field.examples.clone();
        (field.name.to_owned(), schema)
    };
    FIELDS.iter().filter(|field| field.level == level).map(property).collect()
}

/// The reference's words, without their Markdown.
fn description(field: &Field) -> String {
    let mut text = field.meaning.to_owned();
    while let Some((before, link)) = text.split_once("](") {
        text = before.replace('[', "") + link.split_once(')').map_or("", |(_, after)| after);
    }
    if !field.default.is_empty() {
        text = format!("{text}. Default: {}", field.default);
    }
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text.replace('`', "")
}

type Pair = [&'static str; 2];

fn exclusions() -> impl Iterator<Item = Pair> {
    FIELDS.iter().flat_map(|field| field.excludes.iter().map(|other| [*other, field.name]))
}

fn is_of_tasks(pair: &Pair) -> bool {
    pair.iter().all(|name| fields_of(Level::Task).any(|field| field.name == *name))
}

fn any_pair(pairs: impl Iterator<Item = Pair>) -> Value {
    json!({"anyOf": Vec::from_iter(pairs.map(|pair| json!({"required": pair})))})
}
