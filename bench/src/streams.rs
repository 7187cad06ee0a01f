//! A terminal, stdin and a forwarded port, beside OpenSSH's to a daemon on loopback.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fairq_services::Process;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::json;

use crate::cluster::{Cluster, stop};
use crate::figures::{Figures, percentile};
use crate::rig::{Rig, ms_since, rate, wait_until};
use crate::usage;

const MIB: usize = 1 << 20;
const LOGINS: usize = 9;
const SHELL: [&str; 2] = ["sh", "-i"];
/// Between keys, so that each finds everything idle.
const TYPING: Duration = Duration::from_millis(10);

pub async fn run(rig: &Rig, scale: u64, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, "").await?;
    let daemons = [cluster.scheduler().await?, cluster.worker_under(&[], "w1", &["--gpu-ids", "none"]).await?];
    let (_sshd, ssh) = start_sshd(&cluster.dir).await?;
    let fairq = |arguments: &[&str]| cluster.launcher.command(&[], arguments);
    let (keys, mib) = (rig.sized(500), rig.sized(1024 * scale));

    let ours = || {
        let mut shell = fairq(&["shell"]);
        shell.env("SHELL", SHELL[0]);
        shell
    };
    for (who, login) in [("", &ours as &dyn Fn() -> Command), ("ssh: ", &|| ssh(&["-t", "peer", SHELL[0], SHELL[1]]))] {
        let prompts =
            (0..LOGINS).map(|_| Terminal::log_in(login()).and_then(|(ms, terminal)| terminal.leave().map(|()| ms)));
        figures.add(format!("{who}shell at its prompt, ms"), percentile(&prompts.collect::<Result<Vec<_>>>()?, 50));
        let (_, mut terminal) = Terminal::log_in(login())?;
        let echoes = (0..keys).map(|_| terminal.echo_ms()).collect::<Result<Vec<_>>>()?;
        terminal.leave()?;
        figures.add_latencies(&format!("{who}echo of a key"), &echoes);
    }
    let [echo, peers] = ["", "ssh: "].map(|who| figures.last(&format!("{who}echo of a key, p50 ms")));
    figures.add("echo of a key beyond ssh's, p50 ms", echo - peers);

    let idle = daemons.iter().map(|daemon| usage::tree_mib(daemon.pid())).collect::<Result<Vec<_>>>()?;
    let mut growth = 0.0;
    let mut sample = |client: u32| {
        let grown =
            daemons.iter().zip(&idle).filter_map(|(daemon, idle)| Some(usage::tree_mib(daemon.pid()).ok()? - idle));
        growth = grown.chain(usage::resident_mib(client)).fold(growth, f64::max);
    };
    figures.add("stdin, MiB/s", send_stdin(fairq(&["run", "--stdin", "--", "wc", "-c"]), mib, &mut sample)?);
    figures.add("ssh: stdin, MiB/s", send_stdin(ssh(&["peer", "wc", "-c"]), mib, &mut |_| ())?);

    let (port, local) = (start_sink()?, free_port()?);
    let job = cluster.client.submit(&json!({"command": "sleep 600"})).await?.ids[0];
    let forward = fairq(&["forward", &job.to_string(), &format!("{local}:{port}")]);
    figures.add("forwarded port, MiB/s", send_to_port(forward, local, mib, &mut sample).await?);
    let forward = ssh(&["-N", "-L", &format!("{local}:127.0.0.1:{port}"), "peer"]);
    figures.add("ssh: forwarded port, MiB/s", send_to_port(forward, local, mib, &mut |_| ()).await?);
    figures.add("streams: most growth of a process, MiB", growth);
    cluster.client.cancel(job).await?;
    daemons.into_iter().rev().try_for_each(stop)
}

struct Terminal {
    keyboard: File,
    client: Child,
}

impl Terminal {
    /// Gives the ms from the command's start until its shell's prompt.
    fn log_in(mut command: Command) -> Result<(f64, Self)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = openpt(flags)?;
        unlockpt(&keyboard)?;
        let (end, began) = (ioctl_tiocgptpeer(&keyboard, flags)?, Instant::now());
        let client = command.stdin(end.try_clone()?).stdout(end.try_clone()?).stderr(end).spawn()?;
        drop(command);
        let mut terminal = Self { keyboard: keyboard.into(), client };
        terminal.read_until(&[b"$ ", b"# "])?;
        Ok((ms_since(began), terminal))
    }

    fn echo_ms(&mut self) -> Result<f64> {
        thread::sleep(TYPING);
        let began = Instant::now();
        self.keyboard.write_all(b"x")?;
        self.read_until(&[b"x"]).map(|()| ms_since(began))
    }

    fn read_until(&mut self, endings: &[&[u8]]) -> Result<()> {
        let (mut shown, mut buffer) = (Vec::new(), [0; 1024]);
        while !endings.iter().any(|ending| shown.ends_with(ending)) {
            let length =
                self.keyboard.read(&mut buffer).with_context(|| String::from_utf8_lossy(&shown).into_owned())?;
            shown.extend(&buffer[..length]);
        }
        Ok(())
    }

    fn leave(mut self) -> Result<()> {
        self.keyboard.write_all(b"\x15exit\r")?;
        let _until_it_closes = io::copy(&mut self.keyboard, &mut io::sink());
        ensure!(self.client.wait()?.success(), "a shell did not end well");
        Ok(())
    }
}

/// From the command's start until the task has counted the bytes.
fn send_stdin(mut command: Command, mib: u64, sample: &mut dyn FnMut(u32)) -> Result<f64> {
    let began = Instant::now();
    let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    write_noise(client.stdin.take().context("it has no stdin")?, mib, &mut || sample(client.id()))?;
    let counted = String::from_utf8(client.wait_with_output()?.stdout)?;
    ensure!(counted.trim() == (mib * MIB as u64).to_string(), "the task counted {counted:?}");
    Ok(rate(mib, began))
}

/// From the connection's start until the server has counted the bytes.
async fn send_to_port(mut command: Command, port: u16, mib: u64, sample: &mut dyn FnMut(u32)) -> Result<f64> {
    let forward = Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()))?;
    wait_until("the port is forwarded", async || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok())).await?;
    let (began, connection) = (Instant::now(), TcpStream::connect(("127.0.0.1", port))?);
    write_noise(&connection, mib, &mut || sample(forward.pid()))?;
    connection.shutdown(std::net::Shutdown::Write)?;
    let counted = io::read_to_string(&connection)?;
    ensure!(counted == (mib * MIB as u64).to_string(), "the server counted {counted:?}");
    Ok(rate(mib, began))
}

fn write_noise(mut to: impl Write, mib: u64, sample: &mut dyn FnMut()) -> Result<()> {
    let mut piece = vec![0; MIB];
    fastrand::fill(&mut piece);
    for number in 0..mib {
        to.write_all(&piece)?;
        if number % 32 == 0 {
            sample();
        }
    }
    Ok(())
}

/// It answers each connection with the number of its bytes.
fn start_sink() -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let counted = io::copy(&mut io::BufReader::with_capacity(MIB, &connection), &mut io::sink());
            let _ = counted.and_then(|bytes| write!(&connection, "{bytes}"));
        }
    });
    Ok(port)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// Also gives what makes ssh commands, for which it is the host `peer`. Its ciphers are OpenSSH's defaults.
async fn start_sshd(dir: &Path) -> Result<(Process, impl Fn(&[&str]) -> Command + use<>)> {
    let (port, at) = (free_port()?, dir.display());
    for key in ["host_key", "user_key"] {
        let made =
            Command::new("ssh-keygen").args(["-qt", "ed25519", "-N", "", "-f", key]).current_dir(dir).status()?;
        ensure!(made.success(), "ssh-keygen failed");
    }
    let server =
        format!("ListenAddress 127.0.0.1:{port}\nHostKey {at}/host_key\nAuthorizedKeysFile {at}/user_key.pub\n");
    fs::write(dir.join("sshd_config"), server + "StrictModes no\nPidFile none\nAuthenticationMethods publickey\n")?;
    let client = format!("HostName 127.0.0.1\nPort {port}\nIdentityFile {at}/user_key\nIdentitiesOnly yes\n");
    fs::write(
        dir.join("ssh_config"),
        client + "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\n",
    )?;
    // A daemon of root's needs this folder, which its service would make.
    let _ = fs::create_dir("/run/sshd");
    let mut command = Command::new("/usr/sbin/sshd");
    let daemon =
        Process::spawn_logged(command.args(["-D", "-e", "-f"]).arg(dir.join("sshd_config")), &dir.join("sshd.log"))?;
    wait_until("sshd listens", async || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok())).await?;
    let config = dir.join("ssh_config");
    let ssh = move |arguments: &[&str]| {
        let mut command = Command::new("ssh");
        command.arg("-F").arg(&config).args(arguments);
        command
    };
    Ok((daemon, ssh))
}
