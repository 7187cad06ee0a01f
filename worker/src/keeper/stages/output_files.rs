//! The stage that opens the files of `stdout` and `stderr`, with the task's rights.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use fairq_common::protocol::{Call, End};
use fairq_common::spec;
use rustix::fs::OFlags;

use super::Launch;
use crate::keeper::inheritance;
use crate::keeper::workspace::Workspace;
use crate::logs::OutputFile;

pub fn open(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let (leg, Some(Call(index, attempt, _))) = (launch.leg, launch.call) else { return Ok(()) };
    for (slot, given) in [&leg.spec.stdout, &leg.spec.stderr].into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let named = spec::output_path(given, leg.job, *index, *attempt, leg.name.as_deref().unwrap_or_default());
        let path = launch.cwd.join(named);
        let opened =
            inheritance::with_settings(&leg.spec, || workspace.as_task(|| create(launch, &path, *attempt == 1)));
        launch.output_files[slot] = Some(OutputFile::new(path, opened).map_err(End::Failed)?);
    }
    Ok(())
}

/// A later attempt adds to what the earlier ones wrote. Both streams may share the file.
fn create(launch: &Launch, path: &Path, is_first_attempt: bool) -> io::Result<File> {
    let file = launch.create(path, OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY, 0o666)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() && is_first_attempt => file.set_len(0)?,
        kind if kind.is_file() || kind.is_char_device() => {}
        _ => return Err(io::Error::other("it is not a plain file")),
    }
    Ok(file)
}
