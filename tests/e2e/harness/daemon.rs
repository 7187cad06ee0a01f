//! Schedulers, workers, the CLI and any other program that a test starts.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use fairq_services::Process;

use super::{Cluster, Proxy, Signal, Value, eventually, lock, read_lossy};

impl Cluster {
    /// It has the cluster's file store and secret key.
    pub fn scheduler(&self) -> Launch<'_> {
        self.bare_scheduler().env("FAIRQ_FILES", self.store_dir()).args(["--secret-key"]).args([self.secret_key()])
    }

    pub fn bare_scheduler(&self) -> Launch<'_> {
        self.launch(Role::Scheduler, self.fairq()).args(["scheduler"]).env("FAIRQ_REDIS", self.redis_server().url())
    }

    /// Unless its arguments say otherwise, it has four cores, 8 GiB and no card.
    pub fn worker(&self, name: &str) -> Launch<'_> {
        self.launch(Role::Worker(name.into()), self.fairq()).args(["worker"])
    }

    /// `fairq` with these arguments, to be adjusted and then run or spawned.
    pub fn cli(&self, arguments: &[&str]) -> Launch<'_> {
        self.program(self.fairq()).args(arguments)
    }

    /// Runs `fairq` to its end.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Output {
        self.cli(arguments).run()
    }

    /// The user as whom the CLI submits.
    pub fn login_name(&self) -> String {
        self.program("id").args(["-un"]).run().success().trim().into()
    }

    pub fn program(&self, program: impl Into<PathBuf>) -> Launch<'_> {
        self.launch(Role::Other, program.into())
    }

    fn launch(&self, role: Role, program: PathBuf) -> Launch<'_> {
        Launch { cluster: self, role, program, arguments: Vec::new(), env: Vec::new(), dir: None, stdin: None }
    }

    fn new_file(&self, name: &str) -> PathBuf {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        self.dir.join("logs").join(format!("{}-{name}", COUNT.fetch_add(1, Ordering::Relaxed)))
    }
}

enum Role {
    Scheduler,
    Worker(String),
    Other,
}

#[must_use = "nothing runs until start, spawn or run"]
pub struct Launch<'a> {
    cluster: &'a Cluster,
    role: Role,
    program: PathBuf,
    arguments: Vec<OsString>,
    env: Vec<(String, Option<OsString>)>,
    dir: Option<PathBuf>,
    stdin: Option<PathBuf>,
}

impl Launch<'_> {
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), Some(value.as_ref().into())));
        self
    }

    pub fn without_env(mut self, name: &str) -> Self {
        self.env.push((name.into(), None));
        self
    }

    pub fn current_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.dir = Some(dir.into());
        self
    }

    pub fn stdin(mut self, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.stdin.insert(self.cluster.new_file("stdin")), bytes).unwrap();
        self
    }

    /// Gives a scheduler this text as its `--config`, in the test's file `cluster.toml`.
    pub fn config(self, text: &str) -> Self {
        let file = self.cluster.write("cluster.toml", text);
        self.args([OsStr::new("--config"), file.as_os_str()])
    }

    /// Reaches the broker or Redis, whichever the proxy leads to, through it.
    pub fn via(self, proxy: &Proxy) -> Self {
        self.env(if proxy.url().starts_with("amqp") { "FAIRQ_AMQP" } else { "FAIRQ_REDIS" }, proxy.url())
    }

    /// Another program in place of `fairq worker`, with the same flags.
    pub fn binary(mut self, binary: &Path) -> Self {
        self.program = self.cluster.own_link(binary);
        self.arguments.remove(0);
        self
    }

    /// Spawns it, and waits until some scheduler answers, or until a worker of this name is ready.
    #[track_caller]
    pub fn start(self) -> Daemon {
        let cluster = self.cluster;
        let worker = if let Role::Worker(name) = &self.role { Some(name.clone()) } else { None };
        let daemon = self.spawn();
        let look = || {
            assert!(daemon.is_running(), "{} has exited", daemon.label);
            cluster.ask_briefly(if worker.is_some() { "workers" } else { "ping" })
        };
        eventually(&format!("{} is ready", daemon.label), look, |answer| match (answer, &worker) {
            (Ok(answer), Some(name)) => {
                answer["workers"].as_array().unwrap().iter().any(|w| w["name"] == **name && w["state"] == "ready")
            }
            (answer, _) => answer.is_ok(),
        })
        .ok();
        daemon
    }

    /// Starts it without waiting. It runs on when the handle is dropped.
    pub fn spawn(mut self) -> Daemon {
        let label = match &self.role {
            Role::Scheduler => "the scheduler".into(),
            Role::Worker(name) => format!("worker {name}"),
            Role::Other => format!("{:?} {:?}", self.program.file_name().unwrap(), self.arguments),
        };
        self.add_worker_defaults();
        let mut command = self.cluster.command(&self.program);
        command.args(&self.arguments).current_dir(self.dir.unwrap_or_else(|| self.cluster.path("")));
        for (name, value) in self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let (stdout, stderr) = (self.cluster.new_file("stdout"), self.cluster.new_file("stderr"));
        let append = |path| File::options().create(true).append(true).open(path).unwrap();
        let stdin = self.stdin.map_or_else(Stdio::null, |path| File::open(path).unwrap().into());
        command.stdin(stdin).stdout(append(&stdout)).stderr(append(&stderr));
        let daemon = Daemon { label, stdout, stderr, runs: Arc::new(Mutex::new((command, Vec::new()))) };
        daemon.restart();
        lock(&self.cluster.daemons).push(daemon.clone());
        daemon
    }

    /// Runs it to its end.
    #[track_caller]
    pub fn run(self) -> Output {
        self.spawn().finish()
    }

    fn add_worker_defaults(&mut self) {
        let Role::Worker(name) = &self.role else { return };
        let state_dir = self.cluster.state_dir(name);
        let defaults: [(&[&str], &str); 5] = [
            (&["--name"], name),
            (&["--state-dir"], state_dir.to_str().unwrap()),
            (&["--cpus"], "4"),
            (&["--memory"], "8GiB"),
            (&["--gpu-ids", "--fake-gpus"], "none"),
        ];
        for (flags, value) in defaults {
            if !self.arguments.iter().any(|given| flags.iter().any(|flag| given == flag)) {
                self.arguments.extend([flags[0].into(), value.into()]);
            }
        }
    }
}

/// A running program. Its output adds up across restarts.
#[derive(Clone)]
pub struct Daemon {
    label: String,
    stdout: PathBuf,
    stderr: PathBuf,
    /// Earlier runs are kept, since dropping one would kill what it left in its process group.
    runs: Arc<Mutex<(Command, Vec<Process>)>>,
}

impl Daemon {
    pub fn pid(&self) -> u32 {
        self.with_process(|process| process.pid())
    }

    pub fn is_running(&self) -> bool {
        self.with_process(Process::exit_status).is_none()
    }

    pub fn signal(&self, signal: Signal) {
        self.with_process(|process| process.signal(signal));
    }

    /// SIGKILL, to this process alone.
    #[track_caller]
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.finish();
    }

    /// SIGTERM, and waits for its end.
    #[track_caller]
    pub fn stop(&self) -> Output {
        self.signal(Signal::TERM);
        self.finish()
    }

    /// Kills it if it runs, and starts the same command again without waiting for it to be ready.
    #[track_caller]
    pub fn restart(&self) {
        if !lock(&self.runs).1.is_empty() {
            self.kill();
        }
        let (command, runs) = &mut *lock(&self.runs);
        runs.push(Process::spawn(command).unwrap_or_else(|error| panic!("can't start {}: {error}", self.label)));
    }

    /// Waits for its end.
    #[track_caller]
    pub fn finish(&self) -> Output {
        let what = format!("{} exits", self.label);
        let status = eventually(&what, || self.with_process(Process::exit_status), Option::is_some).unwrap();
        Output {
            code: status.code().unwrap_or_else(|| -status.signal().unwrap()),
            stdout: self.stdout(),
            stderr: self.log(),
            stdout_bytes: fs::read(&self.stdout).unwrap(),
        }
    }

    pub fn stdout(&self) -> String {
        read_lossy(&self.stdout)
    }

    /// Its stderr so far.
    pub fn log(&self) -> String {
        read_lossy(&self.stderr)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        eventually(&format!("{} logs {text:?}", self.label), || self.log(), |log| log.contains(text))
    }

    #[track_caller]
    pub fn wait_for_stdout(&self, text: &str) -> String {
        eventually(&format!("{} prints {text:?}", self.label), || self.stdout(), |stdout| stdout.contains(text))
    }

    pub(super) fn print_log(&self) {
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        if !lines.is_empty() {
            eprintln!("---- stderr of {} ----\n{}", self.label, lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }

    pub(super) fn forget(&self) {
        lock(&self.runs).1.clear();
    }

    fn with_process<T>(&self, act: impl FnOnce(&mut Process) -> T) -> T {
        act(lock(&self.runs).1.last_mut().expect("its cluster is gone"))
    }
}

#[derive(Debug)]
pub struct Output {
    /// The exit code, or minus the signal that ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
}

impl Output {
    /// Its stdout, once it is known to have exited 0.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self.stdout
    }

    /// Its stderr, once it is known to have exited with an error.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(
            self.code > 0 && self.code != 101,
            "exit {}\nstdout: {}\nstderr: {}",
            self.code,
            self.stdout,
            self.stderr
        );
        self.stderr
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {}\n{}", self.stdout, self.stderr))
    }
}
