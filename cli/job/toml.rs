//! A TOML job, or a list of them under `[[jobs]]`, as JSON.

use anyhow::{Context, Result};
use fairq_common::text;
use serde_json::{Value, json};
use toml::de::{DeTable, DeValue};

use super::TYPED_FIELDS;
use super::file::fault;

pub fn to_json(text: &str) -> Result<String> {
    let table = DeTable::parse(text).map_err(|error| {
        let line = text::line_at(text, error.span().map_or(0, |span| span.start));
        fault(text, line, format_args!("line {line}: {}", error.message()))
    })?;
    let mut job = value(&DeValue::Table(table.into_inner()), false)?;
    let is_list = job.as_object().is_some_and(|fields| fields.len() == 1) && job["jobs"].is_array();
    Ok(if is_list { job["jobs"].take() } else { job }.to_string())
}

fn value(toml: &DeValue, typed: bool) -> Result<Value> {
    Ok(match toml {
        DeValue::String(text) => json!(text),
        DeValue::Boolean(flag) => json!(flag),
        DeValue::Datetime(time) => json!(time.to_string()),
        DeValue::Integer(number) => {
            json!(i64::from_str_radix(number.as_str(), number.radix()).with_context(|| number.to_string())?)
        }
        DeValue::Float(number) => match number.as_str().parse::<f64>() {
            Ok(number) if typed && number.is_finite() => json!(number),
            _ => json!(number.as_str()),
        },
        DeValue::Array(items) => items.iter().map(|item| value(item.get_ref(), typed)).collect::<Result<_>>()?,
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, item)| {
                let key: &str = key.get_ref();
                Ok((key, value(item.get_ref(), typed || TYPED_FIELDS.contains(&key))?))
            });
            entries.collect::<Result<_>>()?
        }
    })
}
