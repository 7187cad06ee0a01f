//! The password and ports that a server keeps from one run to the next.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// Below the ports that Linux gives to outgoing connections, one of which could otherwise take a
/// server's port while it restarts.
const PORTS: Range<u16> = 10_000..32_000;

pub struct Identity {
    pub password: String,
    /// Clients connect to the first.
    pub ports: Vec<u16>,
}

impl Identity {
    /// A saved port that something else has taken is replaced.
    pub fn load_or_make(dir: &Path, ports: usize) -> io::Result<Self> {
        let saved = |name| match fs::read_to_string(dir.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
            other => other,
        };
        let mut password = saved("password")?.trim().to_owned();
        if password.is_empty() {
            let mut bytes = [0; 16];
            File::open("/dev/urandom")?.read_exact(&mut bytes)?;
            password = format!("{:032x}", u128::from_le_bytes(bytes));
            write_private(&dir.join("password"), &password)?;
        }
        let saved_ports = saved("ports")?;
        let mut saved_ports = saved_ports.lines().filter_map(|line| line.parse().ok());
        let ports: Vec<u16> = (0..ports)
            .map(|_| saved_ports.next().filter(|port| is_free(*port)).map_or_else(new_port, Ok))
            .collect::<Result<_, _>>()?;
        fs::write(dir.join("ports"), ports.iter().map(|port| format!("{port}\n")).collect::<String>())?;
        Ok(Self { password, ports })
    }
}

pub fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}

pub fn is_listening(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
}

fn is_free(port: u16) -> bool {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
}

fn new_port() -> io::Result<u16> {
    // A port looks free while its server is down.
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let mut given = GIVEN.lock().unwrap_or_else(PoisonError::into_inner);
    (0..1000)
        .map(|_| fastrand::u16(PORTS))
        .find(|port| given.insert(*port) && is_free(*port))
        .ok_or_else(|| io::Error::other("no port on 127.0.0.1 is free"))
}
