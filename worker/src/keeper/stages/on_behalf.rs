//! Makes a file that a task asks for, and only where the task could have made it itself.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};

use super::Launch;

impl Launch<'_> {
    /// Opens a file to write, and makes its folders. The path is as the task sees it. Call it with the task's rights.
    pub(super) fn create(&self, path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let (flags, mode) = (flags | OFlags::WRONLY | OFlags::CREATE | OFlags::CLOEXEC, Mode::from_raw_mode(mode));
        let Some((settings, _)) = &self.container else {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            return Ok(openat(CWD, path, flags, mode)?.into());
        };
        let (root, rest) = match (path.strip_prefix(&self.scratch), settings.holder(path)) {
            (Ok(rest), _) => (&self.scratch, rest),
            (_, Some((mount, rest))) if !mount.read_only => (&mount.source, rest),
            _ => return Err(io::Error::other("it is in no folder that containers may write to")),
        };
        if rest.components().any(|part| part == Component::ParentDir) {
            return Err(io::Error::other("a container's file can't be named with `..`"));
        }
        // A link that a container has made would lead elsewhere on the host.
        let mut folder = OwnedFd::from(File::open(root)?);
        for part in rest.parent().into_iter().flatten() {
            let _ = mkdirat(&folder, part, Mode::from_raw_mode(0o777));
            folder = openat(&folder, part, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
        }
        Ok(openat(&folder, rest.file_name().unwrap_or_default(), flags | OFlags::NOFOLLOW, mode)?.into())
    }
}
