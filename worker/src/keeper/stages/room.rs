//! The stage that keeps a task from starting on a full disk. The daemon looks only every few seconds, and a task
//! that has started can't go elsewhere for free.

use fairq_common::protocol::End;

use super::Launch;
use crate::host_fault;
use crate::keeper::workspace::Workspace;

pub fn check(workspace: &mut Workspace, _: &mut Launch) -> Result<(), End> {
    let logs = workspace.state.logs();
    match host_fault::check_room(&logs, 1) {
        Err(error) if host_fault::is_disk_fault(&error) => Err(host_fault::file(&logs, &error)),
        _ => Ok(()),
    }
}
