//! A TOML job, or a list of them under `[[jobs]]`, as JSON.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use fairq_common::{Json, text};
use toml::de::{DeTable, DeValue};

use super::numbers::Scope;
use super::source::fault;

pub fn to_json(text: &str) -> Result<String> {
    let table = DeTable::parse(text).map_err(|error| {
        let line = text::line_at(text, error.span().map_or(0, |span| span.start));
        fault(text, line, format_args!("line {line}: {}", error.message()))
    })?;
    let table = table.into_inner();
    let list = table.get("jobs").map(|jobs| jobs.get_ref()).filter(|jobs| jobs.is_array() && table.len() == 1);
    Ok(value(list.unwrap_or(&DeValue::Table(table.clone())), Scope::Job)?.text().into())
}

fn value(toml: &DeValue, scope: Scope) -> Result<Json> {
    Ok(match toml {
        DeValue::String(text) => Json::of(text),
        DeValue::Boolean(flag) => Json::of(flag),
        DeValue::Datetime(time) => Json::of(&time.to_string()),
        DeValue::Integer(number) => {
            Json::of(&i64::from_str_radix(number.as_str(), number.radix()).with_context(|| number.to_string())?)
        }
        DeValue::Float(number) => scope.number(number.as_str()),
        DeValue::Array(items) => {
            Json::of(&items.iter().map(|item| value(item.get_ref(), scope)).collect::<Result<Vec<_>>>()?)
        }
        DeValue::Table(table) => {
            let entries = table.iter().map(|(key, item)| {
                let key: &str = key.get_ref();
                Ok((key, value(item.get_ref(), scope.inside(key))?))
            });
            Json::of(&entries.collect::<Result<BTreeMap<_, _>>>()?)
        }
    })
}
