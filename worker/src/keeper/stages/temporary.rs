//! The stage that gives a process a temporary folder, which goes with it. Its path is short, since Python puts
//! sockets there. One that its task left empty serves the same account's next.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, io};

use fairq_common::protocol::End;
use nix::unistd::geteuid;

use super::Launch;
use crate::keeper::workspace::Workspace;
use crate::{host_fault, state};

const MODE: u32 = 0o700;
const RESULT_FILE: &str = ".fairq-result.json";

pub struct TemporaryFolder {
    pub path: PathBuf,
    inode: u64,
}

/// A container has a `/tmp` of its own, and leaves its result in scratch.
pub fn make(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    if launch.container.is_some() {
        launch.result_file = launch.scratch.join(RESULT_FILE);
        return Ok(());
    }
    let owner = workspace.account.as_ref().map_or_else(geteuid, |account| account.uid).as_raw();
    let is_as_new = |folder: &TemporaryFolder| {
        let found = fs::symlink_metadata(&folder.path);
        found.is_ok_and(|found| (found.ino(), found.uid(), found.mode() & 0o7777) == (folder.inode, owner, MODE))
    };
    if !workspace.temporary.as_ref().is_some_and(is_as_new) {
        remove(workspace);
        // The worker's own TMPDIR may be closed to other accounts, and a host may have no /tmp to write in.
        let usual = if workspace.account.is_some() { "/tmp".into() } else { env::temp_dir() };
        let made = make_in(&usual, workspace).or_else(|_| make_in(&workspace.state.files(), workspace));
        workspace.temporary = Some(made.map_err(|error| host_fault::file(&workspace.state.files(), &error))?);
    }
    launch.result_file = workspace.temporary.iter().map(|folder| folder.path.join(RESULT_FILE)).collect();
    Ok(())
}

fn make_in(parent: &Path, workspace: &Workspace) -> io::Result<TemporaryFolder> {
    let (path, link) =
        (parent.join(format!("fairq-{:08x}", fastrand::u32(..))), workspace.state.temporary_link(workspace.id));
    DirBuilder::new().mode(MODE).create(&path)?;
    let folder = File::open(&path)?;
    let kept = state::in_folder(&link, || symlink(&path, &link));
    kept.and_then(|()| workspace.account.iter().try_for_each(|account| account.own(&folder)))
        .inspect_err(|_| _ = fs::remove_dir(&path))?;
    Ok(TemporaryFolder { inode: folder.metadata()?.ino(), path })
}

/// Call it when the task's processes are gone.
pub fn release(workspace: &mut Workspace) {
    let is_empty = |folder: &TemporaryFolder| fs::read_dir(&folder.path).is_ok_and(|mut all| all.next().is_none());
    if !workspace.temporary.as_ref().is_some_and(is_empty) {
        remove(workspace);
    }
}

fn remove(workspace: &mut Workspace) {
    if workspace.temporary.take().is_some() {
        workspace.state.remove_temporary_folder(workspace.id);
    }
}
