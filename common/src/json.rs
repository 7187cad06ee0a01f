//! JSON values that pass through fairq unchanged: inputs and results.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::limits;

/// Any JSON value, kept as text so that large numbers and the order of keys survive.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Json(Arc<RawValue>);

impl Json {
    /// The value as JSON text, on one line.
    pub fn text(&self) -> &str {
        self.0.get()
    }

    /// Reads the value into a Rust type.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(self.text())
    }

    /// Takes a value from outside: checks its depth and removes the space between its tokens.
    #[doc(hidden)]
    pub fn checked(raw: &RawValue) -> Result<Self, String> {
        let mut text = String::with_capacity(raw.get().len());
        compact(raw, &mut text)?;
        Ok(if text.len() == raw.get().len() { Self(raw.to_owned().into()) } else { Self::from_valid(text) })
    }

    #[doc(hidden)]
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::value::to_raw_value(value).expect("fairq's types have string keys").into())
    }

    fn from_valid(text: String) -> Self {
        Self(RawValue::from_string(text).unwrap_or_else(|_| RawValue::NULL.to_owned()).into())
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &RawValue {
        &self.0
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.text())
    }
}

/// The values of `each`, in one buffer: a waiting value costs its text and five bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Values {
    lines: String,
    ends: Vec<u32>,
}

impl Values {
    pub fn push(&mut self, raw: &RawValue) -> Result<(), String> {
        compact(raw, &mut self.lines)?;
        self.lines.push('\n');
        self.ends.push(self.lines.len() as u32);
        Ok(())
    }

    pub fn count(&self) -> u64 {
        self.ends.len() as u64
    }

    pub fn get(&self, index: u64) -> Option<Json> {
        let end = *self.ends.get(usize::try_from(index).ok()?)? as usize;
        Some(Json::from_valid(self.lines[self.start_of(index)..end - 1].to_owned()))
    }

    /// The length of the text of these values.
    pub fn bytes_of(&self, indices: std::ops::Range<u64>) -> usize {
        self.start_of(indices.end) - self.start_of(indices.start)
    }

    fn start_of(&self, index: u64) -> usize {
        (index.min(self.count()) as usize).checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }
}

impl From<String> for Values {
    fn from(lines: String) -> Self {
        let ends = lines.match_indices('\n').map(|(at, _)| at as u32 + 1).collect();
        Self { lines, ends }
    }
}

impl From<Values> for String {
    fn from(values: Values) -> Self {
        values.lines
    }
}

/// Serialises one of fairq's own types.
pub fn to_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("fairq's types have string keys")
}

/// The JSON that a message starts with, and its length with the line break.
pub fn split_head<T: serde::de::DeserializeOwned>(message: &[u8]) -> Result<(T, usize), String> {
    let mut values = serde_json::Deserializer::from_slice(message).into_iter();
    let head = values.next().ok_or("it is empty")?.map_err(|error| crate::text::shorten(&error.to_string(), 200))?;
    let end = values.byte_offset();
    let line_break = match &message[end..] {
        [] => 0,
        [b'\n', ..] => 1,
        [b'\r', b'\n', ..] => 2,
        _ => return Err("no line break follows its JSON".into()),
    };
    Ok((head, end + line_break))
}

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn compact(raw: &RawValue, out: &mut String) -> Result<(), String> {
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    for c in raw.get().chars() {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '"' => in_string = !in_string,
            _ if in_string => {}
            '[' | '{' if depth == limits::JSON_DEPTH => {
                return Err(format!("is nested more than {} levels deep", limits::JSON_DEPTH));
            }
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            ' ' | '\n' | '\r' | '\t' => continue,
            _ => {}
        }
        out.push(c);
    }
    Ok(())
}
