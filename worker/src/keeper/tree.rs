//! The tree of processes below a keeper: its output, its exit status, and how it is stopped.

use std::collections::BTreeSet;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use fairq_common::protocol::Stream;
use fairq_common::reason::Code;
use fairq_common::streams::console::Kind;
use fairq_common::{Reason, spec, text};
use rustix::event::PollFlags;
use rustix::process::{Pid, Signal, getpgrp, kill_process_group};

use super::card_budget::CardBudget;
use super::door::Console;
use super::meter::Meter;
use super::transfers::Writers;
use crate::account::Account;
use crate::clock::{self, Moment, ms};
use crate::{procs, program};

/// Processes that outlive the main one, such as a `tee` at the end of a pipe, get this long to end.
const LINGER: Duration = ms(100);

pub struct Tree {
    pub pid: u32,
    pub cwd: String,
    pub meter: Meter,
    /// The tree's first task sets this, if it has `gpu_memory` on real cards.
    pub budget: Option<CardBudget>,
    /// The main process's status, once it has ended.
    pub status: Option<ExitStatus>,
    /// The signal that ends it after the grace. That is KILL, except for a container's helper.
    pub last_signal: Signal,
    /// The socket of a container's helper, which passes signals on.
    pub relay: Option<UnixStream>,
    /// Names what the main process left running, if that had to be stopped.
    pub leftovers: Option<Reason>,
    /// It is told of each signal, if the task has a checkpoint.
    pub writers: Option<Arc<Writers>>,
    has_terminal: bool,
    phase: Phase,
}

/// The pipes of a tree's stdout and stderr.
pub struct Output {
    pipes: [PipeReader; 2],
    /// These hold the pipes' other ends, so that they never wake the keeper just to close.
    _ends: (Command, Vec<PipeWriter>),
}

/// A file to wait for, and what to wait for.
pub type Watched<'a> = (BorrowedFd<'a>, PollFlags);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Lingering { until: Moment, grace: Duration },
    Terminated { until: Moment },
    Killed { again: Moment, pause: Duration },
    Gone,
}

impl Tree {
    /// Without `pre_exec` and with a path to the program, this takes the fast `posix_spawn`.
    pub fn spawn(
        mut command: Command,
        cwd: String,
        meter: Meter,
        account: Option<&Account>,
        console: Option<&mut Console>,
        is_helper: bool,
    ) -> io::Result<(Self, Output)> {
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        rustix::io::ioctl_fionbio(&stdout, true)?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        // The process can open /dev/stdout only if its account owns that.
        let own = |end: BorrowedFd| account.map_or(Ok(()), |account| account.own(end));
        let has_terminal = !is_helper && console.as_ref().is_some_and(|console| console.kind == Kind::Terminal);
        let (pid, held) = match console {
            Some(console) => {
                let held =
                    console.connect(&mut command, is_helper, [stdout_end, stderr_end], |end| own(end.as_fd()))?;
                let pid = command.spawn()?.id();
                command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
                (pid, held)
            }
            None => {
                own(stdout_end.as_fd()).and_then(|()| own(stderr_end.as_fd()))?;
                // It gets its own group, so that a script's `kill 0` spares the keeper.
                (command.stdout(stdout_end).stderr(stderr_end).process_group(0).spawn()?.id(), Vec::new())
            }
        };
        // This frees the keeper's copy of the variables.
        command.env_clear();
        let tree = Self {
            pid,
            cwd,
            meter,
            budget: None,
            status: None,
            last_signal: Signal::KILL,
            relay: None,
            leftovers: None,
            writers: None,
            has_terminal,
            phase: Phase::Running,
        };
        Ok((tree, Output { pipes: [stdout, stderr], _ends: (command, held) }))
    }

    /// The main process lives, and has not been told to stop.
    pub fn is_running(&self) -> bool {
        self.status.is_none() && self.phase == Phase::Running
    }

    pub fn is_gone(&self) -> bool {
        self.phase == Phase::Gone
    }

    /// Collects the processes that have ended.
    pub fn reap(&mut self) {
        loop {
            match wait_for_any() {
                Ok(Some((pid, status, usage))) => {
                    self.meter.count_reaped(&usage);
                    self.status = self.status.or((pid == self.pid).then_some(status));
                }
                Ok(None) => return,
                Err(_no_children) => return self.phase = Phase::Gone,
            }
        }
    }

    pub fn signal_program(&mut self, signal: spec::Signal) {
        self.note_signal(signal.0);
        match &mut self.relay {
            Some(helper) => _ = helper.write_all(format!("{signal}\n").as_bytes()),
            None => program::signal(std::process::id() as i32, signal),
        }
    }

    /// TERM now, and KILL after the grace.
    pub fn stop(&mut self, grace: Duration) {
        if matches!(self.phase, Phase::Running | Phase::Lingering { .. }) {
            self.note_signal(libc::SIGTERM);
            // A process that was suspended handles TERM only once it continues.
            signal_all(&[Signal::TERM, Signal::CONT]);
            if self.has_terminal && self.status.is_none() {
                program::hang_up_on_shell(self.pid as i32);
            }
            self.phase = Phase::Terminated { until: clock::now() + grace };
        }
    }

    /// Like `stop` after a moment, for what the main process left behind.
    pub fn stop_leftovers(&mut self, grace: Duration) {
        if self.phase == Phase::Running {
            self.phase = Phase::Lingering { until: clock::now() + LINGER, grace };
        }
    }

    pub fn kill(&mut self) {
        // The signal is repeated for processes that were forked meanwhile, and ever more slowly in case one can't die.
        let pause = match self.phase {
            Phase::Gone => return,
            Phase::Killed { pause, .. } => (pause * 2).min(ms(2000)),
            _ => ms(10),
        };
        self.note_signal(libc::SIGKILL);
        signal_all(&[self.last_signal]);
        self.phase = Phase::Killed { again: clock::now() + pause, pause };
    }

    fn note_signal(&self, signal: i32) {
        if let Some(writers) = &self.writers {
            writers.note_signal(signal);
        }
    }

    pub fn next_step(&self) -> Option<Moment> {
        match self.phase {
            Phase::Lingering { until, .. } | Phase::Terminated { until } => Some(until),
            Phase::Killed { again, .. } => Some(again),
            Phase::Running | Phase::Gone => None,
        }
    }

    /// Sends the signal that is due, if one is.
    pub fn step(&mut self) {
        match self.phase {
            _ if self.next_step().is_none_or(|due| clock::now() < due) => {}
            Phase::Lingering { grace, .. } => {
                self.leftovers = name_leftovers();
                self.stop(grace);
            }
            _ => self.kill(),
        }
    }
}

impl Output {
    pub fn watched(&self) -> Vec<Watched<'_>> {
        self.pipes.iter().map(|pipe| (pipe.as_fd(), PollFlags::IN)).collect()
    }

    /// Empties the pipes that are `ready`, in the order of `watched`.
    pub fn read(&self, ready: &[bool], buffer: &mut [u8], mut take: impl FnMut(Stream, &[u8])) {
        for ((pipe, stream), ready) in self.pipes.iter().zip([Stream::Stdout, Stream::Stderr]).zip(ready) {
            if *ready {
                drain(pipe, buffer, |bytes| take(stream, bytes));
            }
        }
    }
}

/// Reads what a pipe or socket holds. It stops after 1 MiB, since a writer may be as fast as this reader.
pub fn drain(mut from: impl Read, buffer: &mut [u8], mut take: impl FnMut(&[u8])) {
    // A pipe holds at most 1 MiB.
    for _ in 0..=(1 << 20) / buffer.len() {
        let Ok(count) = from.read(buffer) else { return };
        take(&buffer[..count]);
        if count < buffer.len() {
            return;
        }
    }
}

fn name_leftovers() -> Option<Reason> {
    let alive = procs::descendants(std::process::id() as i32).into_iter().filter(|process| !process.is_dead);
    let names: BTreeSet<String> = alive.filter_map(|process| process.name()).collect();
    let names = text::shorten(&Vec::from_iter(names).join(", "), 200);
    let message =
        format!("the command ended and left {names} running, so that was stopped; end it with `wait` to let it finish");
    (!names.is_empty()).then(|| Reason::new(Code::Leftovers, message))
}

/// Kills every process below the keeper, and says whether there was one.
pub fn kill_all() -> bool {
    signal_all(&[Signal::KILL])
}

/// Signals whole groups, which reaches a child that is forked after the scan. The keeper has its
/// own session, so those groups hold nobody else's processes. A parent's group comes before its
/// child's, so that the parent can tell why the child has ended.
fn signal_all(signals: &[Signal]) -> bool {
    let own_group = getpgrp().as_raw_pid();
    let (in_own_group, others): (Vec<_>, Vec<_>) =
        procs::descendants(std::process::id() as i32).into_iter().partition(|process| process.group == own_group);
    let mut seen = BTreeSet::new();
    let groups = Vec::from_iter(others.iter().map(|it| it.group).filter(|group| *group > 1 && seen.insert(*group)));
    for signal in signals {
        in_own_group.iter().for_each(|process| process.signal(*signal));
        for group in groups.iter().filter_map(|group| Pid::from_raw(*group)) {
            let _ = kill_process_group(group, *signal);
        }
    }
    !in_own_group.is_empty() || !others.is_empty()
}

/// An error means that there are no children. Only `wait4` tells what a child used.
#[allow(unsafe_code)]
fn wait_for_any() -> io::Result<Option<(u32, ExitStatus, libc::rusage)>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is valid, and both pointers are to locals
    // that outlive the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage), usage)
    };
    match pid {
        ..0 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        pid => Ok(Some((pid as u32, ExitStatus::from_raw(status), usage))),
    }
}
