//! Slurm's commands, as a translator onto fairq's own jobs.
//!
//! [`submit`] turns options into a job, whose script runs [`launch`]'s holder on the first node. That starts the user's
//! script, and shares the allocation among the steps of `srun`. [`look`] reads and steers jobs.

mod getopt;
mod hostlist;
mod ids;
mod launch;
mod look;
#[cfg(test)]
mod reference;
mod submit;
mod times;

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fairq_common::{passwords, text};

use self::getopt::{Answered, BadOption};
pub use self::times::moment;
use crate::output::{ClosedPipe, eprint_bytes, escape, note};
use crate::session::Session;

const COMMANDS: [&str; 10] =
    ["sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "scontrol", "sinfo", "sacctmgr", "sshare"];
const EXAMPLES: [&str; COMMANDS.len()] = [
    "sbatch --gres=gpu:1 --time=4:00:00 train.sh",
    "srun --gres=gpu:1 nvidia-smi",
    "salloc --nodes=2",
    "squeue --me",
    "sacct -j 17",
    "scancel 17",
    "scontrol show job 17",
    "sinfo --Node",
    "sacctmgr list associations",
    "sshare",
];
/// Tools choose their options by the version, and this is the one that the commands were compared with.
const VERSION: &str = "22.05.8";
const CLUSTER: &str = "fairq";

static COMMAND: OnceLock<String> = OnceLock::new();

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fairq slurm install ~/.local/bin\n  fairq slurm sbatch train.sh")]
pub struct Args {
    /// `install DIR`, which makes links there; or a command such as sbatch, with its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
}

/// This process's arguments. Under a link's name, they are those of `fairq slurm NAME`.
pub fn own_arguments() -> Vec<OsString> {
    let mut arguments = Vec::from_iter(env::args_os());
    let name = arguments.first().and_then(|path| Path::new(path).file_name()).map(OsString::from);
    if let Some(name) = name.filter(|name| COMMANDS.iter().any(|command| name == command)) {
        arguments.splice(..1, ["fairq".into(), "slurm".into(), "--".into(), name]);
    }
    arguments
}

pub async fn run(Args { words }: Args, session: &Session<'_>) -> Result<ExitCode> {
    let not_text = |word: OsString| anyhow!("the argument {} is not UTF-8", word.display());
    let words: Vec<String> =
        words.into_iter().map(|word| word.into_string().map_err(not_text)).collect::<Result<_>>()?;
    let (name, words) = (COMMAND.get_or_init(|| words[0].clone()).as_str(), &words[1..]);
    let done = |result: Result<()>| result.map(|()| 0);
    let code = match name {
        "install" => return install(words).map(|()| ExitCode::SUCCESS),
        "sbatch" => submit::sbatch(words, session).await,
        "srun" => launch::srun(words, session).await,
        "salloc" => launch::salloc(words, session).await,
        "squeue" => done(look::squeue::run(words, session).await),
        "sacct" => done(look::sacct::run(words, session).await),
        "scancel" => look::scancel::run(words, session).await,
        "scontrol" => done(look::scontrol::run(words, session).await),
        "sinfo" => done(look::sinfo::run(words, session).await),
        "sacctmgr" => done(look::accounts::sacctmgr(words, session).await),
        "sshare" => done(look::accounts::sshare(words, session).await),
        launch::HOLDER => launch::hold(words).await,
        launch::AGENT => done(launch::serve_step().await),
        launch::BRIDGE => done(launch::bridge(words).await),
        _ => bail!("there is no {name:?}; the commands are install, {}", COMMANDS.join(", ")),
    };
    Ok(ExitCode::from(code.unwrap_or_else(|error| match error {
        _ if error.is::<Answered>() => 0,
        _ if error.is::<ClosedPipe>() => ClosedPipe::EXIT_CODE,
        _ => {
            say(format_args!("error: {}", passwords::blanked(&format!("{error:#}"))));
            if error.is::<BadOption>() && COMMANDS[..3].contains(&name) { 255 } else { 1 }
        }
    })))
}

/// How the command that is running might be used.
fn example() -> Option<&'static str> {
    EXAMPLES.into_iter().find(|example| example.split(' ').next() == COMMAND.get().map(String::as_str))
}

/// Writes a line to stderr in the command's name, as Slurm does.
fn say(message: impl Display) {
    let name = COMMAND.get().map_or("", String::as_str);
    eprint_bytes(format!("{name}: {}\n", escape(&message.to_string())).as_bytes());
}

fn install(words: &[String]) -> Result<()> {
    let [folder] = words else { bail!("install takes a folder on your PATH, as in: fairq slurm install ~/.local/bin") };
    let folder = Path::new(folder);
    let is_ours =
        |path: &Path| fs::read_link(path).is_ok_and(|target| target.file_name().is_some_and(|name| name == "fairq"));
    let taken = COMMANDS
        .into_iter()
        .filter(|name| folder.join(name).symlink_metadata().is_ok() && !is_ours(&folder.join(name)));
    let taken = Vec::from_iter(taken).join(", ");
    ensure!(
        taken.is_empty(),
        "{} has {taken} already, which are not links to fairq; choose another folder",
        folder.display()
    );
    make_links(folder)?;
    note(format_args!("made {} in {}", text::count(COMMANDS.len() as u64, "link"), folder.display()));
    Ok(())
}

fn make_links(folder: &Path) -> Result<()> {
    let program = env::current_exe()?;
    let link = |name| {
        let _ = fs::remove_file(folder.join(name));
        symlink(&program, folder.join(name))
    };
    let made = fs::create_dir_all(folder).and_then(|()| COMMANDS.into_iter().try_for_each(link));
    made.with_context(|| format!("can't make links in {}", folder.display()))
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
