//! A map that shares what it inherits: a gang member's variables are its job's, and a few changes.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Content, digest_of, parts};

/// Names with values, in the order of the names. It never changes.
pub struct SharedMap<V>(Option<Arc<Layer<V>>>);

struct Layer<V> {
    /// The inherited map, which inherits nothing itself.
    base: SharedMap<V>,
    /// `None` removes an inherited entry. Each change makes a difference to `base`.
    changes: BTreeMap<String, Option<V>>,
    /// The sum of the entries' digests, so that equal maps have one digest however they were made.
    digest: u64,
    weight: usize,
}

impl<V: Content + Clone> SharedMap<V> {
    /// This map with some entries set, or removed by `None`. The cost follows the changes.
    #[must_use]
    pub fn with(&self, changes: impl IntoIterator<Item = (String, Option<V>)>) -> Self {
        let (base, mut all) = match self.0.as_deref() {
            Some(layer) if !layer.base.is_empty() => (&layer.base, layer.changes.clone()),
            _ => (self, BTreeMap::new()),
        };
        all.extend(changes);
        all.retain(|name, value| base.get(name) != value.as_ref());
        if all.is_empty() {
            return base.clone();
        }
        let (mut digest, mut weight) = (base.digest(), base.weight());
        for (name, value) in &all {
            if let Some(old) = base.get(name) {
                digest = digest.wrapping_sub(digest_of(&(name, old)));
                weight -= weight_of(name, old);
            }
            if let Some(new) = value {
                digest = digest.wrapping_add(digest_of(&(name, new)));
                weight += weight_of(name, new);
            }
        }
        Self((weight > 0).then(|| Arc::new(Layer { base: base.clone(), changes: all, digest, weight })))
    }

    /// The same entries, held as changes to `base`. The cost follows both maps.
    #[must_use]
    pub fn as_changes_to(&self, base: &Self) -> Self {
        let removed = base.keys().filter(|name| !self.contains_key(name)).map(|name| (name.clone(), None));
        let changed = self.iter().filter(|(name, value)| base.get(name) != Some(value));
        base.with(removed.chain(changed.map(|(name, value)| (name.clone(), Some(value.clone())))))
    }

    /// This map's changes to `from`, made to `to` instead. `self` came from `from.with(…)`.
    #[must_use]
    pub fn moved(&self, from: &Self, to: &Self) -> Self {
        match self.0.as_deref() {
            _ if self.is_same(from) => to.clone(),
            Some(layer) if layer.base.is_same(from) => to.with(layer.changes.clone()),
            _ => to.with(self.iter().map(|(name, value)| (name.clone(), Some(value.clone())))),
        }
    }

    /// The entries that this map sets otherwise than `other`, and with `None` those that it lacks. If it came
    /// from `other.with(…)`, the cost follows the changes.
    pub fn differences_from<'a>(&'a self, other: &'a Self) -> BTreeMap<&'a String, Option<&'a V>> {
        let names: Vec<&String> = match self.0.as_deref() {
            _ if self.is_same(other) => Vec::new(),
            Some(layer) if layer.base.is_same(other) => layer.changes.keys().collect(),
            _ => self.keys().chain(other.keys()).collect(),
        };
        names.into_iter().map(|name| (name, self.get(name))).filter(|(name, own)| *own != other.get(name)).collect()
    }

    pub fn to_map(&self) -> BTreeMap<String, V> {
        self.iter().map(|(name, value)| (name.clone(), value.clone())).collect()
    }
}

fn weight_of(name: &str, value: &impl Content) -> usize {
    name.len() + value.weight() + 6
}

impl<V> SharedMap<V> {
    pub fn get(&self, name: &str) -> Option<&V> {
        let layer = self.0.as_ref()?;
        layer.changes.get(name).map_or_else(|| layer.base.get(name), Option::as_ref)
    }

    pub fn contains_key(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn iter(&self) -> Iter<'_, V> {
        self.0.as_deref().map_or_else(|| Iter { inherited: self.changes(), changes: self.changes() }, Layer::iter)
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.iter().map(|(name, _)| name)
    }

    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |layer| layer.weight)
    }

    /// Whether the two are one map in memory.
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    fn digest(&self) -> u64 {
        self.0.as_ref().map_or(0, |layer| layer.digest)
    }

    fn changes(&self) -> Entries<'_, V> {
        self.0.as_ref().map(|layer| layer.changes.iter()).unwrap_or_default().peekable()
    }
}

impl<V> Layer<V> {
    fn iter(&self) -> Iter<'_, V> {
        Iter { inherited: self.base.changes(), changes: self.changes.iter().peekable() }
    }
}

type Entries<'a, V> = std::iter::Peekable<std::collections::btree_map::Iter<'a, String, Option<V>>>;

pub struct Iter<'a, V> {
    inherited: Entries<'a, V>,
    changes: Entries<'a, V>,
}

impl<'a, V> Iterator for Iter<'a, V> {
    type Item = (&'a String, &'a V);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let changed = self.changes.peek().map(|(name, _)| *name);
            self.inherited.next_if(|(name, _)| Some(*name) == changed);
            let earlier = self.inherited.next_if(|(name, _)| changed.is_none_or(|changed| *name < changed));
            if let (name, Some(value)) = earlier.or_else(|| self.changes.next())? {
                return Some((name, value));
            }
        }
    }
}

impl<'a, V> IntoIterator for &'a SharedMap<V> {
    type Item = (&'a String, &'a V);
    type IntoIter = Iter<'a, V>;

    fn into_iter(self) -> Iter<'a, V> {
        self.iter()
    }
}

impl<V: Content + Clone> FromIterator<(String, V)> for SharedMap<V> {
    fn from_iter<I: IntoIterator<Item = (String, V)>>(entries: I) -> Self {
        Self::default().with(entries.into_iter().map(|(name, value)| (name, Some(value))))
    }
}

impl<V: Content + Clone> From<BTreeMap<String, V>> for SharedMap<V> {
    fn from(entries: BTreeMap<String, V>) -> Self {
        entries.into_iter().collect()
    }
}

impl<V> Clone for SharedMap<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V> Default for SharedMap<V> {
    fn default() -> Self {
        Self(None)
    }
}

impl<V: Ord> PartialEq for SharedMap<V> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl<V: Ord> Eq for SharedMap<V> {}

impl<V: Ord> PartialOrd for SharedMap<V> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The order is by digest, and means nothing to people.
impl<V: Ord> Ord for SharedMap<V> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.digest().cmp(&other.digest()).then_with(|| match (&self.0, &other.0) {
            _ if self.is_same(other) => Ordering::Equal,
            (Some(own), Some(other)) if own.base.is_same(&other.base) && own.changes == other.changes => {
                Ordering::Equal
            }
            _ => self.iter().cmp(other),
        })
    }
}

impl<V> Hash for SharedMap<V> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.digest().hash(hasher);
    }
}

impl<V: fmt::Debug> fmt::Debug for SharedMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}

/// An object. Among parts, a map that inherits is the pair of its base and its changes.
impl<V: Serialize> Serialize for SharedMap<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.as_deref() {
            Some(layer) => parts::serialize(layer, layer.weight, serializer),
            None => serializer.collect_map(self),
        }
    }
}

impl<V: Serialize> Serialize for Layer<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if parts::is_writing() && parts::is_large(self.base.weight()) {
            return (&self.base, &self.changes).serialize(serializer);
        }
        serializer.collect_map(self.iter())
    }
}

impl<'de, V: Content + Clone> Deserialize<'de> for SharedMap<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parts::deserialize::<Written<V>, Self, D>(deserializer)
    }
}

#[derive(Deserialize)]
#[serde(untagged, bound = "V: Content + Clone")]
enum Written<V> {
    Entries(BTreeMap<String, V>),
    Changes(SharedMap<V>, BTreeMap<String, Option<V>>),
}

impl<V: Content + Clone> From<Written<V>> for SharedMap<V> {
    fn from(written: Written<V>) -> Self {
        match written {
            Written::Entries(entries) => entries.into(),
            Written::Changes(base, changes) => base.with(changes),
        }
    }
}
