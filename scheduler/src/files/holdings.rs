//! What one user has in the store. No user's request reaches another's, so a digest reveals nothing across users.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use fairq_common::files::{Digest, Manifest};
use fairq_common::{Refusal, limits, units};
use futures_util::TryStreamExt;
use object_store::path::Path;
use tokio::sync::RwLock;

use super::Objects;
use super::cleaning::Cleaning;
use super::marks::{Mark, Marks};
use crate::handle::{Handle, lock};

/// A smaller blob counts as this much, since it takes a block of a disk.
const SMALLEST_BYTES: u64 = 4096;
const DELETED_AT_ONCE: usize = 500;

pub struct Holdings {
    pub(super) user: String,
    objects: Objects,
    folder: Path,
    index: Mutex<Index>,
    /// Writes share this, and a deletion has it alone, so that none deletes what was just written again.
    writing: RwLock<()>,
    pub(super) cleaning: tokio::sync::Mutex<Cleaning>,
}

#[derive(Default)]
pub struct Index {
    blobs: HashMap<Digest, Blob>,
    pub marks: Marks,
    /// The marks that later ones have replaced, until they are deleted.
    replaced: Vec<Mark>,
    pub used: u64,
    pub received: u64,
    pub sent: u64,
}

struct Blob {
    size: u64,
    /// Until then it stays, whether or not a job names it.
    kept_until: Instant,
}

impl Holdings {
    pub(super) async fn load(objects: Objects, user: &str, kept_until: Instant) -> Result<Self, Refusal> {
        objects.claim().await?;
        let (folder, mut index) = (Objects::folder_of(user), Index::default());
        let mut blobs = objects.list(&folder.clone().join("blobs"));
        while let Some((name, size)) = blobs.try_next().await? {
            name.parse().into_iter().for_each(|digest| index.add(digest, size, kept_until));
        }
        let mut marks = objects.list(&folder.clone().join("tasks"));
        while let Some((name, _)) = marks.try_next().await? {
            let replaced = Mark::named(&name).and_then(|mark| index.marks.add(mark));
            index.replaced.extend(replaced);
        }
        let (writing, cleaning) = Default::default();
        Ok(Self { user: user.into(), objects, folder, index: Mutex::new(index), writing, cleaning })
    }

    pub fn index(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    pub(super) fn is_empty(&self) -> bool {
        let index = self.index();
        index.blobs.is_empty() && index.marks.all().len() == 0 && index.replaced.is_empty()
    }

    /// Keeps the blobs that are there for at least this long, and gives the others.
    pub(super) fn renew(&self, digests: impl IntoIterator<Item = Digest>, lease: Duration) -> Vec<Digest> {
        let (mut index, until) = (self.index(), Instant::now() + lease);
        let mut renew =
            |digest: &Digest| index.blobs.get_mut(digest).map(|blob| blob.kept_until = blob.kept_until.max(until));
        digests.into_iter().filter(|digest| renew(digest).is_none()).collect()
    }

    /// Whether the user may store this much more.
    pub(super) async fn check_room(&self, bytes: u64, quota: u64) -> Result<(), Refusal> {
        self.objects.check_room().await?;
        if self.index().used + bytes.max(SMALLEST_BYTES) > quota {
            return Err(self.full(&format!("their quota of {}", units::size(quota))));
        }
        self.check_count()
    }

    pub(super) fn check_count(&self) -> Result<(), Refusal> {
        let index = self.index();
        match index.blobs.len() + index.marks.all().len() {
            ..limits::STORED_OBJECTS => Ok(()),
            _ => Err(self.full(&format!("the limit of {} objects", limits::STORED_OBJECTS))),
        }
    }

    fn full(&self, limit: &str) -> Refusal {
        let remedy = "`fairq files JOB --remove` frees a job's, and an admin can raise files_quota";
        Refusal::new("store_full", format!("{}'s files have reached {limit}; {remedy}", self.user))
    }

    pub(super) async fn put(&self, digest: Digest, bytes: Vec<u8>, lease: Duration) -> Result<(), Refusal> {
        let (_writing, size) = (self.writing.read().await, bytes.len() as u64);
        self.objects.put(&self.blob_path(digest), bytes).await?;
        let mut index = self.index();
        index.add(digest, size, Instant::now() + lease);
        index.received += size;
        Ok(())
    }

    /// A blob that is damaged is forgotten, so the next upload sends it again.
    pub(super) async fn get(&self, digest: Digest) -> Result<Vec<u8>, Refusal> {
        let path = self.blob_path(digest);
        let read = async || {
            Ok::<_, Refusal>(self.objects.get(&path).await?.map(|bytes| (Digest::of(&bytes) == digest, bytes)))
        };
        let missing = || Refusal::new("not_found", format!("{} has no blob {digest} in the file store", self.user));
        match read().await? {
            Some((true, bytes)) => return Ok(bytes),
            None if !self.index().blobs.contains_key(&digest) => return Err(missing()),
            _ => {}
        }
        let _alone = self.writing.write().await;
        if let Some((true, bytes)) = read().await? {
            return Ok(bytes);
        }
        if self.index().remove(digest) {
            tracing::error!(user = self.user, %digest, "a blob of the file store is damaged or gone");
        }
        self.objects.delete(vec![path]).await?;
        Err(Refusal::new("damaged", format!("the stored blob {digest} is damaged; uploading its files again mends it")))
    }

    pub(super) async fn manifest(&self, tree: Digest) -> Result<Manifest, Refusal> {
        Manifest::load(tree, |digest| self.get(digest)).await
    }

    pub async fn mark(&self, mark: Mark) -> Result<(), Refusal> {
        self.objects.put(&self.mark_path(&mark), Vec::new()).await?;
        let mut index = self.index();
        let replaced = index.marks.add(mark);
        index.replaced.extend(replaced);
        Ok(())
    }

    /// Also deletes the marks that have been replaced. They go first, or one of them could stand again.
    pub async fn unmark(&self, marks: Vec<Mark>) -> Result<(), Refusal> {
        let replaced = self.index().replaced.clone();
        for marks in [&replaced, &marks] {
            self.objects.delete(marks.iter().map(|mark| self.mark_path(mark)).collect()).await?;
        }
        let (mut index, gone) =
            (self.index(), std::collections::HashSet::<_>::from_iter(replaced.iter().map(Mark::name)));
        index.replaced.retain(|mark| !gone.contains(&mark.name()));
        marks.iter().for_each(|mark| index.marks.remove(mark));
        Ok(())
    }

    /// Deletes the blobs that nothing has renewed since this moment, and says how many.
    pub(super) async fn delete_expired(&self, handle: &Handle, at: Instant) -> Result<usize, Refusal> {
        let is_expired =
            |index: &Index, digest: &Digest| index.blobs.get(digest).is_some_and(|blob| blob.kept_until < at);
        let expired = Vec::from_iter(
            self.index().blobs.iter().filter(|(_, blob)| blob.kept_until < at).map(|(digest, _)| *digest),
        );
        for digests in expired.chunks(DELETED_AT_ONCE) {
            // A scheduler that has been replaced gets no answer, and so deletes nothing that its successor has renewed.
            handle.inspect(|_| Ok(())).await?;
            let _alone = self.writing.write().await;
            let paths = {
                let mut index = self.index();
                let gone = digests.iter().filter(|digest| is_expired(&index, digest) && index.remove(**digest));
                gone.map(|digest| self.blob_path(*digest)).collect()
            };
            self.objects.delete(paths).await?;
        }
        Ok(expired.len())
    }

    fn blob_path(&self, digest: Digest) -> Path {
        self.folder.clone().join("blobs").join(digest.to_string())
    }

    fn mark_path(&self, mark: &Mark) -> Path {
        self.folder.clone().join("tasks").join(mark.name())
    }
}

impl Index {
    fn add(&mut self, digest: Digest, size: u64, kept_until: Instant) {
        let blob = self.blobs.entry(digest).or_insert_with(|| {
            self.used += size.max(SMALLEST_BYTES);
            Blob { size: size.max(SMALLEST_BYTES), kept_until }
        });
        blob.kept_until = blob.kept_until.max(kept_until);
    }

    fn remove(&mut self, digest: Digest) -> bool {
        self.blobs.remove(&digest).map(|blob| self.used -= blob.size).is_some()
    }
}
