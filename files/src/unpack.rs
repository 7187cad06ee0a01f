//! Writes a tree into a folder. A file gets its name only when it is whole.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{SystemTime, UNIX_EPOCH};

use fairq_common::files::{Digest, Entry, Manifest, Op};
use fairq_common::{Refusal, limits};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::folder::read_in;
use crate::listing::Stamp;
use crate::store::{Pending, WINDOW};
use crate::{Folder, OWN_FILES, Store, check_room, fault, quoted, write_behind};

/// A smaller file may be deleted before it ever reaches the disk.
const LARGE_FILE: u64 = 64 << 20;
const STRIDE: u64 = 4 << 20;

pub struct Unpacking<'a> {
    /// The other entries are passed over.
    pub wants: &'a dyn Fn(&Entry) -> bool,
    /// Without this, whatever has the name of a file or a link is replaced.
    pub keep: Option<&'a Keep>,
}

/// A file that differs from the tree's, and has changed since this time, stays. The tree's goes beside it.
pub struct Keep {
    pub changed_since: SystemTime,
    pub suffix: String,
}

/// A tree's bytes, in order.
struct Bytes<'a> {
    store: &'a Store,
    tree: Digest,
    unasked: std::slice::Iter<'a, (Digest, u64)>,
    on_their_way: VecDeque<(Pending, u64)>,
    blob: Vec<u8>,
    taken: usize,
}

/// A file or a link under a name of fairq's own, which goes unless it is renamed.
struct Draft<'a> {
    folder: BorrowedFd<'a>,
    name: OsString,
}

impl Unpacking<'_> {
    /// Gives the paths that were kept.
    pub fn run(
        &self,
        store: &Store,
        tree: Digest,
        manifest: &Manifest,
        folder: &mut Folder,
    ) -> Result<Vec<PathBuf>, Refusal> {
        check_room(&*folder, manifest.bytes())?;
        store.control.to_move.fetch_add(manifest.bytes(), Ordering::Relaxed);
        let unasked = manifest.blobs.iter();
        let mut bytes = Bytes { store, tree, unasked, on_their_way: VecDeque::new(), blob: Vec::new(), taken: 0 };
        let (mut kept, mut made) = (Vec::new(), Vec::new());
        for entry in &manifest.entries {
            store.control.check()?;
            let path = &entry.path.0;
            if !(self.wants)(entry) {
                bytes.copy(entry.size.unwrap_or(0), path, &mut io::sink())?;
                continue;
            }
            let (parent, name) = folder.parent(path, true).map_err(|error| fault("write", path, error))?;
            if entry.size.is_some() || entry.link.is_some() {
                kept.extend(self.write(entry, parent, name, &mut bytes)?.then(|| path.clone()));
            } else if fs::mkdirat(parent, name, Mode::from_raw_mode(entry.mode.unwrap_or(0o777) | 0o700)).is_ok() {
                made.extend(entry.mode.map(|mode| (path, mode)));
            } else {
                folder.enter(path, true).map_err(|error| fault("make", path, error))?;
            }
        }
        // A folder may be closed to writing, so its mode comes last.
        for (path, mode) in made.into_iter().rev() {
            let set = folder.read(path).and_then(|folder| Ok(fs::fchmod(folder, Mode::from_raw_mode(mode))?));
            set.map_err(|error| fault("set the mode of", path, error))?;
        }
        Ok(kept)
    }

    /// True if what was there has been kept.
    fn write(&self, entry: &Entry, folder: BorrowedFd, name: &OsStr, bytes: &mut Bytes) -> Result<bool, Refusal> {
        let (path, size) = (&entry.path.0, entry.size.unwrap_or(0));
        let failed = |error: Errno| fault("write", path, error);
        // A new file whose bytes are all here needs no draft.
        if entry.link.is_none() && size <= (bytes.blob.len() - bytes.taken) as u64 {
            match create(folder, name, entry) {
                Err(Errno::EXIST) => {}
                created => {
                    let written = bytes.copy(size, path, &mut created.map_err(failed)?);
                    return written.map(|()| false).inspect_err(|_| _ = fs::unlinkat(folder, name, AtFlags::empty()));
                }
            }
        }
        let draft = Draft { folder, name: format!("{OWN_FILES}{:016x}", fastrand::u64(..)).into() };
        let mut file = None;
        match &entry.link {
            Some(target) => fs::symlinkat(&target.0, folder, &draft.name).map_err(failed)?,
            None => {
                let file = file.insert(create(folder, &draft.name, entry).map_err(failed)?);
                for offset in (0..size).step_by(STRIDE as usize) {
                    bytes.copy(STRIDE.min(size - offset), path, file)?;
                    if size >= LARGE_FILE {
                        write_behind(file, offset, STRIDE);
                    }
                }
            }
        }
        let mut name = name.to_owned();
        let mut is_kept = false;
        if let Some((keep, found)) = self.keep.zip(fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW).ok()) {
            if is_same(entry, file.as_ref(), folder, &name, &found).unwrap_or(false) {
                return Ok(false);
            }
            let since = keep.changed_since.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
            is_kept =
                u128::from(Stamp::of(&found).changed_at) >= since || FileType::from_raw_mode(found.st_mode).is_dir();
            name.push(if is_kept { &keep.suffix } else { "" });
        }
        fs::renameat(folder, &draft.name, folder, &name).map_err(failed).map(|()| is_kept)
    }
}

impl Bytes<'_> {
    fn copy(&mut self, mut size: u64, path: &Path, to: &mut impl Write) -> Result<(), Refusal> {
        while size > 0 {
            if self.taken == self.blob.len() {
                let next = self.next_blob();
                self.blob =
                    next.map_err(|refusal| Refusal::new(&refusal.code, format!("{}: {refusal}", quoted(path))))?;
                self.taken = 0;
            }
            let length = (self.blob.len() - self.taken).min(size.try_into().unwrap_or(usize::MAX));
            to.write_all(&self.blob[self.taken..][..length]).map_err(|error| fault("write", path, error))?;
            (self.taken, size) = (self.taken + length, size - length as u64);
        }
        Ok(())
    }

    fn next_blob(&mut self) -> Result<Vec<u8>, Refusal> {
        for &(digest, size) in self.unasked.by_ref().take(WINDOW - self.on_their_way.len()) {
            self.on_their_way.push_back((self.store.send(Op::Get { digest, tree: Some(self.tree) }, Vec::new()), size));
        }
        let (pending, size) = self.on_their_way.pop_front().expect("a manifest's blobs hold all of its files");
        let blob = self.store.wait(pending)?.bytes;
        self.store.control.moved.fetch_add(size, Ordering::Relaxed);
        match blob.len() as u64 {
            found if found == size => Ok(blob),
            found => {
                Err(Refusal::new("invalid_manifest", format!("the manifest gives {size} bytes for a blob of {found}")))
            }
        }
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = fs::unlinkat(self.folder, &self.name, AtFlags::empty());
    }
}

fn create(folder: BorrowedFd, name: &OsStr, entry: &Entry) -> Result<File, Errno> {
    let (flags, mode) =
        (OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, entry.mode.map(Mode::from_raw_mode));
    let file = fs::openat(folder, name, flags, mode.unwrap_or(Mode::from_raw_mode(0o666)))?;
    // The umask has had its say so far. A file system without modes, such as FAT, refuses this.
    let _ = mode.map(|mode| fs::fchmod(&file, mode));
    Ok(file.into())
}

/// `new` is the entry's draft, unless it is a link.
fn is_same(entry: &Entry, new: Option<&File>, folder: BorrowedFd, name: &OsStr, found: &Stat) -> io::Result<bool> {
    let (Some(new), Some(size)) = (new, entry.size) else {
        let target = fs::readlinkat(folder, name, Vec::new())?;
        return Ok(entry.link.as_ref().is_some_and(|link| link.0.as_os_str().as_bytes() == target.as_bytes()));
    };
    if !FileType::from_raw_mode(found.st_mode).is_file() || Stamp::of(found).size != size {
        return Ok(false);
    }
    let old = read_in(folder, name)?;
    for offset in (0..size).step_by(limits::BLOB_BYTES) {
        let read = |file: &File| {
            let mut bytes = vec![0; (size - offset).min(limits::BLOB_BYTES as u64) as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes)
        };
        if read(&old)? != read(new)? {
            return Ok(false);
        }
    }
    Ok(true)
}
