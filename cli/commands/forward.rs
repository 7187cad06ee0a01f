use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fairq_common::api::op;
use fairq_common::spec::port_variable;
use fairq_common::streams::{Open, Target};
use fairq_common::{JobId, Refusal, State, Streams, limits};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::exec::running_task;
use crate::output::{job_line, note, note_once, print_line};
use crate::session::{JobName, Session};

const POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "It listens on loopback, until the job ends or you press Ctrl-C.\n\n\
    Examples:\n  fairq forward 17 web\n  fairq forward 17 8000:6006")]
pub struct Args {
    /// Its id, or its key
    job: JobName,
    /// The task's port: a number, or a name from --port. LOCAL is the same number if that is free, and 0 is any
    #[arg(value_name = "[LOCAL:]PORT")]
    port: String,
    /// The task of an array, or the member of a gang [default: the first of a gang]
    #[arg(long, value_name = "N")]
    task: Option<u64>,
}

pub async fn run(Args { job, port, task }: Args, session: &Session<'_>) -> Result<()> {
    let (local, port) = port.split_once(':').map_or((None, &*port), |(local, port)| (Some(local), port));
    let local = local
        .map(|text| text.parse::<u16>().with_context(|| format!("{text:?} is not a local port; write 8000:{port}")));
    let (local, job) = (local.transpose()?, session.id_of(&job).await?);
    while let waiting @ fairq_common::Job { state: State::Pending, .. } = session.status(job).await? {
        note_once(job_line(&waiting));
        tokio::time::sleep(POLL_PERIOD).await;
    }
    let task = running_task(session, job, task).await?;
    let number = match port.parse::<u16>() {
        Ok(number @ 1..) => number,
        _ => number_of(session, job, task, port).await?,
    };
    let bind = async |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    let listener = match (bind(local.unwrap_or(number)).await, local) {
        (Err(_), None) => bind(0).await?,
        (bound, _) => bound.with_context(|| format!("can't listen on port {}", local.unwrap_or(number)))?,
    };
    let (streams, address) = (session.streams().await?, listener.local_addr()?);
    let (mut interrupts, mut connections) = (signal(SignalKind::interrupt())?, JoinSet::new());
    let json = serde_json::json!({"ok": true, "address": address}).to_string();
    session.print(&json, || print_line(format_args!("http://{address}")))?;
    note(format_args!("that leads to port {port} of job {job}; Ctrl-C ends it"));
    let mut end = std::pin::pin!(session.wait(job));
    loop {
        tokio::select! {
            // Further connections wait for their turn in the kernel.
            accepted = listener.accept(), if connections.len() < limits::STREAMS_OF_A_JOB * 3 / 4 => {
                let open = Open { job, task, to: Target::Port(port.into()), resumes: false };
                connections.spawn(carry(streams.clone(), open, accepted.context("can't take a connection")?.0));
            }
            Some(carried) = connections.join_next() => carried?.unwrap_or_else(note_once),
            ended = &mut end => {
                // What the task sent before its end is still on its way.
                connections.join_all().await;
                note(job_line(&ended?.read()?.job));
                return Ok(());
            }
            _ = interrupts.recv() => {
                connections.shutdown().await;
                return Ok(());
            }
        }
    }
}

async fn carry(streams: Streams, open: Open, mut connection: TcpStream) -> Result<(), Refusal> {
    let _ = connection.set_nodelay(true);
    // Unless all goes well, a reset tells the program here that the bytes were cut short.
    let _ = connection.set_zero_linger();
    streams.carry(open, &mut connection).await?;
    let _ = rustix::net::sockopt::set_socket_linger(&connection, None);
    Ok(())
}

async fn number_of(session: &Session<'_>, job: JobId, index: u64, name: &str) -> Result<u16> {
    let request = op::Tasks { cursor: Some(index.to_string()), limit: Some(1), ..op::Tasks::of(job) };
    loop {
        match session.call_patiently(&request).await?.tasks.pop().filter(|task| task.index == index) {
            Some(task) if task.state == State::Starting => tokio::time::sleep(POLL_PERIOD / 5).await,
            Some(task) if task.state == State::Running => {
                let found = task.ports.iter().find(|(own, _)| port_variable(own) == port_variable(name));
                let names = Vec::from_iter(task.ports.keys().map(String::as_str)).join(", ");
                let has = if names.is_empty() {
                    "give a number, or submit it with --port".into()
                } else {
                    format!("it has {names}")
                };
                return found
                    .map(|(_, number)| *number)
                    .with_context(|| format!("job {job} has no port {name:?}; {has}"));
            }
            _ => bail!("task {index} of job {job} is not running"),
        }
    }
}
