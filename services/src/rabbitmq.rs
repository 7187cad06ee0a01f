//! A RabbitMQ node that shares nothing with any other on the machine.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};

use crate::identity::{is_listening, write_private};
use crate::{POLL, Process, START_TIMEOUT, Server, find};

pub const LOGIN: &str = "fairq";
/// A broker has a port each for AMQP, Erlang distribution, epmd and the HTTP API.
pub const PORTS: usize = 4;

/// Spinning and pinned schedulers would take cores from the tasks.
const ERLANG_FLAGS: &str = "+sbwt none +sbwtdcpu none +sbwtdio none -kernel inet_dist_use_interface {127,0,0,1}";

pub fn spawn(server: &Server) -> Result<Vec<Process>> {
    let Server { dir, identity, extra_config, .. } = server;
    let (plugins, management) = match server.is_managed {
        true => {
            let port = identity.ports[3];
            ("rabbitmq_management", format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\n"))
        }
        false => ("", String::new()),
    };
    let config = format!(
        "listeners.tcp.1 = 127.0.0.1:{}\n\
         distribution.listener.interface = 127.0.0.1\n\
         default_user = {LOGIN}\n\
         default_pass = {}\n\
         vhost_restart_strategy = stop_node\n\
         log.console = true\n\
         log.console.level = warning\n\
         log.console.use_colors = off\n\
         log.connection.level = error\n\
         log.file = false\n\
         {management}{extra_config}\n",
        server.port(),
        identity.password
    );
    write_private(&dir.join("rabbitmq.conf"), &config)?;
    fs::write(dir.join("enabled_plugins"), format!("[{plugins}].\n"))?;

    // Ours must listen first, or Erlang starts one as a daemon that nobody stops.
    let mut epmd = Process::spawn_logged(&mut command(server, &find::program(&["epmd"])?), &server.log_file())?;
    while !is_listening(identity.ports[2]) {
        ensure!(epmd.exit_status().is_none() && epmd.age() < START_TIMEOUT, "epmd failed. {}", server.last_words());
        std::thread::sleep(POLL);
    }
    let node = Process::spawn_logged(&mut command(server, &server.program), &server.log_file())?;
    Ok(vec![epmd, node])
}

pub fn command(server: &Server, program: &Path) -> Command {
    let Server { dir, identity, .. } = server;
    let mut path = find::search_path();
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    let mut command = Command::new(program);
    command
        .current_dir(dir)
        .env_clear()
        .env("PATH", path)
        .env("HOME", dir)
        .env("LANG", "C.UTF-8")
        .env("ERL_CRASH_DUMP_SECONDS", "0")
        .env("ERL_EPMD_ADDRESS", "127.0.0.1")
        .env("ERL_EPMD_PORT", identity.ports[2].to_string())
        .env("RABBITMQ_DIST_PORT", identity.ports[1].to_string())
        .env("RABBITMQ_NODENAME", "fairq@localhost")
        .env("RABBITMQ_CONF_ENV_FILE", dir.join("rabbitmq-env.conf"))
        .env("RABBITMQ_CONFIG_FILE", dir.join("rabbitmq.conf"))
        .env("RABBITMQ_CONFIG_FILES", dir.join("conf.d"))
        .env("RABBITMQ_ADVANCED_CONFIG_FILE", dir.join("advanced.config"))
        .env("RABBITMQ_ENABLED_PLUGINS_FILE", dir.join("enabled_plugins"))
        .env("RABBITMQ_MNESIA_BASE", dir.join("data"))
        .env("RABBITMQ_LOG_BASE", dir.join("log"))
        .env("RABBITMQ_SCHEDULER_BIND_TYPE", "u")
        .env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", ERLANG_FLAGS)
        // With this the start script becomes the server, so that signals reach it.
        .env("RUNNING_UNDER_SYSTEMD", "true");
    command
}
