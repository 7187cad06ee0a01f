//! Starts a task's process: its program, directory and environment.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;
use std::{env, io};

use fairq_common::protocol::{Assignment, Booking, Call, End, Leg, Stream, Token};
use fairq_common::reason::Code;
use fairq_common::spec::{Program, TaskSpec};
use fairq_common::{Json, Reason, limits, text};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use super::attempt::Attempt;
use super::card_meter::CardMeter;
use super::card_variables;
use super::conversation::Conversation;
use super::meter::Meter;
use super::rendezvous::{self, Rendezvous};
use super::scratch::Scratch;
use super::tree::Tree;
use crate::account::Account;
use crate::cgroup::Cgroup;
use crate::clock::{self, Moment, ms};
use crate::functions;
use crate::logs::{self, Writer};
use crate::state::{self, StateDir};
use crate::wire::{Grant, Setup};

/// Holds the keeper's id in each of its tasks, so that they can be found if it dies.
pub const TAG: &str = "FAIRQ_KEEPER";
/// All that a task gets of the worker's own environment.
const BASE: [&str; 9] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR"];
/// Copies of the worker's program get this too, since they may not start without it.
const LIBRARIES: &str = "LD_LIBRARY_PATH";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const SHELL: &str = "/bin/sh";
/// An account is looked up again after this, so that a change of its groups takes effect.
const ACCOUNT_LIFE: Duration = ms(10_000);

/// The environment of a keeper.
pub fn inherited_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    BASE.into_iter().chain([LIBRARIES]).filter_map(|name| Some((name, env::var_os(name)?)))
}

pub struct Launcher {
    pub(super) state: StateDir,
    pub(super) id: Token,
    pub(super) setup: Setup,
    pub(super) base: Vec<(&'static str, OsString)>,
    /// Of the current task, under `--run-as`.
    pub(super) account: Option<Account>,
    account_expires_at: Moment,
    /// Of the current run.
    pub(super) grant: Grant,
    cgroup: Option<Rc<Cgroup>>,
    null: File,
    scratch: Scratch,
    /// The current task's script, input, host file and order.
    pub(super) files: Vec<PathBuf>,
}

impl Launcher {
    pub fn new(state: StateDir, id: Token, setup: Setup) -> io::Result<Self> {
        let inherited = inherited_variables().filter(|(name, _)| *name != LIBRARIES);
        Ok(Self {
            base: [("PATH", DEFAULT_PATH.into())].into_iter().chain(inherited).collect(),
            cgroup: setup.cgroup.as_ref().and_then(|base| Cgroup::of(base, id).create().ok()).map(Rc::new),
            account: None,
            account_expires_at: Moment::ZERO,
            grant: Grant::default(),
            null: File::open("/dev/null")?,
            scratch: Scratch::default(),
            files: Vec::new(),
            state,
            id,
            setup,
        })
    }

    /// Call it before each task. Unless it succeeds, the task must not start.
    pub fn choose_account(&mut self, assignment: &Assignment) -> Result<(), End> {
        let Some(run_as) = &self.setup.run_as else { return Ok(()) };
        let name = run_as.name_for(assignment, &self.setup.worker)?;
        if self.account.as_ref().is_some_and(|account| account.name == name) && clock::now() < self.account_expires_at {
            return Ok(());
        }
        let account = run_as.account(name, &self.setup.worker)?;
        self.base.retain(|(name, _)| !["HOME", "USER", "LOGNAME", "TMPDIR"].contains(name));
        self.base.push(("HOME", account.home.clone().into()));
        self.base.extend(["USER", "LOGNAME"].map(|variable| (variable, account.name.clone().into())));
        (self.account, self.account_expires_at) = (Some(account), clock::now() + ACCOUNT_LIFE);
        Ok(())
    }

    /// With the rights that the task will have.
    fn look<T>(&self, look: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match &self.account {
            Some(account) => account.look(look),
            None => look(),
        }
    }

    pub fn weigh(&self, booking: &Booking) {
        self.cgroup.iter().for_each(|cgroup| cgroup.weigh(booking.cpus));
    }

    pub fn attempt<'a>(&self, assignment: &Assignment, leg: &'a Leg, Call(task, attempt, _): &Call) -> Attempt<'a> {
        let name = state::attempt_name(leg.job, *task, *attempt, assignment.token);
        let writer = |stream| Writer::new(logs::path(&self.state, &name, stream), self.setup.max_log);
        let writers = [Stream::Stdout, Stream::Stderr].map(writer);
        // An exec task's use counts as its host's.
        let is_measured = self.grant.interval.is_some() && assignment.inside.is_none();
        let cards = is_measured.then(|| CardMeter::new(&self.grant, &assignment.booking, clock::now()));
        Attempt::new(leg, name, writers, cards.flatten())
    }

    pub fn command(&mut self, assignment: &Assignment, attempt: &mut Attempt, call: &Call) -> Result<Tree, End> {
        let leg = attempt.leg;
        let cwd = self.directory(attempt, &attempt.name.clone())?;
        let argv = self.argv(&leg.spec.program)?;
        let (program, arguments) = argv.split_first().ok_or_else(|| spawn_failed("the command is empty".into()))?;
        let mut command = Command::new(self.find(program.as_ref(), assignment, &leg.spec, &cwd)?);
        command.arg0(program).args(arguments).stdin(self.null.try_clone().map_err(worker_fault)?);
        let variables = self.variables(assignment, leg, Some(call), Rendezvous::of(assignment))?;
        self.set_environment(&mut command, variables, &cwd);
        self.spawn(command, cwd, &assignment.booking)
    }

    pub(super) fn argv(&mut self, program: &Program) -> Result<Vec<String>, End> {
        Ok(match program {
            Program::Shell(line) => [SHELL, "-c", line].map(Into::into).into(),
            Program::Argv(argv) => argv.to_vec(),
            Program::Script(script) => {
                let path = self.write_file(self.state.script_file(self.id), script.as_bytes())?;
                interpreter(script).into_iter().map(Into::into).chain([path]).collect()
            }
            Program::Function(_) => Vec::new(),
        })
    }

    pub fn function(
        &mut self,
        assignment: &Assignment,
        attempt: &mut Attempt,
        name: &str,
    ) -> Result<(Tree, Conversation), End> {
        // Named for the keeper, since the process outlasts this allocation.
        let scratch = format!("function.{}.{}.{}", attempt.leg.job, fastrand::u32(..), self.id);
        let cwd = self.directory(attempt, &scratch)?;
        let variables = self.variables(assignment, attempt.leg, None, None).inspect_err(|_| self.clean_up())?;
        let line = self.setup.commands.get(name);
        let mut command = Command::new(if line.is_some() { SHELL } else { "/proc/self/exe" });
        self.set_environment(&mut command, variables, &cwd);
        match line {
            // An answer that stays in Python's buffer would leave the call waiting.
            Some(line) => command.args(["-c", line]).env("PYTHONUNBUFFERED", "1"),
            None => {
                command.arg0(functions::PROGRAM).arg(name).envs(env::var_os(LIBRARIES).map(|dirs| (LIBRARIES, dirs)))
            }
        };
        let started = Conversation::open(line.is_none(), self.account.as_ref()).map_err(worker_fault).and_then(
            |(conversation, stdin)| {
                command.stdin(stdin);
                Ok((self.spawn(command, cwd, &assignment.booking)?, conversation))
            },
        );
        started.inspect_err(|_| self.clean_up())
    }

    /// Call it when the tree is gone.
    pub fn clean_up(&mut self) {
        self.scratch.release();
        for file in self.files.drain(..) {
            let _ = fs::remove_file(file);
        }
    }

    fn directory(&mut self, attempt: &mut Attempt, scratch: &str) -> Result<PathBuf, End> {
        if let Some(cwd) = &attempt.leg.spec.cwd {
            let Err(error) = self.can_enter(cwd.as_ref()) else { return Ok(cwd.as_str().into()) };
            self.do_without_directory(attempt, cwd, &error.to_string(), &self.state.scratch().join(scratch))?;
        }
        self.make_scratch(scratch)
    }

    pub(super) fn can_enter(&self, directory: &Path) -> io::Result<()> {
        // The dot makes this fail for anything but a directory that may be searched.
        self.look(|| fs::metadata(directory.join(".")).map(drop))
    }

    /// Fails the task, unless it may run in scratch instead.
    pub(super) fn do_without_directory(
        &self,
        attempt: &mut Attempt,
        cwd: &str,
        cause: &str,
        scratch: &Path,
    ) -> Result<(), End> {
        let fault = format!("can't enter {cwd} on {}: {cause}", self.setup.worker);
        if !attempt.leg.spec.cwd_optional {
            return Err(End::Failed(Reason::new(Code::CwdMissing, fault)));
        }
        attempt.note(&format!("{fault}; running in the scratch directory {}", scratch.display()));
        Ok(())
    }

    pub(super) fn make_scratch(&mut self, name: &str) -> Result<PathBuf, End> {
        let path = self.state.scratch().join(name);
        let made = match &self.account {
            Some(account) => self.scratch.make_for(&path, account),
            None => self.scratch.make(&path),
        };
        made.map_err(|error| scratch_failed(&path, error))?;
        Ok(path)
    }

    /// For the task to read. Gives its path.
    fn write_file(&mut self, path: PathBuf, bytes: &[u8]) -> Result<String, End> {
        let file = self.write_own_file(&path, bytes)?;
        if let (Some(account), Some(folder)) = (&self.account, path.parent()) {
            account.own(file).and_then(|()| state::let_pass(folder)).map_err(|error| scratch_failed(&path, error))?;
        }
        Ok(path.to_string_lossy().into_owned())
    }

    /// It stays the worker's, and lasts until the task has ended.
    pub(super) fn write_own_file(&mut self, path: &Path, bytes: &[u8]) -> Result<File, End> {
        self.files.push(path.into());
        let write = || {
            let mut file = state::private_file().write(true).truncate(true).open(path)?;
            file.write_all(bytes).map(|()| file)
        };
        state::in_folder(path, write).map_err(|error| scratch_failed(path, error))
    }

    /// Searches the task's `PATH`. Left to do that, the standard library would fork.
    fn find(&self, program: &Path, assignment: &Assignment, spec: &TaskSpec, cwd: &Path) -> Result<PathBuf, End> {
        if program.as_os_str().as_encoded_bytes().contains(&b'/') {
            return Ok(cwd.join(program));
        }
        let given = spec.env.get("PATH").or(assignment.vars.get("PATH")).map(OsString::from);
        let path = given.or(env::var_os("PATH")).unwrap_or(DEFAULT_PATH.into());
        let is_program = |place: &PathBuf| self.look(|| Ok(may_execute(place) && place.is_file())).unwrap_or(false);
        let mut places = env::split_paths(&path).map(|folder| cwd.join(folder).join(program));
        places.find(is_program).ok_or_else(|| {
            let name = text::shorten(&program.to_string_lossy(), 255);
            let hint = match self.look(|| Ok(cwd.join(program).is_file())).unwrap_or(false) {
                true => format!("for the file in the task's directory, write ./{name}"),
                false => format!("PATH is {}", text::shorten(&path.to_string_lossy(), 1024)),
            };
            spawn_failed(format!("can't start {name:?} on {}: no such program; {hint}", self.setup.worker))
        })
    }

    /// All but those of the worker's own environment. A function's process has no `call`.
    pub(super) fn variables(
        &mut self,
        assignment: &Assignment,
        leg: &Leg,
        call: Option<&Call>,
        gang: Option<Rendezvous>,
    ) -> Result<BTreeMap<String, String>, End> {
        let has_own = |name: &str| leg.spec.env.contains_key(name) || assignment.vars.contains_key(name);
        let mut facts = vec![(TAG, self.id.to_string()), ("FAIRQ_WORKER", self.setup.worker.clone())];
        facts.extend(card_variables::of(&self.grant, &assignment.booking, &leg.spec, has_own));
        if let Some(gang) = gang {
            let host_file = self.write_file(self.state.host_file(self.id), gang.host_file().as_bytes())?;
            facts.extend(gang.variables(&host_file, has_own));
        }
        if let Some(Call(task, attempt, input)) = call {
            facts.push(("FAIRQ_JOB_ID", leg.job.to_string()));
            facts.extend([("FAIRQ_TASK_INDEX", task.to_string()), ("FAIRQ_ATTEMPT", attempt.to_string())]);
            match input.as_ref().map(input_text) {
                Some(text) if text.len() > limits::INLINE_INPUT_BYTES || text.contains('\0') => {
                    facts.push(("FAIRQ_INPUT_FILE", self.write_file(self.state.input_file(self.id), text.as_bytes())?));
                }
                text => facts.extend(text.map(|text| ("FAIRQ_INPUT", text))),
            }
        }
        // A job that is submitted from a task may have exported that task's.
        let own = ["FAIRQ_INPUT", "FAIRQ_INPUT_FILE", "FAIRQ_JOB_ID", "FAIRQ_TASK_INDEX", "FAIRQ_ATTEMPT"];
        let is_own = |name: &str| {
            own.contains(&name) || rendezvous::FACTS.contains(&name) || card_variables::FACTS.contains(&name)
        };
        let given = assignment.vars.iter().chain(&leg.spec.env).filter(|(name, _)| !is_own(name));
        let given = given.map(|(name, value)| (name.clone(), value.clone()));
        // One by one, so that the last value of a name stands.
        let mut variables = BTreeMap::new();
        variables.extend(given.chain(facts.into_iter().map(|(name, value)| (name.to_owned(), value))));
        Ok(variables)
    }

    fn set_environment(&self, command: &mut Command, variables: BTreeMap<String, String>, cwd: &Path) {
        command.env_clear().envs(self.base.iter().map(|(name, value)| (name, value)));
        command.envs(variables).env("PWD", cwd);
    }

    fn spawn(&self, mut command: Command, cwd: PathBuf, booking: &Booking) -> Result<Tree, End> {
        match &self.account {
            Some(account) => account.take_over(&mut command, &cwd).map_err(worker_fault)?,
            None => _ = command.current_dir(&cwd),
        }
        let program = PathBuf::from(command.get_program());
        let limited = self.cgroup.clone().zip(booking.memory);
        let meter = Meter::new(booking.memory, limited.as_ref().map(|(cgroup, _)| cgroup.clone()));
        let spawn = || Tree::spawn(command, cwd.to_string_lossy().into_owned(), meter, self.account.as_ref());
        let spawned = match limited {
            Some((cgroup, bytes)) => cgroup.spawn_limited(bytes, spawn),
            None => spawn(),
        };
        spawned.map_err(|error| {
            let hint = match error.raw_os_error() {
                Some(libc::ENOENT) if self.look(|| fs::metadata(&program)).is_ok() => {
                    "; the interpreter that it names is missing, or it has CRLF lines"
                }
                Some(libc::ENOEXEC) => "; a script needs a #! line",
                _ => "",
            };
            let program = text::shorten(&program.to_string_lossy(), 1024);
            let message = format!("can't start {program} on {}: {error}{hint}", self.setup.worker);
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
                    End::Faulted(Reason::new(Code::SpawnFailed, message))
                }
                _ => spawn_failed(message),
            }
        })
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

/// By the effective user's rights. Kernels before 5.8 can't tell for another, and then `exec` does.
fn may_execute(path: &Path) -> bool {
    matches!(accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS), Ok(()) | Err(rustix::io::Errno::NOSYS))
}

/// A string bare, and anything else as JSON.
fn input_text(input: &Json) -> String {
    input.parse().unwrap_or_else(|_| input.text().to_owned())
}

fn spawn_failed(message: String) -> End {
    End::Failed(Reason::new(Code::SpawnFailed, message))
}

pub(super) fn worker_fault(error: io::Error) -> End {
    End::Faulted(Reason::new(Code::SpawnFailed, format!("can't prepare a process: {error}")))
}

fn scratch_failed(path: &Path, error: io::Error) -> End {
    End::Faulted(Reason::new(Code::ScratchFailed, format!("can't create {}: {error}", path.display())))
}
