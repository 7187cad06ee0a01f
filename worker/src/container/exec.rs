//! An exec task in the running container of its job.
//!
//! The engine can't signal such a process, so it is found on the host, by its keeper's tag.

use std::fs;
use std::path::Path;

use bollard::Docker;
use bollard::exec::{ResizeExecOptions, StartExecResults};
use bollard::models::{ContainerSummaryStateEnum, ExecConfig};
use fairq_common::protocol::{End, Token};
use fairq_common::reason::Code;

use super::engine::{self, refusal};
use super::helper::{Signals, exited, terminated};
use super::input::{self, DETACH_KEYS, Input, Word, Words};
use super::relay::{self, Output};
use super::{Ending, Order};
use crate::clock::ms;
use crate::program;

const KILLED: i32 = 128 + libc::SIGKILL;

/// `None` if there is no such container, and the task needs its own. `path` is the order's file.
pub async fn run_inside(
    docker: &Docker,
    order: &Order,
    path: &Path,
    Signals { terminate, kill }: &mut Signals,
) -> Result<Option<Ending>, End> {
    let Some(host) = order.inside else { return Ok(None) };
    let (id, output, input) = loop {
        // Asked first, so that a container which starts meanwhile isn't missed.
        let is_expected = has_order(path, host);
        match start(docker, order, host).await {
            Ok(Some(started)) => break started,
            // It has just ended.
            Err(error) if matches!(engine::status(&error), Some(404 | 409)) => {}
            Err(error) => return Err(refusal(Code::ContainerStart, "run the command in the job's container", &error)),
            Ok(None) if !is_expected => return Ok(None),
            Ok(None) => {}
        }
        tokio::select! {
            () = tokio::time::sleep(ms(100)) => {}
            _ = terminate.recv() => return Err(terminated()),
        }
    };
    let mut was_terminated = false;
    let pass_on = async {
        terminate.recv().await;
        was_terminated = true;
        loop {
            match &relay::exec_processes(order)[..] {
                [] => tokio::time::sleep(ms(50)).await,
                processes => {
                    relay::terminate(processes);
                    break processes
                        .iter()
                        .filter(|_| order.terminal.is_some())
                        .for_each(|it| program::hang_up_on_shell(it.pid));
                }
            }
        }
        std::future::pending().await
    };
    let code = tokio::select! {
        code = follow(docker, &id, output) => code,
        never = pass_on => never,
        never = input::feed(order, input) => never,
        never = resize(docker, &id, order) => never,
        // Its processes are swept up before the helper ends.
        _ = kill.recv() => KILLED,
    };
    // What is left has the rest of the grace.
    while was_terminated && !relay::exec_processes(order).is_empty() {
        was_terminated = tokio::time::timeout(ms(50), kill.recv()).await.is_err();
    }
    Ok(Some(Ending { exit_code: Some(code), ..exited(code).into() }))
}

/// Whether some keeper has that allocation's container in hand.
fn has_order(own: &Path, token: Token) -> bool {
    let files = own.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let orders = files.map(|file| file.path()).filter(|path| path.extension() == own.extension());
    orders.filter_map(|path| Order::read(&path)).any(|order| order.token == token)
}

async fn start(
    docker: &Docker,
    order: &Order,
    host: Token,
) -> Result<Option<(String, Output, Input)>, bollard::errors::Error> {
    let containers = engine::containers(docker, &order.settings, Some(host)).await?;
    let running = containers.into_iter().find(|container| container.state == Some(ContainerSummaryStateEnum::RUNNING));
    let Some(container) = running.and_then(|container| container.id) else { return Ok(None) };
    // This task's own files aren't mounted there, so the container's variables stand for those.
    let is_own = |value: &str| order.own_mounts.iter().any(|mount| mount.target == Path::new(value));
    let variables = order.variables.iter().filter(|(name, value)| !is_own(value) && *name != "NVIDIA_VISIBLE_DEVICES");
    let config = ExecConfig {
        cmd: Some(order.argv.clone()),
        env: Some(variables.map(|(name, value)| format!("{name}={value}")).collect()),
        tty: Some(order.terminal.is_some()),
        attach_stdin: Some(order.input.is_some()),
        detach_keys: order.terminal.map(|_| DETACH_KEYS.into()),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..ExecConfig::default()
    };
    let id = docker.create_exec(&container, config).await?.id;
    if let Some((columns, rows)) = order.terminal {
        let body = format!(r#"{{"Tty": true, "ConsoleSize": [{rows}, {columns}]}}"#);
        let (output, input) = input::attach_terminal(order, &format!("/exec/{id}/start"), &body).await?;
        return Ok(Some((id, output, input)));
    }
    Ok(match docker.start_exec(&id, None).await? {
        StartExecResults::Attached { output, input } => Some((id, output, input)),
        StartExecResults::Detached => None,
    })
}

/// This never returns.
async fn resize<T>(docker: &Docker, id: &str, order: &Order) -> T {
    let (mut words, mut size) = (Words::new(), order.terminal);
    loop {
        if let Some((width, height)) = size {
            let _ = docker.resize_exec(id, ResizeExecOptions { width, height }).await;
        }
        size = if let Word::Resize(size) = words.next().await { Some(size) } else { None };
    }
}

/// Its exit code.
async fn follow(docker: &Docker, id: &str, output: Output) -> i32 {
    relay::copy(output).await;
    loop {
        match docker.inspect_exec(id).await {
            Ok(exec) if exec.running != Some(true) => return exec.exit_code.map_or(KILLED, |code| code as i32),
            // It died with its container, and the engine has forgotten both.
            Err(error) if engine::is_missing(&error) => return KILLED,
            _ => tokio::time::sleep(ms(100)).await,
        }
    }
}
