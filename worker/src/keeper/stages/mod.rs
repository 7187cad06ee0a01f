//! What happens before a process starts, as a list of stages.
//!
//! A stage is a plain function that may block. It adds to the [`Launch`], or gives the task's end. A
//! stop is obeyed between any two stages, and within one that hangs.

mod account;
mod card_variables;
mod directory;
mod files;
mod rendezvous;
mod room;
mod scratch;
mod variables;

use std::collections::BTreeMap;
use std::path::PathBuf;

use fairq_common::protocol::{Assignment, Call, End, Leg};

pub use self::files::{SHELL, ScriptFile, write_own_file};
use self::rendezvous::Rendezvous;
pub use self::scratch::Scratch;
use super::Keeper;
use super::attempt::Attempt;
use super::standby::Blocker;
use super::workspace::Workspace;
use crate::container::Settings;
use crate::container::network::Network;

type Stage = fn(&mut Workspace, &mut Launch) -> Result<(), End>;

const ACCOUNT: Blocker = Blocker::Lookup("its account");
/// The stages in their order, each with what it may hang in.
const STAGES: [(Stage, Blocker); 6] = [
    (|workspace, launch| account::look_up(workspace, launch.assignment), ACCOUNT),
    (directory::choose, Blocker::Lookup("its directory")),
    (room::check, Blocker::StateDir),
    (scratch::make, Blocker::StateDir),
    (files::write, Blocker::StateDir),
    (variables::gather, Blocker::Lookup("its home directory")),
];

/// One process that is to be started. A driver gives the first fields, and the stages fill the rest.
pub struct Launch<'a> {
    pub assignment: &'a Assignment,
    pub leg: &'a Leg,
    /// A function's process has none, since it serves many.
    call: Option<&'a Call>,
    /// Where its scratch directory is, if it gets one.
    pub scratch: PathBuf,
    /// The operator's settings and the network, if it runs in a container.
    pub container: Option<(Settings, Network)>,
    pub cwd: PathBuf,
    pub argv: Vec<String>,
    /// The files that the task reads.
    pub files: Vec<PathBuf>,
    host_file: Option<String>,
    input: Option<Input>,
    /// All its variables but those of the worker's own environment.
    pub variables: BTreeMap<String, String>,
    /// Lines for the task's stderr.
    notes: Vec<String>,
}

enum Input {
    Inline(String),
    File(String),
}

impl<'a> Launch<'a> {
    pub fn new(assignment: &'a Assignment, leg: &'a Leg, call: Option<&'a Call>, scratch: PathBuf) -> Self {
        Self {
            assignment,
            leg,
            call,
            cwd: scratch.clone(),
            scratch,
            container: None,
            argv: Vec::new(),
            files: Vec::new(),
            host_file: None,
            input: None,
            variables: BTreeMap::new(),
            notes: Vec::new(),
        }
    }

    /// How the task finds its gang. A function's process is in none.
    fn rendezvous(&self) -> Option<Rendezvous<'a>> {
        let has_own_network = matches!(self.container, Some((_, Network::Own { .. })));
        self.call.and_then(|_| Rendezvous::of(self.assignment, has_own_network))
    }
}

impl Keeper {
    /// Unless this succeeds, the process must not start.
    pub(super) fn stage(&mut self, launch: &mut Launch, attempt: &mut Attempt) -> Result<(), End> {
        for (stage, blocker) in STAGES {
            self.main.run().check_not_stopped()?;
            self.main.blocking(blocker, || stage(&mut self.workspace, launch))?;
            for note in launch.notes.drain(..) {
                self.main.blocking(Blocker::StateDir, || attempt.note(&note));
            }
        }
        attempt.log_fault().map_or(Ok(()), Err)
    }

    /// For a call to a warm process: the account must still be one that may be used.
    pub(super) fn stage_account(&mut self, assignment: &Assignment) -> Result<(), End> {
        self.main.blocking(ACCOUNT, || account::look_up(&mut self.workspace, assignment))?;
        self.main.run().check_not_stopped()
    }
}
