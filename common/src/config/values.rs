//! The values of cluster.toml. Each reads the same whether or not it is quoted.

use std::fmt;

use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};

use super::budget::{self, Allowance};
use crate::{limits, text, units};

/// A string, number or boolean, as text.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Text(pub String);

/// A list of names, or one name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Names(pub Vec<String>);

impl Names {
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|listed| listed == name)
    }
}

/// Reads one value, or a list of them if `lists`.
struct Loose {
    lists: bool,
}

impl<'de> Visitor<'de> for Loose {
    type Value = Vec<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.lists { "a list of names" } else { "a string or a number" })
    }

    fn visit_str<E>(self, value: &str) -> Result<Self::Value, E> {
        Ok(vec![value.into()])
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self::Value, E> {
        Ok(vec![value.to_string()])
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self::Value, E> {
        Ok(vec![value.to_string()])
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self::Value, E> {
        Ok(vec![format!("{value:?}")])
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self::Value, E> {
        Ok(vec![value.to_string()])
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<Self::Value, S::Error> {
        if !self.lists {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &self));
        }
        std::iter::from_fn(|| list.next_element().transpose()).map(|item| item.map(|Text(text)| text)).collect()
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(deserializer.deserialize_any(Loose { lists: false })?.concat()))
    }
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let names = deserializer.deserialize_any(Loose { lists: true })?;
        for name in &names {
            text::check_name(name)
                .map_err(|cause| de::Error::custom(format!("the name {:?} {cause}", text::excerpt(name))))?;
        }
        Ok(Self(names))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    #[default]
    Fair,
    Priority,
    External,
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(deserializer)?;
        match text.trim().to_lowercase().as_str() {
            "fair" => Ok(Self::Fair),
            "priority" => Ok(Self::Priority),
            "external" => Ok(Self::External),
            _ => Err(de::Error::custom(format!("{:?} is not fair, priority or external", text::excerpt(&text)))),
        }
    }
}

macro_rules! value {
    ($(#[$doc:meta])* $name:ident($inner:ty), $parse:expr, $show:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct $name(pub $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let Text(text) = Text::deserialize(deserializer)?;
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(text.trim()).map(Self).map_err(|cause| de::Error::custom(format!("{:?} {cause}", text::excerpt(&text))))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $show(self.0).serialize(serializer)
            }
        }
    };
}

value!(
    /// In milliseconds, more than zero.
    Duration(u64), units::parse_positive_duration, units::exact_duration
);
value!(
    /// In milliseconds, and may be zero.
    Delay(u64), units::parse_duration, units::exact_duration
);
value!(
    /// In bytes.
    Size(u64), units::parse_size, units::exact_size
);
value!(
    /// In thousandths.
    Cores(u64), units::parse_cpus, units::cores
);
value!(Budget(Allowance), budget::parse, budget::write);
value!(Count(u64), count, std::convert::identity);
value!(Weight(f64), weight, std::convert::identity);
value!(
    #[derive(Default)]
    Rank(i32),
    rank,
    std::convert::identity
);
value!(
    #[derive(Default)]
    Flag(bool),
    flag,
    std::convert::identity
);

/// A limit, or the word `none`, by which one user is let off what all others have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limit<T>(pub Option<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Limit<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Text(text) = Text::deserialize(deserializer)?;
        match text.trim().eq_ignore_ascii_case("none") {
            true => Ok(Self(None)),
            false => T::deserialize(de::value::StringDeserializer::new(text)).map(|limit| Self(Some(limit))),
        }
    }
}

impl<T: Serialize> Serialize for Limit<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(limit) => limit.serialize(serializer),
            None => serializer.serialize_str("none"),
        }
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self(1.0)
    }
}

/// Drops a fraction of zeros.
fn whole(text: &str) -> &str {
    text.split_once('.')
        .filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'))
        .map_or(text, |(whole, _)| whole)
}

fn count(text: &str) -> Result<u64, String> {
    let count = whole(text).parse().ok().filter(|count| *count <= limits::COUNT);
    count.ok_or_else(|| format!("is not a whole number from 0 to {}", limits::COUNT))
}

fn weight(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|weight| (1e-6..=1e6).contains(weight))
        .ok_or_else(|| "is not a number from 0.000001 to 1000000".into())
}

fn rank(text: &str) -> Result<i32, String> {
    whole(text).parse().map_err(|_| "is not a whole number of 32 bits".into())
}

fn flag(text: &str) -> Result<bool, String> {
    text.to_lowercase().parse().map_err(|_| "is not true or false".into())
}

#[test]
fn a_policy_reads_in_any_letter_case() {
    let config = super::Config::parse(b"[queues.a]\npolicy = 'FAIR'\n[queues.b]\npolicy = ' Priority '").unwrap();
    assert_eq!([config.queues["a"].policy, config.queues["b"].policy], [Policy::Fair, Policy::Priority]);
}
