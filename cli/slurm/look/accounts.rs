//! `sacctmgr` and `sshare`, as far as tools use them to learn a user's accounts.
//!
//! fairq stores any account that a job names. These list the user's groups, and those in `FAIRQ_SLURM_ACCOUNTS`.

use anyhow::{Context, Result, ensure};
use fairq_common::api::op;

use super::sacct;
use crate::output::print_bytes;
use crate::session::Session;
use crate::slurm::getopt::{Entry, Options, Parser, YES};
use crate::slurm::{CLUSTER, variable};

const LAYOUT: Entry = ("-n --noheader, -p --parsable, -P --parsable2", YES);
pub const OF_SACCTMGR: &[Entry] = &[LAYOUT, ("-s --associations, -i --immediate, -r --readonly", YES)];
pub const OF_SSHARE: &[Entry] = &[LAYOUT, ("-U --Users, -u --users=, -o --format=", YES)];

pub async fn sacctmgr(words: &[String], session: &Session<'_>) -> Result<()> {
    let (options, words) = Parser::new(&[OF_SACCTMGR]).all(words)?;
    let words = Vec::from_iter(words.iter().map(String::as_str));
    let is_among = |at: usize, all: &[&str]| {
        words.get(at).is_some_and(|word| all.iter().any(|it| word.to_lowercase().starts_with(it)))
    };
    ensure!(
        is_among(0, &["list", "show"]) && is_among(1, &["user", "assoc", "account"]),
        "fairq has only `list user` and `list associations`; users and groups are set in cluster.toml"
    );
    let value = |keys: &[&str]| {
        words.iter().find_map(|word| {
            word.split_once('=').filter(|(key, _)| keys.contains(&key.to_lowercase().as_str())).map(|it| it.1)
        })
    };
    let user = value(&["user", "users", "name", "names"])
        .or(words[2..].iter().copied().find(|word| !word.contains('=') && !["where", "withassoc"].contains(word)));
    list(user, value(&["format"]).unwrap_or("Cluster,Account,User"), &options, session).await
}

pub async fn sshare(words: &[String], session: &Session<'_>) -> Result<()> {
    let (options, others) = Parser::new(&[OF_SSHARE]).all(words)?;
    ensure!(others.is_empty(), "Unknown arguments: {}", others.join(" "));
    list(options.text("users"), options.text("format").unwrap_or("Account,User"), &options, session).await
}

async fn list(user: Option<&str>, format: &str, options: &Options, session: &Session<'_>) -> Result<()> {
    let (own, users) = (session.own_name().await?, session.client().await?.all(op::Users::default()).await?);
    let (user, further) = (user.unwrap_or(&own), variable("FAIRQ_SLURM_ACCOUNTS").unwrap_or_default());
    let first = users.iter().find(|it| it.name == user).and_then(|it| it.group.as_deref()).unwrap_or(user);
    let column = |item: &str| {
        let (name, width) = item.split_once('%').unwrap_or((item, ""));
        let known =
            ["Account", "DefaultAccount", "User", "Cluster"].into_iter().find(|known| known.eq_ignore_ascii_case(name));
        let known = known.with_context(|| format!("fairq has no field {name:?}; `fairq users` shows shares"))?;
        Ok((known, width.parse::<i16>().ok().filter(|width| *width != 0).map_or(10, Into::into)))
    };
    let columns: Vec<(&str, i32)> = format.split(',').map(column).collect::<Result<_>>()?;
    let cell = |account: &str, name: &str| match name {
        "Account" => account.to_owned(),
        "DefaultAccount" => first.into(),
        "User" => user.into(),
        _ => CLUSTER.into(),
    };
    let accounts = [first].into_iter().chain(further.split(',').filter(|account| !account.is_empty()));
    let lines = accounts.map(|account| columns.iter().map(move |(name, _)| cell(account, name)));
    print_bytes(sacct::table(&columns, lines, options).as_bytes())
}
