//! `ssh-config` and `ssh-proxy`.
//!
//! The proxy is itself the ssh server, on its stdin and stdout. It makes each session an exec task, and each forwarded
//! connection a stream. So no worker runs sshd or has a key, and the cluster's own login decides who gets in.

mod backlog;
mod channel;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fairq_common::text::shell_word;
use fairq_common::{Client, JobId, Streams};
use ring::rand::{SystemRandom, generate};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{self, Auth, ChannelOpenHandle, Msg};
use russh::{Channel, ChannelOpenFailure, MethodKind};
use tokio::sync::{mpsc, oneshot};

use crate::Globals;
use crate::commands::exec::running_task;
use crate::output::{job_line, note, print_line};
use crate::session::{JobName, Session};

const SUFFIX: &str = ".fairq";
const LOOPBACKS: [&str; 3] = ["localhost", "127.0.0.1", "::1"];
/// For the last output of a job that has ended.
const AFTER_THE_END: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "ssh starts it, by the lines of `fairq ssh-config`.\n\n\
    Example: fairq ssh-proxy 17.fairq")]
pub struct Proxy {
    /// Its id or its key, with or without .fairq
    job: String,
}

/// The task that a connection leads into.
#[derive(Clone)]
struct Inside {
    client: Client,
    streams: Streams,
    job: JobId,
    task: u64,
    /// The proxy stays until every clone is gone, so that each session can end its exec task.
    _stays: mpsc::Sender<()>,
}

struct Server {
    inside: Option<Inside>,
    /// Asks for the task that ssh's user name chooses.
    logins: mpsc::Sender<(Option<u64>, oneshot::Sender<Inside>)>,
}

pub fn config(globals: &Globals) -> Result<()> {
    let (program, namespace) =
        (std::env::current_exe()?, globals.namespace.clone().or(std::env::var("FAIRQ_NAMESPACE").ok()));
    let settings = std::env::var("FAIRQ_CONFIG").ok().map(std::path::absolute).transpose()?;
    let mut words =
        Vec::from_iter(settings.iter().flat_map(|path| ["env".into(), format!("FAIRQ_CONFIG={}", path.display())]));
    words.push(program.display().to_string());
    words.extend(namespace.map(|name| format!("--namespace={name}")));
    let command = Vec::from_iter(words.iter().map(|word| shell_word(word).replace('%', "%%"))).join(" ");
    print_line(format_args!(
        "Host *{SUFFIX}\n    ProxyCommand {command} ssh-proxy -- '%n'\n    \
        # The other end is that command, on this machine, with a new key each time.\n    \
        StrictHostKeyChecking no\n    UserKnownHostsFile /dev/null\n    LogLevel ERROR"
    ))
}

pub async fn proxy(Proxy { job }: Proxy, session: &Session<'_>) -> Result<()> {
    let name = JobName(job.strip_suffix(SUFFIX).unwrap_or(&job).into());
    let (job, streams) = tokio::try_join!(session.id_of(&name), session.streams())?;
    let seed = generate::<[u8; 32]>(&SystemRandom::new()).ok().context("no random numbers are to be had")?.expose();
    let (keys, methods) = (vec![Ed25519Keypair::from_seed(&seed).into()], [MethodKind::None][..].into());
    let mut config = server::Config::default();
    (config.keys, config.methods, config.inactivity_timeout, config.max_channels) = (keys, methods, None, 1024);
    let ((logins, mut login), (stays, mut all_gone)) = (mpsc::channel(1), mpsc::channel(1));
    let stdio = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
    let connection = server::run_stream(Arc::new(config), stdio, Server { inside: None, logins }).await?;
    // ssh sends HUP when it is done, and the end of stdin says the same.
    let _hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    let until_the_end = async {
        let Some((chosen, answer)) = login.recv().await else { return Ok(()) };
        let (task, client) = (running_task(session, job, chosen).await?, session.client().await?.clone());
        let _ = answer.send(Inside { client, streams: streams.clone(), job, task, _stays: stays });
        let ended = session.wait(job).await?.read()?.job;
        tokio::time::sleep(AFTER_THE_END).await;
        note(format_args!("{}\r", job_line(&ended)));
        anyhow::Ok(())
    };
    tokio::select! { _ = connection => {}, ended = until_the_end => return ended }
    let _ = tokio::time::timeout(Duration::from_secs(10), all_gone.recv()).await;
    Ok(())
}

impl server::Handler for Server {
    type Error = anyhow::Error;

    /// A user name that is a number chooses the task.
    async fn auth_none(&mut self, user: &str) -> Result<Auth> {
        let (answer, inside) = oneshot::channel();
        let _ = self.logins.send((user.parse().ok(), answer)).await;
        self.inside = Some(inside.await?);
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        session: &mut server::Session,
    ) -> Result<()> {
        reply.accept().await;
        tokio::spawn(channel::serve(self.inside.clone().context("it has not logged in")?, channel, session.handle()));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<()> {
        let Some(inside) = self.inside.clone().filter(|_| LOOPBACKS.contains(&host)) else {
            reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            return Ok(());
        };
        reply.accept().await;
        tokio::spawn(channel::forward(inside, port, channel));
        Ok(())
    }
}
