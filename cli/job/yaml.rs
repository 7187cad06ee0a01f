//! A YAML job, or a list of them, as JSON.
//!
//! The text is read twice: once for its shape, and then for its scalars as they were written.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use fairq_common::Json;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::numbers::Scope;
use super::source::fault;

pub fn to_json(text: &str) -> Result<String> {
    // Without strict booleans `no`, `on` and `y` would not be words.
    let options = || serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let shape: Value = serde_saphyr::from_str_with_options(text, options()).map_err(|error| {
        let line = error.location().map_or(0, |at| at.line() as usize);
        match error.to_string() {
            // The parser's own advice is for programmers.
            cause if cause.starts_with("multiple YAML documents") => {
                anyhow!("line {line} is in a second document; write several jobs as a list, each starting with `- `")
            }
            cause => fault(text, line, cause),
        }
    })?;
    let jobs = shape.as_array().map_or(std::slice::from_ref(&shape), Vec::as_slice);
    ensure!(jobs.iter().all(Value::is_object), "it is not a job, with lines such as `command: python train.py`");
    let read = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        AsWritten(&shape, Scope::Job).deserialize(yaml)
    });
    Ok(read?.text().into())
}

/// Reads a value of this shape, with its scalars as they were written.
struct AsWritten<'a>(&'a Value, Scope);

impl<'de> DeserializeSeed<'de> for AsWritten<'_> {
    type Value = Json;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Json, D::Error> {
        match self.0 {
            Value::Null => Value::deserialize(yaml).map(|null| Json::of(&null)),
            Value::Array(_) => yaml.deserialize_seq(self),
            Value::Object(_) => yaml.deserialize_map(self),
            Value::Bool(_) if self.1 == Scope::Typed => bool::deserialize(yaml).map(|flag| Json::of(&flag)),
            // A scalar with a tag, such as `!!int 2`, can't be read as written, and keeps the value of the first reading.
            Value::Number(_) => {
                Ok(String::deserialize(yaml).map_or_else(|_| Json::of(self.0), |it| self.1.number(&it)))
            }
            _ => Ok(String::deserialize(yaml).map_or_else(|_| Json::of(self.0), |text| Json::of(&text))),
        }
    }
}

impl<'de> Visitor<'de> for AsWritten<'_> {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a mapping")
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<Json, S::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(AsWritten(&self.0[items.len()], self.1))? {
            items.push(item);
        }
        Ok(Json::of(&items))
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Json, M::Error> {
        let mut fields = BTreeMap::new();
        while let Some(key) = map.next_key::<String>()? {
            let value = map.next_value_seed(AsWritten(&self.0[&key], self.1.inside(&key)))?;
            fields.insert(key, value);
        }
        Ok(Json::of(&fields))
    }
}
