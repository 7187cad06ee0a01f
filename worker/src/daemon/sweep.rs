//! Kills what a dead keeper left behind.
//!
//! Its processes are those with its tag in their environment, those in its session or its cgroup,
//! and their descendants. Without a cgroup, an orphan that has both cleared its environment and
//! started a session is missed.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use fairq_common::protocol::Token;
use rustix::process::Signal;

use crate::cgroup::Cgroup;
use crate::clock::{self, ms};
use crate::keeper::TAG;
use crate::procs::{self, Stat};

/// Once processes have refused to die, the pause after a scan is this many times as long as the scan took.
const IDLE_FACTOR: u32 = 200;
const LONGEST_REST: Duration = ms(15_000);

struct Sweep {
    tag: String,
    session: Option<i32>,
    cgroup: Option<Cgroup>,
    /// Pids with their start times. A dying process loses its environment before it frees its cards.
    found: HashSet<(i32, u64)>,
}

/// Returns when they are all gone, which for a process stuck in a driver may be never.
pub async fn sweep(keeper: Token, keeper_pid: Option<i32>, cgroup: Option<&Path>) {
    let cgroup = cgroup.map(|base| Cgroup::of(base, keeper));
    let mut sweep = Sweep { tag: format!("{TAG}={keeper}"), session: keeper_pid, cgroup, found: HashSet::new() };
    let (mut warn_at, mut pause, mut empty_scans) = (Some(clock::now() + ms(5000)), ms(5), 0);
    loop {
        let began_at = clock::now();
        // Reading a stuck process's environment can block.
        let Ok(scanned) = tokio::task::spawn_blocking(move || sweep.kill()).await else { return };
        sweep = scanned;
        // It takes two empty scans, since one can miss a process that forks and exits, or is just executing.
        empty_scans = if sweep.found.is_empty() { empty_scans + 1 } else { 0 };
        if empty_scans == 2 {
            return;
        }
        if warn_at.take_if(|at| clock::now() >= *at).is_some() {
            let pids: Vec<i32> = sweep.found.iter().map(|(pid, _)| *pid).collect();
            tracing::warn!(?pids, "these processes don't die; what they hold stays booked until they do");
        }
        // Each scan reads all of /proc, and many keepers may be stuck on one mount for hours.
        let rest = if warn_at.is_none() && empty_scans == 0 {
            ((clock::now() - began_at) * IDLE_FACTOR).min(LONGEST_REST)
        } else {
            pause
        };
        tokio::time::sleep(pause.max(rest)).await;
        pause = (pause * 2).min(ms(1000));
    }
}

impl Sweep {
    fn kill(mut self) -> Self {
        let me = std::process::id() as i32;
        let living: Vec<Stat> = procs::all().into_iter().filter(|stat| !stat.is_dead && stat.pid != me).collect();
        // Once a session is empty its number can be given to somebody else's.
        self.session = self.session.filter(|session| living.iter().any(|stat| stat.session == *session));
        let is_ours = |stat: &&Stat| {
            self.found.contains(&(stat.pid, stat.started))
                || Some(stat.session) == self.session
                || stat.has_variable(&self.tag)
        };
        let in_cgroup = self.cgroup.iter().flat_map(Cgroup::pids);
        let roots = living.iter().filter(is_ours).map(|stat| stat.pid).chain(in_cgroup).collect();
        let (family, _) = procs::split_family(living, roots);
        family.iter().for_each(|stat| stat.signal(Signal::KILL));
        self.found = family.iter().map(|stat| (stat.pid, stat.started)).collect();
        self
    }
}

/// The keeper itself leaves its cgroup a moment after it hangs up.
pub async fn remove_cgroup(cgroup: Cgroup) {
    for _ in 0..100 {
        if cgroup.remove() {
            return;
        }
        tokio::time::sleep(ms(20)).await;
    }
}
