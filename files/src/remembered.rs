//! The digests of a folder's last upload, so that files which have not changed are not read again.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use fairq_common::files::Digest;
use fairq_common::json;

/// A blob is known by the digest of its files' stamps.
#[derive(Default)]
pub struct Remembered {
    earlier: HashMap<Digest, Digest>,
    now: HashMap<Digest, Digest>,
}

impl Remembered {
    /// A file that is missing or damaged only costs time.
    pub fn read(path: &Path) -> Self {
        let earlier = fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        Self { earlier: earlier.unwrap_or_default(), now: HashMap::new() }
    }

    pub fn write(&self, path: &Path) {
        if self.now != self.earlier {
            let _ = path.parent().map(fs::create_dir_all);
            let _ = fs::write(path, json::to_bytes(&self.now));
        }
    }

    pub(crate) fn get(&self, stamps: &Digest) -> Option<Digest> {
        self.earlier.get(stamps).copied()
    }

    pub(crate) fn keep(&mut self, stamps: Digest, blob: Digest) {
        self.now.insert(stamps, blob);
    }
}
