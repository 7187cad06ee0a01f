//! The kinds of value that job fields have. Each says how it is read, what its JSON Schema is, and how
//! a flag writes it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::field::{Kind, Syntax};
use super::types::Program;
use super::{After, Notify, Occasion, Warning};
use crate::fields::{self, Fields};
use crate::indices::Indices;
use crate::json::{Json, Values};
use crate::time::When;
use crate::view::Condition;
use crate::{Refusal, limits, text, units};

/// Entries to set in an inherited map, or to remove from it.
type Changes<V> = Vec<(String, Option<V>)>;

const PATH_BYTES: usize = 4095;

/// The schemas that several kinds refer to.
pub fn definitions() -> Value {
    let spelled =
        r"^(([0-9]+\.?[0-9]*|\.[0-9]+) ?(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) ?)+$";
    json!({
        "Scalar": {"type": ["string", "number", "boolean"]},
        "Label": {"type": "string", "maxLength": limits::LABEL_BYTES, "pattern": r"^[^\u0000-\u001f\u007f-\u009f]+$"},
        "Name": {"$ref": "#/$defs/Label", "maxLength": limits::NAME_BYTES, "pattern": r"^\S(.*\S)?$"},
        "Size": {"type": "string", "pattern": r"^([0-9]+\.?[0-9]*|\.[0-9]+) ?([KkMmGgTt][Ii]?[Bb]?|[Bb])$"},
        "Indices": {"type": "string", "pattern": "^([0-9]+(-[0-9]+(:[0-9]+)?)?, ?)*[0-9]+(-[0-9]*(:[0-9]+)?)?$"},
        "Duration": {"anyOf": [
            {"type": "number", "minimum": 0, "maximum": limits::DURATION_MS / 1000},
            {"type": "string", "pattern": spelled},
            {"type": "string", "pattern": "^([0-9]+-)?[0-9]+:[0-5]?[0-9]:[0-5]?[0-9]$"},
        ]},
    })
}

/// A reference to a schema in `$defs`.
pub fn defined(name: &str) -> Value {
    json!({"$ref": format!("#/$defs/{name}")})
}

pub fn boolean() -> Kind<bool> {
    Kind::new(json!({"type": "boolean"}), Syntax::Switch, |fields, name| fields.flag(name))
}

pub fn count(allowed: RangeInclusive<u64>) -> Kind<u64> {
    Kind::new(integer(&allowed), Syntax::Number, move |fields, name| fields.count(name, allowed.clone()))
}

fn integer(allowed: &RangeInclusive<u64>) -> Value {
    json!({"type": "integer", "minimum": allowed.start(), "maximum": allowed.end()})
}

/// The least and the most, from a count or a range.
pub fn nodes() -> Kind<[u32; 2]> {
    let allowed = 1..=limits::GANG_TASKS;
    let schema =
        json!({"anyOf": [integer(&allowed), {"type": "string", "pattern": "^[1-9][0-9]{0,3}-[1-9][0-9]{0,3}$"}]});
    from_json(schema, Syntax::Number, |raw| {
        let (allowed, text) = (1..=limits::GANG_TASKS, fields::string(raw).unwrap_or_default());
        let Some((least, most)) = text.split_once('-').filter(|(least, _)| !least.is_empty()) else {
            return fields::count(raw, allowed).map(|count| [count as u32; 2]);
        };
        match [least, most].map(|end| end.trim().parse().ok().filter(|count| allowed.contains(count))) {
            [Some(least), Some(most)] if least <= most => Ok([least as u32, most as u32]),
            _ => Err(format!("is not a rising range from 1 to {}, such as 2-8", limits::GANG_TASKS)),
        }
    })
}

pub fn priority() -> Kind<i32> {
    let schema = json!({"type": "integer", "minimum": i32::MIN, "maximum": i32::MAX});
    Kind::new(schema, Syntax::Number, |fields, _| fields.priority())
}

/// In thousandths.
pub fn cores() -> Kind<u64> {
    let schema = json!({"type": "number", "minimum": 0.001, "maximum": limits::CPUS});
    Kind::new(schema, Syntax::Number, |fields, name| fields.parsed(name, units::parse_cpus))
}

/// In bytes.
pub fn size() -> Kind<u64> {
    from_text(defined("Size"), units::parse_size)
}

/// In milliseconds.
pub fn duration() -> Kind<u64> {
    from_text(defined("Duration"), units::parse_duration)
}

pub fn positive_duration() -> Kind<u64> {
    from_text(json!({"$ref": "#/$defs/Duration", "not": {"const": 0}}), units::parse_positive_duration)
}

pub fn time_or_delay() -> Kind<When> {
    let time = json!({"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9:.]+([Zz]|[+-][0-9:]+)$"});
    from_text(json!({"anyOf": [time, defined("Duration")]}), str::parse)
}

/// One line of text.
pub fn label() -> Kind<String> {
    Kind::new(defined("Label"), Syntax::Text, |fields, name| fields.line(name, limits::LABEL_BYTES))
}

pub fn name() -> Kind<String> {
    Kind::new(defined("Name"), Syntax::Text, |fields, name| fields.name(name))
}

pub fn label_name() -> Kind<String> {
    from_text(defined("Name"), |name| match name.contains('=') {
        true => Err("is the name of a label, such as rack; to ask for one value of it, give labels".into()),
        false => text::check_name(name).map(|()| name.into()),
    })
}

/// A gang's members reach each other by name, so it must do as a host name.
pub fn host_name() -> Kind<String> {
    from_text(json!({"type": "string", "pattern": "^[A-Za-z][A-Za-z0-9_-]{0,49}$"}), |name| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.len() <= 50 && name.chars().all(allowed) {
            Ok(name.to_owned())
        } else {
            Err("is not a letter followed by up to 49 letters, digits, hyphens and underscores".into())
        }
    })
}

pub fn choice<T: Copy + Sync>(choices: &'static [(&'static str, T)]) -> Kind<T> {
    let words = Vec::from_iter(choices.iter().map(|(word, _)| *word));
    Kind::new(json!({"enum": words}), Syntax::Text, move |fields, name| fields.choice(name, choices))
}

/// In bytes, or `u64::MAX`.
pub fn size_or_unlimited() -> Kind<u64> {
    from_text(json!({"anyOf": [defined("Size"), {"const": "unlimited"}]}), |text| {
        if text.trim().eq_ignore_ascii_case("unlimited") { Ok(u64::MAX) } else { units::parse_size(text) }
    })
}

pub fn umask() -> Kind<u32> {
    from_text(json!({"type": "string", "pattern": "^0?[0-7]{1,3}$"}), |text| {
        let mask = u32::from_str_radix(text.trim(), 8).ok().filter(|mask| *mask <= 0o777);
        mask.ok_or_else(|| "is not an octal mask such as 022".into())
    })
}

pub fn output_path() -> Kind<String> {
    let schema = json!({"type": "string", "pattern": r"^[^\u0000-\u001f\u007f-\u009f]+$", "maxLength": PATH_BYTES});
    from_text(schema, |path| {
        text::check_line(path, PATH_BYTES).and_then(|()| super::output_path::check(path)).map(|()| path.to_owned())
    })
}

pub fn absolute_path() -> Kind<String> {
    let schema = json!({"type": "string", "pattern": "^/", "maxLength": PATH_BYTES});
    from_json(schema, Syntax::Directory, |raw| read_absolute_path(fields::string(raw)?))
}

/// An absolute path, or one inside a snapshot.
pub fn script_path() -> Kind<String> {
    let schema = json!({"type": "string", "minLength": 1, "maxLength": PATH_BYTES});
    from_json(schema, Syntax::Directory, |raw| match fields::string(raw)? {
        path if crate::files::check_path(path.as_ref()).is_ok() => Ok(path),
        path => read_absolute_path(path),
    })
}

fn read_absolute_path(path: String) -> Result<String, String> {
    match path {
        path if !path.starts_with('/') => Err("is not an absolute path".into()),
        path if path.contains('\0') => Err("holds a NUL character".into()),
        path if path.len() > PATH_BYTES => Err(format!("is longer than the {PATH_BYTES} bytes that Linux allows")),
        path => Ok(path),
    }
}

pub fn command() -> Kind<Program> {
    let argv = json!({"type": "array", "minItems": 1, "items": defined("Scalar")});
    from_json(json!({"anyOf": [{"type": "string", "pattern": r"\S"}, argv]}), Syntax::Text, read_command)
}

pub fn arguments() -> Kind<Vec<String>> {
    from_json(json!({"type": "array", "items": defined("Scalar")}), Syntax::Json, read_arguments)
}

fn read_arguments(raw: &RawValue) -> Result<Vec<String>, String> {
    let word = |raw| fields::scalar(raw).map_err(|cause| format!("has an argument that {cause}")).and_then(argument);
    fields::items(raw)?.into_iter().map(word).collect()
}

fn argument(text: String) -> Result<String, String> {
    match text.len() {
        _ if text.contains('\0') => Err("holds a NUL character".to_owned()),
        bytes if bytes > limits::ARGUMENT_BYTES => Err("is over Linux's limit of 128 KiB; use script or input".into()),
        _ => Ok(text),
    }
}

pub fn read_command(raw: &RawValue) -> Result<Program, String> {
    if raw.get().starts_with('[') {
        let argv = read_arguments(raw)?;
        return if argv.first().is_none_or(String::is_empty) {
            Err("names no program".into())
        } else {
            Ok(Program::Argv(argv.into()))
        };
    }
    match fields::string(raw) {
        Ok(text) if text.trim().is_empty() => Err("is empty".into()),
        Ok(text) => argument(text).map(|line| Program::Shell(line.into())),
        Err(cause) => Err(format!("{cause} or a list of arguments")),
    }
}

pub fn script() -> Kind<Program> {
    from_json(json!({"type": "string", "pattern": r"\S"}), Syntax::ScriptFile, |raw| {
        let script = fields::string(raw)?;
        let script = script.trim_start_matches('\u{feff}');
        if script.trim().is_empty() {
            return Err("is empty".into());
        }
        // Only a script saved with Windows line ends is changed: another may hold `\r` on purpose.
        let from_windows = script.split('\n').next().is_some_and(|line| line.ends_with('\r'));
        let script = if from_windows { text::unix_lines(script) } else { script.to_owned() };
        let has_shebang = script.trim_start().starts_with("#!");
        Ok(Program::Script(if has_shebang { script.trim_start().into() } else { script.into() }))
    })
}

pub fn any_json() -> Kind<Json> {
    from_json(json!({}), Syntax::Json, Json::checked).typed()
}

pub fn indices() -> Kind<Indices> {
    // A bare 100 could mean one task or a hundred.
    let read = |raw: &RawValue| match fields::string(raw) {
        Ok(text) => text.parse(),
        Err(_) => Err("is not a string of indices, such as \"0-99\"".into()),
    };
    from_json(defined("Indices"), Syntax::Text, read).typed()
}

/// A list of any JSON values.
pub fn values() -> Kind<Values> {
    let read = |raw: &RawValue| {
        let mut values = Values::default();
        fields::items(raw)?.into_iter().try_for_each(|value| values.push(value))?;
        if values.count() == 0 { Err("has no values".to_owned()) } else { Ok(values) }
    };
    from_json(json!({"type": "array", "minItems": 1}), Syntax::ValuesFile, read).typed()
}

/// A gang's members, not yet read.
pub fn members() -> Kind<Vec<Box<RawValue>>> {
    let schema = json!({"type": "array", "minItems": 1, "items": defined("Member")});
    from_json(schema, Syntax::Json, |raw| Ok(fields::items(raw)?.into_iter().map(RawValue::to_owned).collect()))
}

/// A list of names, or one. An empty list is the same as none.
pub fn names() -> Kind<Vec<String>> {
    let schema = json!({"anyOf": [defined("Name"), {"type": "array", "items": defined("Name")}]});
    Kind::new(schema, Syntax::Names, |fields, name| {
        Ok(Some(fields.list(name, fields::name)?).filter(|names| !names.is_empty()))
    })
}

/// A list of jobs with their conditions, or one.
pub fn jobs() -> Kind<Vec<After>> {
    let job = json!({"anyOf": [integer(&(1..=limits::INDEX)), defined("Label")]});
    let properties =
        json!({"job": job, "name": defined("Label"), "on": {"enum": Condition::NAMED.map(|(name, _)| name)}});
    let named = json!([{"required": ["job"]}, {"required": ["name"]}]);
    let one = json!({"anyOf": [job, {"type": "object", "properties": properties, "oneOf": named, "additionalProperties": false}]});
    let schema = json!({"anyOf": [one, {"type": "array", "items": one, "maxItems": limits::DEPENDENCIES}]});
    let kind = Kind::new(schema, Syntax::Jobs, |fields, name| match fields.list(name, After::read)? {
        jobs if jobs.len() > limits::DEPENDENCIES => {
            Err(fields.refuse(name, &format!("names more than {} jobs", limits::DEPENDENCIES)))
        }
        jobs => Ok(Some(jobs)),
    });
    kind.typed()
}

pub fn warning() -> Kind<Warning> {
    from_text(json!({"type": "string", "pattern": "^[A-Za-z0-9]+(@.+)?$"}), str::parse)
}

pub fn notify() -> Kind<Notify> {
    let occasion = json!({"enum": Occasion::NAMED.map(|(name, _)| name)});
    let properties =
        json!({"channel": defined("Name"), "on": {"anyOf": [occasion, {"type": "array", "items": occasion}]}});
    let object =
        json!({"type": "object", "properties": properties, "required": ["channel"], "additionalProperties": false});
    from_json(json!({"anyOf": [defined("Name"), object]}), Syntax::Text, Notify::read)
}

pub fn variables() -> Kind<Changes<String>> {
    Kind::new(object(json!({"pattern": "^[^=]+$"}), defined("Scalar")), Syntax::Variables, |fields, name| {
        let variables = fields.map(name, fields::scalar)?;
        for (variable, value) in &variables {
            text::check_variable(variable, value).map_err(|cause| fields.refuse(name, &cause))?;
        }
        Ok(Some(set_all(variables)))
    })
}

pub fn labels() -> Kind<Changes<String>> {
    Kind::new(object(defined("Name"), defined("Scalar")), Syntax::Labels, |fields, name| {
        let labels = fields.map(name, fields::scalar)?;
        labels.keys().try_for_each(|key| check_key(fields, name, key))?;
        Ok(Some(set_all(labels)))
    })
}

pub fn tags() -> Kind<std::collections::BTreeMap<String, String>> {
    Kind::new(object(defined("Name"), defined("Scalar")), Syntax::Labels, |fields, name| {
        let tags = fields.map(name, fields::scalar)?;
        tags.keys().try_for_each(|key| check_key(fields, name, key))?;
        let bytes: usize = tags.iter().map(|(key, value)| key.len() + value.len()).sum();
        match tags.len() > limits::TAGS || bytes > limits::TAG_BYTES {
            true => Err(fields.refuse(name, &format!("has more than {} entries, or more than 8 KiB", limits::TAGS))),
            false => Ok(Some(tags)),
        }
    })
}

/// Named amounts. An amount of 0 removes what a member would inherit.
pub fn amounts() -> Kind<Changes<u64>> {
    Kind::new(object(defined("Name"), integer(&(0..=limits::COUNT))), Syntax::Amounts, |fields, name| {
        let amounts = fields.map(name, |raw| fields::count(raw, 0..=limits::COUNT))?;
        amounts.iter().filter(|(_, amount)| **amount > 0).try_for_each(|(key, _)| check_key(fields, name, key))?;
        Ok(Some(amounts.into_iter().map(|(key, amount)| (key, (amount > 0).then_some(amount))).collect()))
    })
}

fn object(keys: Value, values: Value) -> Value {
    json!({"type": "object", "propertyNames": keys, "additionalProperties": values})
}

fn set_all<V>(entries: BTreeMap<String, V>) -> Changes<V> {
    entries.into_iter().map(|(key, value)| (key, Some(value))).collect()
}

fn check_key(fields: &Fields, field: &str, key: &str) -> Result<(), Refusal> {
    text::check_name(key).map_err(|cause| fields.refuse(field, &format!("has a name that {cause}")))
}

fn from_text<T: 'static>(schema: Value, parse: fn(&str) -> Result<T, String>) -> Kind<T> {
    Kind::new(schema, Syntax::Text, move |fields, name| fields.parsed(name, parse))
}

fn from_json<T: 'static>(schema: Value, syntax: Syntax, read: fn(&RawValue) -> Result<T, String>) -> Kind<T> {
    Kind::new(schema, syntax, move |fields, name| fields.get(name, read))
}
