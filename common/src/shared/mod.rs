//! Values that many tasks hold in common, such as a script or a list of hosts.
//!
//! Cloning or hashing one costs the same whatever its size, and so does comparing it with a clone.
//! Each serialises as the plain value, except within [`parts::Writer::write`], which writes it once.

mod map;
pub mod parts;

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::map::SharedMap;

/// A text or a list that never changes.
pub struct Shared<T>(Option<Arc<Held<T>>>);

struct Held<T> {
    value: T,
    weight: usize,
    /// Only a large value has a digest, so that it is hashed only once.
    digest: Option<u64>,
}

/// What a [`Shared`] can hold.
pub trait Content: Hash + Ord + Serialize + DeserializeOwned + 'static {
    const EMPTY: &'static Self;

    /// Roughly its size in a message, in bytes.
    fn weight(&self) -> usize;
}

impl Content for String {
    const EMPTY: &'static Self = &Self::new();

    fn weight(&self) -> usize {
        self.len()
    }
}

impl Content for Vec<String> {
    const EMPTY: &'static Self = &Self::new();

    fn weight(&self) -> usize {
        self.iter().map(|word| word.len() + 3).sum()
    }
}

impl Content for u64 {
    const EMPTY: &'static Self = &0;

    fn weight(&self) -> usize {
        8
    }
}

impl<T: Content> Shared<T> {
    /// Roughly its size in a message, in bytes.
    pub fn weight(&self) -> usize {
        self.0.as_ref().map_or(0, |held| held.weight)
    }

    /// Whether the two are one value in memory.
    pub fn is_same(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    fn digest(&self) -> Option<u64> {
        self.0.as_ref()?.digest
    }
}

fn digest_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<T: Content> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        let weight = value.weight();
        let digest = parts::is_large(weight).then(|| digest_of(&value));
        Self((weight > 0).then(|| Arc::new(Held { value, weight, digest })))
    }
}

impl From<&str> for Shared<String> {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl FromIterator<String> for Shared<Vec<String>> {
    fn from_iter<I: IntoIterator<Item = String>>(words: I) -> Self {
        Vec::from_iter(words).into()
    }
}

impl<T: Content> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().map_or(T::EMPTY, |held| &held.value)
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Content> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        self.is_same(other) || (self.digest() == other.digest() && **self == **other)
    }
}

impl<T: Content> Eq for Shared<T> {}

impl<T: Content> PartialOrd for Shared<T> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<T: Content> Ord for Shared<T> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        if self.is_same(other) { std::cmp::Ordering::Equal } else { (**self).cmp(other) }
    }
}

impl<T: Content> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        match self.digest() {
            Some(digest) => digest.hash(hasher),
            None => (**self).hash(hasher),
        }
    }
}

impl<T: Content + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl fmt::Display for Shared<String> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

impl<T: Content> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        parts::serialize(&**self, self.weight(), serializer)
    }
}

impl<'de, T: Content> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parts::deserialize::<T, Self, D>(deserializer)
    }
}
