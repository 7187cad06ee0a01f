//! Uploads and downloads, beside rsync to a daemon on loopback. Each is timed from a command's start to its exit.

use std::fs::{self, File};
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fairq_common::api::op;
use fairq_services::Process;

use crate::cluster::{Cluster, stop};
use crate::figures::Figures;
use crate::rig::{Rig, ms_since, wait_until};
use crate::{other_user, usage};

const CONFIG: &str = "max_upload = '20GiB'\n[queues.paused]\npaused = true\n";
const MIB: u64 = 1 << 20;
const SMALL_FILE: u64 = 4096;
const USER: &str = "mover";
const SAMPLE_EVERY: Duration = Duration::from_millis(25);

struct Race<'a> {
    cluster: Cluster<'a>,
    /// The scheduler, and then the workers.
    daemons: Vec<Process>,
    /// The rsync daemon's folder, as a URL.
    module: String,
    /// The most that a process of fairq's has grown. All of a command counts, and a worker's keepers count with it.
    growth_mib: f64,
    idle_mib: Vec<f64>,
}

pub async fn run(rig: &Rig, scale: u64, figures: &mut Figures) -> Result<()> {
    let cluster = Cluster::new(rig, CONFIG).await?;
    let (dir, large_mib, small_files) = (cluster.dir.clone(), rig.sized(1024 * scale), rig.sized(10_000 * scale));
    for number in 0..small_files {
        write_noise(&dir.join(format!("small/{}/{number}.py", number / 100)), SMALL_FILE)?;
    }
    write_noise(&dir.join("large/file"), large_mib * MIB)?;
    let (_rsync, module) = start_rsync(&dir).await?;
    let daemons = vec![cluster.scheduler().await?, cluster.worker_under(&[], "w1", &["--gpu-ids", "none"]).await?];
    let idle_mib = daemons.iter().map(|daemon| usage::tree_mib(daemon.pid())).collect::<Result<_>>()?;
    let mut race = Race { cluster, daemons, module, growth_mib: 0.0, idle_mib };

    race.up_and_back("large", "large file", large_mib * MIB, figures).await?;
    figures.add("files: most growth of a process, MiB", race.growth_mib);
    race.up_and_back("small", "small files", small_files * SMALL_FILE, figures).await?;
    write_noise(&dir.join("small/0/0.py"), SMALL_FILE + 1)?;
    figures.add("one small file changed, ms", race.upload("small").await?);
    figures.add("rsync: one small file changed, ms", race.rsync("small/", &format!("{}/small", race.module)).await?);

    race.beside_another_user(large_mib * MIB, figures).await?;
    race.daemons.push(race.cluster.worker_under(&[], "w2", &["--gpu-ids", "none"]).await?);
    race.array(rig.sized(1000 * scale), figures).await?;
    race.daemons.into_iter().rev().try_for_each(stop)?;
    Ok(fs::remove_dir_all(dir)?)
}

impl Race<'_> {
    async fn up_and_back(&mut self, folder: &str, name: &str, bytes: u64, figures: &mut Figures) -> Result<()> {
        let up = self.upload(folder).await?;
        let job = ["submit", "--upload", folder, "--key", folder, "--collect", ".", "--", "true"];
        self.fairq(&job).await?;
        self.fairq(&["wait", folder]).await?;
        let ours = [up, self.fairq(&["get", folder, "back"]).await?];
        self.compare_and_remove(folder)?;
        let remote = format!("{}/{folder}/", self.module);
        let theirs = [self.rsync(&format!("{folder}/"), &remote).await?, self.rsync(&remote, "back").await?];
        self.compare_and_remove(folder)?;
        let rate = |ms: f64| bytes as f64 / MIB as f64 / ms * 1000.0;
        for (who, [up, back]) in [("", ours), ("rsync: ", theirs)] {
            figures.add(format!("{who}{name} up, MiB/s"), rate(up));
            figures.add(format!("{who}{name} up and back, MiB/s"), 2.0 * rate(up + back));
        }
        Ok(())
    }

    /// New bytes go to the store, to the worker, and back the same way.
    async fn beside_another_user(&mut self, bytes: u64, figures: &mut Figures) -> Result<()> {
        for folder in ["large", "rsync/large"] {
            fs::remove_dir_all(self.cluster.dir.join(folder))?;
        }
        write_noise(&self.cluster.dir.join("other/in"), bytes / 2)?;
        rustix::fs::sync();
        let other_user = other_user::start(&self.cluster);
        // The task syncs as it writes, so that its own backlog doesn't count as the transfers'.
        let line = "(echo; cat in) | dd of=out bs=1M iflag=fullblock oflag=dsync status=none";
        self.fairq(&["run", "--upload", "other", "--collect", "out", "-c", line]).await?;
        let timings = other_user.finish().await?;
        ensure!(timings.failures == 0, "the other user's commands failed");
        figures.add("job during transfers, p99 ms", timings.p99_ms()[0]);
        Ok(())
    }

    async fn array(&mut self, tasks: u64, figures: &mut Figures) -> Result<()> {
        write_noise(&self.cluster.dir.join("array/data"), 4 * MIB)?;
        let request = op::Store { user: Some(USER.into()) };
        let before = self.cluster.client.call(&request).await?;
        let job = ["run", "--upload", "array", "--array", &format!("1-{tasks}"), "--", "test", "-s", "data"];
        let ms = self.fairq(&job).await?;
        let after = self.cluster.client.call(&request).await?;
        let fetches = (after.sent - before.sent) as f64 / (after.received - before.received) as f64;
        figures.add("fetches of an array's snapshot by each worker", fetches / (self.daemons.len() - 1) as f64);
        figures.add("array on a snapshot of 4 MiB, tasks/s", tasks as f64 / ms * 1000.0);
        Ok(())
    }

    async fn upload(&mut self, folder: &str) -> Result<f64> {
        self.fairq(&["submit", "--queue", "paused", "--upload", folder, "--", "true"]).await
    }

    async fn fairq(&mut self, arguments: &[&str]) -> Result<f64> {
        let mut command = self.cluster.launcher.command(&[], arguments);
        command.env("USER", USER).env("XDG_STATE_HOME", self.cluster.dir.join("state"));
        let sample = |pid| {
            let daemons = self.daemons.iter().zip(&self.idle_mib);
            let grown = daemons.filter_map(|(daemon, idle)| Some(usage::tree_mib(daemon.pid()).ok()? - idle));
            self.growth_mib = grown.chain(usage::peak_mib(pid)).fold(self.growth_mib, f64::max);
        };
        time(command, sample).await
    }

    async fn rsync(&self, from: &str, to: &str) -> Result<f64> {
        let mut command = Command::new("rsync");
        command.args(["--archive", from, to]).current_dir(&self.cluster.dir);
        time(command, |_| ()).await
    }

    fn compare_and_remove(&self, folder: &str) -> Result<()> {
        let same = Command::new("diff").args(["-rq", folder, "back"]).current_dir(&self.cluster.dir).status()?;
        ensure!(same.success(), "what came back differs from {folder}");
        Ok(fs::remove_dir_all(self.cluster.dir.join("back"))?)
    }
}

/// Gives the command's ms. No command pays for what an earlier one left unwritten.
async fn time(command: Command, mut sample: impl FnMut(u32)) -> Result<f64> {
    rustix::fs::sync();
    let (mut command, began) = (tokio::process::Command::from(command), Instant::now());
    let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let (pid, mut output) = (child.id().context("it has no id")?, std::pin::pin!(child.wait_with_output()));
    loop {
        if let Ok(output) = tokio::time::timeout(SAMPLE_EVERY, &mut output).await {
            let (ms, output) = (ms_since(began), output?);
            ensure!(output.status.success(), "a transfer failed: {}", String::from_utf8_lossy(&output.stderr));
            return Ok(ms);
        }
        sample(pid);
    }
}

async fn start_rsync(dir: &Path) -> Result<(Process, String)> {
    let (port, folder) = (TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(), dir.join("rsync"));
    fs::create_dir(&folder)?;
    // A daemon of root's would step down to an account that can't write here.
    let account = if rustix::process::geteuid().is_root() { "uid = 0\ngid = 0\n" } else { "" };
    let settings = "address = 127.0.0.1\nuse chroot = no\nreverse lookup = no\nlog file = /dev/null\nread only = no\n";
    fs::write(
        dir.join("rsyncd.conf"),
        format!("port = {port}\n{account}{settings}[m]\npath = {}\n", folder.display()),
    )?;
    let mut command = Command::new("rsync");
    command.args(["--daemon", "--no-detach", "--config=rsyncd.conf"]).current_dir(dir).stdin(Stdio::null());
    let daemon = Process::spawn_logged(&mut command, &dir.join("rsync.log"))?;
    wait_until("rsync listens", async || Ok(TcpStream::connect(("127.0.0.1", port)).is_ok())).await?;
    Ok((daemon, format!("rsync://127.0.0.1:{port}/m")))
}

fn write_noise(path: &Path, bytes: u64) -> Result<()> {
    fs::create_dir_all(path.parent().context("it has no folder")?)?;
    let (mut file, mut piece) = (File::create(path)?, vec![0; bytes.min(MIB) as usize]);
    for offset in (0..bytes).step_by(MIB as usize) {
        fastrand::fill(&mut piece);
        file.write_all(&piece[..(bytes - offset).min(MIB) as usize])?;
    }
    Ok(())
}
