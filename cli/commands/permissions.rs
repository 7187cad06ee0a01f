//! What each kind of broker account may do. This is the only definition of the roles.
//!
//! RabbitMQ checks a publish against the exchange alone, so an account that may write to the default
//! exchange reaches every queue. Only schedulers may. Binding takes `write` on the queue and `read`
//! on the exchange.

use anyhow::Result;
use fairq_common::Endpoint;
use fairq_common::amqp::Names;
use fairq_common::text::shell_word;
use serde_json::{Value, json};

use crate::Globals;
use crate::output::{print_json, print_line};

#[derive(clap::Args)]
#[command(after_help = "Example: fairq permissions client ana bo | sh")]
pub struct Args {
    role: Role,
    /// Broker accounts
    #[arg(required = true, value_name = "LOGIN")]
    logins: Vec<String>,
    /// The broker's virtual host
    #[arg(long, default_value = "/")]
    vhost: String,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Role {
    /// Submits and asks
    Client,
    /// A client that may also listen to everyone's events
    Observer,
    /// Takes orders and reports on them
    Worker,
    /// Sets up the namespace, and answers
    Scheduler,
}

impl std::fmt::Display for Role {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(["client", "observer", "worker", "scheduler"][*self as usize])
    }
}

pub fn run(Args { role, logins, vhost }: Args, globals: &Globals) -> Result<()> {
    // Only the namespace matters, so no broker need be named.
    let endpoint = Endpoint::find(Some("amqp://localhost"), globals.namespace.as_deref())?;
    if globals.json {
        let entries: Vec<_> = logins.iter().map(|login| grant(role, login, &vhost, endpoint.namespace())).collect();
        return print_json(&json!({"permissions": entries}));
    }
    let [configure, write, read] = patterns(role, &Names::new(endpoint.namespace()));
    logins.iter().try_for_each(|login| {
        let [vhost, rest @ ..] = [&vhost, login, &configure, &write, &read].map(|word| shell_word(word));
        print_line(format_args!("rabbitmqctl set_permissions -p {vhost} -- {}", rest.join(" ")))
    })
}

/// A login's permissions, as RabbitMQ's definitions and its HTTP API write them.
pub fn grant(role: Role, login: &str, vhost: &str, namespace: &str) -> Value {
    let [configure, write, read] = patterns(role, &Names::new(namespace));
    json!({"user": login, "vhost": vhost, "configure": configure, "write": write, "read": read})
}

/// A role's patterns for `configure`, `write` and `read`.
fn patterns(role: Role, names: &Names) -> [String; 3] {
    // A dot is the only character of a namespace that means something in a pattern.
    let exact = |name: &str| name.replace('.', r"\.");
    let prefix = |name: &str| exact(name) + ".*";
    let [intake, events, orders, reports] =
        [&names.intake, &names.events, &names.orders, &names.reports].map(|name| exact(name));
    // aio-pika's robust connections give an unnamed queue a name of the last kind.
    let inboxes = [&names.client_queues, "amq.gen-", "amq_"].map(prefix).join("|");
    let lists = match role {
        Role::Client => [inboxes.clone(), intake, inboxes],
        Role::Observer => [inboxes.clone(), format!("{intake}|{inboxes}"), format!("{events}|{inboxes}")],
        Role::Worker => {
            let own = prefix(&names.worker_queues);
            [own.clone(), format!("{reports}|{own}"), format!("{orders}|{own}")]
        }
        Role::Scheduler => {
            let queues = [&names.submit_queue, &names.request_queue, &names.dead].map(|name| exact(name)).join("|");
            let all = format!("{intake}|{events}|{orders}|{reports}|{queues}|{}", prefix(&names.leader_queues));
            [all.clone(), format!("{all}|{}", exact("amq.default")), all]
        }
    };
    lists.map(|list| format!("^({list})$"))
}
