//! What passes between a helper and its container: output one way, and signals the other.

use std::io::{self, Write};
use std::pin::{Pin, pin};

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::query_parameters::KillContainerOptionsBuilder;
use futures_util::{Stream, StreamExt};
use rustix::process::Signal;

use super::Order;
use crate::clock::ms;
use crate::keeper::TAG;
use crate::procs::{self, Stat};

pub type Output = Pin<Box<dyn Stream<Item = Result<LogOutput, Error>> + Send>>;

/// Tells the task's owner something, in its stderr.
pub fn note(note: String) {
    let _ = writeln!(io::stderr(), "fairq: {note}");
}

pub async fn copy(output: impl Stream<Item = Result<LogOutput, Error>>) {
    let mut output = pin!(output);
    while let Some(Ok(chunk)) = output.next().await {
        // A write fails only if the keeper has died, and then the helper is swept up too.
        let _ = match chunk {
            LogOutput::StdErr { message } => io::stderr().write_all(&message),
            chunk => io::stdout().write_all(&chunk.into_bytes()).and_then(|()| io::stdout().flush()),
        };
    }
}

/// Gives every process in the container TERM, and time to act on it.
///
/// A container dies with its init, and that ends with the command: a shell that TERM ends would
/// take a program that is saving its state with it. So the init is suspended until it is alone.
pub async fn terminate_container(docker: &Docker, order: &Order, init: i32) {
    let Some(init) = Stat::read(init).filter(|init| is_tagged(init, order)) else {
        // Its processes can't be seen from here.
        return signal_init(docker, order, if order.terminal.is_some() { "HUP" } else { "TERM" }).await;
    };
    let others = || {
        let mut family = procs::descendants(init.pid);
        family.retain(|process| !process.is_dead);
        family
    };
    // One that has just started may not have forked the command yet.
    for _ in 0..20 {
        if others().is_empty() {
            tokio::time::sleep(ms(25)).await;
        }
    }
    if !is_tagged(&init, order) {
        return;
    }
    init.signal(Signal::STOP);
    terminate(&others());
    if order.terminal.is_some() {
        others()
            .iter()
            .filter(|process| process.parent == init.pid)
            .for_each(|it| crate::program::hang_up_on_shell(it.pid));
    }
    while !others().is_empty() {
        tokio::time::sleep(ms(50)).await;
    }
    init.signal(Signal::CONT);
}

pub async fn signal_program(docker: &Docker, order: &Order, init: i32, signal: fairq_common::spec::Signal) {
    match Stat::read(init).filter(|init| is_tagged(init, order)) {
        Some(init) => crate::program::signal(init.pid, signal),
        None => signal_init(docker, order, &signal.to_string()).await,
    }
}

/// The init passes it on to the container's command.
async fn signal_init(docker: &Docker, order: &Order, name: &str) {
    let options = KillContainerOptionsBuilder::new().signal(&format!("SIG{name}")).build();
    let _ = docker.kill_container(&order.name, Some(options)).await;
}

/// The processes of an exec task in another task's container.
pub fn exec_processes(order: &Order) -> Vec<Stat> {
    let me = std::process::id() as i32;
    let living: Vec<Stat> = procs::all().into_iter().filter(|process| !process.is_dead && process.pid != me).collect();
    let roots = living.iter().filter(|process| is_tagged(process, order)).map(|process| process.pid).collect();
    procs::split_family(living, roots).0
}

pub fn terminate(processes: &[Stat]) {
    for process in processes {
        // One that was suspended handles TERM only once it continues.
        process.signal(Signal::TERM);
        process.signal(Signal::CONT);
    }
}

fn is_tagged(process: &Stat, order: &Order) -> bool {
    process.has_variable(&format!("{TAG}={}", order.keeper))
}
