//! One session of an ssh connection: a shell, a command or sftp, as an exec task.

use anyhow::{Context, Result, bail};
use fairq_common::api::argument::{Argument, Command, TaskIndices};
use fairq_common::api::op;
use fairq_common::streams::console::{Greeting, Note, Record};
use russh::server::{Handle, Msg};
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};
use tokio::sync::mpsc;

use super::Inside;
use crate::console::{Ending, converse, shell_command};

/// ssh's own code for a failure that is not the command's.
const FAILED: u32 = 255;
const STDERR: u32 = 1;
const SFTP: &str = r#"for p in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
[ ! -x "$p/sftp-server" ] || exec "$p/sftp-server"; done
echo "fairq: the task has no sftp-server; install OpenSSH's, or use fairq cp" >&2; exit 127"#;

pub async fn serve(inside: Inside, channel: Channel<Msg>, handle: Handle) {
    let (mut requests, writer) = channel.split();
    let mut greeting = Greeting::default();
    let command = loop {
        let Some(request) = requests.wait().await else { return };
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
    requests: &mut ChannelReadHalf,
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
    let until_closed = async {
        while let Some(request) = requests.wait().await {
            let record = match request {
                ChannelMsg::Data { data } => {
                    for piece in data.chunks(fairq_common::limits::FRAME_BYTES) {
                        let _ = typed.send(Record::Bytes(piece.into())).await;
                    }
                    continue;
                }
                ChannelMsg::Eof => Some(Note::InputEnds),
                ChannelMsg::WindowChange { col_width, row_height, .. } => size(col_width, row_height).map(Note::Resize),
                ChannelMsg::Close => return,
                _ => None,
            };
            if let Some(note) = record {
                let _ = typed.send(Record::Note(note)).await;
            }
        }
    };
    let ending = tokio::select! { (ending, ()) = async { tokio::join!(conversation, show) } => Some(ending), () = until_closed => None };
    match ending {
        Some(Ok(Ending::Exit(Some(code)))) => Ok(code as u32),
        Some(Ok(Ending::Exit(None))) => bail!("the session was stopped; `fairq tasks {job}` says why"),
        Some(Ok(Ending::Replaced)) => bail!("`fairq attach` has taken this terminal"),
        Some(Err(refusal)) => Err(refusal).with_context(|| format!("see task {task} in `fairq tasks {job}`")),
        None => {
            let cancel =
                op::Cancel { job: (*job).into(), tasks: Some(TaskIndices::parse("tasks", &task.to_string())?) };
            Ok(client.call(&cancel).await.map(|_| FAILED)?)
        }
    }
}

fn size(columns: u32, rows: u32) -> Option<(u16, u16)> {
    columns.try_into().ok().zip(rows.try_into().ok()).filter(|(columns, rows)| *columns > 0 && *rows > 0)
}
