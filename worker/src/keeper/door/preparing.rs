//! What the main thread does at the door for a task: before its start, while it runs, and after its end.

use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use fairq_common::protocol::End;
use fairq_common::reason::Code;
use fairq_common::spec::port_variable;
use fairq_common::streams::console::{Kind, Size};
use fairq_common::{Reason, limits, units};
use rustix::event::PollFlags;
use tokio::sync::{mpsc, oneshot, watch};

use super::console::{self, Client, Ends, Standing};
use super::streams::PATIENCE;
use super::terminal::{self, Terminal, USUAL_SIZE, USUAL_TERM};
use super::{Place, Task, ports};
use crate::clock::{self, ms};
use crate::host_fault;
use crate::keeper::Keeper;
use crate::keeper::attempt::Attempt;
use crate::keeper::stages::Launch;
use crate::keeper::tree::Output;

/// A terminal's task waits this long for a client, so that it starts with the right size and loses no output.
const FIRST_CLIENT: Duration = ms(2000);

/// The main thread's hold on the current task's console.
pub struct Console {
    pub kind: Kind,
    pub size: Size,
    clients: Option<(Option<Client>, mpsc::Receiver<Client>)>,
    ends: Option<Ends>,
    /// The task's end of its terminal or of its stdin. Holding it keeps the terminal there while the task has it closed.
    tasks_end: Option<OwnedFd>,
    logs_stdout: bool,
    standing: watch::Sender<Standing>,
    /// It closes when the console is done.
    done: Option<PipeReader>,
}

impl Keeper {
    /// Books the task's ports, and lets streams in. It follows the stages.
    pub(in crate::keeper) fn open_to_streams(&mut self, launch: &mut Launch, attempt: &mut Attempt) -> Result<(), End> {
        let (leg, assignment, Some(task)) = (launch.leg, launch.assignment, self.main.door.task()) else {
            return Ok(());
        };
        (attempt.ports, self.port_holds) = ports::book(&leg.spec.ports)?;
        let ports =
            BTreeMap::from_iter(attempt.ports.iter().chain(&leg.ports).map(|(name, port)| (name.clone(), *port)));
        launch.variables.extend(ports.iter().map(|(name, port)| (port_variable(name), port.to_string())));
        let tokens = || [assignment.token].into_iter().chain(assignment.inside).collect();
        let container = launch.container.as_ref().map(|(settings, _)| (settings.clone(), tokens()));
        let Some(kind) = leg.spec.console else {
            let _ = task.place.set(Place { ports, container, console: None });
            return Ok(());
        };
        if kind == Kind::Stdin && launch.call.is_some_and(|call| call.1 > 1) {
            return Err(stdin_lost("its stdin went to an earlier attempt, and can't be read again".into()));
        }
        let (arrivals, waiting) = mpsc::channel(1);
        let _ = task.place.set(Place { ports, container, console: Some(arrivals) });
        let (first, waiting) = self.wait_for_client(kind, waiting)?;
        let greeting = first.as_ref().map(|client| client.greeting.clone()).unwrap_or_default();
        if kind == Kind::Terminal {
            let term = greeting.term.filter(|term| !term.contains('\0')).or_else(|| launch.variables.remove("TERM"));
            launch.variables.insert("TERM".into(), term.unwrap_or(USUAL_TERM.into()));
        }
        let mut console = Console {
            kind,
            size: greeting.size.unwrap_or(USUAL_SIZE),
            clients: Some((first, waiting)),
            ends: None,
            tasks_end: None,
            logs_stdout: kind == Kind::Terminal || assignment.inside.is_none(),
            standing: watch::Sender::default(),
            done: None,
        };
        console.make_input(launch.container.is_none(), leg.max_idle_ms.map(ms)).map_err(host_fault::process)?;
        self.console = Some(console);
        Ok(())
    }

    fn wait_for_client(
        &mut self,
        kind: Kind,
        mut waiting: mpsc::Receiver<Client>,
    ) -> Result<(Option<Client>, mpsc::Receiver<Client>), End> {
        let patience = if kind == Kind::Terminal { FIRST_CLIENT } else { PATIENCE };
        let ((done, open), (found, mut result)) = (io::pipe().map_err(host_fault::process)?, oneshot::channel());
        let wait = self.main.door.runtime().map_err(host_fault::process)?.spawn(async move {
            let mut first = tokio::time::timeout(patience, waiting.recv()).await.ok().flatten();
            first.as_mut().and_then(|client| client.accepted.take()).map(|accepted| accepted.send(kind));
            drop((found.send((first, waiting)), open));
        });
        while !self.wait(&[(done.as_fd(), PollFlags::IN)], Some(clock::now() + ms(1000))).ready[0] {
            if let Some(end) = self.main.run().cause_to_stop(false) {
                wait.abort();
                return Err(end);
            }
        }
        let nobody =
            || stdin_lost(format!("no client sent it stdin within {}", units::duration(patience.as_millis() as u64)));
        result.try_recv().ok().filter(|(first, _)| first.is_some() || kind == Kind::Terminal).ok_or_else(nobody)
    }

    /// Call it when the task has started. `helper` is the socket of its container's helper.
    pub(in crate::keeper) fn start_console_or_fail(&mut self, helper: Option<UnixStream>) {
        if let Err(error) = self.start_console(helper) {
            self.main.run().verdict.get_or_insert(host_fault::process(error));
            self.main.tree().kill();
        }
    }

    fn start_console(&mut self, helper: Option<UnixStream>) -> io::Result<()> {
        let (Some(console), Some(task)) = (&mut self.console, self.main.door.task()) else { return Ok(()) };
        let Some((mut ends, clients)) = console.ends.take().zip(console.clients.take()) else { return Ok(()) };
        if console.kind == Kind::Terminal {
            ends.terminal = ends.terminal.or(helper.map(Terminal::InContainer));
        }
        let ((done, open), standing) = (io::pipe()?, console.standing.subscribe());
        self.main
            .door
            .runtime()?
            .spawn(async move { (console::serve(task, ends, clients, standing).await, drop(open)) });
        console.done = Some(done);
        Ok(())
    }

    /// Call it whenever the task's supervision wakes.
    pub(in crate::keeper) fn tend_console(&mut self) {
        let Some(console) = &self.console else { return };
        let failure = self.main.door.task().and_then(|task: Arc<Task>| task.failure.get().cloned());
        if let Some(reason) = failure.filter(|_| self.main.tree().is_running()) {
            let grace = self.main.run().grace();
            self.main.run().verdict.get_or_insert(End::Failed(reason));
            self.main.tree().stop(grace);
        }
        console.note_stop(self.main.run().verdict.is_some());
    }

    /// Call it when the task's processes are gone. It waits until the client and the logs have all of the output.
    pub(in crate::keeper) fn finish_console(&mut self, attempt: &mut Attempt, output: &Output, exit_code: Option<i32>) {
        let Some(mut console) = self.console.take() else { return };
        let exit_code = exit_code.filter(|_| self.main.run().verdict.is_none());
        console.tasks_end = None;
        console.standing.send_modify(|standing| standing.end = Some(exit_code));
        let Some(done) = &console.done else { return };
        let mut is_done = false;
        while !is_done {
            console.note_stop(self.main.run().cause_to_stop(false).is_some());
            let watched = [output.watched(), vec![(done.as_fd(), PollFlags::IN)]].concat();
            is_done = self.wait(&watched, Some(clock::now() + ms(1000))).ready[2];
            self.main.blocking(attempt.blocker(), || attempt.read(output, None, &[true; 2], &mut self.buffer));
        }
    }

    pub(in crate::keeper) fn close_to_streams(&mut self) {
        self.main.door.end_task();
        (self.console, self.port_holds) = (None, Vec::new());
    }
}

impl Console {
    /// A container's terminal is the engine's, so its helper gets a pipe.
    fn make_input(&mut self, is_process: bool, max_idle: Option<Duration>) -> io::Result<()> {
        let (input, tasks_end, terminal) = if self.kind == Kind::Terminal && is_process {
            let (own, tasks_end) = terminal::open()?;
            (own.try_clone()?, tasks_end, Some(own))
        } else {
            let (reader, writer) = io::pipe()?;
            let _ = rustix::pipe::fcntl_setpipe_size(&writer, limits::FRAME_BYTES);
            (writer.into(), reader.into(), None)
        };
        let outputs = terminal.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?;
        let terminal = terminal.map(Terminal::Own).inspect(|terminal| terminal.resize(self.size));
        (self.ends, self.tasks_end) =
            (Some(Ends { input, outputs, logs: [None, None], terminal, max_idle }), Some(tasks_end));
        Ok(())
    }

    /// Where a container's helper reads the task's input.
    pub fn input_path(&self) -> Option<String> {
        self.tasks_end.as_ref().map(|end| format!("/proc/{}/fd/{}", std::process::id(), end.as_raw_fd()))
    }

    /// Gives the command its descriptors, which `own` hands to the task's account. `logs` lead to the task's logs.
    pub fn connect(
        &mut self,
        command: &mut Command,
        is_helper: bool,
        [stdout, stderr]: [PipeWriter; 2],
        own: impl Fn(&OwnedFd) -> io::Result<()>,
    ) -> io::Result<Vec<PipeWriter>> {
        let Some((ends, tasks_end)) = self.ends.as_mut().zip(self.tasks_end.as_ref()) else { return Ok(Vec::new()) };
        ends.logs = [
            self.logs_stdout.then(|| stdout.try_clone()).transpose()?.map(Into::into),
            Some(stderr.try_clone()?.into()),
        ];
        own(tasks_end)?;
        if !is_helper {
            command.stdin(tasks_end.try_clone()?);
        }
        if ends.terminal.is_some() {
            terminal::control(command.stdout(tasks_end.try_clone()?).stderr(tasks_end.try_clone()?));
        } else {
            let [(own_out, out), (own_err, err)] =
                [io::pipe()?, io::pipe()?].map(|(own, end)| (own.into(), OwnedFd::from(end)));
            own(&out).and_then(|()| own(&err))?;
            let _ = rustix::pipe::fcntl_setpipe_size(&out, limits::FRAME_BYTES);
            command.stdout(out).stderr(err).process_group(0);
            ends.outputs = vec![own_out, own_err];
        }
        Ok(vec![stdout, stderr])
    }

    fn note_stop(&self, is_stopping: bool) {
        self.standing.send_if_modified(|standing| is_stopping && !std::mem::replace(&mut standing.is_stopping, true));
    }
}

fn stdin_lost(message: String) -> End {
    End::Failed(Reason::new(Code::StdinLost, message))
}
