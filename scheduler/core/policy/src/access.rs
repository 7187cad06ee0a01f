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
}

impl Sender {
    /// The one user whose jobs the sender may read and change, or `None` for anyone's.
    pub fn scope(&self, config: &Config) -> Result<Option<&str>, Refusal> {
        match self.login.as_deref() {
            _ if !config.require_identity.0 => Ok(None),
            None => Err(Refusal::new(
                "unauthenticated",
                "this cluster requires identity: give your broker login as the message's user_id property, \
                 or over HTTP by Basic authentication",
            )),
            Some(login) => Ok((!config.lists_user(&config.admins, login)).then_some(login)),
        }
    }

    /// `action` continues "only admins may".
    pub fn check_admin(&self, config: &Config, action: &str) -> Result<(), Refusal> {
        match self.scope(config)? {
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

    /// The user that a message speaks for, given its `user` field.
    pub fn user<'a>(&'a self, config: &Config, named: Option<&'a str>) -> Result<&'a str, Refusal> {
        let user = named.or(self.login.as_deref()).unwrap_or(ANONYMOUS);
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
