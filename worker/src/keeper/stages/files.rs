//! The stage that writes what a task reads: its script, its gang's host file and a large input.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fairq_common::protocol::{Call, End};
use fairq_common::shared::Shared;
use fairq_common::spec::Program;
use fairq_common::{Json, limits};

use super::{Input, Launch};
use crate::clock::ms;
use crate::keeper::workspace::Workspace;
use crate::{host_fault, state};

pub const SHELL: &str = "/bin/sh";

/// A script on disk, which the run's next task can use if no task has changed it.
pub struct ScriptFile {
    text: Shared<String>,
    /// How the file looked when it was written. It has none if it is not to be used again.
    stamp: Option<Stamp>,
}

#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    mode: u32,
    length: u64,
    modified: Option<SystemTime>,
}

pub fn write(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    if let Program::Script(script) = &launch.leg.spec.program {
        let path = workspace.state.script_file(workspace.id);
        write_script(workspace, launch, script, &path).map_err(|error| host_fault::file(&path, &error))?;
        launch.argv = interpreter(script).into_iter().map(Into::into).chain([add_file(launch, path)]).collect();
    }
    if let Some(gang) = launch.rendezvous() {
        let path = workspace.state.host_file(workspace.id);
        write_task_file(workspace, &path, gang.host_file().as_bytes())?;
        launch.host_file = Some(add_file(launch, path));
    }
    if let Some(Call(_, _, Some(input))) = launch.call {
        let text = input_text(input);
        launch.input = Some(if text.len() > limits::INLINE_INPUT_BYTES || text.contains('\0') {
            let path = workspace.state.input_file(workspace.id);
            write_task_file(workspace, &path, text.as_bytes())?;
            Input::File(add_file(launch, path))
        } else {
            Input::Inline(text)
        });
    }
    Ok(())
}

/// Gives the path as the task is told it.
fn add_file(launch: &mut Launch, path: PathBuf) -> String {
    let text = path.to_string_lossy().into_owned();
    launch.files.push(path);
    text
}

fn write_script(workspace: &mut Workspace, launch: &Launch, text: &Shared<String>, path: &Path) -> io::Result<()> {
    let shared = workspace.shared_scripts.get(&launch.leg.job).copied();
    if let Some(ScriptFile { text: written, stamp: Some(stamp) }) = &workspace.script
        && shared.is_none()
        && written == text
        && fs::symlink_metadata(path).is_ok_and(|found| Stamp::of(&found) == *stamp)
    {
        return Ok(());
    }
    workspace.remove_script();
    workspace.script = Some(ScriptFile { text: text.clone(), stamp: None });
    let file = match shared.map(|name| workspace.state.shared_script_file(name)) {
        Some(original) => {
            // Some file systems have no hard links.
            fs::hard_link(&original, path).or_else(|_| fs::copy(&original, path).map(drop))?;
            File::open(path)?
        }
        None => create(path, text.as_bytes())?,
    };
    give_to_task(workspace, &file, path)?;
    if shared.is_none() && launch.assignment.tasks().nth(1).is_some() {
        // With an earlier time, a change shows even if it comes within one tick of the clock.
        file.set_modified(SystemTime::now() - ms(2000))?;
        let stamp = Some(Stamp::of(&file.metadata()?));
        workspace.script = Some(ScriptFile { text: text.clone(), stamp });
    }
    Ok(())
}

fn write_task_file(workspace: &mut Workspace, path: &Path, bytes: &[u8]) -> Result<(), End> {
    let file = write_own_file(workspace, path, bytes)?;
    give_to_task(workspace, &file, path).map_err(|error| host_fault::file(path, &error))
}

/// Writes a file that stays the worker's, and lasts until the task has ended.
pub fn write_own_file(workspace: &mut Workspace, path: &Path, bytes: &[u8]) -> Result<File, End> {
    workspace.files.push(path.into());
    create(path, bytes).map_err(|error| host_fault::file(path, &error))
}

fn create(path: &Path, bytes: &[u8]) -> io::Result<File> {
    state::in_folder(path, || {
        let mut file = state::private_file().write(true).truncate(true).open(path)?;
        file.write_all(bytes).map(|()| file)
    })
}

fn give_to_task(workspace: &Workspace, file: &File, path: &Path) -> io::Result<()> {
    let (Some(account), Some(folder)) = (&workspace.account, path.parent()) else { return Ok(()) };
    account.own(file).and_then(|()| state::allow_traversal(folder))
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), mode: file.mode(), length: file.len(), modified: file.modified().ok() }
    }
}

/// Reads the `#!` line as Linux does: a program, and at most one argument. Starting that ourselves
/// names a missing interpreter, and works where the state directory is mounted `noexec`.
fn interpreter(script: &str) -> Vec<&str> {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!")).map_or("", str::trim);
    match line.split_once([' ', '\t']) {
        Some((program, argument)) => vec![program, argument.trim()],
        None => vec![if line.is_empty() { SHELL } else { line }],
    }
}

/// A task gets a string bare, and anything else as JSON.
fn input_text(input: &Json) -> String {
    input.parse().unwrap_or_else(|_| input.text().to_owned())
}
