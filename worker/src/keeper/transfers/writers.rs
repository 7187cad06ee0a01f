//! Tells whether a checkpoint may be half written, by the files that its task has open. It reads only `/proc`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use fairq_files::quoted;

use crate::procs;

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
    open_file: Option<PathBuf>,
    /// The task had no say in the matter: it was killed, or its main process had already ended.
    was_cut_off: bool,
}

impl Writers {
    pub fn new(folder: PathBuf, is_in_container: bool) -> Self {
        Self { folder, is_in_container, signalled: Mutex::default() }
    }

    /// A file of the checkpoint that is open for writing now.
    pub fn open_file(&self) -> Option<PathBuf> {
        let processes = if self.is_in_container { procs::all() } else { procs::descendants(std::process::id() as i32) };
        let open = processes.iter().flat_map(|process| fs::read_dir(format!("/proc/{}/fd", process.pid))).flatten();
        // The mode of the link says how the file was opened.
        open.flatten().find_map(|link| {
            let file = fs::read_link(link.path()).ok()?.strip_prefix(&self.folder).ok()?.to_owned();
            (link.metadata().ok()?.mode() & 0o200 != 0).then_some(file)
        })
    }

    /// Call it just before the task gets this signal.
    pub fn note_signal(&self, signal: i32, has_exited: bool) {
        let mut signalled = self.signalled.lock().unwrap_or_else(PoisonError::into_inner);
        if !signalled.signals.contains(&signal) {
            signalled.signals.push(signal);
            (signalled.open_file, signalled.was_cut_off) = (self.open_file(), has_exited || signal == libc::SIGKILL);
        }
    }

    /// Why the checkpoint of a task that ended with this code can't be trusted.
    pub fn doubt(&self, exit_code: Option<i32>) -> Option<String> {
        let signalled = self.signalled.lock().unwrap_or_else(PoisonError::into_inner);
        match (exit_code, &signalled.open_file) {
            (code, Some(file)) if code != Some(0) || signalled.was_cut_off => {
                Some(format!("{} was open for writing when the task was stopped", quoted(file)))
            }
            (Some(code @ 129..=192), _) if !signalled.signals.contains(&(code - 128)) => {
                Some("a signal ended the task unawares".into())
            }
            (None, _) => Some("nobody knows how the task ended".into()),
            _ => None,
        }
    }
}
