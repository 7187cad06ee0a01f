//! `cp`: tar runs as an exec task, so it has the task's rights, directory and container.

use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::{fs, mem};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fairq_common::api::argument::{Argument, Command};
use fairq_common::api::op;
use fairq_common::limits;
use fairq_common::streams::console::{Greeting, Note, Record};
use tokio::sync::mpsc;

use super::exec::{end_of, running_task};
use crate::console::{Ending, converse};
use crate::output::{escape, note};
use crate::session::{JobName, Session};

const PACK: &str = r#"cd -- "$1" && exec tar -cf - "./$2""#;
/// A new name is given only to a whole copy.
const UNPACK: &str = r#"[ "$2" != . ] || [ -d "$1" ] || mkdir -- "$1" || exit
[ ! -d "$1" ] || exec tar -xof - -C "$1"
t=$(mktemp -d "$(dirname -- "$1")/.fairq-XXXXXX") && trap 'rm -rf "$t"' EXIT && tar -xof - -C "$t" && mv -- "$t/$2" "$1""#;

#[derive(clap::Args)]
#[command(after_help = "A folder is copied with all that it holds. The task needs sh and tar.\n\n\
    Examples:\n  fairq cp 17:out/model.pt .\n  fairq cp config.yaml 17:")]
pub struct Args {
    /// A path here, or JOB:PATH, which starts at the task's directory
    source: String,
    /// The other of the two; the source goes into it if it is a folder
    target: String,
    /// The task of an array, or the member of a gang [default: the first of a gang]
    #[arg(long, value_name = "N")]
    task: Option<u64>,
}

type Work = Box<dyn FnOnce(mpsc::Sender<Record>, mpsc::Receiver<Vec<u8>>) -> Result<Option<Draft>> + Send>;

/// What has come from a task. It takes its place once tar has said that it is whole.
struct Draft {
    _folder: tempfile::TempDir,
    copy: PathBuf,
    target: PathBuf,
}

pub async fn run(Args { source, target, task }: Args, session: &Session<'_>) -> Result<()> {
    let (job, words, work): (_, [String; 3], Work) = match (in_job(&source), in_job(&target)) {
        (Some((job, path)), None) => {
            let (name, path, target) = (own_name(path), Path::new(path), PathBuf::from(&target));
            let (folder, name) = path.parent().zip(name).unwrap_or((path, ".".as_ref()));
            let (folder, name) = (Path::new(".").join(folder).display().to_string(), name.display().to_string());
            (job, [PACK.into(), folder, name.clone()], Box::new(move |_, output| unpack(output, &name, &target)))
        }
        (None, Some((job, path))) => {
            let real = fs::canonicalize(&source).with_context(|| format!("can't read {source}"))?;
            let name = own_name(&source).map_or(".".into(), |name| name.display().to_string());
            (
                job,
                [UNPACK.into(), path.into(), name.clone()],
                Box::new(move |input, _| pack(input, &real, &name).map(|()| None)),
            )
        }
        _ => bail!("one of the two must be JOB:PATH, and the other a path here; write ./ before one that has a colon"),
    };
    let job = session.id_of(&JobName(job.into())).await?;
    let [line, first, second] = &words;
    let command = Command::parse("command", &["sh", "-c", line, "fairq cp", first, second])?;
    let task = Some(running_task(session, job, task).await?);
    let request = op::Exec { job: job.into(), hosts: None, task, command, pty: None, stdin: Some(true) };
    let (streams, started) = tokio::try_join!(session.streams(), session.call(&request))?;
    let task = started.tasks.first().context("no task was started")?.task;

    let ((typed, mut input), (output, mut records), (passed, archive)) =
        (mpsc::channel(1), mpsc::channel(1), mpsc::channel(1));
    let local = async { tokio::task::spawn_blocking(move || work(typed, archive)).await? };
    let remote =
        async move { anyhow::Ok(converse(streams, (job, task), Greeting::default(), &mut input, &output).await) };
    let sort = async move {
        while let Some(record) = records.recv().await {
            match record {
                Record::Bytes(bytes) => _ = passed.send(bytes).await,
                Record::Stderr(text) => String::from_utf8_lossy(&text).lines().for_each(|line| note(escape(line))),
                Record::Note(_) => {}
            }
        }
        Ok(())
    };
    let failed = || format!("can't copy {source} to {target}");
    let (draft, ending, ()) = tokio::try_join!(local, remote, sort).with_context(failed)?;
    match ending {
        Ok(Ending::Exit(Some(0))) => draft.map_or(Ok(()), |it| merge(&it.copy, &it.target)).with_context(failed),
        Ok(Ending::Exit(Some(_))) => Err(anyhow!(failed())),
        _ => Err(anyhow!(
            "{}: {}",
            failed(),
            end_of(session, job, task).await?.reason.map_or("the stream was cut".into(), |it| it.to_string())
        )),
    }
}

/// As for cp, `tree/.` has none, and stands for what the folder holds.
fn own_name(path: &str) -> Option<&OsStr> {
    Path::new(path).file_name().filter(|_| !path.trim_end_matches('/').ends_with("/."))
}

/// The job and the path of `JOB:PATH`.
fn in_job(place: &str) -> Option<(&str, &str)> {
    let (job, path) = place.split_once(':').filter(|(job, _)| !job.is_empty() && !job.contains('/'))?;
    Some((job, if path.is_empty() { "." } else { path }))
}

/// If the task stops reading, it says why itself.
fn pack(input: mpsc::Sender<Record>, path: &Path, name: &str) -> Result<()> {
    let mut archive = tar::Builder::new(BufWriter::with_capacity(limits::FRAME_BYTES / 2, Sent(input.clone())));
    archive.follow_symlinks(false);
    let packed =
        if path.is_dir() { archive.append_dir_all(name, path) } else { archive.append_path_with_name(path, name) };
    // Dropping the builder would end the archive as if it were whole.
    let mut archive = mem::ManuallyDrop::new(archive);
    match packed.and_then(|()| archive.finish()).and_then(|()| archive.get_mut().flush()) {
        Err(error) if !input.is_closed() => Err(error.into()),
        _ => input.blocking_send(Record::Note(Note::InputEnds)).or(Ok(())),
    }
}

/// It takes only what was asked for, and writes nothing outside the target.
fn unpack(output: mpsc::Receiver<Vec<u8>>, name: &str, target: &Path) -> Result<Option<Draft>> {
    let parent = if target.is_dir() { target } else { target.parent().filter(|it| *it != "").unwrap_or(".".as_ref()) };
    let draft = tempfile::Builder::new().prefix(".fairq-").tempdir_in(parent);
    let draft = draft.with_context(|| format!("can't write to {}", parent.display()))?;
    let mut archive = tar::Archive::new(Received(output, io::Cursor::default()));
    let mut has_any = false;
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let top = path.components().find(|part| *part != Component::CurDir);
        ensure!(
            name == "." || top == Some(Component::Normal(OsStr::new(name))),
            "the task sent {}",
            escape(&path.to_string_lossy())
        );
        ensure!(entry.unpack_in(draft.path())?, "the task sent {}", escape(&path.to_string_lossy()));
        has_any = true;
    }
    let target = if target.is_dir() { target.join(name) } else { target.into() };
    Ok(has_any.then(|| Draft { copy: draft.path().join(name), target, _folder: draft }))
}

/// Moves a file into place, or what a folder holds into the folder that is there.
fn merge(from: &Path, to: &Path) -> Result<()> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    if is_folder(from) && (is_folder(to) || from.as_os_str().as_encoded_bytes().ends_with(b"/.")) {
        fs::create_dir_all(to)?;
        return fs::read_dir(from)?.try_for_each(|entry| {
            entry.map_err(Into::into).and_then(|it| merge(&it.path(), &to.join(it.file_name())))
        });
    }
    fs::rename(from, to).with_context(|| format!("can't write {}", to.display()))
}

struct Sent(mpsc::Sender<Record>);

impl Write for Sent {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(limits::FRAME_BYTES);
        self.0
            .blocking_send(Record::Bytes(bytes[..length].into()))
            .map_or(Err(io::ErrorKind::BrokenPipe.into()), |()| Ok(length))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Received(mpsc::Receiver<Vec<u8>>, io::Cursor<Vec<u8>>);

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.1.position() == self.1.get_ref().len() as u64
            && let Some(bytes) = self.0.blocking_recv()
        {
            self.1 = io::Cursor::new(bytes);
        }
        self.1.read(buffer)
    }
}
