//! A Redis or Valkey server that syncs every write.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use crate::identity::{Identity, write_private};
use crate::{Process, Server};

pub fn spawn(server: &Server) -> Result<Vec<Process>> {
    let config = format!(
        "bind 127.0.0.1\n\
         port {}\n\
         requirepass {}\n\
         appendonly yes\n\
         appendfsync always\n\
         save \"\"\n\
         maxmemory 2gb\n\
         maxmemory-policy noeviction\n\
         {}\n",
        server.port(),
        server.identity.password,
        server.extra_config
    );
    let file = server.dir.join("redis.conf");
    write_private(&file, &config)?;
    let mut command = Command::new(&server.program);
    command.arg(file).current_dir(&server.dir).env_clear();
    Ok(vec![Process::spawn_logged(&mut command, &server.log_file())?])
}

/// It listens already while it loads its data, but answers no ping.
pub fn answers(identity: &Identity) -> bool {
    let ping = || -> io::Result<bool> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, identity.ports[0]))?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.write_all(format!("AUTH {}\r\nPING\r\n", identity.password).as_bytes())?;
        Ok(BufReader::new(stream).lines().nth(1).transpose()?.is_some_and(|line| line == "+PONG"))
    };
    ping().unwrap_or(false)
}
