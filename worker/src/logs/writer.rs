use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use fairq_common::protocol::Tail;
use fairq_common::reason::Code;
use fairq_common::{Reason, limits};

use super::{LATEST, OLDER, OutputFile, PART_HEADER, part};
use crate::state;

/// Writes one stream. It makes no file until there is output.
pub struct Writer {
    path: PathBuf,
    cap: u64,
    file: Option<File>,
    /// The offset at which `file` is full.
    full_at: u64,
    tail: Tail,
    fault: Option<Reason>,
    /// It gets all of the stream, however long.
    pub copy: Option<OutputFile>,
}

impl Writer {
    pub fn new(path: PathBuf, cap: u64) -> Self {
        Self { path, cap, file: None, full_at: 0, tail: Tail::default(), fault: None, copy: None }
    }

    /// After a fault only the tail is kept.
    pub fn write(&mut self, bytes: &[u8]) {
        if self.fault.is_none()
            && let Err(error) = self.store(bytes)
        {
            let message = format!("can't write the log {}: {error}", self.path.display());
            self.fault = Some(Reason::new(Code::LogFailed, message));
        }
        if let Some(copy) = &mut self.copy {
            copy.write(bytes);
        }
        self.tail.size += bytes.len() as u64;
        self.tail.bytes.extend(&bytes[bytes.len().saturating_sub(limits::TAIL_BYTES)..]);
        self.tail.bytes.drain(..self.tail.bytes.len().saturating_sub(limits::TAIL_BYTES));
    }

    pub fn fault(&self) -> Option<&Reason> {
        self.fault.as_ref()
    }

    /// The end of the stream, for the task's outcome. Nothing may be written afterwards.
    pub fn take_tail(&mut self) -> Tail {
        std::mem::take(&mut self.tail)
    }

    /// Starts the retention of the files from now.
    pub fn touch(&self) {
        if self.file.is_some() {
            for path in [&part(&self.path, OLDER), &part(&self.path, LATEST), &self.path] {
                state::touch(path);
            }
        }
    }

    fn store(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let mut offset = self.tail.size;
        while !bytes.is_empty() {
            let file = match &mut self.file {
                Some(file) if offset < self.full_at => file,
                _ => {
                    let file = self.next_file(offset)?;
                    self.file.insert(file)
                }
            };
            let (now, rest) = bytes.split_at((self.full_at - offset).min(bytes.len() as u64) as usize);
            file.write_all(now)?;
            offset += now.len() as u64;
            bytes = rest;
        }
        Ok(())
    }

    fn next_file(&mut self, offset: u64) -> io::Result<File> {
        if offset == 0 {
            self.full_at = self.cap / 2;
            return state::in_folder(&self.path, || File::create(&self.path));
        }
        self.full_at = offset + self.cap.div_ceil(4);
        let (older, latest) = (part(&self.path, OLDER), part(&self.path, LATEST));
        // ext4 flushes a file that is renamed over another, which would hold up the task.
        let _ = fs::remove_file(&older);
        if let Err(error) = fs::rename(&latest, older)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        let mut file = state::in_folder(&latest, || File::create(&latest))?;
        file.write_all(format!("{PART_HEADER}{offset}]\n").as_bytes())?;
        Ok(file)
    }
}
