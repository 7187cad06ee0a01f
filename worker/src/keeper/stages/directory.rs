//! The stage that decides whether a task runs in its job's `cwd` or in scratch.

use std::fs;
use std::path::PathBuf;

use fairq_common::Reason;
use fairq_common::protocol::End;
use fairq_common::reason::Code;

use super::Launch;
use crate::host_fault;
use crate::keeper::workspace::Workspace;

pub fn choose(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let spec = &launch.leg.spec;
    let Some(cwd) = &spec.cwd else { return Ok(()) };
    let path = PathBuf::from(cwd.as_str());
    let on_host = launch.on_host(&path);
    // The dot makes the lookup fail for anything but a directory that may be searched.
    let cause = match on_host.map(|on_host| workspace.as_task(|| fs::metadata(on_host.join(".")))) {
        Some(Err(error)) if host_fault::is_shortage(&error) => return Err(host_fault::process(error)),
        Some(Err(error)) => error.to_string(),
        // A directory that is only wished for, as the CLI's is, isn't looked for in the image.
        None if spec.cwd_optional => "the worker doesn't mount it in containers".into(),
        Some(Ok(_)) | None => {
            launch.cwd = path;
            return Ok(());
        }
    };
    let fault = format!("can't enter {cwd} on {}: {cause}", workspace.setup.worker);
    if !spec.cwd_optional {
        return Err(End::Failed(Reason::new(Code::CwdMissing, fault)));
    }
    let message = format!("{fault}; running in the scratch directory {}", launch.scratch.display());
    launch.notes.push(Reason::new(Code::CwdMissing, message));
    Ok(())
}
