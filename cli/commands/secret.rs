//! `secret`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result, anyhow, ensure};
use fairq_common::api::argument::{Argument, SecretName, SecretValue};
use fairq_common::api::{answer, op};
use fairq_common::{limits, text};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::output::{eprint_bytes, local_time, note, print_line};
use crate::session::Session;
use crate::table::Table;

#[derive(clap::Args)]
#[command(after_help = "Example: fairq secret set HF_TOKEN < token.txt")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Whose secrets they are [default: yours]
    #[arg(long, value_name = "NAME", global = true)]
    user: Option<String>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store the value on stdin, less its last line break
    #[command(after_help = "Example: fairq secret set HF_TOKEN < ~/.cache/huggingface/token")]
    Set {
        /// The variable that a task gets with --secret NAME
        name: String,
        /// It is taken only so that the refusal needn't repeat it.
        #[arg(hide = true, allow_hyphen_values = true)]
        value: Option<String>,
    },
    /// List your secrets' names; no command shows a value
    #[command(after_help = "Example: fairq secret list")]
    List,
    /// Remove a secret; a task that needs it fails when it starts
    #[command(after_help = "Example: fairq secret remove HF_TOKEN")]
    Remove { name: String },
}

pub async fn run(Args { action, user }: Args, session: &Session<'_>) -> Result<()> {
    let user = async || if user.is_some() { Ok(user.clone()) } else { session.user().await };
    match action {
        Action::Set { name, value } => {
            ensure!(value.is_none(), "the value goes on stdin, since others can read a command's arguments");
            let (name, user) = (SecretName::parse("name", &name)?, user().await?);
            let (value, said) =
                (SecretValue::parse("the value on stdin", &read_value(&name).await?)?, format!("stored {name}"));
            session.call_and_show(&op::SetSecret { name, value, user }, |_| print_line(said)).await
        }
        Action::List => session.call_and_show(&op::Secrets { user: user().await? }, print).await,
        Action::Remove { name } => {
            let said = format!("removed {name}");
            session.call_and_show(&op::RemoveSecret { name, user: user().await? }, |_| print_line(said)).await
        }
    }
}

async fn read_value(name: &str) -> Result<String> {
    let mut bytes = Vec::new();
    if io::stdin().is_terminal() {
        bytes = ask_unseen(name).await?.into();
    } else {
        io::stdin().take(4 * limits::SECRET_BYTES as u64).read_to_end(&mut bytes).context("can't read stdin")?;
    }
    let text = text::decode(&bytes).map_err(|_| anyhow!("the value is not text; encode it with base64"))?;
    Ok(text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(&text).into())
}

/// Reads a line without showing it. The terminal gets its echo back after Ctrl-C too.
async fn ask_unseen(name: &str) -> Result<String> {
    let mut interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let usual = tcgetattr(io::stdin())?;
    let mut quiet = usual.clone();
    quiet.local_modes.remove(LocalModes::ECHO);
    tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;
    eprint_bytes(format!("The value of {name}: ").as_bytes());
    let line = tokio::select! {
        line = tokio::task::spawn_blocking(|| io::stdin().lines().next()) => line.ok().flatten(),
        _ = interrupts.recv() => None,
    };
    tcsetattr(io::stdin(), OptionalActions::Flush, &usual)?;
    eprint_bytes(b"\n");
    Ok(line.context("no value was given")??)
}

fn print(answer::Secrets { secrets }: answer::Secrets) -> Result<()> {
    if secrets.is_empty() {
        note("there is no secret; `fairq secret set NAME` stores one");
        return Ok(());
    }
    let mut table = Table::new(&["SECRET", "SET"]);
    secrets.into_iter().for_each(|secret| table.row([secret.name, local_time(secret.set_at)]));
    table.print()
}
