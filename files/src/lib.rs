//! Moves folders to and from fairq's file store, for the command line and for workers. It has no stable API.
//!
//! Up: a [`Listing`] of a [`Folder`] is cut into an [`Upload`], which sends what the [`Store`] lacks.
//! Down: [`Unpacking`] writes a tree into a folder.
//!
//! Everything here blocks. Only the calling thread touches files, so it may have taken a task's rights.

mod folder;
mod listing;
mod patterns;
mod remembered;
mod snapshot;
mod store;
mod unpack;
mod upload;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use fairq_common::{Refusal, text, units};

pub use self::folder::Folder;
pub use self::listing::Listing;
pub use self::patterns::Patterns;
pub use self::remembered::Remembered;
pub use self::snapshot::snapshot;
pub use self::store::{Control, Store};
pub use self::unpack::{Keep, Unpacking};
pub use self::upload::{CHANGED, Reading, Upload};

/// The start of the names of fairq's own files in a task's directory, which are never collected.
const OWN_FILES: &str = ".fairq-";
const RESERVE: u64 = 256 << 20;

/// A path as a message quotes it.
pub fn quoted(path: &Path) -> String {
    text::shorten(&path.to_string_lossy(), 300)
}

/// Starts writing this part of a file to the disk. Gigabytes that go there at once would hold up every sync on the host.
pub fn write_behind(file: &File, offset: u64, length: u64) {
    let _ = rustix::fs::fadvise(file, offset, std::num::NonZero::new(length), rustix::fs::Advice::DontNeed);
}

/// Fails unless the disk of this file or folder can take so many bytes, and keep some for others.
fn check_room(place: impl AsFd, bytes: u64) -> Result<(), Refusal> {
    let Some(disk) = rustix::fs::fstatvfs(place).ok().filter(|disk| disk.f_blocks > 0) else { return Ok(()) };
    let [free, size] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
    match free.saturating_sub(RESERVE.min(size / 16)) {
        room if room >= bytes => Ok(()),
        room => {
            let [bytes, room] = [bytes, room].map(units::size);
            Err(Refusal::new("file_error", format!("the files take {bytes}, and the disk has room for only {room}")))
        }
    }
}

/// `verb` continues "can't".
fn fault(verb: &str, path: &Path, error: impl Into<std::io::Error>) -> Refusal {
    let path = if path.as_os_str().is_empty() { "the folder".into() } else { quoted(path) };
    Refusal::new("file_error", format!("can't {verb} {path}: {}", error.into()))
}
