//! A folder that nothing can lead out of. Each step of a path is opened by itself, and no link is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, mkdirat, openat, renameat, statat};
use rustix::io::Errno;

use crate::Control;

const STEP: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Folder {
    root: OwnedFd,
    /// The folder below it that was last used, since the next path is usually in it too.
    last: Option<(PathBuf, OwnedFd)>,
    /// It follows the listings of this folder, which take long on a network's disk.
    pub control: Option<Arc<Control>>,
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

impl Folder {
    /// The path of the folder itself may have links.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { root: rustix::fs::open(path, STEP, Mode::empty())?, last: None, control: None })
    }

    /// With `makes`, the folders on the way are made where they are missing.
    pub fn below(&self, path: &Path, makes: bool) -> io::Result<Self> {
        let mut root = self.root.try_clone()?;
        for part in path.components().filter(|part| *part != Component::CurDir) {
            let Component::Normal(name) = part else { return Err(io::Error::other("it leads out of the folder")) };
            root = step(root.as_fd(), name, makes)?;
        }
        Ok(Self { root, last: None, control: None })
    }

    /// Renames something below it, within its folder.
    pub fn rename(&mut self, path: &Path, new_name: &OsStr) -> io::Result<()> {
        let (parent, name) = self.parent(path, false)?;
        Ok(renameat(parent, name, parent, new_name)?)
    }

    pub(crate) fn enter(&mut self, path: &Path, makes: bool) -> io::Result<BorrowedFd<'_>> {
        let entered = match self.last.take() {
            Some((last, folder)) if last.as_os_str() == path.as_os_str() => (last, folder),
            _ => (path.into(), self.below(path, makes)?.root),
        };
        Ok(self.last.insert(entered).1.as_fd())
    }

    /// The folder that holds a path, and the path's name in it.
    pub(crate) fn parent<'a>(&mut self, path: &'a Path, makes: bool) -> io::Result<(BorrowedFd<'_>, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.enter(parent, makes)?, name))
    }

    pub(crate) fn read(&mut self, path: &Path) -> io::Result<File> {
        let (parent, name) = self.parent(path, false)?;
        read_in(parent, name)
    }
}

/// A pipe that has taken a file's place must not make this wait.
pub(crate) fn read_in(folder: BorrowedFd, name: &OsStr) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

fn step(folder: BorrowedFd, name: &OsStr, makes: bool) -> io::Result<OwnedFd> {
    let open = || openat(folder, name, STEP | OFlags::NOFOLLOW, Mode::empty());
    match open() {
        Err(Errno::NOENT) if makes => match mkdirat(folder, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => Ok(open()?),
            Err(error) => Err(error.into()),
        },
        Err(Errno::NOTDIR | Errno::LOOP) => {
            let found = statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            let what = match FileType::from_raw_mode(found.st_mode) {
                FileType::Symlink => "a link, which is not followed",
                _ => "not a folder",
            };
            Err(io::Error::new(io::ErrorKind::NotADirectory, format!("{} is {what}", name.display())))
        }
        opened => Ok(opened?),
    }
}
