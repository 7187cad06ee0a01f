//! Finds what a cluster started, also after it has left its parent, group and session.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// False for a zombie too.
pub fn is_alive(pid: impl Into<u64>) -> bool {
    parent_of(pid.into()).is_some()
}

/// The processes whose program, directory, arguments or environment hold `mark`, and all below them.
pub fn marked(mark: &str) -> Vec<u32> {
    let all: Vec<(u32, u32)> = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok())
        .filter_map(|pid| Some((pid, parent_of(pid.into())?)))
        .collect();
    let mut found: BTreeSet<u32> = all.iter().map(|(pid, _)| *pid).filter(|pid| has_mark(*pid, mark)).collect();
    while let Some((child, _)) = all.iter().find(|(pid, parent)| found.contains(parent) && !found.contains(pid)) {
        found.insert(*child);
    }
    found.into_iter().collect()
}

pub fn kill_marked(mark: &str) {
    let send = |pid: u32, signal| Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, signal));
    // Stop them all first: a killed parent's new child could no longer be traced.
    let mut stopped = BTreeSet::new();
    loop {
        let new: Vec<u32> = marked(mark).into_iter().filter(|pid| stopped.insert(*pid)).collect();
        if new.is_empty() {
            break;
        }
        for pid in new {
            send(pid, Signal::STOP);
        }
    }
    for pid in &stopped {
        send(*pid, Signal::KILL);
    }
    let deadline = Instant::now() + Duration::from_secs(10);
    while stopped.iter().any(|pid| is_alive(*pid)) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn parent_of(pid: u64) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !["Z", "X"].contains(state))?;
    fields.next()?.parse().ok()
}

fn has_mark(pid: u32, mark: &str) -> bool {
    let link = |name| fs::read_link(format!("/proc/{pid}/{name}")).map(|path| path.into_os_string().into_vec());
    let file = |name| fs::read(format!("/proc/{pid}/{name}"));
    [link("exe"), link("cwd"), file("cmdline"), file("environ")]
        .into_iter()
        .flatten()
        .any(|bytes| String::from_utf8_lossy(&bytes).contains(mark))
}

/// A shell starts background commands with SIGINT and SIGQUIT ignored, and their children inherit that. A
/// handler that does nothing is the same to us, and is not inherited.
pub fn let_children_be_interrupted() {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    let (ignored, _runtime) = (u64::from_str_radix(ignored.trim(), 16).unwrap(), super::RUNTIME.enter());
    for signal in
        [Signal::INT, Signal::QUIT].map(Signal::as_raw).into_iter().filter(|it| ignored & (1 << (it - 1)) != 0)
    {
        drop(tokio::signal::unix::signal(signal.into()).unwrap());
    }
}
