//! The blobs that this worker has fetched, up to a size. Those that were used longest ago go first.
//!
//! Each user's are apart, so a digest gets nobody another's file. The cache only saves time: a blob that can't be
//! written, or is damaged when it is read, is fetched again.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::{fs, io};

use fairq_common::Refusal;
use fairq_common::files::Digest;

use super::files::off_loop;
use crate::{host_fault, state};

/// The cache doesn't grow into the last GiB of its disk.
const RESERVES: u64 = 1024;
const BLOCK_BYTES: u64 = 4096;

pub struct Cache {
    disk: Arc<Disk>,
    /// Those who want the same blob take turns, so only the first fetches it.
    turns: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

struct Disk {
    folder: PathBuf,
    most: u64,
    /// It is read from the folder when it is first needed.
    index: Mutex<Option<Index>>,
}

#[derive(Default)]
struct Index {
    /// Each file's place in `by_use`, and its size.
    files: HashMap<Digest, (u64, u64)>,
    by_use: BTreeMap<u64, Digest>,
    bytes: u64,
}

impl Cache {
    pub fn new(folder: PathBuf, most: u64) -> Self {
        Self { disk: Arc::new(Disk { folder, most, index: Mutex::default() }), turns: Mutex::default() }
    }

    pub async fn get(
        &self,
        user: &str,
        digest: Digest,
        fetch: impl Future<Output = Result<Vec<u8>, Refusal>>,
    ) -> Result<Vec<u8>, Refusal> {
        let name = Digest::of(format!("{user}\n{digest}").as_bytes());
        let turn = {
            let mut turns = lock(&self.turns);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(name, Arc::downgrade(&turn));
            turn
        };
        let (_turn, disk) = (turn.lock().await, self.disk.clone());
        if let Ok(bytes) = off_loop(move || disk.read(name, digest)).await {
            return Ok(bytes);
        }
        let (bytes, disk) = (Arc::new(fetch.await?), self.disk.clone());
        let copy = bytes.clone();
        if let Err(error) = off_loop(move || disk.write(name, &copy)).await {
            tracing::debug!("a blob is not cached: {error}");
        }
        Ok(Arc::unwrap_or_clone(bytes))
    }
}

impl Disk {
    fn read(&self, name: Digest, digest: Digest) -> io::Result<Vec<u8>> {
        let bytes = fs::read(self.folder.join(name.to_string()))?;
        if Digest::of(&bytes) != digest {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.note_use(name, bytes.len());
        Ok(bytes)
    }

    fn write(&self, name: Digest, bytes: &[u8]) -> io::Result<()> {
        host_fault::check_room(&self.folder, RESERVES)?;
        let path = self.folder.join(name.to_string());
        let written = state::in_folder(&path, || {
            let mut file = state::private_file().write(true).truncate(true).open(&path)?;
            file.write_all(bytes).map(|()| fairq_files::write_behind(&file, 0, bytes.len() as u64))
        });
        self.note_use(name, bytes.len());
        written
    }

    fn note_use(&self, name: Digest, size: usize) {
        let mut index = lock(&self.index);
        let index = index.get_or_insert_with(|| Index::of(&self.folder));
        index.add(name, size as u64);
        while index.bytes > self.most
            && let Some((_, oldest)) = index.by_use.pop_first()
        {
            index.bytes -= index.files.remove(&oldest).map_or(0, |(_, size)| size);
            let _ = fs::remove_file(self.folder.join(oldest.to_string()));
        }
    }
}

impl Index {
    fn of(folder: &Path) -> Self {
        let found = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
            let file = entry.metadata().ok()?;
            Some((file.modified().ok()?, entry.file_name().to_str()?.parse::<Digest>().ok()?, file.len()))
        });
        let (mut found, mut index) = (Vec::from_iter(found), Self::default());
        found.sort_unstable();
        found.into_iter().for_each(|(_, name, size)| index.add(name, size));
        index
    }

    fn add(&mut self, name: Digest, size: u64) {
        let (place, size) =
            (self.by_use.last_key_value().map_or(0, |(last, _)| last + 1), size.next_multiple_of(BLOCK_BYTES));
        if let Some((old_place, old_size)) = self.files.insert(name, (place, size)) {
            self.by_use.remove(&old_place);
            self.bytes -= old_size;
        }
        self.by_use.insert(place, name);
        self.bytes += size;
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
