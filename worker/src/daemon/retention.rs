//! A thread that keeps logs and scratch within their retention and their caps.
//!
//! What belongs to a running task counts towards a cap but is never deleted, and neither is
//! anything that the worker did not name.

use std::collections::BinaryHeap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io, thread};

use super::Live;
use crate::clock::{self, ms};
use crate::state::{self, StateDir};
use crate::{Options, trees};

const SHORTEST_PAUSE: Duration = ms(2000);
/// The pause after a pass is this many times as long as the pass took.
const IDLE_FACTOR: u32 = 100;
const LONGEST_PAUSE: Duration = ms(600_000);
/// A pass holds at most this many names, which bounds its memory when there are millions of logs.
const MOST_AT_ONCE: usize = 50_000;
const DELETING: &str = "deleting";

struct Folder {
    path: PathBuf,
    cap: u64,
    retention: Duration,
    live: Live,
}

pub fn start(state: &StateDir, options: &Options, live: Live) -> io::Result<()> {
    let folders = [(state.logs(), options.max_logs), (state.scratch(), options.max_scratch)]
        .map(|(path, cap)| Folder { path, cap, retention: ms(options.retention), live: live.clone() });
    let work = move || {
        loop {
            let began_at = clock::now();
            for folder in &folders {
                while folder.prune() == MOST_AT_ONCE {}
            }
            thread::sleep(((clock::now() - began_at) * IDLE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        }
    };
    thread::Builder::new().name("fairq-retention".into()).spawn(work).map(drop)
}

impl Folder {
    /// Deletes the oldest entries, as far as needed, and says how many.
    fn prune(&self) -> usize {
        let (mut oldest, mut total) = (BinaryHeap::new(), 0);
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
            let Some(owner) = state::owner_of(&name) else { continue };
            // This is asked after the entry was seen: an owner is live before its first file exists. The
            // age is read after that, since a task's end renews it.
            let is_live = self.live.borrow().contains(&owner);
            let bytes = trees::size(&entry.path(), &metadata);
            total += bytes;
            if !is_live && let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified()) {
                oldest.push((if name.ends_with(DELETING) { SystemTime::UNIX_EPOCH } else { modified }, name, bytes));
            }
            if oldest.len() > MOST_AT_ONCE {
                oldest.pop();
            }
        }
        let mut deleted = 0;
        for (modified, name, bytes) in oldest.into_sorted_vec() {
            if total <= self.cap && modified.elapsed().unwrap_or_default() < self.retention {
                break;
            }
            match delete(&self.path.join(&name)) {
                Ok(()) => (total, deleted) = (total - bytes, deleted + 1),
                Err(error) => tracing::debug!("can't delete {name} in {}: {error}", self.path.display()),
            }
        }
        deleted
    }
}

fn delete(path: &Path) -> io::Result<()> {
    if !fs::symlink_metadata(path)?.is_dir() {
        return fs::remove_file(path);
    }
    // It is renamed first, or a keeper could take it as its spare while it is being emptied.
    let renamed = if path.extension().is_some_and(|end| end == DELETING) {
        path.into()
    } else {
        path.with_added_extension(DELETING)
    };
    fs::rename(path, &renamed)?;
    trees::remove(&renamed)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use fairq_common::protocol::Token;
    use tokio::sync::watch;

    use super::*;

    /// Prunes directories of about 1 MiB, which are 1 to 4 hours old, and says which are left.
    fn left(cap_mib: f64, retention_minutes: u64, running: &[u64]) -> Vec<u64> {
        let dir = tempfile::tempdir().unwrap();
        let path = |age| dir.path().join(state::attempt_name(1, 0, 1, Token(age)));
        fs::write(dir.path().join("notes.txt"), "not the worker's").unwrap();
        for age in 1..=4 {
            fs::create_dir_all(path(age).join("deep")).unwrap();
            fs::write(path(age).join("deep/data"), (0..1 << 20).map(|_| fastrand::u8(..)).collect::<Vec<_>>()).unwrap();
            std::os::unix::fs::symlink(dir.path(), path(age).join("link")).unwrap();
            fs::File::open(path(age)).unwrap().set_modified(SystemTime::now() - ms(age * 3_600_000)).unwrap();
        }
        let (_sender, live) = watch::channel(running.iter().copied().map(Token).collect::<HashSet<_>>());
        let (cap, retention) = ((cap_mib * 1048576.0) as u64, ms(retention_minutes * 60_000));
        Folder { path: dir.path().into(), cap, retention, live }.prune();
        assert!(dir.path().join("notes.txt").exists());
        (1..=4).filter(|age| path(*age).exists()).collect()
    }

    #[test]
    fn the_oldest_go_first_but_never_a_running_tasks() {
        assert_eq!(left(9.0, 600, &[]), [1, 2, 3, 4]);
        assert_eq!(left(2.5, 600, &[]), [1, 2]);
        assert_eq!(left(2.5, 600, &[4]), [1, 4]);
        assert_eq!(left(9.0, 90, &[3]), [1, 3]);
        assert_eq!(left(0.1, 1, &[2, 3]), [2, 3]);
    }
}
