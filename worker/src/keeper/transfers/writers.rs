//! Tells whether a checkpoint may be half written, by the files that its task has open. It reads only `/proc`.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{fs, io};

use fairq_files::{Listing, quoted};

use crate::procs;

/// A task that fails by itself this soon after a write may have failed in that write.
const LAST_MOMENTS: Duration = Duration::from_secs(5);

pub struct Writers {
    folder: PathBuf,
    /// A container's processes are not below the keeper.
    is_in_container: bool,
    signalled: Mutex<Signalled>,
}

#[derive(Default)]
struct Signalled {
    signals: Vec<i32>,
    /// What was open for writing at the latest of them.
    open_files: Vec<PathBuf>,
}

impl Writers {
    pub fn new(folder: PathBuf, is_in_container: bool) -> Self {
        Self { folder, is_in_container, signalled: Mutex::default() }
    }

    /// The files of the checkpoint that are open for writing now. A log that is only appended to is always whole.
    pub fn open_files(&self) -> Vec<PathBuf> {
        let processes = if self.is_in_container { procs::all() } else { procs::descendants(std::process::id() as i32) };
        let written = |link: fs::DirEntry| {
            let file = fs::read_link(link.path())?;
            let Ok(file) = file.strip_prefix(&self.folder) else { return Ok(None) };
            let facts = fs::read_to_string(link.path().with_file_name("../fdinfo").join(link.file_name()))?;
            let flags = facts.lines().find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
            let is_written = |flags: &i32| flags & libc::O_ACCMODE != libc::O_RDONLY && flags & libc::O_APPEND == 0;
            io::Result::Ok(flags.filter(is_written).map(|_| file.to_owned()))
        };
        processes.iter().flat_map(|it| procs::open_files(it.pid, written)).collect()
    }

    /// Call it just before the task gets this signal.
    pub fn note_signal(&self, signal: i32) {
        let mut signalled = self.signalled.lock().unwrap_or_else(PoisonError::into_inner);
        // KILL is repeated, and only the first finds the files as the task left them.
        if signal != libc::SIGKILL || !signalled.signals.contains(&signal) {
            signalled.signals.retain(|earlier| *earlier != signal);
            signalled.signals.push(signal);
            signalled.open_files = self.open_files();
        }
    }

    /// Why these files of a task that ended with this code can't be trusted.
    pub fn doubt(&self, listing: &Listing, exit_code: Option<i32>) -> Option<String> {
        let signalled = self.signalled.lock().unwrap_or_else(PoisonError::into_inner);
        // A handler may exit with 0 in the middle of a write. Only a file that has been renamed since was finished.
        if let Some(file) = listing.entries().map(|entry| &entry.path.0).find(|it| signalled.open_files.contains(it)) {
            return Some(format!("{} was open for writing when the task was stopped", quoted(file)));
        }
        let was_asked = match exit_code {
            Some(0) => true,
            Some(code @ 129..=192) => signalled.signals.contains(&(code - 128)),
            Some(_) => !signalled.signals.is_empty(),
            None => false,
        };
        let file = listing.changed_within(LAST_MOMENTS).filter(|_| !was_asked)?;
        Some(format!("the task failed just after a write to {}", quoted(file)))
    }
}
