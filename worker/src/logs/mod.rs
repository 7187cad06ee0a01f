//! One stream of a task's output, on disk. The keeper writes it, and the daemon reads it.
//!
//! The first half of the cap goes, unchanged, into the stream's own file. What follows goes into
//! parts of a quarter each, of which the last two are kept, as `.older` and `.latest`. A part's
//! first line says at which offset it starts, so offsets count every byte that the task wrote.

mod output_file;
mod reader;
mod writer;

use std::path::{Path, PathBuf};

use fairq_common::protocol::Stream;

pub use self::output_file::OutputFile;
pub use self::reader::read;
pub use self::writer::Writer;
use crate::state::StateDir;

const OLDER: &str = "older";
const LATEST: &str = "latest";
const PART_HEADER: &str = "[fairq: this part starts at byte ";

/// `attempt` is from [`crate::state::attempt_name`].
pub fn path(state: &StateDir, attempt: &str, stream: Stream) -> PathBuf {
    state.logs().join(attempt).with_added_extension(if stream == Stream::Stdout { "stdout" } else { "stderr" })
}

fn part(path: &Path, which: &str) -> PathBuf {
    path.with_added_extension(which)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAP: u64 = 64 << 10;

    fn noise(length: usize) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(1);
        (0..length).map(|_| rng.u8(..)).collect()
    }

    fn written(bytes: &[u8]) -> (tempfile::TempDir, PathBuf) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("1.0.1.0.stdout");
        let mut writer = Writer::new(path.clone(), CAP);
        bytes.chunks(7001).for_each(|chunk| writer.write(chunk));
        let tail = writer.take_tail();
        assert_eq!((tail.size, &*tail.bytes), (bytes.len() as u64, &bytes[bytes.len().saturating_sub(2048)..]));
        (dir, path)
    }

    fn read_from(path: &Path, mut offset: u64) -> (Vec<u8>, u64) {
        let mut all = Vec::new();
        loop {
            let (start, bytes) = read(path, offset).unwrap();
            assert!(start >= offset);
            if bytes.is_empty() {
                return (all, offset);
            }
            offset = start + bytes.len() as u64;
            all.extend(bytes);
        }
    }

    #[test]
    fn output_up_to_the_cap_comes_back_unchanged() {
        for length in [0, 1, CAP / 2, CAP / 2 + 1, CAP * 3 / 4, CAP] {
            let bytes = noise(length as usize);
            let (dir, path) = written(&bytes);
            assert!(read_from(&path, 0) == (bytes, length), "{length}");
            assert_eq!(dir.path().read_dir().unwrap().count() == 0, length == 0);
        }
    }

    #[test]
    fn beyond_the_cap_the_middle_is_cut_and_the_mark_counts_it_from_any_offset() {
        let bytes = noise(1_000_000);
        let (dir, path) = written(&bytes);
        let stored: u64 = dir.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(stored <= CAP + 100, "{stored}");
        let oldest_kept = (1_000_000 / (CAP / 4) - 1) * (CAP / 4);
        for offset in [0, CAP / 2, 500_000, oldest_kept - 1] {
            let (all, end) = read_from(&path, offset);
            let head = (CAP / 2).saturating_sub(offset) as usize;
            let mark_end = head + all[head..].windows(2).position(|pair| pair == b"]\n").unwrap() + 2;
            let cut = bytes.len() - offset as usize - head - all[mark_end..].len();
            assert_eq!(all[..head], bytes[offset as usize..][..head]);
            assert_eq!(all[head..mark_end], *format!("\n[fairq: {cut} bytes of output were cut here]\n").as_bytes());
            assert!(end == 1_000_000 && bytes.ends_with(&all[mark_end..]) && all[mark_end..].len() > 16_000);
        }
    }

    #[test]
    fn a_full_disk_is_named_and_the_tail_survives() {
        let mut writer = Writer::new("/dev/full".into(), CAP);
        writer.write(b"last words");
        let fault = writer.fault().unwrap().to_string();
        assert!(fault.contains("/dev/full") && fault.contains("No space left"), "{fault}");
        assert_eq!(writer.take_tail().bytes, b"last words");
    }
}
