//! Which errors are the host's fault, and not the job's.
//!
//! A task that one of them keeps from starting ends as [`End::Faulted`] without a start time. The
//! scheduler then places it again at no cost to the job, and the daemon takes the worker out.

use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use fairq_common::Reason;
use fairq_common::protocol::End;
use fairq_common::reason::Code;
use rustix::fs::{StatVfsMountFlags, statvfs};

use crate::account::{Account, RunAs};
use crate::clock::ms;

/// A state directory that doesn't answer for this long counts as hung.
pub const HANG: Duration = ms(10_000);
/// A disk counts as full with less than this free, or a sixteenth of its size if that is less.
const RESERVE_BYTES: u64 = 1 << 20;
const RESERVE_INODES: u64 = 8;
/// A healthy host can start this many more processes at once.
const SPARE_PROCESSES: usize = 4;

/// Whether the host has run out of processes, descriptors or memory.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

/// Whether an error in the state directory is one to wait out. A file that somebody has put in the
/// place of a folder is not: it fails the task, with a message that names it.
pub fn is_disk_fault(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::NotADirectory
}

/// The end of a task for which the keeper could not make a pipe, a socket or a process of its own.
pub fn process(error: io::Error) -> End {
    End::Faulted(Reason::new(Code::SpawnFailed, format!("can't prepare a process: {error}")))
}

/// The end of a task for which the keeper could not make a file or a folder.
pub fn file(path: &Path, error: &io::Error) -> End {
    let reason = Reason::new(Code::ScratchFailed, format!("can't create {}: {error}", path.display()));
    if is_disk_fault(error) { End::Faulted(reason) } else { End::Failed(reason) }
}

/// Fails if a folder's disk is read-only, or has less free than this many reserves.
pub fn check_room(folder: &Path, reserves: u64) -> io::Result<()> {
    let disk = match statvfs(folder) {
        // A folder that somebody has deleted is made again when it is needed.
        Err(rustix::io::Errno::NOENT) => return Ok(()),
        disk => disk?,
    };
    if disk.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(rustix::io::Errno::ROFS.into());
    }
    // Root may use the blocks that are reserved for it. A file system without a limit gives totals of 0.
    let free_blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    let [free, size] = [free_blocks, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    let is_full = free < reserves * RESERVE_BYTES.min(size / 16)
        || disk.f_ffree < reserves * RESERVE_INODES.min(disk.f_files / 16);
    if is_full { Err(rustix::io::Errno::NOSPC.into()) } else { Ok(()) }
}

/// Starts a few shells, with as many pipes as tasks have, under the account that all tasks share. The
/// error is public, and in words that follow the worker's name. This may block.
pub fn check_processes(run_as: Option<&RunAs>) -> Result<(), String> {
    let account = match run_as {
        Some(RunAs::User(name)) => {
            Account::named(name).map_err(|error| format!("it can't look up the account {name}: {error}"))?
        }
        _ => None,
    };
    let start = || {
        let mut command = Command::new("/bin/sh");
        command.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        account.as_ref().map_or(Ok(()), |account| account.take_over(&mut command, Path::new("/")))?;
        command.spawn()
    };
    let shells: Vec<io::Result<Child>> = (0..SPARE_PROCESSES).map(|_| start()).collect();
    let mut result = Ok(());
    for shell in shells {
        match shell {
            // Any task of that account could have suspended it, so it is not left to end by itself.
            Ok(mut shell) => _ = shell.kill().and_then(|()| shell.wait()),
            Err(error) if is_shortage(&error) => {
                result = Err(format!("it can't start processes: {error}"));
            }
            Err(_) => {}
        }
    }
    result
}
