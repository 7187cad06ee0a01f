//! Large scripts, each written once for all of a user's allocations that run it at one time.
//!
//! A keeper gets only the script's name and its `#!` line, and links to the file. The file is deleted
//! when its last allocation has ended.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fairq_common::protocol::Token;
use fairq_common::shared::Shared;
use fairq_common::spec::Program;
use tokio::sync::Mutex;

use super::files::{self, Deleter};
use crate::clock::ms;
use crate::host_fault::HANG;
use crate::state::{self, StateDir};
use crate::wire::Start;

/// A smaller script costs less to copy than to share.
const SMALLEST_BYTES: usize = 32 << 10;
/// Keepers of an earlier daemon get this long to link to its scripts.
const INHERITED_LIFE: Duration = ms(60_000);

pub struct SharedScripts {
    state: StateDir,
    deleter: Deleter,
    /// By user and text.
    in_use: HashMap<(String, Shared<String>), Weak<SharedScript>>,
}

pub struct SharedScript {
    name: Token,
    path: PathBuf,
    text: Shared<String>,
    writing: Mutex<()>,
    deleter: Deleter,
}

impl SharedScripts {
    pub fn new(state: StateDir, deleter: Deleter) -> Self {
        let files = fs::read_dir(state.files()).into_iter().flatten().flatten().map(|entry| entry.path());
        let inherited: Vec<_> = files.filter(|path| path.extension() == Some(state::SHARED_SCRIPT.as_ref())).collect();
        let later = deleter.clone();
        tokio::spawn(async move {
            tokio::time::sleep(INHERITED_LIFE).await;
            inherited.into_iter().for_each(|path| later.delete(path));
        });
        Self { state, deleter, in_use: HashMap::new() }
    }

    /// Replaces the run's large scripts with their names. Hold what this gives until the run has ended.
    pub fn take_from(&mut self, start: &mut Start) -> Vec<Arc<SharedScript>> {
        let (assignment, mut taken) = (&mut *start.assignment, Vec::<Arc<SharedScript>>::new());
        for leg in &mut assignment.legs {
            let Program::Script(text) = &leg.spec.program else { continue };
            if text.len() < SMALLEST_BYTES {
                continue;
            }
            let script = self.find_or_add(&assignment.user, text);
            let first_line = text.starts_with("#!").then(|| text.lines().next()).flatten().unwrap_or_default().into();
            Arc::make_mut(&mut leg.spec).program = Program::Script(first_line);
            start.shared_scripts.insert(leg.job, script.name);
            if !taken.iter().any(|known| known.name == script.name) {
                taken.push(script);
            }
        }
        taken
    }

    fn find_or_add(&mut self, user: &str, text: &Shared<String>) -> Arc<SharedScript> {
        let entry = self.in_use.entry((user.into(), text.clone())).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let (name, text, deleter) = (state::random_token(), text.clone(), self.deleter.clone());
            let path = self.state.shared_script_file(name);
            let script = Arc::new(SharedScript { name, path, text, writing: Mutex::new(()), deleter });
            *entry = Arc::downgrade(&script);
            script
        })
    }

    pub fn forget_unused(&mut self) {
        self.in_use.retain(|_, script| script.strong_count() > 0);
    }
}

impl SharedScript {
    /// Writes the file unless it is there. If that fails, the keeper finds none and reports the host's fault.
    pub async fn ensure_written(self: &Arc<Self>) {
        let write = async {
            let _turn = self.writing.lock().await;
            // The thread holds the script, so that a write which hangs is still followed by the deletion.
            let script = self.clone();
            files::off_loop(move || if script.path.exists() { Ok(()) } else { script.write() }).await
        };
        if let Err(error) = tokio::time::timeout(HANG, write).await.unwrap_or_else(|_| Err(files::hang())) {
            tracing::warn!("can't write {}: {error}", self.path.display());
        }
    }

    /// The file gets its name only when it is whole. It is read-only, since its tasks share it.
    fn write(&self) -> io::Result<()> {
        let draft = self.path.with_file_name(format!("{}.{}", state::random_token(), state::SHARED_SCRIPT));
        let create = |path: &Path| state::private_file().write(true).mode(0o400).open(path);
        let written = state::in_folder(&draft, || create(&draft)?.write_all(self.text.as_bytes()));
        written.and_then(|()| fs::rename(&draft, &self.path)).inspect_err(|_| _ = fs::remove_file(&draft))
    }
}

impl Drop for SharedScript {
    fn drop(&mut self) {
        self.deleter.delete(std::mem::take(&mut self.path));
    }
}
