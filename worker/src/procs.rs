//! The host's processes, as `/proc` shows them. Any of them may end while it is being read.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use nix::unistd::{getuid, setfsgid, setfsuid};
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
    threads: u64,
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
            threads: number(20)?,
        })
    }

    /// Each thread lists the children that it started.
    fn children(&self) -> Vec<i32> {
        let pid = self.pid;
        let threads = if self.threads > 1 { threads(pid).collect() } else { vec![pid] };
        let lists = threads.iter().filter_map(|id| fs::read_to_string(format!("/proc/{pid}/task/{id}/children")).ok());
        lists.collect::<String>().split_ascii_whitespace().filter_map(|child| child.parse().ok()).collect()
    }

    /// The start of its program's name.
    pub fn name(&self) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(format!("/proc/{}/comm", self.pid)).ok()?).trim_end().into())
    }

    /// The file that it executes. Its name would be that of a script.
    pub fn program(&self) -> Option<String> {
        let path = look_into(self.pid, || fs::read_link(format!("/proc/{}/exe", self.pid)));
        let path = path.ok().map(|path| path.to_string_lossy().into_owned());
        path.filter(|path| !path.ends_with("busybox")).or_else(|| self.name())
    }

    pub fn catches(&self, signal: i32) -> bool {
        self.has_in_mask("SigCgt:", signal)
    }

    pub fn ignores(&self, signal: i32) -> bool {
        self.has_in_mask("SigIgn:", signal)
    }

    /// A program that takes a signal by `sigwait` blocks it.
    pub fn blocks(&self, signal: i32) -> bool {
        self.has_in_mask("SigBlk:", signal)
    }

    fn has_in_mask(&self, name: &str, signal: i32) -> bool {
        let status = fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let mask = |line: &str| u64::from_str_radix(line.strip_prefix(name)?.trim(), 16).ok();
        String::from_utf8_lossy(&status).lines().find_map(mask).is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Its part of the memory that the kernel can't drop: a page that three processes share
    /// counts a third, and mapped files don't count. Far slower to read than `resident`.
    /// It gives what is private, and what is in tmpfs. A process that guards its memory, as `ssh-agent` does, gives `None`.
    pub fn proportional_memory(&self) -> Option<(u64, u64)> {
        let text = match look_into(self.pid, || fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid))) {
            Ok(text) => text,
            Err(_) => return Self::read(self.pid).is_none_or(|it| it.is_dead).then_some((0, 0)),
        };
        let bytes = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name))?;
            Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
        };
        Some((bytes("Pss_Anon:").or(bytes("Pss:")).unwrap_or(0), bytes("Pss_Shmem:").unwrap_or(0)))
    }

    pub fn owner(&self) -> Option<u32> {
        Some(fs::metadata(format!("/proc/{}", self.pid)).ok()?.uid())
    }

    /// Whether it was started with this `NAME=VALUE`.
    pub fn has_variable(&self, entry: &str) -> bool {
        environment(self.pid).is_ok_and(|bytes| bytes.split(|byte| *byte == 0).any(|found| found == entry.as_bytes()))
    }
}

/// Reads what `/proc` shows only to a process's owner. Root without `CAP_SYS_PTRACE`, as in a container, must do that
/// with the owner's ids. Only this thread's rights to files change meanwhile.
pub fn look_into<T>(pid: i32, look: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match look() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && getuid().is_root() => {
            let owner = fs::metadata(format!("/proc/{pid}"))?;
            let (gid, uid) = (setfsgid(owner.gid().into()), setfsuid(owner.uid().into()));
            let seen = look();
            setfsuid(uid);
            setfsgid(gid);
            seen
        }
        seen => seen,
    }
}

/// What `pick` makes of the links to a process's open files.
pub fn open_files<T>(pid: i32, pick: impl Fn(fs::DirEntry) -> io::Result<Option<T>>) -> Vec<T> {
    let look = || {
        let picked = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().filter_map(|link| pick(link).transpose());
        // A file may be closed meanwhile.
        picked.filter(|found| !found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)).collect()
    };
    look_into(pid, look).unwrap_or_default()
}

/// The variables that a process was started with, each ended by a NUL.
pub fn environment(pid: i32) -> io::Result<Vec<u8>> {
    look_into(pid, || fs::read(format!("/proc/{pid}/environ")))
}

pub fn threads(pid: i32) -> impl Iterator<Item = i32> {
    numbered_entries(format!("/proc/{pid}/task"))
}

/// The fields of a `stat` file from the third on. The second is a name, which may hold anything.
pub fn stat_fields(stat: &[u8]) -> Option<Vec<&str>> {
    let after_name = stat.iter().rposition(|byte| *byte == b')')? + 1;
    Some(str::from_utf8(&stat[after_name..]).ok()?.split_ascii_whitespace().collect())
}

pub fn all() -> Vec<Stat> {
    numbered_entries("/proc").filter_map(Stat::read).collect()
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

/// All processes below `root`. The cost follows their number, and not the host's.
pub fn descendants(root: i32) -> Vec<Stat> {
    /// A kernel that was built without `CONFIG_PROC_CHILDREN` doesn't list a thread's children.
    static LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/thread-self/children").exists());
    if !*LISTS_CHILDREN {
        return split_family(all(), HashSet::from([root])).0.into_iter().filter(|stat| stat.pid != root).collect();
    }
    let Some(root) = Stat::read(root) else { return Vec::new() };
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    // The root is read twice, since it inherits the children of a process that ends during the walk.
    for _ in 0..2 {
        let mut unread = root.children();
        while let Some(pid) = unread.pop() {
            if seen.insert(pid)
                && let Some(stat) = Stat::read(pid)
            {
                unread.extend(stat.children());
                found.push(stat);
            }
        }
    }
    found
}

fn numbered_entries(folder: impl AsRef<Path>) -> impl Iterator<Item = i32> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_brackets_and_bad_bytes_shifts_no_field() {
        assert_eq!(stat_fields(b"12 (a) R 9 \xff) S 1 12\n").unwrap(), ["S", "1", "12"]);
    }

    #[test]
    fn descendants_are_found_at_any_depth_and_below_any_thread() {
        use std::io::{BufRead, BufReader};
        use std::process::{Command, Stdio};

        let program = "import os, threading; threading.Thread(target=os.system, args=['sh -c \"echo \\$\\$; read _\"; :']).start()";
        let mut command = Command::new("python3");
        let mut child = command.args(["-c", program]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let innermost = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
        let pids: Vec<i32> = descendants(child.id() as i32).iter().map(|stat| stat.pid).collect();
        assert_eq!(pids, [Stat::read(innermost).unwrap().parent, innermost]);
        child.wait().unwrap();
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
