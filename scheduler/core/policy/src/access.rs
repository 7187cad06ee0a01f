//! Who sent a message, and what they may do.
//!
//! The only identity is the AMQP `user_id`, which the broker checks against the login. Without
//! `require_identity` everyone is trusted, and `user` only says whose share pays.

use fairq_common::config::Config;
use fairq_common::{JobId, Refusal};
use fairq_state::ClusterState;
use fairq_state::jobs::{Caller, Job};

const ANONYMOUS: &str = "anonymous";

#[derive(Clone, Debug, Default)]
pub struct Sender {
    pub login: Option<String>,
    pub caller: Option<Caller>,
    /// The person behind the message, where that is not its login. It counts only without `require_identity`.
    pub person: Option<String>,
    /// A task sent it, and `login` is its job's user. It is never an admin, even without `require_identity`.
    pub is_task: bool,
}

impl Sender {
    /// The one user whose jobs the sender may read and change, or `None` for anyone's.
    pub fn scope(&self, config: &Config) -> Result<Option<&str>, Refusal> {
        match self.login.as_deref() {
            Some(user) if self.is_task => Ok(Some(user)),
            _ if !config.require_identity.0 => Ok(None),
            None => Err(Refusal::new(
                "unauthenticated",
                "this cluster requires identity: give your broker login as the message's user_id property, \
                 or over HTTP by Basic authentication",
            )),
            Some(login) => Ok((!config.lists_user(&config.admins.0, login)).then_some(login)),
        }
    }

    /// `action` continues "only admins may".
    pub fn check_admin(&self, config: &Config, action: &str) -> Result<(), Refusal> {
        match self.scope(config)? {
            Some(_) if self.is_task => {
                Err(Refusal::new("forbidden", format!("only admins may {action}, and a task never is one")))
            }
            Some(login) => Err(Refusal::new("forbidden", format!("only admins may {action}, and {login} is not one"))),
            None => Ok(()),
        }
    }

    pub fn check_owner(&self, config: &Config, owner: &str) -> Result<(), Refusal> {
        if self.login.as_deref() == Some(owner) {
            return Ok(());
        }
        self.check_admin(config, "read or change other people's jobs")
    }

    /// The job, if it is unfinished and the sender's to change.
    pub fn own_job<'a>(&self, state: &'a ClusterState, id: JobId) -> Result<Option<&'a Job>, Refusal> {
        state.jobs.unfinished(id).map(|job| self.check_owner(&state.config, &job.record.user).map(|()| job)).transpose()
    }

    /// Who sent it, as far as that is known.
    pub fn known_as(&self, requires_identity: bool) -> Option<&str> {
        self.person.as_deref().filter(|_| !requires_identity && !self.is_task).or(self.login.as_deref())
    }

    /// Like [`Self::user`], without its checks.
    pub(crate) fn name<'a>(&'a self, requires_identity: bool, named: Option<&'a str>) -> &'a str {
        named.or(self.known_as(requires_identity)).unwrap_or(ANONYMOUS)
    }

    /// Whether the sender may see the values of a job's variables. Not even an admin may see another's.
    pub fn is_owner(&self, config: &Config, owner: &str) -> bool {
        self.login.is_some() && self.known_as(config.require_identity.0) == Some(owner)
    }

    /// The user that a message speaks for, given its `user` field.
    pub fn user<'a>(&'a self, config: &Config, named: Option<&'a str>) -> Result<&'a str, Refusal> {
        let user = self.name(config.require_identity.0, named);
        if self.login.as_deref() != Some(user) {
            self.scope(config)?;
            self.check_admin(config, "name another user").map_err(|refusal| refusal.at("user"))?;
        }
        fairq_common::text::check_name(user).map_err(|cause| {
            Refusal::new("invalid_job", format!("the broker login {cause}; give a user")).at("user")
        })?;
        Ok(user)
    }
}
