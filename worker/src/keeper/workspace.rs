//! What a keeper holds on its host from one task to the next: an account, a cgroup, a scratch
//! directory and files. The stages fill it, and collection empties it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, io};

use fairq_common::JobId;
use fairq_common::protocol::{Booking, Token};

use super::run::Run;
use super::stages::temporary::{self, TemporaryFolder};
use super::stages::{Scratch, ScriptFile};
use crate::account::Account;
use crate::cgroup::Cgroup;
use crate::clock::Moment;
use crate::state::StateDir;
use crate::wire::{BookedCards, Setup};

/// A task gets only these of the worker's own variables, and a folder of its own in `TMPDIR`.
const BASE: [&str; 9] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR"];
/// Copies of the worker's program get this variable too, since they may not start without it.
pub const LIBRARIES: &str = "LD_LIBRARY_PATH";
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The environment of a keeper.
pub fn inherited_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    BASE.into_iter().chain([LIBRARIES]).filter_map(|name| Some((name, env::var_os(name)?)))
}

pub struct Workspace {
    pub state: StateDir,
    pub id: Token,
    pub setup: Setup,
    /// The variables that every process gets, unless its job sets them.
    pub base: Vec<(&'static str, OsString)>,
    /// The current task's account, under `--run-as`.
    pub account: Option<Account>,
    pub account_expires_at: Moment,
    /// Until then the host is taken to have processes to spare.
    pub has_processes_until: Moment,
    /// The current run's cards.
    pub cards: BookedCards,
    /// The current run's scripts that the daemon has written, by job.
    pub shared_scripts: BTreeMap<JobId, Token>,
    pub cgroup: Option<Arc<Cgroup>>,
    pub null: File,
    pub scratch: Scratch,
    /// The script of the latest task, which stays for the rest of its run.
    pub script: Option<ScriptFile>,
    /// The current task's input, host file and container order.
    pub files: Vec<PathBuf>,
    /// What was written for the current task with its own rights.
    pub task_files: Vec<PathBuf>,
    pub temporary: Option<TemporaryFolder>,
}

impl Workspace {
    pub fn new(state: StateDir, id: Token, setup: Setup, null: File) -> Self {
        let inherited = inherited_variables().filter(|(name, _)| *name != LIBRARIES);
        Self {
            base: [("PATH", DEFAULT_PATH.into())].into_iter().chain(inherited).collect(),
            cgroup: setup.cgroup.as_ref().and_then(|base| Cgroup::of(base, id).create().ok()).map(Arc::new),
            account: None,
            account_expires_at: Moment::ZERO,
            has_processes_until: Moment::ZERO,
            cards: BookedCards::default(),
            shared_scripts: BTreeMap::new(),
            scratch: Scratch::default(),
            script: None,
            files: Vec::new(),
            task_files: Vec::new(),
            temporary: None,
            null,
            state,
            id,
            setup,
        }
    }

    pub fn begin_run(&mut self, run: &mut Run, booking: &Booking) {
        self.cards = std::mem::take(&mut run.booked_cards);
        self.shared_scripts = std::mem::take(&mut run.shared_scripts);
        if let Some(cgroup) = &self.cgroup {
            cgroup.set_cpu_weight(booking.cpus);
        }
    }

    /// Looks at files with the rights that the task will have.
    pub fn as_task<T>(&self, look: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match &self.account {
            Some(account) => account.look(look),
            None => look(),
        }
    }

    /// Gives up the scratch directory and the files of a tree that is gone.
    pub fn release(&mut self) {
        self.scratch.release();
        for file in self.files.drain(..) {
            let _ = fs::remove_file(file);
        }
    }

    /// Removes what a task that is gone has left outside the state directory.
    pub fn remove_task_files(&mut self) {
        temporary::release(self);
        for file in std::mem::take(&mut self.task_files) {
            let _ = self.as_task(|| fs::remove_file(file));
        }
    }

    pub fn remove_script(&mut self) {
        if self.script.take().is_some() {
            let _ = fs::remove_file(self.state.script_file(self.id));
        }
    }

    /// Removes all that is the keeper's, before it exits.
    pub fn remove(&mut self) {
        self.scratch.remove_spare();
        self.state.remove_keeper(self.id);
    }
}
