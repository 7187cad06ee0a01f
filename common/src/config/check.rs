//! Reads cluster.toml, and refuses a bad one with its line and field.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::de::{DeTable, DeValue};

use super::{Config, EVERY_USER, Text};
use crate::spec::DEFAULT_QUEUE;
use crate::{Refusal, limits, text};

/// A path of keys, and what is wrong there.
type Fault = (Vec<String>, String);

impl Config {
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let refusal = |message: String| Refusal::new("invalid_config", message);
        let text = text::unix_lines(&text::decode(bytes).map_err(refusal)?);
        let offset_of = |error: &toml::de::Error| error.span().map_or(0, |span| span.start);
        let table = DeTable::parse(&text).map_err(|error| {
            refusal(format!("line {}: {}", text::line_at(&text, offset_of(&error)), error.message()))
        })?;
        let refuse = |offset: usize, path: &[String], cause: &str| {
            let field = path.join(".");
            refusal(format!("line {}: {field}: {cause}", text::line_at(&text, offset))).at(&field)
        };
        let mut as_written = table.clone();
        as_written.get_mut().iter_mut().for_each(|(_, value)| quote_floats(value.get_mut()));
        let mut config = Self::deserialize(toml::de::Deserializer::from(as_written)).map_err(|error| {
            let offset = offset_of(&error);
            refuse(offset, &path_at(table.get_ref(), offset), error.message())
        })?;
        config.queues.entry(DEFAULT_QUEUE.into()).or_default();
        // Programs read each user's weight, so it is left out only where it is inherited.
        if config.users.get(EVERY_USER).is_none_or(|everyone| everyone.weight.is_none()) {
            config.users.values_mut().for_each(|user| _ = user.weight.get_or_insert_default());
        }
        config
            .check()
            .map_err(|(path, cause)| refuse(offset_at(table.get_ref(), &path).unwrap_or(0), &path, &cause))?;
        Ok(config)
    }

    fn check(&self) -> Result<(), Fault> {
        if self.worker_timeout.0 < 1000 {
            return Err(fault(&["worker_timeout"], "must be at least 1s"));
        }
        check_names("users", &self.users)?;
        check_names("user_groups", &self.user_groups)?;
        check_names("host_groups", &self.host_groups)?;
        check_names("resources", &self.resources)?;
        check_names("queues", &self.queues)?;
        check_names("channels", &self.channels)?;
        for (name, channel) in &self.channels {
            channel.check().map_err(|(field, cause)| fault(&["channels", name, field], &cause))?;
        }
        check_variables(&["vars"], &self.vars)?;
        let mut groups = BTreeMap::new();
        for (group, member) in
            self.user_groups.iter().flat_map(|(name, group)| group.members.0.iter().map(move |m| (name, m)))
        {
            if let Some(other) = groups.insert(member, group).filter(|other| *other != group) {
                let cause = format!("{member:?} is also in {other:?}, and a user's share comes from one group");
                return Err(fault(&["user_groups", group, "members"], &cause));
            }
        }
        for (name, queue) in &self.queues {
            for victim in &queue.preempts.0 {
                // Its victims would otherwise take back the room that they gave up.
                let cause = match self.queues.get(victim) {
                    None => "is not a queue",
                    Some(other) if (other.rank.0, !other.preempts.0.is_empty()) >= (queue.rank.0, true) => {
                        "must have a lower rank than this queue"
                    }
                    Some(_) => continue,
                };
                return Err(fault(&["queues", name, "preempts"], &format!("{victim:?} {cause}")));
            }
            let defaults = &queue.defaults;
            check_variables(&["queues", name, "defaults", "env"], &defaults.env)?;
            if defaults.time_limit.zip(queue.max_time).is_some_and(|(limit, most)| limit.0 > most.0) {
                return Err(fault(&["queues", name, "defaults", "time_limit"], "is above the queue's max_time"));
            }
            for (field, count) in [("retries", defaults.retries), ("max_lost", defaults.max_lost)] {
                if count.is_some_and(|count| count.0 > limits::RETRIES) {
                    return Err(fault(
                        &["queues", name, "defaults", field],
                        &format!("is above the limit of {}", limits::RETRIES),
                    ));
                }
            }
        }
        if self.require_identity.0 && self.admins.0.is_empty() {
            return Err(fault(
                &["require_identity"],
                "needs at least one name in admins, or nobody could manage the cluster",
            ));
        }
        Ok(())
    }
}

/// So that a variable or a name of `3.10` doesn't turn into `3.1`.
fn quote_floats(value: &mut DeValue<'_>) {
    match value {
        DeValue::Float(number) => *value = DeValue::String(number.as_str().to_owned().into()),
        DeValue::Array(items) => items.iter_mut().for_each(|item| quote_floats(item.get_mut())),
        DeValue::Table(table) => table.iter_mut().for_each(|(_, item)| quote_floats(item.get_mut())),
        _ => {}
    }
}

fn fault(path: &[&str], cause: &str) -> Fault {
    (path.iter().map(|key| (*key).to_owned()).collect(), cause.into())
}

fn check_names<T>(section: &str, entries: &BTreeMap<String, T>) -> Result<(), Fault> {
    entries.keys().try_for_each(|name| {
        text::check_name(name).map_err(|cause| fault(&[section, name], &format!("the name {cause}")))
    })
}

fn check_variables(section: &[&str], variables: &BTreeMap<String, Text>) -> Result<(), Fault> {
    variables.iter().try_for_each(|(name, value)| {
        text::check_variable(name, &value.0).map_err(|cause| fault(&[section, &[name]].concat(), &cause))
    })
}

/// The keys that lead to what is written at `offset`.
fn path_at(table: &DeTable<'_>, offset: usize) -> Vec<String> {
    for (key, value) in table {
        let mut path = match value.get_ref() {
            DeValue::Table(inner) => path_at(inner, offset),
            _ => Vec::new(),
        };
        if !path.is_empty() || key.span().contains(&offset) || value.span().contains(&offset) {
            path.insert(0, key.get_ref().to_string());
            return path;
        }
    }
    Vec::new()
}

fn offset_at(table: &DeTable<'_>, path: &[String]) -> Option<usize> {
    let (first, rest) = path.split_first()?;
    let (key, value) = table.iter().find(|(key, _)| key.get_ref() == first)?;
    match value.get_ref() {
        DeValue::Table(inner) => offset_at(inner, rest).or(Some(key.span().start)),
        _ => Some(key.span().start),
    }
}

#[test]
fn numbers_keep_their_spelling() {
    let config = Config::parse(b"admins = [1.50]\n[vars]\nPY = 3.10\nLR = 1e-4\n[users.ci]\nweight = 0.50").unwrap();
    assert_eq!([&config.admins.0[0], &config.vars["PY"].0, &config.vars["LR"].0], ["1.50", "3.10", "1e-4"]);
    assert_eq!(config.settings_of("ci").weight, 0.5);
    assert_eq!(Config::parse(b"[resources]\na = 4.00").unwrap().resources["a"].0, 4);
}
