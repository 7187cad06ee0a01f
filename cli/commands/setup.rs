//! Makes a cluster's secrets, and a folder for each part with only what that part may know.
//!
//! The secrets themselves are made once. Everything else follows from them and the flags, and is
//! written anew each time.

use std::path::PathBuf;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use fairq_common::Endpoint;
use fairq_common::endpoint::Settings;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::permissions::{Role, grant};
use crate::Globals;
use crate::output::{print_json, print_line};
use crate::secrets::{Address, Authority, Vault, make_folder, with_account, write};

/// The broker imports these at each of its starts.
pub const ACCOUNTS: [(&str, Role); 3] =
    [("admin", Role::Observer), ("scheduler", Role::Scheduler), ("worker", Role::Worker)];
const MANAGEMENT_PORT: u16 = 15672;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq setup /etc/fairq-secrets --address head.example.org")]
pub struct Args {
    /// Where the secrets are kept
    dir: PathBuf,
    /// The brokers, as other hosts reach them
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', default_value = "localhost")]
    address: Vec<Address>,
    /// The brokers, as the schedulers reach them
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',', default_value = "localhost")]
    broker: Vec<Address>,
    /// Redis, as the schedulers reach it, without a password
    #[arg(long, value_name = "URL", default_value = "redis://localhost", value_parser = redis_url)]
    redis: (String, String),
    /// The file store, as the schedulers reach it
    #[arg(long, value_name = "DIR|s3://BUCKET/PREFIX", default_value = "/var/lib/fairq-scheduler/files")]
    files: String,
}

pub fn run(Args { dir, address, broker, redis, files }: Args, globals: &Globals) -> Result<()> {
    // Only the namespace matters, so no broker need be named.
    let endpoint = Endpoint::find(Some("amqp://localhost"), globals.namespace.as_deref())?;
    let namespace = endpoint.namespace();
    let vault = Vault::open(&dir)?;
    let authority = Authority::of(&vault)?;
    // A part's account is not known here. The vault above them, or their being mounted nowhere
    // else, is what protects these folders. Tasks run beside the worker's.
    let folders = [("rabbitmq", 0o755), ("redis", 0o755), ("scheduler", 0o755), ("worker", 0o700)];
    folders.iter().try_for_each(|(name, mode)| make_folder(&dir.join(name), *mode))?;
    let put = |path: &str, text: &str| write(&dir.join(path), text, 0o644);

    authority.certify(&dir.join("rabbitmq"), address.iter().chain(&broker))?;
    put("rabbitmq/definitions.json", &definitions(&vault, namespace)?.to_string())?;
    put("rabbitmq/erlang.cookie", &vault.password("erlang")?)?;

    let password = vault.password("redis")?;
    put("redis/password.conf", &format!("requirepass {password}\nmasterauth {password}\n"))?;

    let settings_of = |login: &str| {
        anyhow::Ok(Settings {
            amqp: Some(with_account(&authority.url_of(&broker), login, &vault.password(login)?)),
            namespace: Some(namespace.into()),
            ..Settings::default()
        })
    };
    write(&dir.join("worker/worker.toml"), &toml::to_string(&settings_of("worker")?)?, 0o600)?;
    let redis = Some(format!("{}://:{password}@{}", redis.0, redis.1));
    put("scheduler/secret.key", &vault.secret_key()?)?;
    let (files, secret_key) = (Some(files), Some("secret.key".into()));
    let scheduler = Settings { redis: redis.clone(), files, secret_key, ..settings_of("scheduler")? };
    put("scheduler/scheduler.toml", &toml::to_string(&scheduler)?)?;
    let password = vault.password("admin")?;
    let api = |at: &Address| format!("http://admin:{password}@{}", Address { port: MANAGEMENT_PORT, ..at.clone() });
    let admin = Settings {
        redis,
        management: Some(broker.iter().map(api).collect::<Vec<_>>().join(",")),
        public_amqp: Some(authority.url_of(&address)),
        ..settings_of("admin")?
    };
    put("scheduler/admin.toml", &toml::to_string(&admin)?)?;
    put("scheduler/admin.password", &format!("{password}\n"))?;
    put("scheduler/ca.pem", authority.pem())?;

    let address: Vec<String> = address.iter().map(ToString::to_string).collect();
    match globals.json {
        true => print_json(&json!({"ok": true, "dir": dir, "address": address})),
        false => {
            print_line(format_args!("{} holds the secrets of the cluster at {}", dir.display(), address.join(", ")))
        }
    }
}

/// A broker that starts with definitions makes no `guest`.
fn definitions(vault: &Vault, namespace: &str) -> Result<Value> {
    let user = |(login, _): &(&str, Role)| {
        // RabbitMQ's own scheme: four bytes of salt, and the hash of them and the password.
        let salt = fastrand::u32(..).to_le_bytes();
        let hash = digest(&SHA256, &[&salt, vault.password(login)?.as_bytes()].concat());
        Ok(json!({
            "name": login,
            "password_hash": BASE64_STANDARD.encode([&salt, hash.as_ref()].concat()),
            "hashing_algorithm": "rabbit_password_hashing_sha256",
            "tags": if *login == "admin" { "administrator" } else { "" },
        }))
    };
    Ok(json!({
        "vhosts": [{"name": "/"}],
        "users": ACCOUNTS.iter().map(user).collect::<Result<Value>>()?,
        "permissions": ACCOUNTS.map(|(login, role)| grant(role, login, "/", namespace)),
        "policies": queue_bounds(namespace),
    }))
}

/// These are policies, since a queue's own arguments can't be changed once it exists, and since
/// clients declare their reply queues themselves.
fn queue_bounds(namespace: &str) -> [Value; 2] {
    let own = namespace.replace('.', r"\.");
    let intake = json!({"max-length": 5_000_000, "max-length-bytes": 4u64 << 30, "overflow": "reject-publish"});
    let replies = json!({"max-length": 1_000_000, "max-length-bytes": 256 << 20});
    let policies = [
        ("intake", format!(r"^{own}\.(submit|request|leader\.express)$"), intake),
        ("replies", format!(r"^({own}\.reply\.|amq\.gen-)"), replies),
    ];
    policies.map(|(name, pattern, definition)| {
        let name = format!("{namespace}.{name}");
        json!({"vhost": "/", "name": name, "pattern": pattern, "apply-to": "queues", "priority": 0, "definition": definition})
    })
}

/// The scheme, and what follows the place of the password.
fn redis_url(url: &str) -> Result<(String, String), &'static str> {
    let parts =
        url.trim().split_once("://").filter(|(scheme, rest)| scheme.starts_with("redis") && !rest.contains('@'));
    parts.map(|(scheme, rest)| (scheme.into(), rest.into())).ok_or("write a URL without a password, like redis://HOST")
}
