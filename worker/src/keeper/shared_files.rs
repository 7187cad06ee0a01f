//! The files that a tree has made in `/dev/shm`. They take memory that none of its processes shows.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use crate::procs::{self, Stat};

const FOLDER: &str = "/dev/shm";
const MOST_FILES: usize = 1000;

pub struct SharedFiles {
    since: SystemTime,
    known: BTreeSet<PathBuf>,
}

impl SharedFiles {
    pub fn new() -> Self {
        // A file's times are of a coarser clock.
        Self { since: SystemTime::now() - crate::clock::ms(20), known: BTreeSet::new() }
    }

    /// The size of those that it has been seen writing. It looks for more only if the folder holds more than `notable`.
    pub fn bytes(&mut self, processes: &[Stat], notable: u64) -> u64 {
        if rustix::fs::statvfs(FOLDER).is_ok_and(|disk| (disk.f_blocks - disk.f_bfree) * disk.f_frsize > notable) {
            let written = processes.iter().flat_map(|it| procs::open_files(it.pid, written_file));
            let room = MOST_FILES.saturating_sub(self.known.len());
            self.known.extend(written.filter(|path| path.starts_with(FOLDER)).take(room));
        }
        let mut bytes = 0;
        self.known.retain(|path| {
            let own = fs::symlink_metadata(path).ok().filter(|found| found.created().is_ok_and(|at| at >= self.since));
            own.map(|found| bytes += found.blocks() * 512).is_some()
        });
        bytes
    }
}

fn written_file(link: fs::DirEntry) -> std::io::Result<Option<PathBuf>> {
    // A link's mode tells how its file was opened.
    let is_written = link.metadata().is_ok_and(|found| found.mode() & 0o200 != 0);
    is_written.then(|| fs::read_link(link.path())).transpose()
}
