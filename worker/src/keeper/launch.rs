//! Starts a task's process: its program, directory and environment.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{env, io};

use fairq_common::protocol::{Assignment, Booking, Call, End, Leg, Stream, Token};
use fairq_common::spec::{Program, TaskSpec};
use fairq_common::{Json, Reason, limits, text};
use rustix::fs::{Access, access};

use super::attempt::Attempt;
use super::conversation::Conversation;
use super::meter::Meter;
use super::rendezvous::{self, Rendezvous};
use super::scratch::Scratch;
use super::tree::Tree;
use crate::cgroup::Cgroup;
use crate::functions;
use crate::logs::{self, Writer};
use crate::state::{self, StateDir};
use crate::wire::Setup;

/// Holds the keeper's id in each of its tasks, so that they can be found if it dies.
pub const TAG: &str = "FAIRQ_KEEPER";
/// All that a task gets of the worker's own environment.
const BASE: [&str; 9] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR"];
/// Copies of the worker's program get this too, since they may not start without it.
const LIBRARIES: &str = "LD_LIBRARY_PATH";
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const SHELL: &str = "/bin/sh";

/// The environment of a keeper.
pub fn inherited_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    BASE.into_iter().chain([LIBRARIES]).filter_map(|name| Some((name, env::var_os(name)?)))
}

pub struct Launcher {
    state: StateDir,
    id: Token,
    setup: Setup,
    base: Vec<(&'static str, OsString)>,
    cgroup: Option<Rc<Cgroup>>,
    null: File,
    scratch: Scratch,
    /// The current task's script, input and host file.
    files: Vec<PathBuf>,
}

impl Launcher {
    pub fn new(state: StateDir, id: Token, setup: Setup) -> io::Result<Self> {
        let inherited = inherited_variables().filter(|(name, _)| *name != LIBRARIES);
        Ok(Self {
            base: [("PATH", DEFAULT_PATH.into())].into_iter().chain(inherited).collect(),
            cgroup: setup.cgroup.as_ref().and_then(|base| Cgroup::of(base, id).create().ok()).map(Rc::new),
            null: File::open("/dev/null")?,
            scratch: Scratch::default(),
            files: Vec::new(),
            state,
            id,
            setup,
        })
    }

    pub fn weigh(&self, booking: &Booking) {
        self.cgroup.iter().for_each(|cgroup| cgroup.weigh(booking.cpus));
    }

    pub fn attempt<'a>(&self, assignment: &Assignment, leg: &'a Leg, Call(task, attempt, _): &Call) -> Attempt<'a> {
        let name = state::attempt_name(leg.job, *task, *attempt, assignment.token);
        let writer = |stream| Writer::new(logs::path(&self.state, &name, stream), self.setup.max_log);
        let writers = [Stream::Stdout, Stream::Stderr].map(writer);
        Attempt::new(leg, name, writers)
    }

    pub fn command(&mut self, assignment: &Assignment, attempt: &mut Attempt, call: &Call) -> Result<Tree, End> {
        let (leg, Call(task, number, input)) = (attempt.leg, call);
        let cwd = self.directory(attempt, &attempt.name.clone())?;
        let argv: Vec<OsString> = match &leg.spec.program {
            Program::Shell(line) => [SHELL, "-c", line].map(Into::into).into(),
            Program::Argv(argv) => argv.iter().map(Into::into).collect(),
            Program::Script(script) => {
                let path = self.write_file(self.state.script_file(self.id), script)?;
                interpreter(script).into_iter().map(Into::into).chain([path.into()]).collect()
            }
            Program::Function(_) => Vec::new(),
        };
        let (program, arguments) = argv.split_first().ok_or_else(|| spawn_failed("the command is empty".into()))?;
        let mut command = Command::new(self.find(program.as_ref(), assignment, &leg.spec, &cwd)?);
        command.arg0(program).args(arguments).stdin(self.null.try_clone().map_err(worker_fault)?);
        self.set_environment(&mut command, assignment, &leg.spec, &cwd);
        if let Some(gang) = Rendezvous::of(assignment) {
            let host_file = self.write_file(self.state.host_file(self.id), &gang.host_file())?;
            command.envs(gang.variables(&host_file.to_string_lossy(), |name| {
                leg.spec.env.contains_key(name) || assignment.vars.contains_key(name)
            }));
        }
        command.env("FAIRQ_JOB_ID", leg.job.to_string());
        command.env("FAIRQ_TASK_INDEX", task.to_string()).env("FAIRQ_ATTEMPT", number.to_string());
        match input.as_ref().map(input_text) {
            Some(text) if text.len() > limits::INLINE_INPUT_BYTES || text.contains('\0') => {
                command.env("FAIRQ_INPUT_FILE", self.write_file(self.state.input_file(self.id), &text)?)
            }
            text => command.envs(text.map(|text| ("FAIRQ_INPUT", text))),
        };
        self.spawn(command, cwd, &assignment.booking)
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
        let line = self.setup.commands.get(name);
        let mut command = Command::new(if line.is_some() { SHELL } else { "/proc/self/exe" });
        self.set_environment(&mut command, assignment, &attempt.leg.spec, &cwd);
        match line {
            // An answer that stays in Python's buffer would leave the call waiting.
            Some(line) => command.args(["-c", line]).env("PYTHONUNBUFFERED", "1"),
            None => {
                command.arg0(functions::PROGRAM).arg(name).envs(env::var_os(LIBRARIES).map(|dirs| (LIBRARIES, dirs)))
            }
        };
        let started = Conversation::open(line.is_none()).map_err(worker_fault).and_then(|(conversation, stdin)| {
            command.stdin(stdin);
            Ok((self.spawn(command, cwd, &assignment.booking)?, conversation))
        });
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
        let spec = &attempt.leg.spec;
        let scratch = self.state.scratch().join(scratch);
        if let Some(cwd) = &spec.cwd {
            // The dot makes this fail for anything but a directory.
            let Err(error) = access(format!("{cwd}/."), Access::EXEC_OK) else { return Ok(cwd.into()) };
            let fault = format!("can't enter {cwd} on {}: {}", self.setup.worker, io::Error::from(error));
            if !spec.cwd_optional {
                return Err(End::Failed(Reason::new("cwd_missing", fault)));
            }
            attempt.note(&format!("{fault}; running in the scratch directory {}", scratch.display()));
        }
        self.scratch.make(&scratch).map_err(|error| scratch_failed(&scratch, error))?;
        Ok(scratch)
    }

    fn write_file(&mut self, path: PathBuf, text: &str) -> Result<PathBuf, End> {
        self.files.push(path.clone());
        state::in_folder(&path, || fs::write(&path, text)).map_err(|error| scratch_failed(&path, error))?;
        Ok(path)
    }

    /// Searches the task's `PATH`. Left to do that, the standard library would fork.
    fn find(&self, program: &Path, assignment: &Assignment, spec: &TaskSpec, cwd: &Path) -> Result<PathBuf, End> {
        if program.as_os_str().as_encoded_bytes().contains(&b'/') {
            return Ok(cwd.join(program));
        }
        let given = spec.env.get("PATH").or(assignment.vars.get("PATH")).map(OsString::from);
        let path = given.or(env::var_os("PATH")).unwrap_or(DEFAULT_PATH.into());
        let mut places = env::split_paths(&path).map(|folder| cwd.join(folder).join(program));
        places.find(|place| access(place, Access::EXEC_OK).is_ok() && place.is_file()).ok_or_else(|| {
            let name = text::shorten(&program.to_string_lossy(), 255);
            let hint = match cwd.join(program).is_file() {
                true => format!("for the file in the task's directory, write ./{name}"),
                false => format!("PATH is {}", text::shorten(&path.to_string_lossy(), 1024)),
            };
            spawn_failed(format!("can't start {name:?} on {}: no such program; {hint}", self.setup.worker))
        })
    }

    fn set_environment(&self, command: &mut Command, assignment: &Assignment, spec: &TaskSpec, cwd: &Path) {
        let cards: Vec<&str> = assignment.booking.cards.iter().map(|(uuid, _)| uuid.as_str()).collect();
        command.current_dir(cwd).env_clear().envs(self.base.iter().map(|(name, value)| (name, value)));
        command.envs(&assignment.vars).envs(&spec.env);
        // A job that is submitted from a task may have exported that task's.
        let own = ["FAIRQ_INPUT", "FAIRQ_INPUT_FILE", "FAIRQ_JOB_ID", "FAIRQ_TASK_INDEX", "FAIRQ_ATTEMPT"];
        for name in own.into_iter().chain(rendezvous::FACTS) {
            command.env_remove(name);
        }
        command.env("PWD", cwd).env(TAG, self.id.to_string()).env("FAIRQ_WORKER", &self.setup.worker);
        command.env("FAIRQ_GPU_UUIDS", cards.join(",")).env("CUDA_VISIBLE_DEVICES", cards.join(","));
    }

    fn spawn(&self, command: Command, cwd: PathBuf, booking: &Booking) -> Result<Tree, End> {
        let program = PathBuf::from(command.get_program());
        let limited = self.cgroup.clone().zip(booking.memory);
        let meter = Meter::new(booking.memory, limited.as_ref().map(|(cgroup, _)| cgroup.clone()));
        let spawn = || Tree::spawn(command, cwd.to_string_lossy().into_owned(), meter);
        let spawned = match limited {
            Some((cgroup, bytes)) => cgroup.spawn_limited(bytes, spawn),
            None => spawn(),
        };
        spawned.map_err(|error| {
            let hint = match error.raw_os_error() {
                Some(libc::ENOENT) if program.exists() => {
                    "; the interpreter that it names is missing, or it has CRLF lines"
                }
                Some(libc::ENOEXEC) => "; a script needs a #! line",
                _ => "",
            };
            let program = text::shorten(&program.to_string_lossy(), 1024);
            let message = format!("can't start {program} on {}: {error}{hint}", self.setup.worker);
            match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE) => {
                    End::Faulted(Reason::new("spawn_failed", message))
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

/// A string bare, and anything else as JSON.
fn input_text(input: &Json) -> String {
    input.parse().unwrap_or_else(|_| input.text().to_owned())
}

fn spawn_failed(message: String) -> End {
    End::Failed(Reason::new("spawn_failed", message))
}

fn worker_fault(error: io::Error) -> End {
    End::Faulted(Reason::new("spawn_failed", format!("can't prepare a process: {error}")))
}

fn scratch_failed(path: &Path, error: io::Error) -> End {
    End::Faulted(Reason::new("scratch_failed", format!("can't create {}: {error}", path.display())))
}
