//! The terminal that this command runs in.

use std::io::{self, IsTerminal};

use fairq_common::streams::console::Size;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use crate::output::print_bytes;

/// Undoes what a full-screen program may have left: the other screen, a hidden cursor, colours, the mouse, marked
/// pastes and the keypad's modes.
const TIDY: &[u8] =
    b"\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[?1l\x1b>\r\n";

/// While this lives, every key goes to the task.
pub struct Raw {
    usual: Termios,
    /// The task's program has ended by itself, so it has tidied the screen.
    pub is_tidy: bool,
}

impl Raw {
    /// Gives `None` if stdin is no terminal.
    pub fn begin() -> Option<Self> {
        let usual = tcgetattr(io::stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self { usual, is_tidy: false })
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.usual);
        if !self.is_tidy && io::stdout().is_terminal() {
            let _ = print_bytes(TIDY);
        }
    }
}

pub fn size() -> Option<Size> {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())).ok()?;
    (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col, size.ws_row))
}
