//! Folders that tasks have filled.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

/// The disk space under `path`. Links are not followed.
pub fn size(path: &Path, metadata: &Metadata) -> u64 {
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        walk(path, |_, metadata| bytes += metadata.blocks() * 512);
    }
    bytes
}

/// Visits each entry below `root` before it is read, without following links.
fn walk(root: &Path, mut visit: impl FnMut(&Path, &Metadata)) {
    let mut folders = vec![root.to_path_buf()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            visit(&entry.path(), &metadata);
            folders.extend(metadata.is_dir().then(|| entry.path()));
        }
    }
}

pub fn remove(root: &Path) -> io::Result<()> {
    fs::remove_dir_all(root).or_else(|error| {
        // Root needs no unlocking, and must not follow a link that the directory's owner slips in.
        if rustix::process::geteuid().is_root() {
            return Err(error);
        }
        // Some tools, such as Go's, leave directories that can't be written.
        let unlock = |folder: &Path| drop(fs::set_permissions(folder, Permissions::from_mode(0o700)));
        unlock(root);
        walk(root, |path, metadata| {
            if metadata.is_dir() {
                unlock(path);
            }
        });
        fs::remove_dir_all(root)
    })
}
