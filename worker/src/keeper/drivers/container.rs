//! The driver of a task with an image. It writes an order, and supervises the helper that carries it out.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use fairq_common::Reason;
use fairq_common::protocol::{Assignment, Call, End, Leg};
use fairq_common::reason::Code;
use fairq_common::streams::console::Kind;
use nix::unistd::{getgid, getgroups, getuid};

use crate::clock::{self, ms};
use crate::container::network::Network;
use crate::container::{Ending, Mount, Order, SECRET_PREFIX, helper};
use crate::keeper::attempt::Attempt;
use crate::keeper::collection::Ended;
use crate::keeper::door::{Console, IN_CONTAINER};
use crate::keeper::meter::Meter;
use crate::keeper::stages::{Launch, write_own_file};
use crate::keeper::standby::Blocker;
use crate::keeper::tree::{Output, Tree};
use crate::keeper::workspace::Workspace;
use crate::keeper::{Keeper, TAG};
use crate::{host_fault, wire};

/// The main thread's ends of a helper.
struct Helper {
    output: Output,
    socket: UnixStream,
}

impl Keeper {
    pub(super) fn run_container(&mut self, assignment: &Assignment, leg: &Leg, call: &Call, image: &str) -> Ended {
        self.stop_warm();
        let mut attempt = self.begin_attempt(assignment, leg, call);
        let launch = Launch::new(assignment, leg, Some(call), self.workspace.state.scratch().join(&attempt.name));
        let (tree, helper, result_file) = match self.start_container(launch, &mut attempt, image) {
            Ok(started) => started,
            Err(end) => return attempt.unstarted(end),
        };
        self.main.tree = Some(tree);
        self.start_console_or_fail(helper.socket.try_clone().ok());
        self.supervise(&mut attempt, &helper.output, None);
        self.main.tree = None;
        let ending = helper.ending();
        self.finish_console(&mut attempt, &helper.output, ending.as_ref().and_then(|ending| ending.exit_code));
        let Ending { end, exit_code, peak_memory, cpu_ms, peak_cpus } = ending.unwrap_or_else(|| {
            while !self.clear_container(&mut attempt) {
                let again = clock::now() + ms(1000);
                while clock::now() < again {
                    self.wait(&[], Some(again));
                }
            }
            let exit_code = self.main.run().verdict.is_some().then_some(128 + libc::SIGKILL);
            Ending { exit_code, ..helper::lost("the process that ran the task's container was killed").into() }
        });
        let mut ended = attempt.ended(end, self.main.run());
        let outcome = &mut ended.outcome;
        (outcome.exit_code, outcome.peak_memory) = (exit_code, peak_memory);
        (outcome.cpu_ms, outcome.peak_cpus) = (cpu_ms, peak_cpus);
        self.take_result(&result_file, outcome);
        ended
    }

    fn start_container(
        &mut self,
        mut launch: Launch,
        attempt: &mut Attempt,
        image: &str,
    ) -> Result<(Tree, Helper, PathBuf), End> {
        let settings = self.workspace.setup.containers.clone().ok_or_else(|| {
            let message = format!("{} has containers turned off", self.workspace.setup.worker);
            End::Faulted(Reason::new(Code::ContainerEngine, message))
        })?;
        launch.container = Some((settings, launch.assignment.gang.as_ref().map(Network::of).unwrap_or_default()));
        self.stage(&mut launch, attempt)?;
        let result_file = launch.result_file.clone();
        let names = launch.leg.spec.secrets.iter();
        let secrets = Vec::from_iter(
            names.filter_map(|name| Some((format!("{SECRET_PREFIX}{name}"), launch.variables.remove(name)?))),
        );
        let mut order = order(&self.workspace, launch, &attempt.name, image);
        order.input = self.console.as_ref().and_then(Console::input_path);
        order.terminal =
            self.console.as_ref().filter(|console| console.kind == Kind::Terminal).map(|console| console.size);
        let (door, source) = (self.main.door.clone(), self.workspace.state.container_socket(self.workspace.id));
        self.main
            .blocking(Blocker::StateDir, || door.listen_for_container())
            .map_err(|error| host_fault::file(&source, &error))?;
        self.workspace.files.push(source.clone());
        order.own_mounts.push(Mount { source, target: IN_CONTAINER.into(), read_only: false });
        let path = self.workspace.state.order_file(self.workspace.id);
        self.main.blocking(Blocker::StateDir, || write_own_file(&mut self.workspace, &path, &wire::line(&order)))?;
        self.main.run().check_not_stopped()?;
        self.start_helper(order.cwd, None, secrets).map(|(tree, helper)| (tree, helper, result_file))
    }

    /// Has another helper remove what one that was killed has left. No stop or limit applies to it, so
    /// the event loop doesn't get its tree.
    fn clear_container(&mut self, attempt: &mut Attempt) -> bool {
        let Ok((mut tree, helper)) = self.start_helper(String::new(), Some(helper::CLEAR), Vec::new()) else {
            return false;
        };
        while !tree.is_gone() {
            let woken = self.wait(&helper.output.watched(), None);
            self.main
                .blocking(Blocker::StateDir, || attempt.read(&helper.output, None, &woken.ready, &mut self.buffer));
            tree.reap();
        }
        // Without its order, only the daemon's sweep can find the container.
        let order = self.workspace.state.order_file(self.workspace.id);
        helper.ending().is_some() || !self.main.blocking(Blocker::StateDir, || order.exists())
    }

    /// A helper has the keeper's environment. The task's is in the order, and so can't affect it.
    fn start_helper(
        &mut self,
        cwd: String,
        mode: Option<&str>,
        secrets: Vec<(String, String)>,
    ) -> Result<(Tree, Helper), End> {
        let Workspace { state, id, .. } = &self.workspace;
        let (socket, stdin) = UnixStream::pair().map_err(host_fault::process)?;
        socket.set_nonblocking(true).map_err(host_fault::process)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(helper::PROGRAM).arg(state.order_file(*id)).args(mode);
        command.env(TAG, id.to_string()).envs(secrets).stdin(OwnedFd::from(stdin));
        let spawn = || Tree::spawn(command, cwd, Meter::new(None, None), None, self.console.as_mut(), true);
        let (mut tree, output) = self.main.blocking(Blocker::Spawn, spawn).map_err(host_fault::process)?;
        (tree.last_signal, tree.relay) = (helper::KILL_CONTAINER, socket.try_clone().ok());
        Ok((tree, Helper { output, socket }))
    }
}

fn order(workspace: &Workspace, launch: Launch, attempt: &str, image: &str) -> Order {
    let Launch { assignment, scratch, container, cwd, argv, files, variables, .. } = launch;
    let (settings, network) = container.unwrap_or_default();
    let (uid, gid, groups) = match &workspace.account {
        Some(account) => (account.uid, account.gid, account.groups.clone()),
        None => (getuid(), getgid(), getgroups().unwrap_or_default()),
    };
    let files = files.iter().map(|file| Mount::in_place(file, true));
    Order {
        keeper: workspace.id,
        token: assignment.token,
        inside: assignment.inside,
        name: format!("fairq-{attempt}"),
        image: image.into(),
        argv,
        variables,
        is_cwd_in_image: cwd != scratch && settings.on_host(&cwd).is_none(),
        cwd: cwd.to_string_lossy().into_owned(),
        own_mounts: files.chain([Mount::in_place(&scratch, false)]).collect(),
        uid: uid.as_raw(),
        gid: gid.as_raw(),
        groups: groups.into_iter().map(|group| group.as_raw()).collect(),
        cpus: assignment.booking.cpus,
        memory: assignment.booking.memory,
        cards: assignment.booking.cards.iter().map(|(uuid, _)| uuid.clone()).collect(),
        network,
        settings,
        input: None,
        terminal: None,
    }
}

impl Helper {
    /// What the helper said of the container's end. Call it when the helper's tree is gone.
    fn ending(&self) -> Option<Ending> {
        serde_json::from_str(&BufReader::new(&self.socket).lines().next()?.ok()?).ok()
    }
}
