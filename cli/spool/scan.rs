//! Finds the files of a spool folder. Paths are relative to its root, and start with the user.

use std::cmp::Ordering;
use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use fairq_common::text;

#[derive(Default)]
pub struct Scan {
    /// In natural order.
    pub without_results: Vec<String>,
    pub problems: BTreeSet<String>,
}

pub fn scan(root: &Path, patterns: &[String]) -> Scan {
    let mut scan = Scan::default();
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        // Half a listing could show a file without its results, so a folder counts whole or not at all.
        match fs::read_dir(root.join(&folder)).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
            Ok(entries) => folders.extend(scan.folder(root, &folder, &entries, patterns)),
            Err(error) => drop(scan.problems.insert(format!("{:?} is skipped: {error}", root.join(&folder)))),
        }
    }
    scan.without_results.sort_by(|a, b| natural(a, b));
    scan
}

enum Kind {
    Folder,
    Job,
    Other,
}

impl Scan {
    /// Returns the folders in it, each with a closing slash.
    fn folder(&mut self, root: &Path, folder: &str, entries: &[DirEntry], patterns: &[String]) -> Vec<String> {
        let (mut folders, mut jobs, mut results) = (Vec::new(), Vec::new(), BTreeSet::new());
        for entry in entries {
            let name = entry.file_name().to_string_lossy().into_owned();
            let path = format!("{folder}{name}");
            if name.ends_with(".out") {
                results.insert(path);
            } else if !name.starts_with('.') {
                match kind(root, entry, patterns.iter().any(|pattern| text::matches(pattern, &name))) {
                    Ok(Kind::Folder) => folders.push(path + "/"),
                    Ok(Kind::Job) if folder.is_empty() => self.skip(&path, "it is in no user's folder"),
                    Ok(Kind::Job) => jobs.push(path),
                    Ok(Kind::Other) => {}
                    Err(error) => self.skip(&path, &error.to_string()),
                }
            }
        }
        jobs.sort();
        let mut owners = HashMap::new();
        for job in jobs {
            let out = results_of(&job);
            match owners.get(&out) {
                Some(first) => self.skip(&job, &format!("its results would share {out:?} with {first:?}")),
                None => {
                    self.without_results.extend((!results.contains(&out)).then(|| job.clone()));
                    owners.insert(out, job);
                }
            }
        }
        folders
    }

    fn skip(&mut self, path: &str, cause: &str) {
        self.problems.insert(format!("{path:?} is skipped: {cause}"));
    }
}

fn kind(root: &Path, entry: &DirEntry, matches: bool) -> io::Result<Kind> {
    let mut kind = entry.file_type()?;
    if kind.is_symlink() && (matches || entry.path().is_dir()) {
        let target = entry.path().canonicalize()?;
        if !target.starts_with(root.canonicalize()?) {
            return Err(io::Error::other("it is a link that leaves the spool folder"));
        }
        kind = target.metadata()?.file_type();
        if kind.is_dir() {
            return Err(io::Error::other("it is a link to a folder, whose files run under their own names"));
        }
    }
    match (kind.is_dir(), kind.is_file() && matches) {
        (false, false) => Ok(Kind::Other),
        _ if entry.file_name().to_str().is_none() => Err(io::Error::other("its name is not UTF-8")),
        (true, _) => Ok(Kind::Folder),
        _ => Ok(Kind::Job),
    }
}

pub fn user_of(path: &str) -> &str {
    path.split_once('/').map_or(path, |(user, _)| user)
}

/// `ana/disk.mx3` has `ana/disk.out`.
pub fn results_of(path: &str) -> String {
    Path::new(path).with_extension("out").to_string_lossy().into_owned()
}

/// Changes whenever a file does.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp([i64; 6]);

impl Stamp {
    pub fn of(path: &Path) -> io::Result<Self> {
        // NFS caches a file's attributes, and asks the server again when it is opened.
        let flags = rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, rustix::fs::Mode::empty())?).metadata()?;
        let (inode, size) = (file.ino().cast_signed(), file.size().cast_signed());
        Ok(Self([inode, size, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()]))
    }
}

/// Folder by folder, with `run2` before `run10`.
fn natural(a: &str, b: &str) -> Ordering {
    fn key(name: &str) -> Vec<(Vec<u8>, usize, &[u8])> {
        let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| match run[0].is_ascii_digit() {
            true => {
                let digits = &run[run.iter().take_while(|digit| **digit == b'0').count()..];
                (vec![b'0'], digits.len(), digits)
            }
            false => (run.to_ascii_lowercase(), 0, &[][..]),
        })
        .collect()
    }
    a.split('/').map(|name| (key(name), name)).cmp(b.split('/').map(|name| (key(name), name)))
}

#[test]
fn numbers_in_names_sort_by_value() {
    let sorted = ["Ana/z", "ana/1.x", "ana/a2/b.x", "ana/a10.x", "ana/Run2.x", "ana/run09.x", "ana/run10.x", "bo/0.x"];
    let mut names = sorted;
    names.reverse();
    names.sort_by(|a, b| natural(a, b));
    assert_eq!(names, sorted);
}
