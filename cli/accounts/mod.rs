//! `fairq accounts`: the broker accounts of people and hosts.
//!
//! A password is printed once, and kept only by the broker, as a hash.

mod management;
mod service;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fairq_common::endpoint::{self, Settings};
use fairq_common::limits::HOST_ACCOUNT_PREFIX;
use fairq_common::text::shell_word;
use fairq_common::{Endpoint, limits};
use serde_json::{Value, json};

use self::management::Management;
use crate::Globals;
use crate::commands::permissions::{Role, grant};
use crate::commands::setup;
use crate::output::{note, print_bytes, print_json, print_line};
use crate::secrets::{new_password, with_account};
use crate::table::Table;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairq accounts\n  fairq accounts add-user ana > ana.toml")]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a person or a program, and print their config file
    #[command(after_help = "Example: fairq accounts add-user ana > ana.toml")]
    AddUser {
        #[arg(value_parser = user_name)]
        name: String,
        /// Let them listen to everyone's events too
        #[arg(long)]
        observer: bool,
    },
    /// Add a worker host, and print the line to run there
    #[command(after_help = "Example: fairq accounts add-host gpu-1 --systemd | ssh root@gpu-1 sh")]
    AddHost {
        #[arg(value_parser = name)]
        name: String,
        /// Print a script for root instead, which installs the worker as a service
        #[arg(long)]
        systemd: bool,
    },
    /// Delete a user's or a host's account, and close its connections
    #[command(after_help = "Example: fairq accounts remove ana")]
    Remove { name: String },
}

struct Accounts {
    api: Management,
    endpoint: Endpoint,
    /// The brokers as others reach them.
    public: String,
}

pub fn run(Args { action }: Args, globals: &Globals) -> Result<()> {
    let accounts = Accounts::find(globals)?;
    let namespace = accounts.endpoint.namespace();
    match action {
        None => accounts.list(globals.json),
        Some(Action::AddUser { name, observer }) => {
            accounts.add(&name, if observer { Role::Observer } else { Role::Client }, globals.json, |url| {
                let settings = Settings { amqp: Some(url), namespace: Some(namespace.into()), ..Settings::default() };
                let advice = "Save this as ~/.config/fairq/config.toml, readable by you alone.";
                Ok(format!("# The settings of {name}. {advice}\n{}", toml::to_string(&settings)?))
            })
        }
        Some(Action::AddHost { name, systemd }) => {
            accounts.add(&format!("{HOST_ACCOUNT_PREFIX}{name}"), Role::Worker, globals.json, |url| {
                Ok(match systemd {
                    true => service::installer(&name, &url, namespace),
                    false => {
                        format!("FAIRQ_AMQP={} fairq worker --namespace {namespace} --name {name}\n", shell_word(&url))
                    }
                })
            })
        }
        Some(Action::Remove { name }) => {
            let login = accounts.remove(&name)?;
            if !globals.json && !login.starts_with(HOST_ACCOUNT_PREFIX) {
                let flag = format!("--user {}", shell_word(&login));
                note(format_args!(
                    "any jobs and schedules go on; see `fairq jobs {flag}` and `fairq schedule list {flag}`"
                ));
            }
            match globals.json {
                true => print_json(&json!({"ok": true, "login": login})),
                false => print_line(format_args!("removed {login}")),
            }
        }
    }
}

impl Accounts {
    fn find(globals: &Globals) -> Result<Self> {
        let (endpoint, settings) = (globals.endpoint()?, Settings::find(globals.amqp.as_deref())?);
        let api = settings.management.with_context(|| {
            format!(
                "accounts are managed by an admin, on the broker's host. If that is you, \
                 start `fairq dev` with --listen, or set management = \"http://USER:PASSWORD@HOST:15672\" in {}",
                endpoint::config_file().display()
            )
        })?;
        let public = settings.public_amqp.or(settings.amqp).unwrap_or_default();
        Endpoint::new(&public, endpoint.namespace()).context("public_amqp")?;
        Ok(Self { api: Management::new(&api)?, endpoint, public })
    }

    /// `hand_out` gives the text for whoever gets the account, from their URL.
    fn add(&self, login: &str, role: Role, as_json: bool, hand_out: impl Fn(String) -> Result<String>) -> Result<()> {
        ensure!(
            self.api.get(&["users", login])?.is_none(),
            "{login} has an account already; for a new password, first run: fairq accounts remove {login}"
        );
        let (password, vhost, namespace) = (new_password()?, self.endpoint.vhost(), self.endpoint.namespace());
        let url = with_account(&self.public, login, &password);
        self.api.put(&["users", login], &json!({"password": password, "tags": ""}))?;
        let finish = || {
            self.api.put(&["permissions", vhost, login], &grant(role, login, vhost, namespace))?;
            match as_json {
                true => print_json(
                    &json!({"ok": true, "login": login, "password": password, "amqp": url, "namespace": namespace}),
                ),
                false => print_bytes(hand_out(url.clone())?.as_bytes()),
            }
        };
        // Nobody knows the password, and the account would only be in the way of another try.
        finish().inspect_err(|_| drop(self.api.delete(&["users", login])))?;
        let public = Endpoint::new(&url, namespace)?;
        if public.local_address().is_some_and(|ip| ip.is_loopback()) {
            note(format_args!(
                "other hosts can't reach {public}, which is on loopback; give this host's own address in \
                 FAIRQ_ADDRESS and FAIRQ_LISTEN for compose, --listen for `fairq dev`, \
                 or else `public_amqp` in the config file"
            ));
        }
        Ok(())
    }

    /// Removes an account, if `add` could have made it, and gives its login.
    fn remove(&self, name: &str) -> Result<String> {
        let (all, host) = (self.all()?, format!("{HOST_ACCOUNT_PREFIX}{name}"));
        let found = [name, &host].into_iter().find_map(|wanted| all.iter().find(|(login, _)| login == wanted));
        let (login, role) =
            found.with_context(|| format!("there is no account {name:?}; `fairq accounts` lists them"))?;
        ensure!(
            role.is_some_and(|role| role != Role::Scheduler)
                && login != self.endpoint.login()
                && setup::ACCOUNTS.iter().all(|(own, _)| own != login),
            "{login} is the cluster's own account, or not fairq's at all; rabbitmqctl can delete it"
        );
        self.api.delete(&["users", login]).map(|()| login.clone())
    }

    fn list(&self, as_json: bool) -> Result<()> {
        let role = |role: Option<Role>| role.map_or("other".into(), |role| role.to_string());
        let all = self.all()?.into_iter().map(|(login, found)| [login, role(found)]);
        if as_json {
            let accounts: Value = all.map(|[login, role]| json!({"login": login, "role": role})).collect();
            return print_json(&json!({"ok": true, "accounts": accounts}));
        }
        let mut table = Table::new(&["ACCOUNT", "ROLE"]);
        all.for_each(|row| table.row(row));
        table.print()
    }

    /// The logins that have any permission in the virtual host, each with the role that it amounts to.
    fn all(&self) -> Result<Vec<(String, Option<Role>)>> {
        let (vhost, namespace) = (self.endpoint.vhost(), self.endpoint.namespace());
        let grants = self.api.get(&["vhosts", vhost, "permissions"])?;
        let grants =
            grants.as_ref().and_then(Value::as_array).with_context(|| format!("there is no virtual host {vhost}"))?;
        let read = |found: &Value| {
            let login = found["user"].as_str().unwrap_or_default();
            let role = Role::value_variants().iter().find(|role| grant(**role, login, vhost, namespace) == *found);
            (login.to_owned(), role.copied())
        };
        let mut all: Vec<_> = grants.iter().map(read).collect();
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }
}

/// It goes into URLs, shell lines and unit files.
fn name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "-_.@".contains(c));
    if !is_plain || !text.starts_with(char::is_alphanumeric) || text.len() > limits::NAME_BYTES {
        let most = limits::NAME_BYTES;
        return Err(format!("write a letter or digit, and then those or any of - _ . @, in at most {most} bytes"));
    }
    Ok(text.into())
}

fn user_name(text: &str) -> Result<String, String> {
    if text.starts_with(HOST_ACCOUNT_PREFIX) || setup::ACCOUNTS.iter().any(|(own, _)| *own == text) {
        return Err("that name is kept for hosts and for the cluster's own accounts".into());
    }
    name(text)
}
