//! Walks a folder, and lists what a [`Chooser`] takes of it.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use fairq_common::files::{Entry, Name, check_path};
use fairq_common::{Refusal, limits, text, units};
use rustix::fs::{Access, AtFlags, Dir, FileType, Mode, OFlags, Stat, accessat, openat, readlinkat, statat};
use rustix::io::Errno;

use crate::{Folder, OWN_FILES, fault, quoted};

/// How many paths of each kind are kept for messages.
const PATHS_KEPT: usize = limits::LEFT_OUT_PATHS;
const PATHS_NAMED: usize = 5;

#[derive(Default, PartialEq)]
pub struct Listing {
    /// In order of their names, each folder before what it holds.
    pub(crate) found: Vec<(Entry, Stamp)>,
    /// What the chooser's rules kept out.
    pub left_out: Vec<String>,
    /// Pipes, sockets and devices, which no tree can hold.
    pub special: Vec<PathBuf>,
    /// Why some paths could not be taken.
    pub faults: Vec<Refusal>,
}

/// What changes when a file does. A folder's says nothing.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    /// In nanoseconds since 1970. No program can set it back.
    pub changed_at: u64,
    pub modified_at: u64,
}

/// Decides for each name. Its state is what a folder passes down to what it holds.
pub(crate) trait Chooser {
    type State;
    /// Whether a file that can't be read is found out now, so that the others can still go.
    const CHECKS_ACCESS: bool;

    /// Gives `None` to leave out the whole folder, whose names these are.
    fn enter(
        &mut self,
        _: BorrowedFd,
        _: &Path,
        _: &[OsString],
        state: Self::State,
    ) -> Result<Option<Self::State>, Refusal> {
        Ok(Some(state))
    }

    fn choose(&mut self, state: &Self::State, path: &Path, is_folder: bool) -> Choice<Self::State>;
}

pub(crate) enum Choice<S> {
    Take(S),
    /// The folder is not taken itself, but something in it may be.
    Search(S),
    Skip,
    LeaveOut,
}

struct Everything;

impl Chooser for Everything {
    type State = ();
    const CHECKS_ACCESS: bool = false;

    fn choose(&mut self, (): &(), _: &Path, _: bool) -> Choice<()> {
        Choice::Take(())
    }
}

impl Listing {
    pub fn of_all(folder: &mut Folder) -> Result<Self, Refusal> {
        Self::of(folder, &mut Everything, ())
    }

    pub(crate) fn of<C: Chooser>(folder: &mut Folder, chooser: &mut C, state: C::State) -> Result<Self, Refusal> {
        let mut listing = Self::default();
        listing.add_folder(folder, chooser, Path::new(""), state, None).map(|()| listing)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.found.iter().map(|(entry, _)| entry)
    }

    pub fn files(&self) -> u64 {
        self.entries().filter(|entry| entry.size.is_some()).count() as u64
    }

    pub fn bytes(&self) -> u64 {
        self.entries().filter_map(|entry| entry.size).sum()
    }

    /// A file that has changed so lately.
    pub fn changed_within(&self, time: Duration) -> Option<&Path> {
        let since = UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(time).as_nanos() as u64;
        self.found.iter().find(|(_, stamp)| stamp.changed_at >= since).map(|(entry, _)| &*entry.path.0)
    }

    /// The files and folders at its top that hold the most bytes, for a message.
    pub fn largest(&self) -> String {
        self.heaviest(|entry| entry.size.unwrap_or(0), units::size)
    }

    fn heaviest(&self, weight: fn(&Entry) -> u64, write: fn(u64) -> String) -> String {
        let mut tops = HashMap::<&OsStr, u64>::new();
        for entry in self.entries() {
            *tops.entry(entry.path.0.iter().next().unwrap_or_default()).or_default() += weight(entry);
        }
        let mut tops = Vec::from_iter(tops);
        tops.sort_unstable_by_key(|(name, weight)| (std::cmp::Reverse(*weight), *name));
        let named = tops
            .into_iter()
            .take(PATHS_NAMED)
            .map(|(name, weight)| format!("{} ({})", quoted(name.as_ref()), write(weight)));
        Vec::from_iter(named).join(", ")
    }

    /// `own` is the folder's entry, if it is taken.
    fn add_folder<C: Chooser>(
        &mut self,
        root: &mut Folder,
        chooser: &mut C,
        path: &Path,
        state: C::State,
        own: Option<Entry>,
    ) -> Result<(), Refusal> {
        let (folder, names) = match root.enter(path, false).and_then(|folder| Ok((folder, names_in(folder)?))) {
            Ok(read) => read,
            Err(error) => {
                self.note_fault(path, error);
                return Ok(());
            }
        };
        let Some(state) = chooser.enter(folder, path, &names, state)? else {
            self.leave_out(path);
            return Ok(());
        };
        own.map_or(Ok(()), |entry| self.add(entry, Stamp::default()))?;
        for name in names.iter().filter(|name| !name.as_bytes().starts_with(OWN_FILES.as_bytes())) {
            root.control.iter().try_for_each(|control| control.step())?;
            let inner = path.join(name);
            let found = root.enter(path, false).and_then(|folder| Ok(statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?));
            let found = match found
                .and_then(|found| check_path(&inner).map(|()| found).map_err(|it| io::Error::other(format!("it {it}"))))
            {
                Ok(found) => found,
                Err(error) => {
                    self.note_fault(&inner, error);
                    continue;
                }
            };
            let (kind, mode) = (FileType::from_raw_mode(found.st_mode), Some(found.st_mode & 0o777));
            let entry = |size, link, mode| Entry { path: Name(inner.clone()), size, link, mode };
            match (chooser.choose(&state, &inner, kind.is_dir()), kind) {
                (Choice::Take(state), FileType::Directory) => {
                    self.add_folder(root, chooser, &inner, state, Some(entry(None, None, mode)))?
                }
                (Choice::Search(state), FileType::Directory) => self.add_folder(root, chooser, &inner, state, None)?,
                (Choice::Take(_), FileType::RegularFile) => {
                    match C::CHECKS_ACCESS.then(|| root.enter(path, false).and_then(|folder| may_read(folder, name))) {
                        Some(Err(error)) => self.note_fault(&inner, error),
                        _ => self.add(entry(Some(found.st_size.unsigned_abs()), None, mode), Stamp::of(&found))?,
                    }
                }
                (Choice::Take(_), FileType::Symlink) => {
                    match root.enter(path, false).and_then(|folder| Ok(readlinkat(folder, name, Vec::new())?)) {
                        Ok(target) => {
                            let target = Name(OsString::from_vec(target.into_bytes()).into());
                            self.add(entry(None, Some(target), None), Stamp::of(&found))?
                        }
                        Err(error) => self.note_fault(&inner, error),
                    }
                }
                (Choice::Take(_), _) => self.special.extend((self.special.len() < PATHS_KEPT).then_some(inner)),
                (Choice::LeaveOut, _) => self.leave_out(&inner),
                (Choice::Search(_) | Choice::Skip, _) => {}
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: Entry, stamp: Stamp) -> Result<(), Refusal> {
        self.found.push((entry, stamp));
        if self.found.len() <= limits::TREE_ENTRIES {
            return Ok(());
        }
        let (most, fullest) = (limits::TREE_ENTRIES, self.heaviest(|_| 1, |count| text::count(count, "path")));
        Err(Refusal::new(
            "too_large",
            format!("it has more than {most} files and folders; of those, most are in {fullest}"),
        ))
    }

    fn leave_out(&mut self, path: &Path) {
        self.left_out.extend(path.to_str().filter(|_| self.left_out.len() < PATHS_KEPT).map(Into::into));
    }

    /// What has been deleted meanwhile is simply not there.
    fn note_fault(&mut self, path: &Path, error: io::Error) {
        if error.kind() != io::ErrorKind::NotFound && self.faults.len() < PATHS_KEPT {
            self.faults.push(fault("read", path, error));
        }
    }
}

impl Stamp {
    pub fn of(file: &Stat) -> Self {
        let nanos = |seconds: i64, nanos: u64| seconds.cast_unsigned().wrapping_mul(1_000_000_000).wrapping_add(nanos);
        Self {
            device: file.st_dev,
            inode: file.st_ino,
            size: file.st_size.unsigned_abs(),
            changed_at: nanos(file.st_ctime, file.st_ctime_nsec),
            modified_at: nanos(file.st_mtime, file.st_mtime_nsec),
        }
    }
}

fn names_in(folder: BorrowedFd) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(openat(folder, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        names.extend((name != "." && name != "..").then(|| name.to_owned()));
    }
    names.sort_unstable();
    Ok(names)
}

/// Kernels before 5.8 can't tell for another user, and then reading decides.
fn may_read(folder: BorrowedFd, name: &OsStr) -> io::Result<()> {
    match accessat(folder, name, Access::READ_OK, AtFlags::EACCESS) {
        Ok(()) | Err(Errno::NOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
