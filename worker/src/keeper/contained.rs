//! A task with an image: the order for its helper, and what follows when that has ended.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use fairq_common::Reason;
use fairq_common::protocol::{Assignment, Call, End, Outcome};
use fairq_common::reason::Code;
use nix::unistd::{getgid, getgroups, getuid};

use super::Keeper;
use super::attempt::Attempt;
use super::launch::{Launcher, TAG, worker_fault};
use super::meter::Meter;
use super::rendezvous::Rendezvous;
use super::tree::Tree;
use crate::clock::{self, ms};
use crate::container::network::Network;
use crate::container::{Ending, Mount, Order, Settings, helper};
use crate::wire;

struct Helper {
    tree: Tree,
    socket: UnixStream,
}

impl Keeper {
    pub(super) fn contain(
        &mut self,
        assignment: &Assignment,
        mut attempt: Attempt,
        call: &Call,
        image: &str,
    ) -> Outcome {
        let order =
            self.may_start(assignment).and_then(|()| self.launcher.order(assignment, &mut attempt, call, image));
        let mut helper = match order.and_then(|cwd| self.launcher.helper(cwd, None)) {
            Ok(helper) => helper,
            Err(end) => return attempt.unstarted(end),
        };
        attempt.supervise(&mut self.desk, &mut helper.tree, None, &mut self.buffer);
        let ending = helper.ending().unwrap_or_else(|| {
            while !self.clear_container(&mut attempt) {
                let again = clock::now() + ms(1000);
                while clock::now() < again {
                    self.desk.wait(&[], Some(again));
                }
            }
            let exit_code = attempt.was_stopped().then_some(128 + libc::SIGKILL);
            Ending { exit_code, ..helper::lost("the process that ran the task's container was killed").into() }
        });
        attempt.outcome_of_container(ending)
    }

    /// Has another helper remove what one that was killed has left. No stop or limit applies to it.
    fn clear_container(&mut self, attempt: &mut Attempt) -> bool {
        let Ok(mut helper) = self.launcher.helper(String::new(), Some(helper::CLEAR)) else { return false };
        while !helper.tree.is_gone() {
            let woken = self.desk.wait(&helper.tree.watched(), None);
            attempt.read(&helper.tree, None, &woken.ready, &mut self.buffer);
            helper.tree.reap();
        }
        // Without its order, only the daemon's sweep can find the container.
        helper.ending().is_some() || !self.launcher.state.order_file(self.launcher.id).exists()
    }
}

impl Launcher {
    /// Writes the order, and gives the task's directory.
    fn order(
        &mut self,
        assignment: &Assignment,
        attempt: &mut Attempt,
        call: &Call,
        image: &str,
    ) -> Result<String, End> {
        let settings = self.setup.containers.clone().ok_or_else(|| {
            End::Faulted(Reason::new(Code::ContainerEngine, format!("{} has containers turned off", self.setup.worker)))
        })?;
        let scratch = self.make_scratch(&attempt.name)?;
        let cwd = self.directory_in_container(attempt, &settings, &scratch)?;
        let network = assignment.gang.as_ref().map(Network::of).unwrap_or_default();
        let mut gang = Rendezvous::of(assignment);
        if let (Network::Own { .. }, Some(rendezvous), Some(gang)) = (&network, &mut gang, &assignment.gang) {
            rendezvous.addresses = gang.peers.iter().map(|peer| peer.name.as_str()).collect();
        }
        let argv = self.argv(&attempt.leg.spec.program)?;
        let mut variables = self.variables(assignment, attempt.leg, Some(call), gang)?;
        let (uid, gid, groups) = match &self.account {
            Some(account) => (account.uid, account.gid, account.groups.clone()),
            None => (getuid(), getgid(), getgroups().unwrap_or_default()),
        };
        if !uid.is_root() {
            for (name, value) in self.identity_in_container(&settings, &scratch) {
                variables.entry(name).or_insert(value);
            }
        }
        let files = self.files.iter().map(|file| Mount::in_place(file, true));
        let order = Order {
            keeper: self.id,
            token: assignment.token,
            inside: assignment.inside,
            name: format!("fairq-{}", attempt.name),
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
        };
        self.write_own_file(&self.state.order_file(self.id), &wire::line(&order))?;
        Ok(order.cwd)
    }

    /// A directory that is only wished for, as the CLI's is, isn't looked for in the image.
    fn directory_in_container(
        &self,
        attempt: &mut Attempt,
        settings: &Settings,
        scratch: &Path,
    ) -> Result<PathBuf, End> {
        let Some(cwd) = &attempt.leg.spec.cwd else { return Ok(scratch.into()) };
        let cause = match settings.on_host(cwd.as_ref()).map(|on_host| self.can_enter(&on_host)) {
            Some(Err(error)) => error.to_string(),
            None if attempt.leg.spec.cwd_optional => "the worker doesn't mount it in containers".into(),
            _ => return Ok(cwd.as_str().into()),
        };
        self.do_without_directory(attempt, cwd, &cause, scratch).map(|()| scratch.into())
    }

    /// The image doesn't know the account, and programs need a home that they can write to.
    fn identity_in_container(&self, settings: &Settings, scratch: &Path) -> Vec<(String, String)> {
        let is_mounted = |home: &Path| settings.on_host(home).is_some_and(|on_host| fs::metadata(on_host).is_ok());
        let known = self.base.iter().filter(|(name, value)| match *name {
            "HOME" => is_mounted(value.as_ref()),
            name => ["USER", "LOGNAME"].contains(&name),
        });
        let known = known.map(|(name, value)| (*name, value.as_os_str())).chain([("HOME", scratch.as_os_str())]);
        known.map(|(name, value)| (name.into(), value.to_string_lossy().into_owned())).collect()
    }

    /// It has the keeper's environment. The task's is in the order, and so has no hold on it.
    fn helper(&self, cwd: String, mode: Option<&str>) -> Result<Helper, End> {
        let (socket, stdin) = UnixStream::pair().map_err(worker_fault)?;
        socket.set_nonblocking(true).map_err(worker_fault)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(helper::PROGRAM).arg(self.state.order_file(self.id)).args(mode);
        command.env(TAG, self.id.to_string()).stdin(OwnedFd::from(stdin));
        let mut tree = Tree::spawn(command, cwd, Meter::new(None, None), None).map_err(worker_fault)?;
        tree.last_signal = helper::KILL_CONTAINER;
        Ok(Helper { tree, socket })
    }
}

impl Helper {
    /// Call it when the tree is gone.
    fn ending(&self) -> Option<Ending> {
        serde_json::from_str(&BufReader::new(&self.socket).lines().next()?.ok()?).ok()
    }
}
