//! The stage that makes a scratch directory. One that its task left empty is renamed for the next,
//! which costs far less than removing it and making another.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use fairq_common::protocol::End;

use super::Launch;
use crate::account::Account;
use crate::keeper::workspace::Workspace;
use crate::{host_fault, state};

/// A container always gets scratch, and a process only if it runs there.
pub fn make(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let path = &launch.scratch;
    if launch.cwd != *path && launch.container.is_none() {
        return Ok(());
    }
    let made = match &workspace.account {
        Some(account) => workspace.scratch.make_for(path, account),
        None => workspace.scratch.make(path),
    };
    made.map_err(|error| host_fault::file(path, &error))
}

#[derive(Default)]
pub struct Scratch {
    in_use: Option<PathBuf>,
    spare: Option<PathBuf>,
    /// The mode that a new directory has here.
    mode: u32,
    /// `in_use` belongs to another account.
    is_lent: bool,
}

impl Scratch {
    fn make(&mut self, path: &Path) -> io::Result<()> {
        if self.spare.take().is_none_or(|spare| fs::rename(spare, path).is_err()) {
            state::in_folder(path, || fs::create_dir(path))?;
            self.mode = fs::metadata(path)?.mode();
        }
        self.in_use = Some(path.into());
        Ok(())
    }

    /// This never uses the spare, which another account may still have open.
    fn make_for(&mut self, path: &Path, account: &Account) -> io::Result<()> {
        state::in_folder(path, || DirBuilder::new().mode(0o700).create(path))?;
        (self.in_use, self.is_lent) = (Some(path.into()), true);
        path.parent().map_or(Ok(()), state::allow_traversal)?;
        account.own(File::open(path)?)
    }

    /// Call it when the task's processes are gone.
    pub fn release(&mut self) {
        let Some(path) = self.in_use.take() else { return };
        if self.is_lent {
            return fs::remove_dir(&path).unwrap_or_else(|_not_empty| state::touch(&path));
        }
        let is_as_new = fs::symlink_metadata(&path).is_ok_and(|found| found.mode() == self.mode)
            && fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none());
        if is_as_new {
            self.spare = Some(path);
        } else {
            state::touch(&path);
        }
    }

    pub fn remove_spare(&mut self) {
        if let Some(spare) = self.spare.take() {
            let _ = fs::remove_dir(spare);
        }
    }
}
