//! What a process uses, from /proc.

use std::fs;

use anyhow::{Context, Result};

pub fn resident_mib(pid: u32) -> Result<f64> {
    mib(pid, "VmRSS:")
}

pub fn peak_mib(pid: u32) -> Result<f64> {
    mib(pid, "VmHWM:")
}

/// Makes the peak start again from what the process has now.
pub fn forget_peak(pid: u32) -> Result<()> {
    Ok(fs::write(format!("/proc/{pid}/clear_refs"), "5")?)
}

/// With its descendants. Pages that they share count once for each.
pub fn tree_mib(pid: u32) -> Result<f64> {
    let mut total = resident_mib(pid)?;
    for child in of_each_thread(pid, "children")?.iter().flat_map(|children| children.split_whitespace()) {
        // It may have just ended.
        total += tree_mib(child.parse()?).unwrap_or(0.0);
    }
    Ok(total)
}

/// Of the threads that still live.
pub fn cpu_micros(pid: u32) -> Result<f64> {
    let nanos = |line: &String| line.split(' ').next().unwrap_or_default().parse::<f64>();
    Ok(of_each_thread(pid, "schedstat")?.iter().map(nanos).sum::<Result<f64, _>>()? / 1000.0)
}

fn mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kib.with_context(|| format!("process {pid} has ended"))?.parse::<f64>()? / 1024.0)
}

fn of_each_thread(pid: u32, file: &str) -> Result<Vec<String>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?;
    Ok(threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join(file)).ok()).collect())
}
