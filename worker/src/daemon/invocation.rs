//! How the daemon was started: kept for a restart, and hidden from tasks.
//!
//! Anyone can read a process's arguments in `/proc`, and its own user can read its environment and
//! memory. So passwords are blanked there, and the process is made undumpable. Root can still read
//! its memory, and nothing here protects a config file.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::Command;

use fairq_common::passwords;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

pub struct Invocation {
    program: PathBuf,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

impl Invocation {
    pub fn take_and_hide() -> Self {
        let invocation =
            Self { program: program(), arguments: env::args_os().collect(), variables: env::vars_os().collect() };
        if let Err(error) = passwords::blank_in_arguments().and_then(|()| passwords::blank_in_environment()) {
            tracing::warn!("can't hide passwords in this process's arguments; prefer FAIRQ_AMQP to --amqp: {error}");
        }
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        invocation
    }

    /// Becomes the program that is now at the original path. Returns only if that fails.
    pub fn execute_again(&self) -> anyhow::Error {
        let mut command = Command::new(&self.program);
        if let Some((name, arguments)) = self.arguments.split_first() {
            command.arg0(name).args(arguments);
        }
        let error = command.env_clear().envs(self.variables.iter().cloned()).exec();
        // `exec` has given SIGPIPE its default action, under which a dead keeper would end us.
        let _ = signal_hook::flag::register(signal_hook::consts::SIGPIPE, Default::default());
        anyhow::Error::new(error).context(self.program.display().to_string())
    }
}

/// The path as it was given, since an upgrade may point a link somewhere else.
fn program() -> PathBuf {
    let given = PathBuf::from(rustix::param::linux_execfn().to_string_lossy().into_owned());
    let running = env::current_exe().unwrap_or_default();
    path::absolute(given).ok().filter(|path| path.canonicalize().is_ok_and(|real| real == running)).unwrap_or(running)
}
