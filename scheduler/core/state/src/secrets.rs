//! Users' secrets, and which of them have changed. They are sealed here, and the core has no key.

use std::collections::{BTreeMap, BTreeSet};

use fairq_common::protocol::Secret;
use fairq_common::time::Millis;
use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct Secrets {
    /// By user, and then by name.
    table: BTreeMap<String, BTreeMap<String, SecretRecord>>,
    changed: BTreeSet<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretRecord {
    pub user: String,
    pub name: String,
    pub sealed: Secret,
    pub set_at: Millis,
}

impl Secrets {
    pub fn get(&self, user: &str, name: &str) -> Option<&SecretRecord> {
        self.table.get(user)?.get(name)
    }

    pub fn of(&self, user: &str) -> impl Iterator<Item = &SecretRecord> {
        self.table.get(user).into_iter().flat_map(BTreeMap::values)
    }

    /// Takes one that is already stored.
    pub fn restore(&mut self, record: SecretRecord) {
        self.table.entry(record.user.clone()).or_default().insert(record.name.clone(), record);
    }

    pub fn put(&mut self, record: SecretRecord) {
        self.changed.insert((record.user.clone(), record.name.clone()));
        self.restore(record);
    }

    pub fn remove(&mut self, user: &str, name: &str) {
        self.changed.insert((user.into(), name.into()));
        if self.table.get_mut(user).is_some_and(|own| own.remove(name).is_some() && own.is_empty()) {
            self.table.remove(user);
        }
    }

    /// Gives each one's user and name.
    pub fn take_changed(&mut self) -> BTreeSet<(String, String)> {
        std::mem::take(&mut self.changed)
    }
}
