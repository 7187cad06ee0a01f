//! The stage that opens the files of `stdout` and `stderr`, with the task's rights.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use fairq_common::protocol::{Call, End};
use fairq_common::spec;

use super::Launch;
use crate::keeper::inheritance;
use crate::keeper::workspace::Workspace;
use crate::logs::OutputFile;

pub fn open(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let (leg, Some(Call(index, attempt, _))) = (launch.leg, launch.call) else { return Ok(()) };
    for (slot, given) in [&leg.spec.stdout, &leg.spec.stderr].into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
        let named = spec::output_path(given, leg.job, *index, *attempt, leg.name.as_deref().unwrap_or_default());
        let is_on_host = Path::new(&named).is_absolute() || launch.cwd == launch.scratch;
        let path = launch.cwd.join(named);
        let on_host = if is_on_host { Some(path.clone()) } else { launch.on_host(&path) };
        let opened = on_host.ok_or_else(|| io::Error::other("its directory is only in the image")).and_then(|path| {
            inheritance::with_settings(&leg.spec, || workspace.as_task(|| create(&path, *attempt == 1)))
        });
        launch.output_files[slot] = Some(OutputFile::new(path, opened).map_err(End::Failed)?);
    }
    Ok(())
}

/// A later attempt adds to what the earlier ones wrote. Both streams may share the file.
fn create(path: &Path, is_first_attempt: bool) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().create(true).append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()?.file_type() {
        kind if kind.is_file() && is_first_attempt => file.set_len(0)?,
        kind if kind.is_file() || kind.is_char_device() => {}
        _ => return Err(io::Error::other("it is not a plain file")),
    }
    Ok(file)
}
