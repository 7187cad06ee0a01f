//! Reads the fields of a JSON object from outside, with errors that name the field and the cause.
//!
//! `null` is the same as leaving a field out, and a quoted number is a number. Others may read a
//! refusal, so it quotes no private field, and nothing in which one could be nested by mistake.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::text::{self, excerpt, key_excerpt};
use crate::{Refusal, limits, units};

pub struct Fields<'a> {
    entries: Vec<(Cow<'a, str>, &'a RawValue)>,
    /// The code of the refusals.
    code: &'static str,
    /// Where the object is, such as `gang[1].`.
    prefix: String,
    is_private: fn(&str) -> bool,
}

/// Checks that a message's body is JSON of an allowed size.
pub fn document<T>(
    body: &[u8],
    code: &'static str,
    read: impl FnOnce(&RawValue) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    check_size(body)?;
    if body.starts_with(b"\x00\x53") {
        return Err(Refusal::new(
            code,
            "the message is an AMQP 1.0 map or list; send the JSON as a string or as bytes",
        ));
    }
    let text = text::decode(body).map_err(|cause| Refusal::new(code, format!("the message is not text: {cause}")))?;
    if text.trim().is_empty() {
        return Err(Refusal::new(code, "the message is empty; send a JSON object"));
    }
    read(serde_json::from_str(&text).map_err(|error| Refusal::new(code, format!("the message is not JSON: {error}")))?)
}

pub fn check_size(body: &[u8]) -> Result<(), Refusal> {
    if body.len() > limits::MESSAGE_BYTES {
        let (size, limit) = (units::size(body.len() as u64), units::size(limits::MESSAGE_BYTES as u64));
        return Err(Refusal::new("too_large", format!("the message is {size}, and the limit is {limit}")));
    }
    Ok(())
}

impl<'a> Fields<'a> {
    pub fn new(raw: &'a RawValue, code: &'static str, prefix: String) -> Result<Self, Refusal> {
        let entries = entries(raw).map_err(|_| {
            let got = match raw.get().as_bytes().first() {
                Some(b'"') => "a string".into(),
                Some(b'[') => "a list".into(),
                _ => quote(raw),
            };
            let message = format!("expected a JSON object, and got {got}");
            match prefix.strip_suffix('.') {
                Some(place) => Refusal::new(code, format!("{place}: {message}")).at(place),
                None => Refusal::new(code, message),
            }
        })?;
        Ok(Self { entries, code, prefix, is_private: |_| false })
    }

    /// Keeps the values of the private fields out of refusals.
    #[must_use]
    pub fn never_quoting(self, is_private: fn(&str) -> bool) -> Self {
        Self { is_private, ..self }
    }

    /// Refuses a field that is not in `known`, or that is there twice.
    pub fn only(&self, known: &[&[&'static str]]) -> Result<(), Refusal> {
        let known = || known.iter().flat_map(|names| names.iter().copied());
        for (at, (name, _)) in self.entries.iter().enumerate() {
            if !known().any(|known| known == name) {
                let hint = text::suggestion(name, known())
                    .unwrap_or_else(|| format!("; the fields are {}", known().collect::<Vec<_>>().join(", ")));
                let place = format!("{}{}", self.prefix, key_excerpt(name));
                return Err(Refusal::new(self.code, format!("unknown field {place:?}{hint}")).at(&place));
            }
            if self.entries[..at].iter().any(|(earlier, _)| earlier == name) {
                return Err(self.refuse(name, "is given twice"));
            }
        }
        Ok(())
    }

    pub fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.raw_or_null(name).filter(|raw| raw.get() != "null")
    }

    pub fn raw_or_null(&self, name: &str) -> Option<&'a RawValue> {
        self.entries.iter().find(|(key, _)| key == name).map(|(_, raw)| *raw)
    }

    /// `cause` continues a sentence that starts with the field's name.
    pub fn refuse(&self, name: &str, cause: &str) -> Refusal {
        let place = format!("{}{name}", self.prefix);
        Refusal::new(self.code, format!("{place} {cause}")).at(&place)
    }

    pub fn get<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a RawValue) -> Result<T, String>,
    ) -> Result<Option<T>, Refusal> {
        let Some(raw) = self.raw(name) else { return Ok(None) };
        match read(raw) {
            Ok(value) => Ok(Some(value)),
            Err(cause) if (self.is_private)(name) => Err(self.refuse(name, &cause)),
            Err(cause) => Err(self.refuse(name, &format!("is {}, which {cause}", quote(raw)))),
        }
    }

    /// Reads a string, or a number as it was written.
    pub fn parsed<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>, Refusal> {
        self.get(name, |raw| parse(&scalar(raw)?))
    }

    pub fn name(&self, name: &str) -> Result<Option<String>, Refusal> {
        self.get(name, self::name)
    }

    pub fn line(&self, name: &str, bytes: usize) -> Result<Option<String>, Refusal> {
        self.parsed(name, |text| text::check_line(text, bytes).map(|()| text.to_owned()))
    }

    pub fn count(&self, name: &str, allowed: RangeInclusive<u64>) -> Result<Option<u64>, Refusal> {
        self.get(name, |raw| count(raw, allowed))
    }

    pub fn priority(&self) -> Result<Option<i32>, Refusal> {
        self.parsed("priority", |text| {
            whole(text)
                .and_then(|number| i32::try_from(number).ok())
                .ok_or_else(|| format!("is not a whole number from {} to {}", i32::MIN, i32::MAX))
        })
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, Refusal> {
        self.parsed(name, |text| text.trim().to_lowercase().parse().map_err(|_| "is not true or false".into()))
    }

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Refusal> {
        self.parsed(name, |text| choice(text, choices))
    }

    /// Reads a list, or one value as a list of one.
    pub fn list<T>(&self, name: &str, read: impl Fn(&'a RawValue) -> Result<T, String>) -> Result<Vec<T>, Refusal> {
        let Some(raw) = self.raw(name) else { return Ok(Vec::new()) };
        let item = |raw: &'a RawValue| match read(raw) {
            Ok(value) => Ok(value),
            Err(cause) if (self.is_private)(name) => Err(self.refuse(name, &format!("has an item that {cause}"))),
            Err(cause) => Err(self.refuse(name, &format!("has {}, which {cause}", quote(raw)))),
        };
        items(raw).unwrap_or_else(|_| vec![raw]).into_iter().map(item).collect()
    }

    pub fn map<T>(
        &self,
        name: &str,
        read: impl Fn(&RawValue) -> Result<T, String>,
    ) -> Result<BTreeMap<String, T>, Refusal> {
        let entry = |(key, raw): (Cow<'_, str>, &RawValue)| match read(raw) {
            Ok(value) => Ok((key.into_owned(), value)),
            Err(cause) if (self.is_private)(name) || (self.is_private)(&key) => {
                Err(self.refuse(name, &format!("has {}, whose value {cause}", key_excerpt(&key))))
            }
            Err(cause) => Err(self.refuse(name, &format!("has {}: {}, which {cause}", key_excerpt(&key), quote(raw)))),
        };
        // PHP writes an empty object as an empty list.
        let read_entries =
            |raw| if items(raw).is_ok_and(|items| items.is_empty()) { Ok(Vec::new()) } else { entries(raw) };
        self.get(name, read_entries)?.unwrap_or_default().into_iter().map(entry).collect()
    }

    pub fn required<T>(&self, name: &str, value: Option<T>) -> Result<T, Refusal> {
        value.ok_or_else(|| self.refuse(name, "is missing"))
    }

    /// The one of `names` that is present. Two are refused.
    pub fn one_of(&self, names: &[&'static str]) -> Result<Option<&'static str>, Refusal> {
        let mut present = names.iter().copied().filter(|name| self.raw(name).is_some());
        match (present.next(), present.next()) {
            (Some(first), Some(second)) => Err(self.refuse(second, &format!("and {first} exclude one another"))),
            (first, _) => Ok(first),
        }
    }
}

/// The start of a value, unless a misplaced brace could have put other fields into it.
fn quote(raw: &RawValue) -> String {
    match raw.get() {
        object if object.starts_with('{') && object.contains(':') => "{…}".into(),
        list if list.starts_with('[') && list.contains('{') => "[…]".into(),
        text => excerpt(text),
    }
}

pub fn string(raw: &RawValue) -> Result<String, String> {
    match serde_json::from_str(raw.get()) {
        Ok(text) => Ok(text),
        Err(_) if raw.get().starts_with('"') => Err("is not valid Unicode".into()),
        Err(_) => Err("is not a string".into()),
    }
}

/// A string, or a number or boolean as it was written.
pub fn scalar(raw: &RawValue) -> Result<String, String> {
    match raw.get().as_bytes().first() {
        Some(b'"') => string(raw),
        Some(b'[' | b'{' | b'n') => Err("is not a string or a number".into()),
        _ => Ok(raw.get().to_owned()),
    }
}

pub fn name(raw: &RawValue) -> Result<String, String> {
    let name = scalar(raw)?;
    text::check_name(&name).map(|()| name)
}

pub fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
    found.map(|(_, value)| *value).ok_or_else(|| format!("is not one of {}", words()))
}

pub fn count(raw: &RawValue, allowed: RangeInclusive<u64>) -> Result<u64, String> {
    scalar(raw)
        .ok()
        .and_then(|text| u64::try_from(whole(&text)?).ok())
        .filter(|number| allowed.contains(number))
        .ok_or_else(|| format!("is not a whole number from {} to {}", allowed.start(), allowed.end()))
}

/// Also reads `2.0`, which some languages write for every number.
fn whole(text: &str) -> Option<i64> {
    let float = || text.trim().parse::<f64>().ok().filter(|n| n.fract() == 0.0 && n.abs() < 1e15);
    text.trim().parse().ok().or_else(|| float().map(|n| n as i64))
}

pub fn items(raw: &RawValue) -> Result<Vec<&RawValue>, String> {
    serde_json::from_str(raw.get()).map_err(|_| "is not a list".into())
}

/// An object with each field on a line of its own, and likewise what a long value holds.
pub fn indented(object: &RawValue) -> String {
    fn block(lines: Vec<String>, [open, close]: [char; 2], indent: &str) -> String {
        format!("{open}\n{indent}  {}\n{indent}{close}", lines.join(&format!(",\n{indent}  ")))
    }
    let line = |name: &str, value: &str| format!("{}: {value}", crate::Json::of(&name).text());
    let value = |raw: &RawValue| match (entries(raw), items(raw)) {
        _ if raw.get().len() <= 80 => raw.get().to_owned(),
        (Ok(entries), _) => block(entries.iter().map(|(name, raw)| line(name, raw.get())).collect(), ['{', '}'], "  "),
        (_, Ok(items)) => block(items.iter().map(|item| item.get().to_owned()).collect(), ['[', ']'], "  "),
        _ => raw.get().to_owned(),
    };
    block(
        entries(object).unwrap_or_default().iter().map(|(name, raw)| line(name, &value(raw))).collect(),
        ['{', '}'],
        "",
    )
}

pub type Entries<'a> = Vec<(Cow<'a, str>, &'a RawValue)>;

pub fn entries(raw: &RawValue) -> Result<Entries<'_>, String> {
    #[derive(Deserialize)]
    struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

    struct InOrder;

    impl<'de> Visitor<'de> for InOrder {
        type Value = Entries<'de>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut entries = Vec::new();
            while let Some((Key(key), value)) = map.next_entry()? {
                entries.push((key, value));
            }
            Ok(entries)
        }
    }

    serde_json::Deserializer::from_str(raw.get()).deserialize_map(InOrder).map_err(|_| "is not an object".into())
}
