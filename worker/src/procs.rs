//! The host's processes, as `/proc` shows them. Any of them may end while it is being read.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::DirEntryExt;

use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Pid, Signal, kill_process};

#[derive(Clone, Debug, PartialEq)]
pub struct Stat {
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// With `pid`, it names one process for good.
    pub started: u64,
    /// It holds nothing, and only waits to be reaped.
    pub is_dead: bool,
    /// Its own, and that of the children it has reaped.
    pub cpu_ms: u64,
    /// In bytes. It counts shared pages in full.
    pub resident: u64,
}

impl Stat {
    pub fn read(pid: i32) -> Option<Self> {
        let mut bytes = [0; 1024];
        let length = File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut bytes).ok()?;
        let fields = stat_fields(&bytes[..length])?;
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        Some(Self {
            pid,
            parent: number(4)? as i32,
            group: number(5)? as i32,
            session: number(6)? as i32,
            started: number(22)?,
            is_dead: matches!(fields[0], "Z" | "X") && number(20)? <= 1,
            cpu_ms: (14..=17).map(number).sum::<Option<u64>>()? * 1000 / clock_ticks_per_second(),
            resident: number(24)? * page_size() as u64,
        })
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Its part of the memory that the kernel can't drop: a page that three processes share
    /// counts a third, and mapped files don't count. Far slower to read than `resident`.
    pub fn proportional_memory(&self) -> u64 {
        let text = match fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid)) {
            Ok(text) => text,
            Err(_) => return Self::read(self.pid).map_or(0, |still_there| still_there.resident),
        };
        let bytes = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name))?;
            Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
        };
        bytes("Pss_Anon:").map(|anon| anon + bytes("Pss_Shmem:").unwrap_or(0)).or(bytes("Pss:")).unwrap_or(0)
    }

    /// Whether it was started with this `NAME=VALUE`.
    pub fn has_variable(&self, entry: &str) -> bool {
        fs::read(format!("/proc/{}/environ", self.pid))
            .is_ok_and(|bytes| bytes.split(|byte| *byte == 0).any(|found| found == entry.as_bytes()))
    }
}

/// The fields of a `stat` file from the third on. The second is a name, which may hold anything.
pub fn stat_fields(stat: &[u8]) -> Option<Vec<&str>> {
    let after_name = stat.iter().rposition(|byte| *byte == b')')? + 1;
    Some(str::from_utf8(&stat[after_name..]).ok()?.split_ascii_whitespace().collect())
}

pub fn all() -> Vec<Stat> {
    listing().filter_map(|(pid, _)| Stat::read(pid)).collect()
}

/// Splits `stats` into those with a pid in `roots` or descended from one, and the rest.
pub fn split_family(mut stats: Vec<Stat>, mut roots: HashSet<i32>) -> (Vec<Stat>, Vec<Stat>) {
    // Parents mostly have lower pids, so one pass in order finds nearly all.
    let mut family = Vec::new();
    loop {
        let found = family.len();
        family.extend(stats.extract_if(.., |stat| {
            let belongs = roots.contains(&stat.pid) || roots.contains(&stat.parent);
            roots.extend(belongs.then_some(stat.pid));
            belongs
        }));
        if family.len() == found {
            return (family, stats);
        }
    }
}

/// Finds this process's descendants. Asked again, it skips the processes it knows to be others'.
#[derive(Default)]
pub struct Descendants {
    /// With the inode of each one's folder, which a reused pid doesn't get.
    strangers: HashMap<i32, u64>,
}

impl Descendants {
    pub fn find(&mut self) -> Vec<Stat> {
        let me = std::process::id() as i32;
        let listed: HashMap<i32, u64> = listing().collect();
        self.strangers.retain(|pid, inode| listed.get(pid) == Some(inode));
        let unknown = listed.keys().filter(|pid| **pid != me && !self.strangers.contains_key(pid));
        let mut stats: Vec<Stat> = unknown.filter_map(|pid| Stat::read(*pid)).collect();
        stats.sort_unstable_by_key(|stat| stat.pid);
        let (ours, rest) = split_family(stats, HashSet::from([me]));
        // One whose parent ended during the scan may yet be ours, so it is read again next time.
        let (strangers, _) = split_family(rest, self.strangers.keys().copied().chain([0]).collect());
        self.strangers.extend(strangers.iter().map(|stat| (stat.pid, listed[&stat.pid])));
        ours
    }
}

fn listing() -> impl Iterator<Item = (i32, u64)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_and_bad_bytes_shifts_no_field() {
        assert_eq!(stat_fields(b"12 (a) R 9 \xff) S 1 12\n").unwrap(), ["S", "1", "12"]);
    }

    #[test]
    fn a_family_is_found_when_pids_have_wrapped() {
        let me = Stat::read(std::process::id() as i32).unwrap();
        let stats = [(3, 5), (5, 900), (7, 1), (900, 800)].map(|(pid, parent)| Stat { pid, parent, ..me.clone() });
        let (family, rest) = split_family(stats.into(), HashSet::from([800]));
        assert_eq!(family.iter().map(|stat| stat.pid).collect::<Vec<_>>(), [900, 5, 3]);
        assert_eq!(rest[0].pid, 7);
    }
}
