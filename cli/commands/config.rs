//! `config apply`, `config check` and `config show`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fairq_common::api::{Raw, answer, op};
use fairq_common::config::Config;
use fairq_common::{Error, Refusal, text};
use serde_json::json;

use crate::output::{escape, note, print_bytes, print_json, print_line};
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Replace the running cluster's whole configuration
    #[command(after_help = "Example: fairq config apply cluster.toml")]
    Apply { file: PathBuf },
    /// Check a file and change nothing; needs no cluster
    #[command(after_help = "Example: fairq config check cluster.toml")]
    Check { file: PathBuf },
    /// Print the configuration in force, as a cluster.toml
    #[command(after_help = "Example: fairq config show > cluster.toml")]
    Show,
}

pub async fn run(action: Action, session: &Session<'_>) -> Result<()> {
    match action {
        Action::Apply { file } => apply(&file, session).await,
        Action::Check { file } => check(&file, session).await,
        Action::Show => show(session).await,
    }
}

async fn apply(file: &Path, session: &Session<'_>) -> Result<()> {
    let (text, _) = read(file)?;
    let answer = send(file, &text, false, session).await?;
    session.show(&answer, |_| print_line(format_args!("applied {}", shown(file))))
}

/// A cluster that can be asked also says whether it would take the file now.
async fn check(file: &Path, session: &Session<'_>) -> Result<()> {
    let (text, config) = read(file)?;
    match send(file, &text, true, session).await {
        Ok(_) => {}
        Err(Error::Refused(refusal)) if !refusal.is_temporary() && refusal.code != "forbidden" => {
            return Err(refusal.into());
        }
        Err(error) => note(format_args!("only the file was checked, and not against a cluster: {error}")),
    }
    match session.wants_json() {
        true => print_json(&json!({"ok": true, "config": config})),
        false => print_line(format_args!("{} is valid", shown(file))),
    }
}

async fn show(session: &Session<'_>) -> Result<()> {
    session.call_and_show(&op::Config {}, |answer| print_bytes(answer.config.to_toml().as_bytes())).await
}

fn read(file: &Path) -> Result<(String, Config)> {
    let bytes = std::fs::read(file).with_context(|| format!("can't read {}", file.display()))?;
    let config = Config::parse(&bytes).map_err(|refusal| in_file(file, refusal))?;
    if config == Config::default() {
        note(format_args!("{} sets nothing, so it puts every setting back to its default", file.display()));
    }
    Ok((text::decode(&bytes).map_err(anyhow::Error::msg)?.into_owned(), config))
}

async fn send(file: &Path, text: &str, dry_run: bool, session: &Session<'_>) -> Result<Raw<answer::Done>, Error> {
    match session.client().await?.call_raw(&op::ApplyConfig { text: text.into(), dry_run: Some(dry_run) }).await {
        Err(Error::Refused(refusal)) if refusal.field.is_some() => Err(in_file(file, refusal).into()),
        other => other,
    }
}

fn in_file(file: &Path, mut refusal: Refusal) -> Refusal {
    refusal.message = format!("{}: {}", file.display(), refusal.message);
    refusal
}

fn shown(file: &Path) -> String {
    escape(&file.to_string_lossy())
}
