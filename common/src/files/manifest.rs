//! The list of what a tree holds.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Digest;
use crate::json::is_default;
use crate::{Refusal, limits, text};

const PATH_BYTES: usize = 4095;
const NAME_BYTES: usize = 255;

/// The bytes of the files, one after another, are the bytes of the blobs, one after another. So a blob may hold
/// many small files, or a part of a large one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    #[serde(skip_serializing_if = "is_default", deserialize_with = "at_most::<{ limits::TREE_ENTRIES }, _, _>")]
    pub entries: Vec<Entry>,
    /// Each with its size.
    #[serde(skip_serializing_if = "is_default")]
    pub blobs: Vec<(Digest, u64)>,
    /// Some of the paths that ignore files kept out, for the hint to a task that misses one.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "at_most::<{ limits::LEFT_OUT_PATHS }, _, _>")]
    pub left_out: Vec<String>,
    /// A manifest that is too large for one blob has only this: the blobs of its text.
    #[serde(skip_serializing_if = "is_default")]
    pub parts: Vec<Digest>,
}

/// A file has a `size`, a link has its target, and a folder has neither.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub path: Name,
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub link: Option<Name>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Option<u32>,
}

/// A path. In JSON it is a string, or a list of bytes if it is not UTF-8.
#[derive(Clone, Debug, PartialEq)]
pub struct Name(pub PathBuf);

type Piece = (Digest, Range<usize>);

impl Manifest {
    /// Reads and checks a tree's manifest. It keeps the `parts` that it was read from.
    pub async fn load<F>(tree: Digest, get: impl Fn(Digest) -> F) -> Result<Self, Refusal>
    where
        F: Future<Output = Result<Vec<u8>, Refusal>>,
    {
        let invalid = |cause: String| Refusal::new("invalid_manifest", format!("the manifest {tree} {cause}"));
        let parse = |text: &[u8]| {
            let text = text::decode(text).map_err(|cause| invalid(format!("is not text: {cause}")))?;
            serde_json::from_str::<Self>(&text)
                .map_err(|error| invalid(format!("can't be read: {}", text::shorten(&error.to_string(), 200))))
        };
        let mut manifest = parse(&get(tree).await?)?;
        if manifest.parts.len() > limits::MANIFEST_PARTS {
            return Err(invalid(format!("has more than {} parts", limits::MANIFEST_PARTS)));
        } else if !manifest.parts.is_empty() {
            let mut text = Vec::new();
            for part in &manifest.parts {
                text.extend(get(*part).await?);
            }
            let whole = parse(&text)?;
            if !whole.parts.is_empty() || !manifest.entries.is_empty() {
                return Err(invalid("has parts, beside entries or within its parts".into()));
            }
            manifest = Self { parts: manifest.parts, ..whole };
        }
        manifest.check().map_err(invalid).map(|()| manifest)
    }

    fn check(&self) -> Result<(), String> {
        if self.blobs.iter().any(|(_, size)| !(1..=limits::BLOB_BYTES as u64).contains(size)) {
            return Err(format!("has a blob whose size is not from 1 to {}", limits::BLOB_BYTES));
        }
        let (mut seen, mut bytes) = (HashSet::new(), 0u64);
        for Entry { path: Name(path), size, link, mode } in &self.entries {
            let cause = match check_path(path) {
                Err(cause) => cause,
                _ if !seen.insert(path.as_os_str()) => "is there twice".into(),
                _ if size.is_some() && link.is_some() => "has both a size and a link".into(),
                _ if mode.is_some_and(|mode| mode > 0o777) => "has a mode above 511, which is 777 in octal".into(),
                Ok(()) => {
                    bytes = bytes.saturating_add(size.unwrap_or(0));
                    continue;
                }
            };
            return Err(format!("has the path {:?}, which {cause}", text::excerpt(&path.to_string_lossy())));
        }
        match self.bytes() {
            stored if stored == bytes => Ok(()),
            stored => Err(format!("has files of {bytes} bytes, and blobs of {stored}")),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.blobs.iter().map(|(_, size)| size).sum()
    }

    /// The blobs that the tree needs besides its first.
    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.parts.iter().copied().chain(self.blobs.iter().map(|(digest, _)| *digest))
    }

    /// A file's size, and its bytes as ranges of blobs.
    pub fn locate(&self, path: &Path) -> Option<(u64, Vec<Piece>)> {
        let at = self.entries.iter().position(|entry| entry.path.0 == path)?;
        let start: u64 = self.entries[..at].iter().filter_map(|entry| entry.size).sum();
        let (end, mut offset) = (start + self.entries[at].size?, 0);
        let pieces = self.blobs.iter().filter_map(|(digest, size)| {
            let (from, to) = (start.saturating_sub(offset), end.saturating_sub(offset).min(*size));
            offset += size;
            (from < to).then_some((*digest, from as usize..to as usize))
        });
        Some((end - start, pieces.collect()))
    }
}

/// Accepts only a path that names something inside its folder, in one way.
pub fn check_path(path: &Path) -> Result<(), String> {
    let bytes = path.as_os_str().as_bytes();
    let has_part = |is_wrong: fn(&[u8]) -> bool| bytes.split(|byte| *byte == b'/').any(is_wrong);
    Err(match bytes {
        [b'/', ..] => "is absolute, and must be inside the task's folder".into(),
        _ if has_part(|part| part == b"..") => "has `..`, and must be inside the task's folder".into(),
        _ if has_part(|part| part.is_empty() || part == b".") => "has a part that is empty or `.`".into(),
        _ if bytes.contains(&0) => "holds a NUL character".into(),
        _ if bytes.len() > PATH_BYTES || has_part(|part| part.len() > NAME_BYTES) => {
            "is longer than Linux allows".into()
        }
        _ => return Ok(()),
    })
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Some(text) => serializer.serialize_str(text),
            None => self.0.as_os_str().as_bytes().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl<'de> de::Visitor<'de> for Bytes {
            type Value = Vec<u8>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a path, as a string or a list of bytes")
            }

            fn visit_str<E>(self, text: &str) -> Result<Vec<u8>, E> {
                Ok(text.into())
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, bytes: A) -> Result<Vec<u8>, A::Error> {
                AtMost::<PATH_BYTES, u8>(PhantomData).visit_seq(bytes)
            }
        }
        deserializer.deserialize_any(Bytes).map(|bytes| Self(OsString::from_vec(bytes).into()))
    }
}

/// Reads a list, and stops at its limit, since small items take many times their text in memory.
struct AtMost<const MOST: usize, T>(PhantomData<T>);

impl<'de, const MOST: usize, T: Deserialize<'de>> de::Visitor<'de> for AtMost<MOST, T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        let items =
            std::iter::from_fn(|| list.next_element().transpose()).take(MOST + 1).collect::<Result<Vec<T>, _>>()?;
        if items.len() > MOST {
            Err(de::Error::custom(format!("a list has more than {MOST} items")))
        } else {
            Ok(items)
        }
    }
}

fn at_most<'de, const MOST: usize, T: Deserialize<'de>, D: Deserializer<'de>>(list: D) -> Result<Vec<T>, D::Error> {
    list.deserialize_seq(AtMost::<MOST, T>(PhantomData))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_path_leads_out_of_the_folder_and_sizes_must_add_up() {
        let fault = |entries| serde_json::from_value::<Manifest>(json!({"entries": entries})).unwrap().check().err();
        for path in ["/etc/x", "..", "a/../../x", "", ".", "a//b", "a/", "a\0", &"n".repeat(256)] {
            assert!(fault(json!([{"path": path}])).is_some(), "{path:?}");
        }
        assert!(fault(json!([{"path": [46, 46, 47, 255]}])).unwrap().contains("`..`"));
        assert!(fault(json!([{"path": "a", "link": "/"}, {"path": "a"}])).unwrap().contains("twice"));
        assert!(fault(json!([{"path": "a", "size": 0, "mode": 0o4755}])).unwrap().contains("mode"));
        assert_eq!(fault(json!([{"path": "a", "size": 2}])).unwrap(), "has files of 2 bytes, and blobs of 0");
        assert_eq!(fault(json!([{"path": "..a/ \n", "size": 0}, {"path": [255]}])), None);
    }

    #[test]
    fn a_long_list_is_refused_while_it_is_read() {
        let read = |paths| serde_json::from_value::<Manifest>(json!({"left_out": vec![""; paths]}));
        assert!(read(1000).is_ok() && read(1001).unwrap_err().to_string().contains("more than 1000 items"));
    }

    #[test]
    fn a_file_is_found_across_blobs() {
        let [a, b] = [b"a", b"b"].map(|bytes| Digest::of(bytes));
        let entries =
            json!([{"path": "x", "size": 3}, {"path": "d"}, {"path": "y", "size": 4}, {"path": "z", "size": 1}]);
        let manifest: Manifest =
            serde_json::from_value(json!({"entries": entries, "blobs": [[a, 5], [b, 3]]})).unwrap();
        assert_eq!(manifest.locate("y".as_ref()), Some((4, vec![(a, 3..5), (b, 0..2)])));
        assert_eq!(manifest.locate("z".as_ref()), Some((1, vec![(b, 2..3)])));
        assert_eq!(manifest.locate("d".as_ref()), None);
    }
}
