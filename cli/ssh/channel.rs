//! One channel of an ssh connection: a shell, a command or sftp as an exec task, or a forwarded connection.

use anyhow::{Context, Result, bail};
use fairq_common::api::argument::{Argument, Command, TaskIndices};
use fairq_common::api::op;
use fairq_common::streams::console::{Greeting, Note, Record};
use fairq_common::streams::{Open, Target};
use futures_util::FutureExt;
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelWriteHalf};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::Inside;
use super::backlog::Backlog;
use crate::console::{Ending, converse, shell_command};
use crate::output::{escape, note};

/// ssh's own code for a failure that is not the command's.
const FAILED: u32 = 255;
const STDERR: u32 = 1;
const SFTP: &str = r#"for p in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
[ ! -x "$p/sftp-server" ] || exec "$p/sftp-server"; done
echo "fairq: the task has no sftp-server; install OpenSSH's, or use fairq cp" >&2; exit 127"#;

pub async fn serve(inside: Inside, channel: Channel<Msg>, handle: Handle) {
    let (requests, writer) = channel.split();
    let mut requests = Backlog::of(requests);
    let mut greeting = Greeting::default();
    let command = loop {
        let Ok(Some(request)) = requests.next().await else { return };
        let command = match request {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                (greeting.size, greeting.term) = (size(col_width, row_height), Some(term));
                None
            }
            ChannelMsg::RequestShell { .. } => {
                Some(Ok(shell_command(if greeting.term.is_some() { &["-i"] } else { &[] })))
            }
            ChannelMsg::Exec { command, .. } => Some(
                String::from_utf8(command)
                    .map(|line| shell_command(&["-c", &line]))
                    .context("the command is not UTF-8"),
            ),
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
                Some(Ok(["sh", "-c", SFTP].map(Into::into).into()))
            }
            ChannelMsg::RequestSubsystem { .. } | ChannelMsg::RequestX11 { .. } => {
                let _ = handle.channel_failure(writer.id()).await;
                continue;
            }
            _ => continue,
        };
        let _ = handle.channel_success(writer.id()).await;
        if let Some(command) = command {
            break command;
        }
    };
    let ended = async { run(&inside, &command?, greeting, &mut requests, &writer).await }.await;
    if let Err(error) = &ended {
        let _ = writer.extended_data_bytes(STDERR, format!("fairq: {error:#}\r\n")).await;
    }
    let _ = (writer.exit_status(ended.unwrap_or(FAILED)).await, writer.eof().await, writer.close().await);
}

async fn run(
    Inside { client, streams, job, task, .. }: &Inside,
    command: &[String],
    greeting: Greeting,
    requests: &mut Backlog,
    writer: &ChannelWriteHalf<Msg>,
) -> Result<u32> {
    let (has_terminal, command) = (greeting.term.is_some(), Command::parse("command", command)?);
    let request = op::Exec {
        job: (*job).into(),
        hosts: None,
        task: Some(*task),
        command,
        pty: Some(has_terminal),
        stdin: Some(!has_terminal),
    };
    let task = client.call(&request).await?.tasks.first().context("no task was started")?.task;
    let ((typed, mut input), (output, mut records)) = (mpsc::channel(1), mpsc::channel(1));
    let conversation = async move { converse(streams, (*job, task), greeting, &mut input, &output).await };
    let show = async {
        while let Some(record) = records.recv().await {
            let _ = match record {
                Record::Bytes(bytes) => writer.data_bytes(bytes).await,
                Record::Stderr(bytes) => writer.extended_data_bytes(STDERR, bytes).await,
                Record::Note(_) => Ok(()),
            };
        }
    };
    let closing = requests.closing();
    let until_closed = async {
        while let Some(request) = requests.next().await? {
            let record = match request {
                ChannelMsg::Data { data } => {
                    for piece in data.chunks(fairq_common::limits::FRAME_BYTES) {
                        let _ = typed.send(Record::Bytes(piece.into())).await;
                    }
                    continue;
                }
                ChannelMsg::Eof => Some(Note::InputEnds),
                ChannelMsg::WindowChange { col_width, row_height, .. } => size(col_width, row_height).map(Note::Resize),
                _ => None,
            };
            if let Some(note) = record {
                let _ = typed.send(Record::Note(note)).await;
            }
        }
        anyhow::Ok(())
    };
    let (ending, taken) = tokio::select! {
        (ending, ()) = async { tokio::join!(conversation, show) } => (Some(ending), Ok(())),
        taken = until_closed => (None, taken),
        () = closing => (None, Ok(())),
    };
    match ending {
        Some(Ok(Ending::Exit(Some(code)))) => Ok(code as u32),
        Some(Ok(Ending::Exit(None))) => bail!("the session was stopped; `fairq tasks {job}` says why"),
        Some(Ok(Ending::Replaced)) => bail!("`fairq attach` has taken this terminal"),
        Some(Err(refusal)) => Err(refusal).with_context(|| format!("see task {task} in `fairq tasks {job}`")),
        None => {
            let cancel =
                op::Cancel { job: (*job).into(), tasks: Some(TaskIndices::parse("tasks", &task.to_string())?) };
            client.call(&cancel).await?;
            taken.and(requests.failure()).map(|()| FAILED)
        }
    }
}

pub async fn forward(inside: Inside, port: u32, channel: Channel<Msg>) {
    let open = Open { job: inside.job, task: inside.task, to: Target::Port(port.to_string()), resumes: false };
    let ((requests, writer), (own, far)) = (channel.split(), tokio::io::duplex(fairq_common::limits::FRAME_BYTES));
    let (mut requests, (mut from_task, mut to_task)) = (Backlog::of(requests), tokio::io::split(own));
    let carried = inside.streams.carry(open, far).shared();
    let show = async {
        let _ = tokio::io::copy(&mut from_task, &mut writer.make_writer()).await;
        writer.eof().await
    };
    let send = async {
        let mut is_whole = false;
        while let Some(request) = requests.next().await? {
            match request {
                ChannelMsg::Data { data } => _ = to_task.write_all(&data).await,
                ChannelMsg::Eof => is_whole = to_task.shutdown().await.is_ok(),
                _ => {}
            }
        }
        anyhow::Ok(is_whole)
    };
    let ended = tokio::select! {
        (ended, _) = async { tokio::join!(carried.clone(), show) } => ended.map_err(Into::into),
        sent = send => match sent {
            // ssh closes a channel as soon as both ends are sent, and the task may not have taken everything yet.
            Ok(true) => {
                drop((from_task, to_task));
                carried.clone().await.map_err(Into::into)
            }
            // A stream that is dropped resets the task's connection.
            cut => cut.map(drop),
        },
    };
    // ssh has no reset to pass on.
    ended.unwrap_or_else(|error| note(format_args!("port {port}: {}\r", escape(&format!("{error:#}")))));
    drop(carried);
    let _ = writer.close().await;
}

fn size(columns: u32, rows: u32) -> Option<(u16, u16)> {
    columns.try_into().ok().zip(rows.try_into().ok()).filter(|(columns, rows)| *columns > 0 && *rows > 0)
}
