//! A YAML job, or a list of them, as JSON.
//!
//! The text is read twice: once for its shape, and then for its scalars as they were written.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use serde_saphyr::Options;

use super::TYPED_FIELDS;
use super::file::fault;

pub fn to_json(text: &str) -> Result<String> {
    // Without strict booleans `no`, `on` and `y` would not be words.
    let options = || Options { strict_booleans: true, with_snippet: false, ..Options::default() };
    let shape: Value = serde_saphyr::from_str_with_options(text, options())
        .map_err(|error| fault(text, error.location().map_or(0, |at| at.line() as usize), error))?;
    let jobs = shape.as_array().map_or(std::slice::from_ref(&shape), Vec::as_slice);
    ensure!(jobs.iter().all(Value::is_object), "it is not a job, with lines such as `command: python train.py`");
    let read = serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
        AsWritten(&shape).deserialize(yaml)
    });
    Ok(read?.to_string())
}

/// Reads a value of this shape, with its numbers and booleans as text.
struct AsWritten<'a>(&'a Value);

impl<'de> DeserializeSeed<'de> for AsWritten<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Value, D::Error> {
        match self.0 {
            Value::Null => Value::deserialize(yaml),
            Value::Array(_) => yaml.deserialize_seq(self),
            Value::Object(_) => yaml.deserialize_map(self),
            _ => String::deserialize(yaml).map(Value::String),
        }
    }
}

impl<'de> Visitor<'de> for AsWritten<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a mapping")
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<Value, S::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element_seed(AsWritten(&self.0[items.len()]))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Value, M::Error> {
        let mut fields = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            let typed = TYPED_FIELDS.contains(&key.as_str());
            let value = if typed { map.next_value()? } else { map.next_value_seed(AsWritten(&self.0[&key]))? };
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
