//! Where in a TOML or YAML job a value stands, which decides what becomes of a number.

use fairq_common::Json;
use fairq_common::spec::FIELDS;

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// A job, a member of its gang, or a list of either.
    Job,
    /// Within a field in which 1 and "1" differ.
    Typed,
    /// Within any other field, where a number is read from its text.
    Text,
}

impl Scope {
    pub fn inside(self, key: &str) -> Self {
        match (self, key) {
            (Self::Job, "gang") => Self::Job,
            (Self::Job, _) if FIELDS.iter().any(|field| field.name == key && field.is_typed) => Self::Typed,
            (Self::Typed, _) => Self::Typed,
            _ => Self::Text,
        }
    }

    /// A number keeps its spelling, so that `3.10` doesn't turn into `3.1`. `007` stays text.
    pub fn number(self, written: &str) -> Json {
        let digits = written.strip_prefix('+').unwrap_or(written);
        let is_padded = matches!(digits.trim_start_matches('-').as_bytes(), [b'0', b'0'..=b'9', ..]);
        let respelled =
            || digits.parse::<f64>().ok().filter(|number| number.is_finite()).map(|number| Json::of(&number));
        let number = serde_json::from_str(digits).ok().or_else(respelled);
        number.filter(|_| self == Self::Typed && !is_padded).unwrap_or_else(|| Json::of(&written))
    }
}
