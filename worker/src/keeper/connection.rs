//! A keeper's connection to its daemon. Nothing here blocks, so a paused daemon holds up no task.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::event::PollFlags;

use crate::wire::{self, FromKeeper, ToKeeper};

pub struct Connection {
    stream: UnixStream,
    received: Vec<u8>,
    outbox: Outbox,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, received: Vec::new(), outbox: Outbox::default() })
    }

    pub fn watched(&self) -> (BorrowedFd<'_>, PollFlags) {
        (self.stream.as_fd(), if self.is_flushed() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT })
    }

    pub fn is_flushed(&self) -> bool {
        self.outbox.is_empty()
    }

    pub fn send(&mut self, message: &FromKeeper) {
        self.outbox.push(wire::line(message));
        self.outbox.flush(&self.stream);
    }

    /// Sends what it can. Returns what has arrived, and whether the daemon is still there.
    pub fn exchange(&mut self) -> (Vec<ToKeeper>, bool) {
        self.outbox.flush(&self.stream);
        let searched = self.received.len();
        let read = self.stream.read_to_end(&mut self.received);
        let is_open = read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        let last_break = self.received[searched..].iter().rposition(|byte| *byte == b'\n');
        let rest = match last_break {
            Some(at) => self.received.split_off(searched + at + 1),
            None => return (Vec::new(), is_open),
        };
        let lines = std::mem::replace(&mut self.received, rest);
        (lines.split(|byte| *byte == b'\n').filter_map(ToKeeper::from_line).collect(), is_open)
    }
}

/// Bytes that wait for room in a pipe or a socket.
#[derive(Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn unsent(&self) -> usize {
        self.bytes.len() - self.sent
    }

    pub fn push(&mut self, bytes: Vec<u8>) {
        if self.is_empty() { self.bytes = bytes } else { self.bytes.extend(bytes) }
    }

    /// Drops the bytes if the reader is gone, which its owner learns in other ways.
    pub fn flush(&mut self, mut to: impl Write) {
        while self.unsent() > 0 {
            match to.write(&self.bytes[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => return,
                Err(_) => break,
            }
        }
        *self = Self::default();
    }
}
