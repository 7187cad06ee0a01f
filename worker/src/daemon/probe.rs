//! Tries whether the host has what tasks need. Any of this may block.
//!
//! Its messages are public, so they name the worker's folders and never a path.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use crate::account::RunAs;
use crate::host_fault;
use crate::state::{self, StateDir};

/// A thorough probe wants this many reserves, which keeps a host from going in and out with each task.
const MARGIN: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Depth {
    /// It only asks how full the disks are.
    Quick,
    /// It also writes files and starts processes.
    Thorough,
}

/// What is wrong, in words that follow the worker's name.
#[derive(Debug)]
pub enum Finding {
    Disk(String),
    Processes(String),
}

pub fn probe(state: &StateDir, run_as: Option<&RunAs>, depth: Depth) -> Option<Finding> {
    let folders = [state.logs(), state.scratch(), state.files(), state.runs(), state.keepers()];
    let on_disk = folders.iter().find_map(|folder| {
        let error = check_folder(folder, depth).err().filter(host_fault::is_disk_fault)?;
        let name = folder.file_name()?.display();
        Some(match host_fault::is_shortage(&error) {
            true => Finding::Processes(format!("it can't open files: {error}")),
            false => Finding::Disk(format!("it can't write to {name}/ in its state directory: {error}")),
        })
    });
    on_disk.or_else(|| {
        (depth == Depth::Thorough).then(|| host_fault::check_processes(run_as).err().map(Finding::Processes)).flatten()
    })
}

fn check_folder(folder: &Path, depth: Depth) -> io::Result<()> {
    if depth == Depth::Thorough {
        let path = folder.join("probe");
        let write = || state::private_file().write(true).truncate(true).open(&path)?.write_all(&[1; 4096]);
        let written = state::in_folder(&path, write);
        let _ = fs::remove_file(&path);
        written?;
    }
    host_fault::check_room(folder, if depth == Depth::Thorough { MARGIN } else { 1 })
}
