//! The Unix account of a task, under `--run-as`.
//!
//! The daemon and the keepers stay root, so a task can neither read nor signal them. Only the
//! task's own process gives root up, between fork and exec.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, bail};
use fairq_common::Reason;
use fairq_common::protocol::{Assignment, End};
use fairq_common::reason::Code;
use nix::unistd::{Gid, Uid, User, getegid, geteuid, getgrouplist, getgroups, setgid, setgroups, setuid};
use rustix::thread;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunAs {
    User(String),
    Submitter,
}

#[derive(Clone, Debug)]
pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: PathBuf,
}

impl RunAs {
    /// At the worker's start.
    pub fn check(&self) -> anyhow::Result<()> {
        if let Self::User(name) = self {
            let found = Account::named(name).with_context(|| format!("--run-as: can't look up {name}"))?;
            found.with_context(|| format!("--run-as: this host has no account named {name:?}"))?;
        }
        if !geteuid().is_root() {
            bail!("--run-as needs a worker that runs as root");
        }
        Ok(())
    }

    /// The name of the account that an assignment's tasks get.
    pub fn name_for<'a>(&'a self, assignment: &'a Assignment, worker: &str) -> Result<&'a str, End> {
        match self {
            Self::User(name) => Ok(name),
            Self::Submitter if assignment.is_verified => Ok(&assignment.user),
            Self::Submitter => Err(refused(format!(
                "{worker} runs tasks as their submitters, so it needs require_identity to be on, and to have been when the job was submitted"
            ))),
        }
    }

    pub fn account(&self, name: &str, worker: &str) -> Result<Account, End> {
        let unavailable = |error| {
            End::Faulted(Reason::new(Code::RunAsFailed, format!("can't look up {name:?} on {worker}: {error}")))
        };
        match Account::named(name).map_err(unavailable)? {
            None => Err(refused(format!("{worker} has no account named {name:?}"))),
            Some(account) if *self == Self::Submitter && (account.uid.is_root() || account.gid.as_raw() == 0) => Err(
                refused(format!("{worker} never runs a task as root or with root's group, which {name:?} would be")),
            ),
            Some(account) => Ok(account),
        }
    }
}

impl Account {
    pub fn named(name: &str) -> io::Result<Option<Self>> {
        let Some(User { name, uid, gid, dir, .. }) = User::from_name(name)? else { return Ok(None) };
        let groups = getgrouplist(&CString::new(name.as_str())?, gid)?;
        Ok(Some(Self { name, uid, gid, groups, home: dir }))
    }

    /// Makes `command` run as this account, and enter `cwd` with no more than its rights.
    #[allow(unsafe_code)]
    pub fn take_over(&self, command: &mut Command, cwd: &Path) -> io::Result<()> {
        let (Self { uid, gid, groups, .. }, cwd) = (self.clone(), CString::new(cwd.as_os_str().as_bytes())?);
        let switch = move || {
            setgroups(&groups)?;
            setgid(gid)?;
            setuid(uid)?;
            Ok(rustix::process::chdir(cwd.as_c_str())?)
        };
        // SAFETY: `switch` makes only system calls, and neither allocates nor locks. The standard
        // library's stable calls can't set groups.
        unsafe { command.pre_exec(switch) };
        Ok(())
    }

    /// Looks at files with this account's rights, which on NFS may be more than root's. Only the calling
    /// thread changes, and its real user stays root, so the account can't signal this process meanwhile.
    pub fn look<T>(&self, look: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let (uid, gid, groups) = (geteuid(), getegid(), getgroups()?);
        let set_uid = |uid: Uid| thread::set_thread_res_uid(None, thread::Uid::from_raw(uid.as_raw()), None);
        let raw = |gid: &Gid| thread::Gid::from_raw(gid.as_raw());
        let set_groups = |gid: Gid, groups: &[Gid]| {
            thread::set_thread_groups(&groups.iter().map(raw).collect::<Vec<_>>())?;
            thread::set_thread_res_gid(None, raw(&gid), None)
        };
        let switched = set_groups(self.gid, &self.groups).and_then(|()| set_uid(self.uid));
        let seen = switched.map_err(Into::into).and_then(|()| look());
        set_uid(uid).and_then(|()| set_groups(gid, &groups)).expect("root can become itself again");
        seen
    }

    /// Gives the account a file that the worker has just made.
    pub fn own(&self, file: impl std::os::fd::AsFd) -> io::Result<()> {
        std::os::unix::fs::fchown(file, Some(self.uid.as_raw()), Some(self.gid.as_raw()))
    }
}

fn refused(message: String) -> End {
    End::Failed(Reason::new(Code::RunAsRefused, message))
}
