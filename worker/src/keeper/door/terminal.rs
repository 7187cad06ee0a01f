//! A task's terminal: a pseudo-terminal of the keeper's, or one that the engine has made in its container.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use fairq_common::streams::console::Size;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

use crate::container::helper;

pub const USUAL_SIZE: Size = (80, 24);
pub const USUAL_TERM: &str = "xterm-256color";

pub enum Terminal {
    Own(OwnedFd),
    /// The socket of the container's helper.
    InContainer(UnixStream),
}

/// Gives the keeper's end and the task's.
pub fn open() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let own = openpt(flags)?;
    unlockpt(&own)?;
    let tasks = ioctl_tiocgptpeer(&own, flags)?;
    let mut settings = tcgetattr(&tasks)?;
    settings.input_modes |= InputModes::IUTF8;
    tcsetattr(&tasks, OptionalActions::Now, &settings)?;
    Ok((own, tasks))
}

/// Makes the command lead a session whose terminal is its stdin.
#[allow(unsafe_code)]
pub fn control(command: &mut Command) {
    let take = || Ok(rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(rustix::stdio::stdin()))?);
    // SAFETY: `take` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(take) };
}

impl Terminal {
    pub fn resize(&self, (columns, rows): Size) {
        match self {
            Self::Own(own) => {
                _ = tcsetwinsize(own, Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 })
            }
            Self::InContainer(helper) => {
                _ = (&*helper).write_all(format!("{} {columns} {rows}\n", helper::RESIZE).as_bytes())
            }
        }
    }
}
