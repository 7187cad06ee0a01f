//! How the daemon was started: kept for a restart, and hidden from tasks.
//!
//! Anyone can read a process's arguments in `/proc`, and its own user can read its environment and
//! memory. So passwords are blanked there, and the process is made undumpable. Root can still read
//! its memory, and nothing here protects a config file.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::Command;
use std::{env, io};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::procs;

pub struct Invocation {
    program: PathBuf,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

impl Invocation {
    pub fn take_and_hide() -> Self {
        let invocation =
            Self { program: program(), arguments: env::args_os().collect(), variables: env::vars_os().collect() };
        if let Err(error) = blank_passwords_in_proc() {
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

fn blank_passwords_in_proc() -> io::Result<()> {
    let stat = fs::read("/proc/self/stat")?;
    let fields = procs::stat_fields(&stat).unwrap_or_default();
    let address = |field: usize| fields.get(field - 3).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let memory = File::options().read(true).write(true).open("/proc/self/mem")?;
    // The bounds of the arguments, and of the environment.
    for (start, end) in [(address(48), address(49)), (address(50), address(51))] {
        let mut strings = vec![0; end.saturating_sub(start) as usize];
        memory.read_exact_at(&mut strings, start)?;
        strings.split_mut(|byte| *byte == 0).for_each(blank_passwords);
        memory.write_all_at(&strings, start)?;
    }
    Ok(())
}

/// Overwrites the password of each broker or Redis URL in `text`.
fn blank_passwords(text: &mut [u8]) {
    let schemes = ["amqp://", "amqps://", "redis://", "rediss://"];
    let login_at = |at: usize| {
        let is_here =
            |scheme: &&&str| text[at..].get(..scheme.len()).is_some_and(|s| s.eq_ignore_ascii_case(scheme.as_bytes()));
        schemes.iter().find(is_here).map(|scheme| at + scheme.len())
    };
    let logins: Vec<usize> = (0..text.len()).filter_map(login_at).chain([text.len()]).collect();
    for bounds in logins.windows(2) {
        let url = &mut text[bounds[0]..bounds[1]];
        if let Some(at) = url.iter().rposition(|byte| *byte == b'@')
            && let Some(colon) = url[..at].iter().position(|byte| *byte == b':')
        {
            url[colon + 1..at].fill(b'*');
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_passwords_are_blanked() {
        for (text, blanked) in [
            ("--amqp=amqp://u:a,b@one:1/,AMQPS://u:c@d@two", "--amqp=amqp://u:***@one:1/,AMQPS://u:***@two"),
            ("amqp://host:5672,amqp://u:pw@other", "amqp://host:5672,amqp://u:**@other"),
            ("URL=redis://:pw@host", "URL=redis://:**@host"),
            ("MAIL=to:ana@lab", "MAIL=to:ana@lab"),
        ] {
            let mut bytes = text.as_bytes().to_vec();
            blank_passwords(&mut bytes);
            assert_eq!(String::from_utf8(bytes).unwrap(), blanked);
        }
    }
}
