//! Cuts a listing's files into blobs, and sends those that the store lacks.
//!
//! A large file has blobs of its own. Small ones share a blob, which ends after a file whose name has a certain
//! hash. So a file that is changed, added or removed changes its own blob, and leaves the later ones as they are.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, UNIX_EPOCH};

use fairq_common::files::{Digest, Kind, Manifest, Op};
use fairq_common::{Refusal, json, limits, units};

use crate::listing::Stamp;
use crate::store::WINDOW;
use crate::{Folder, Listing, Remembered, Store, check_room, fault, quoted};

/// The code of the error for a file that changed while it was read.
pub const CHANGED: &str = "changed";
const BLOB: u64 = limits::BLOB_BYTES as u64;
const LARGE_FILE: u64 = 128 << 10;
/// One name in this many ends a blob.
const FILES_PER_BLOB: u8 = 64;
/// A younger file could change again within the same tick of its clock, so its stamp proves nothing.
const SETTLED: Duration = Duration::from_secs(2);
/// So much is read only once it is known to be within the quota.
const WORTH_ASKING: u64 = 256 << 20;
const ROUNDS: usize = 4;

pub struct Upload<'a> {
    folder: &'a mut Folder,
    listing: &'a Listing,
    /// The manifest's come last.
    blobs: Vec<(Digest, Source)>,
    copy: Option<File>,
    pub tree: Digest,
}

/// What becomes of the bytes that are read for their digests.
pub enum Reading {
    /// They are read again if they must be sent.
    Forgets,
    /// Whole blobs go to the store at once, which saves a large file a second reading.
    Sends,
    /// They go to this file, so the folder may change before they are sent.
    Copies(File),
}

enum Source {
    Files(Vec<Piece>),
    /// An offset and a length in the copy.
    Copy(u64, usize),
    Memory(Vec<u8>),
}

#[derive(Clone, Copy)]
struct Piece {
    /// Its place in the listing.
    file: usize,
    offset: u64,
    length: u64,
}

impl<'a> Upload<'a> {
    /// Finds the digests.
    pub fn prepare(
        store: &Store,
        folder: &'a mut Folder,
        listing: &'a Listing,
        remembered: &mut Remembered,
        reading: Reading,
    ) -> Result<Self, Refusal> {
        let sends = matches!(reading, Reading::Sends);
        let copy = if let Reading::Copies(copy) = reading { Some(copy) } else { None };
        if listing.bytes() > WORTH_ASKING
            && let Some(quota) = store.ask(Op::Missing { blobs: Vec::new() })?.quota.filter(|it| *it < listing.bytes())
        {
            let [size, quota] = [listing.bytes(), quota].map(units::size);
            return Err(Refusal::new("store_full", format!("the files take {size}, and the whole quota is {quota}")));
        }
        copy.iter().try_for_each(|copy| check_room(copy, listing.bytes()))?;
        let settled_at = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(SETTLED).as_nanos() as u64;
        let mut upload = Self { folder, listing, blobs: Vec::new(), copy, tree: Digest::default() };
        let (mut sizes, mut offset, mut bytes) = (Vec::new(), 0, Vec::new());
        let (blobs, mut offered, mut renewed_at) = (cut(listing), VecDeque::new(), Instant::now());
        let size_of = |pieces: &[Piece]| pieces.iter().map(|piece| piece.length).sum::<u64>();
        let is_new = |pieces: &&Vec<Piece>| remembered.get(&stamps_of(listing, pieces)).is_none();
        let to_offer = blobs.iter().filter(|pieces| sends && size_of(pieces) == BLOB).filter(is_new).count();
        store.control.to_move.fetch_add(to_offer as u64 * BLOB, Ordering::Relaxed);
        for pieces in blobs {
            store.control.check()?;
            let (size, stamps) = (size_of(&pieces), stamps_of(listing, &pieces));
            let known = remembered.get(&stamps).filter(|_| upload.copy.is_none());
            let digest = match known {
                Some(digest) => digest,
                None => read(upload.folder, listing, &pieces, true, &mut bytes).map(|()| Digest::of(&bytes))?,
            };
            if sends && size == BLOB && known.is_none() {
                if let Some(oldest) = (offered.len() == WINDOW).then(|| offered.pop_front()).flatten()
                    && renewed_at.elapsed().as_secs_f64() > store.wait(oldest)?.kept_for.unwrap_or(0.0) / 3.0
                {
                    renewed_at = Instant::now();
                    upload.find_missing(store)?;
                }
                offered.push_back(store.offer(digest, std::mem::take(&mut bytes)));
            }
            if pieces.iter().all(|piece| listing.found[piece.file].1.changed_at < settled_at) {
                remembered.keep(stamps, digest);
            }
            let source = match &mut upload.copy {
                Some(copy) => copy.write_all(&bytes).map(|()| Source::Copy(offset, bytes.len())).map_err(copy_fault)?,
                None => Source::Files(pieces),
            };
            upload.blobs.push((digest, source));
            sizes.push((digest, size));
            offset += size;
            store.control.read.fetch_add(size, Ordering::Relaxed);
        }
        offered.into_iter().try_for_each(|pending| store.wait(pending).map(drop))?;
        let (entries, left_out) = (listing.entries().cloned().collect(), listing.left_out.clone());
        upload.tree = upload.add_manifest(&Manifest { entries, blobs: sizes, left_out, parts: Vec::new() })?;
        Ok(upload)
    }

    /// When this returns, the store has the whole tree.
    pub fn send(&mut self, store: &Store) -> Result<(), Refusal> {
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let (mut missing, kept_for) = self.find_missing(store)?;
            let unsent = Vec::from_iter((0..self.blobs.len()).filter(|at| missing.remove(&self.blobs[*at].0)));
            store.control.to_move.fetch_add(unsent.iter().map(|at| self.blobs[*at].1.size()).sum(), Ordering::Relaxed);
            let (mut on_their_way, mut renewed_at) = (VecDeque::new(), began);
            let wait = |(pending, size)| {
                store.wait(pending).map(|_| _ = store.control.moved.fetch_add(size, Ordering::Relaxed))
            };
            for at in unsent.iter().copied() {
                if renewed_at.elapsed() > kept_for / 3 {
                    renewed_at = Instant::now();
                    self.find_missing(store)?;
                }
                let bytes = self.bytes_of(at)?;
                on_their_way.drain(..on_their_way.len().saturating_sub(WINDOW - 1)).try_for_each(wait)?;
                let (digest, source) = &self.blobs[at];
                on_their_way.push_back((store.send(Op::Put { digest: Some(*digest) }, bytes), source.size()));
            }
            on_their_way.into_iter().try_for_each(wait)?;
            // After a long outage, the first blobs may have been cleaned away.
            if unsent.is_empty() || began.elapsed() < kept_for / 2 {
                return Ok(());
            }
        }
        Err(Refusal::new(
            "store_failed",
            "the store keeps deleting what was sent; files_delay in cluster.toml is too short",
        ))
    }

    /// Sends the tree, and makes it a task's.
    pub fn keep(&mut self, store: &Store, kind: Kind, serial: u64) -> Result<(), Refusal> {
        let mut keep =
            || self.send(store).and_then(|()| store.ask(Op::Keep { kind, tree: self.tree, serial }).map(drop));
        // An outage between the two may have let cleaning take some blobs.
        keep().or_else(|fault| if fault.code == "not_found" { keep() } else { Err(fault) })
    }

    /// Also gives the time for which the store keeps the others.
    fn find_missing(&self, store: &Store) -> Result<(HashSet<Digest>, Duration), Refusal> {
        let (mut missing, mut kept_for) = (HashSet::new(), Duration::ZERO);
        for blobs in self.blobs.chunks(limits::DIGESTS_ASKED) {
            let reply = store.ask(Op::Missing { blobs: blobs.iter().map(|(digest, _)| *digest).collect() })?;
            kept_for = Duration::try_from_secs_f64(reply.kept_for.unwrap_or(0.0)).unwrap_or_default();
            missing.extend(reply.missing.unwrap_or_default());
        }
        Ok((missing, kept_for))
    }

    fn bytes_of(&mut self, at: usize) -> Result<Vec<u8>, Refusal> {
        let mut bytes = Vec::new();
        match (&self.blobs[at], &self.copy) {
            ((digest, Source::Files(pieces)), _) => {
                // A file that has only grown since its digest was found still gives the bytes that it had then.
                read(self.folder, self.listing, pieces, false, &mut bytes)?;
                if Digest::of(&bytes) != *digest {
                    read(self.folder, self.listing, pieces, true, &mut bytes)?;
                    return Err(changed(&self.listing.found[pieces[0].file].0.path.0));
                }
            }
            ((_, Source::Copy(offset, length)), copy) => {
                bytes.resize(*length, 0);
                copy.iter().try_for_each(|copy| copy.read_exact_at(&mut bytes, *offset)).map_err(copy_fault)?;
            }
            ((_, Source::Memory(text)), _) => bytes.clone_from(text),
        }
        Ok(bytes)
    }

    fn add_manifest(&mut self, manifest: &Manifest) -> Result<Digest, Refusal> {
        let mut add = |bytes: &[u8]| self.blobs.push_mut((Digest::of(bytes), Source::Memory(bytes.into()))).0;
        let text = json::to_bytes(manifest);
        match text.len().div_ceil(limits::BLOB_BYTES) {
            1 => Ok(add(&text)),
            parts if parts <= limits::MANIFEST_PARTS => {
                let parts = text.chunks(limits::BLOB_BYTES).map(&mut add).collect();
                Ok(add(&json::to_bytes(&Manifest { parts, ..Manifest::default() })))
            }
            _ => {
                let most = units::size(limits::MANIFEST_PARTS as u64 * BLOB);
                Err(Refusal::new("too_large", format!("the list of its paths and blobs is over the limit of {most}")))
            }
        }
    }
}

impl Source {
    fn size(&self) -> u64 {
        match self {
            Self::Files(pieces) => pieces.iter().map(|piece| piece.length).sum(),
            Self::Copy(_, length) => *length as u64,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }
}

fn cut(listing: &Listing) -> Vec<Vec<Piece>> {
    let (mut blobs, mut room) = (Vec::<Vec<Piece>>::new(), 0);
    for (file, entry) in listing.entries().enumerate() {
        match entry.size.unwrap_or(0) {
            0 => {}
            size @ LARGE_FILE.. => {
                let offsets = (0..size).step_by(limits::BLOB_BYTES);
                blobs.extend(offsets.map(|offset| vec![Piece { file, offset, length: BLOB.min(size - offset) }]));
                room = 0;
            }
            length => {
                let piece = Piece { file, offset: 0, length };
                match blobs.last_mut().filter(|_| length <= room) {
                    Some(blob) => blob.push(piece),
                    None => {
                        blobs.push(vec![piece]);
                        room = BLOB;
                    }
                }
                let ends_blob =
                    Digest::of(entry.path.0.as_os_str().as_bytes()).as_bytes()[0].is_multiple_of(FILES_PER_BLOB);
                room = if ends_blob { 0 } else { room - length };
            }
        }
    }
    blobs
}

fn stamps_of(listing: &Listing, pieces: &[Piece]) -> Digest {
    let numbers = pieces.iter().flat_map(|piece| {
        let Stamp { device, inode, size, changed_at, modified_at } = listing.found[piece.file].1;
        [device, inode, size, changed_at, modified_at, piece.offset, piece.length]
    });
    Digest::of(&Vec::from_iter(numbers.flat_map(u64::to_le_bytes)))
}

/// With `is_strict`, each file must still be as it was listed.
fn read(
    folder: &mut Folder,
    listing: &Listing,
    pieces: &[Piece],
    is_strict: bool,
    bytes: &mut Vec<u8>,
) -> Result<(), Refusal> {
    bytes.resize(pieces.iter().map(|piece| piece.length as usize).sum(), 0);
    let mut rest = &mut bytes[..];
    for piece in pieces {
        let ((entry, stamp), own) =
            (&listing.found[piece.file], rest.split_off_mut(..piece.length as usize).unwrap_or_default());
        let is_whole = folder.read(&entry.path.0).and_then(|file| {
            file.read_exact_at(own, piece.offset)?;
            Ok(!is_strict || Stamp::of(&rustix::fs::fstat(&file)?) == *stamp)
        });
        match is_whole {
            Ok(true) => {}
            Err(error) if !matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::NotFound) => {
                return Err(fault("read", &entry.path.0, error));
            }
            _ => return Err(changed(&entry.path.0)),
        }
    }
    Ok(())
}

fn changed(path: &Path) -> Refusal {
    Refusal::new(CHANGED, format!("{} changed while it was being read", quoted(path)))
}

fn copy_fault(error: io::Error) -> Refusal {
    Refusal::new("file_error", format!("can't keep a copy on the worker's disk: {error}"))
}
