//! A copy of one stream, in a file that the job named.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use fairq_common::reason::Code;
use fairq_common::{Reason, text};

pub struct OutputFile {
    path: PathBuf,
    file: File,
    pub fault: Option<Reason>,
}

impl OutputFile {
    pub fn new(path: PathBuf, opened: io::Result<File>) -> Result<Self, Reason> {
        Ok(Self { file: opened.map_err(|error| fault(&path, &error))?, path, fault: None })
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if self.fault.is_none() {
            self.fault = self.file.write_all(bytes).err().map(|error| fault(&self.path, &error));
        }
    }
}

fn fault(path: &Path, error: &io::Error) -> Reason {
    let path = text::shorten(&path.to_string_lossy(), 1024);
    Reason::new(Code::OutputFile, format!("can't write its output to {path}: {error}"))
}
