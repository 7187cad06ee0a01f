//! The stage that lets a script find the files beside it. What runs is always the text that was submitted,
//! since the file may have been changed, or may be changed while it runs.
//!
//! While the file is unchanged, a shell or Python is given that text under the script's own path. Anything else,
//! and a script that may read its own file again, runs from a hidden copy in the same folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::spec::{Program, is_shell, program_name};
use fairq_common::{Reason, text};
use rustix::fs::OFlags;

use super::Launch;
use crate::keeper::workspace::Workspace;

const IN_SHELL: &str = r#"_fairq=$(command -p cat "$1") || exit 126; eval "unset _fairq; $_fairq""#;
/// With one of these, a script may read its own file: Python's pools import it again in each new process.
const SELF_READERS: [&str; 4] = ["BASH_SOURCE", "multiprocessing", "concurrent", "torch"];
const IN_PYTHON: &str = "import os, sys; _copy = sys.argv[1]; del sys.argv[:2]; __file__ = sys.argv[0]; \
    sys.path[:1] = [folder or os.path.dirname(os.path.realpath(__file__)) for folder in sys.path[:1]]; \
    _copy = open(_copy, 'rb'); _code = compile(_copy.read(), __file__, 'exec'); _copy.close(); \
    del os, sys, _copy; exec(globals().pop('_code'))";

/// It follows the stage that ends `argv` with the path of the worker's copy.
pub fn place(workspace: &mut Workspace, launch: &mut Launch) -> Result<(), End> {
    let spec = &launch.leg.spec;
    if spec.script_path.is_empty() || !matches!(spec.program, Program::Script(_)) {
        return Ok(());
    }
    // A relative path is one in the task's copy of its snapshot.
    let own = launch.cwd.join(spec.script_path.as_str()).to_string_lossy().into_owned();
    let (own, copy) = (own.as_str(), launch.argv.pop().unwrap_or_default());
    match words(workspace, launch, own, &copy) {
        Ok(words) => launch.argv.extend(words),
        Err(error) => {
            launch.argv.push(copy);
            // A task that lacks its directory too has been told that it is elsewhere.
            if spec.cwd.is_none() || launch.cwd != launch.scratch {
                let (own, worker) = (text::shorten(own, 500), &workspace.setup.worker);
                let message =
                    format!("can't run as {own} on {worker}: {error}; the files beside it are out of its reach");
                launch.notes.push(Reason::new(Code::ScriptCopy, message));
            }
        }
    }
    Ok(())
}

/// What follows the interpreter.
fn words(workspace: &mut Workspace, launch: &Launch, own: &str, copy: &str) -> io::Result<Vec<String>> {
    let on_host = launch.on_host(Path::new(own)).ok_or_else(|| io::Error::other("it is not mounted in containers"))?;
    workspace.as_task(|| fs::metadata(on_host.with_file_name(".")))?;
    let interpreter =
        launch.argv.iter().flat_map(|words| words.split_whitespace()).filter(|word| !word.starts_with('-'));
    let interpreter = interpreter.map(program_name).find(|name| *name != "env").unwrap_or_default();
    let text = fs::read(copy)?;
    let is_unchanged = workspace.as_task(|| holds(&on_host, &text)).unwrap_or(false);
    let source = String::from_utf8_lossy(&text);
    if is_unchanged && !SELF_READERS.iter().any(|word| source.contains(word)) {
        // After `#!/bin/sh -`, a shell would take `-c` for a file.
        let takes_option = !launch.argv.iter().any(|word| word == "-" || word == "--");
        if interpreter == "python" {
            return Ok(["-c", IN_PYTHON, copy, own].map(Into::into).into());
        } else if is_shell(interpreter) && takes_option {
            return Ok(["-c", &IN_SHELL.replace("\"$1\"", &text::shell_word(copy)), own].map(Into::into).into());
        }
    }
    let name = format!(".fairq-{:08x}-{}", fastrand::u32(..), on_host.file_name().unwrap_or_default().display());
    let (hidden, for_task) = (on_host.with_file_name(&name), PathBuf::from(own).with_file_name(name));
    let written = workspace.as_task(|| Ok(launch.create(&for_task, OFlags::EXCL, 0o700)?.write_all(&text)));
    match written {
        Ok(result) => {
            workspace.task_files.push(hidden);
            result.map(|()| vec![for_task.to_string_lossy().into_owned()])
        }
        // In a folder that the task can't write to, the file itself will hardly change.
        Err(_) if is_unchanged => Ok(vec![own.into()]),
        Err(error) => Err(error),
    }
}

fn holds(path: &Path, text: &[u8]) -> io::Result<bool> {
    let mut found = Vec::new();
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?
        .take(text.len() as u64 + 1)
        .read_to_end(&mut found)?;
    Ok(found == text)
}
