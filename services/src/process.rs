//! Child processes that end with their parent, however it ends.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const LOG_BYTES: u64 = 16 << 20;

/// A shell that runs a script when this value is dropped or this process dies.
///
/// It waits for the end of a pipe. `PR_SET_PDEATHSIG` would fire when the spawning *thread* ends,
/// and would not reach grandchildren.
pub struct Lifeline(Child);

impl Lifeline {
    pub fn new(script: &str, arguments: &[&OsStr]) -> io::Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", &format!("trap '' HUP INT TERM; read -r _; {script}"), "fairq-lifeline"])
            .args(arguments)
            .current_dir("/")
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
    }
}

impl Drop for Lifeline {
    fn drop(&mut self) {
        // This closes the pipe first.
        self.0.wait().ok();
    }
}

/// A child in a process group of its own, which a terminal's Ctrl-C doesn't reach. The group is
/// killed when this value is dropped or this process dies.
pub struct Process {
    child: Child,
    started: Instant,
    _lifeline: Lifeline,
}

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let lifeline = Lifeline::new("kill -s KILL 0", &[])?;
        let child = command.process_group(lifeline.0.id().cast_signed()).spawn()?;
        Ok(Self { child, started: Instant::now(), _lifeline: lifeline })
    }

    /// Appends the child's output to `log`. A large log is first moved to `*.old`.
    pub fn spawn_logged(command: &mut Command, log: &Path) -> io::Result<Self> {
        if fs::metadata(log).is_ok_and(|file| file.len() > LOG_BYTES) {
            fs::rename(log, log.with_extension("old"))?;
        }
        let log = File::options().create(true).append(true).open(log)?;
        Self::spawn(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Signals the child alone, and not its group.
    pub fn signal(&mut self, signal: Signal) {
        // Once reaped, its id may be another's.
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), signal).ok();
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    pub fn wait_until(&mut self, deadline: Instant) -> Option<ExitStatus> {
        while self.exit_status().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.exit_status()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
