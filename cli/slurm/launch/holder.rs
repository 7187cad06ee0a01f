//! The job's own task. On the first node it runs the batch script, or waits for its `srun` or `salloc` to end.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, future};

use anyhow::{Context, Result, bail};
use fairq_common::{json, packet};
use tokio::process::{Child, Command};

use super::allocation::{self, Allocation};
use super::channel::{HOLDER_VARIABLE, Whom, holder_socket};
use super::patterns::{Names, open_output};
use super::steps::{Steps, Wish};
use super::{Exit, HUP, INT, QUIT, TERM, USR1, USR2, WARNING, catch, exit_of, is_of_a_gang, send};
use crate::output::eprint_bytes;
use crate::slurm::submit::plan::{Plan, Script};
use crate::slurm::{host_name, times, variable};

/// Nodes that no `srun` or `salloc` has come for are given back after this.
const UNCLAIMED: Duration = Duration::from_secs(120);

pub async fn hold(words: &[String]) -> Result<u8> {
    // The other nodes stay booked until the first has ended.
    if variable("FAIRQ_RANK").is_some_and(|rank| rank != "0") {
        return Ok(0);
    }
    let mut signals = catch(&[WARNING, TERM, HUP, INT, QUIT, USR1, USR2])?;
    // The keeper's TERM reaches this process first, but the script may have ended of its own before `signals` tells.
    let has_term = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(TERM.0, has_term.clone())?;
    let plan = Plan::from_script(&fs::read_to_string(words.first().context("it needs the job's script")?)?)?;
    let allocation = Allocation::of_this_task(&plan)?;
    let socket = holder_socket(&plan, allocation.job, allocation.index);
    let listener = UnixListener::bind_addr(&packet::address(&socket)?)?;
    listener.set_nonblocking(true)?;
    let (steps, mut wishes) = Steps::serve(allocation.clone(), tokio::net::UnixListener::from_std(listener)?);
    let (mut shell, mut errors) =
        plan.script.as_ref().map(|script| start(script, &plan, &allocation, &socket)).transpose()?.unzip();
    let (pid, mut is_wanted) = (shell.as_ref().and_then(Child::id), shell.is_some());
    let deliver = |signal, whom| match whom {
        Whom::Steps => steps.signal(signal, None),
        Whom::Step(step) => steps.signal(signal, Some(step)),
        Whom::Shell => pid.into_iter().for_each(|pid| send(signal, pid, false)),
        // An `srun` in the script's group passes the signal on.
        Whom::Everyone => pid.map_or_else(|| steps.signal(signal, None), |pid| send(signal, pid, true)),
    };
    let mut unclaimed = std::pin::pin!(tokio::time::sleep(UNCLAIMED));
    let exit = loop {
        let script_ends =
            async { if let Some(shell) = &mut shell { shell.wait().await } else { future::pending().await } };
        tokio::select! {
            biased;
            Some(signal) = signals.recv() => match (signal, plan.warning) {
                (WARNING, Some((own, is_for_shell))) => deliver(own, if is_for_shell { Whom::Shell } else { Whom::Steps }),
                (TERM, _) if pid.is_none() => break (0, TERM.0 as u8),
                // The keeper has sent it to every process.
                (TERM, _) => errors.take().into_iter().for_each(|file| note_stop(file, &allocation)),
                _ => deliver(signal, Whom::Everyone),
            },
            status = script_ends => break exit_of(status?),
            Some(wish) = wishes.recv() => match wish {
                Wish::Signal(signal, whom) => deliver(signal, whom),
                Wish::IsOwned => is_wanted = true,
                Wish::End(exit) => break exit,
            },
            () = &mut unclaimed, if !is_wanted => bail!("no srun or salloc has come for these nodes"),
        }
    };
    if let Some(file) = errors.filter(|_| has_term.load(Ordering::SeqCst)) {
        note_stop(file, &allocation);
    }
    let records = steps.take_records();
    // The script may have left a result of its own.
    if let Some(path) = variable("FAIRQ_RESULT_FILE").filter(|_| !records.steps.is_empty()) {
        let _ = File::create_new(path).and_then(|mut file| file.write_all(&json::to_bytes(&records)));
    }
    Ok(end_as(exit))
}

/// Gives the script's stderr too.
fn start(script: &Script, plan: &Plan, allocation: &Allocation, socket: &str) -> Result<(Child, File)> {
    let (first, cards, mut variables) = (&allocation.nodes[0], allocation::own_cards(), allocation.variables.clone());
    variables.add_node(&first.name, 0, first.cpus, cards.len())?;
    ["PROCID", "LOCALID", "GTIDS"].into_iter().for_each(|name| variables.set(name, 0));
    if !cards.is_empty() {
        variables.set("JOB_GPUS", cards.join(","));
    }
    let names = Names { variables: &variables, step: None, task: 0, node: (0, &first.name) };
    let [input, _, error] = plan.files.clone().map(|pattern| pattern.map(|it| PathBuf::from(names.expand(&it))));
    let output = PathBuf::from(names.expand(plan.output()));
    let stdout = open_output(&output, plan.appends)?;
    let stderr = error.as_ref().map_or_else(|| Ok(stdout.try_clone()?), |path| open_output(path, plan.appends))?;
    let input = input.unwrap_or("/dev/null".into());
    let stdin = File::open(&input).with_context(|| format!("Could not open stdin file {}", input.display()))?;
    for (stream, path) in [("output is", Some(&output)), ("errors are", error.as_ref())] {
        let path = path.and_then(|path| std::path::absolute(path).ok());
        path.into_iter()
            .for_each(|path| eprint_bytes(format!("The script's {stream} in {}\n", path.display()).as_bytes()));
    }

    let copy = allocation::temporary_folder()?.join("slurm_script");
    fs::write(&copy, &script.text)?;
    let line = script.text.lines().next().unwrap_or_default().trim_start_matches("#!").trim();
    let (program, argument) =
        line.split_once([' ', '\t']).map_or((line, None), |(program, it)| (program, Some(it.trim())));
    let mut command = Command::new(Path::new(".").join(program));
    command.arg0(program).args(argument).arg(copy).args(&script.args).process_group(0);
    for (name, _) in env::vars_os().filter(|(name, _)| {
        name.to_str().is_some_and(|it| is_of_a_gang(it) && !plan.own_variables.iter().any(|own| own == it))
    }) {
        command.env_remove(name);
    }
    for (name, text) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(super::WRAPPED)) {
        command.env_remove(name).envs(text.to_str().and_then(|text| text.split_once('=')));
    }
    command.envs(&variables.0).env(HOLDER_VARIABLE, socket).env("ENVIRONMENT", "BATCH").env("HOSTNAME", host_name());
    let child = command.stdin(stdin).stdout(stdout).stderr(stderr.try_clone()?).spawn();
    let child = child.inspect_err(|error| _ = writeln!(&stderr, "slurmstepd: error: execve(): {program}: {error}"));
    Ok((child.with_context(|| format!("can't start {program}"))?, stderr))
}

/// People and tools look for this line.
fn note_stop(mut errors: File, allocation: &Allocation) {
    let now = times::now();
    let is_due =
        variable("FAIRQ_DEADLINE").and_then(|it| it.parse::<u64>().ok()).is_some_and(|at| at <= now.0 / 1000 + 1);
    let (id, node, cause) =
        (allocation.id(), &allocation.nodes[0].name, if is_due { " DUE TO TIME LIMIT" } else { "" });
    let line = format!("slurmstepd: error: *** JOB {id} ON {node} CANCELLED AT {}{cause} ***\n", times::written(now));
    let _ = errors.write_all(line.as_bytes());
}

/// A script that a signal has ended has no exit code, so this process ends in the same way. It first becomes a shell,
/// which has none of its handlers.
fn end_as(exit: Exit) -> u8 {
    if let (_, signal @ 1..) = exit {
        let _ = std::process::Command::new("/bin/sh").args(["-c", &format!("ulimit -c 0; kill -{signal} $$")]).exec();
    }
    super::code_of(exit)
}
