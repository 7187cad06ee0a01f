//! A worker's state directory.
//!
//! ```text
//! worker.json   its format, its identity, and how often it was started
//! lock          locked by the daemon
//! keepers/ID    a keeper's socket. It stays until none of that keeper's processes is left
//! runs/TOKEN    an allocation's records, until the scheduler has stored its result
//! files/        running tasks' scripts, large inputs, host files and container orders; spare records;
//!               links to the keepers' temporary folders
//! transfers/    the sockets by which keepers reach the file store and the broker, and those of containers
//! cache/        blobs of the file store, under a digest of their user and their own digest
//! logs/         JOB.TASK.ATTEMPT.TOKEN.stdout, and .stderr
//! scratch/      JOB.TASK.ATTEMPT.TOKEN
//! ```
//!
//! Records are not synced: they outlive any process, but a power cut may lose the latest.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, bail};
use fairq_common::protocol::{Incarnation, Token};
use fairq_common::{JobId, endpoint};
use serde::{Deserialize, Serialize};

use crate::clock::{self, ms};
use crate::trees;
use crate::wire::{self, Record};

const FORMAT: u32 = 1;
/// The extension of [`StateDir::shared_script_file`].
pub const SHARED_SCRIPT: &str = "shared";
/// The daemon's sockets in `transfers/`.
pub const STORE_SOCKET: &str = "store";
pub const TASKS_SOCKET: &str = "tasks";

#[derive(Clone, Debug)]
pub struct StateDir(pub PathBuf);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Identity {
    format: u32,
    home: Token,
    starts: u64,
}

impl StateDir {
    /// `is_shared` if tasks run under other accounts, which can't enter root's home.
    pub fn default_path(namespace: &str, worker: &str, is_shared: bool) -> PathBuf {
        let folder = |name: &str| match name.replace('%', "%25").replace('/', "%2F") {
            dots if dots.starts_with('.') => dots.replacen('.', "%2E", 1),
            name => name,
        };
        let base = if is_shared { "/var/lib/fairq".into() } else { endpoint::state_dir() };
        base.join("workers").join(folder(namespace)).join(folder(worker))
    }

    /// Makes and locks the directory, and counts a start. The lock lasts as long as the file.
    pub fn open(path: &Path) -> anyhow::Result<(Self, File, Incarnation)> {
        let open = || {
            make_private(path)?;
            let state = Self(path.canonicalize()?);
            let lock = state.lock()?;
            let incarnation = state.count_start()?;
            for folder in [state.keepers(), state.runs(), state.files(), state.logs(), state.scratch()] {
                make_private(&folder).with_context(|| folder.display().to_string())?;
            }
            anyhow::Ok((state, lock, incarnation))
        };
        open().with_context(|| format!("can't use the state directory {}", path.display()))
    }

    /// Like [`Self::open`], for tasks under other accounts. They can reach their own scratch and
    /// files by name, but list nothing and open nothing else.
    pub fn open_shared(path: &Path) -> anyhow::Result<(Self, File, Incarnation)> {
        // If this fails, `open` says why.
        let _ = path.parent().map(|parent| DirBuilder::new().recursive(true).mode(0o755).create(parent));
        let opened = Self::open(path)?;
        opened.0.share().with_context(|| format!("--run-as: can't use the state directory {}", path.display()))?;
        Ok(opened)
    }

    fn share(&self) -> anyhow::Result<()> {
        if fs::metadata(&self.0)?.uid() != 0 {
            bail!("it must belong to root");
        }
        for folder in self.0.ancestors().skip(1) {
            if fs::metadata(folder)?.mode() & 0o001 == 0 {
                bail!(
                    "other accounts can't enter {}, so tasks couldn't reach their scratch; choose another --state-dir",
                    folder.display()
                );
            }
        }
        // An earlier worker, or someone's hand, may have left these open.
        let own = ["worker.json", "lock", "keepers.log"].map(|name| self.0.join(name));
        let old_scratch = fs::read_dir(self.scratch())?.flatten().map(|entry| entry.path());
        for path in own.into_iter().chain([self.keepers(), self.runs(), self.logs()]).chain(old_scratch) {
            if let Ok(found) = fs::symlink_metadata(&path)
                && found.uid() == 0
                && !found.is_symlink()
            {
                fs::set_permissions(path, Permissions::from_mode(found.mode() & 0o700))?;
            }
        }
        Ok([self.0.clone(), self.files(), self.scratch()].iter().try_for_each(|folder| allow_traversal(folder))?)
    }

    fn lock(&self) -> anyhow::Result<File> {
        let file = private_file().append(true).open(self.0.join("lock"))?;
        // A daemon that has just been killed may take a moment to let go.
        let deadline = clock::now() + ms(2000);
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) if clock::now() < deadline => thread::sleep(ms(20)),
                Err(TryLockError::WouldBlock) => {
                    bail!("another worker is already running in it; give each its own --name or --state-dir")
                }
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }

    fn count_start(&self) -> anyhow::Result<Incarnation> {
        let path = self.0.join("worker.json");
        let mut identity = match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).context("worker.json is damaged; delete it to start anew")?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                // Old logs and scratch are deleted, so they must not be somebody else's.
                let has_files = |folder: &PathBuf| fs::read_dir(folder).is_ok_and(|mut all| all.next().is_some());
                if let Some(folder) = [self.logs(), self.scratch()].into_iter().find(has_files)
                    && !self.keepers().exists()
                {
                    bail!("{} holds files that no worker made; choose an empty directory", folder.display());
                }
                Identity { format: FORMAT, home: random_token(), starts: 0 }
            }
            Err(error) => return Err(error.into()),
        };
        if identity.format != FORMAT {
            bail!("it has format {}, and this version of fairq reads format {FORMAT}", identity.format);
        }
        identity.starts += 1;
        let draft = path.with_extension("new");
        let mut file = private_file().write(true).truncate(true).open(&draft)?;
        file.write_all(&wire::line(&identity))?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        Ok(Incarnation { home: identity.home, count: identity.starts, id: random_token() })
    }

    pub fn keepers(&self) -> PathBuf {
        self.0.join("keepers")
    }

    pub fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    pub fn files(&self) -> PathBuf {
        self.0.join("files")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn scratch(&self) -> PathBuf {
        self.0.join("scratch")
    }

    pub fn socket(&self, keeper: Token) -> PathBuf {
        self.keepers().join(keeper.to_string())
    }

    /// Binds or connects by a path that fits a socket's 108 bytes, however deep the directory is.
    pub fn with_socket<T>(&self, keeper: Token, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(self.keepers())?;
        act(&format!("/proc/self/fd/{}/{keeper}", folder.as_raw_fd()))
    }

    pub fn transfers(&self) -> PathBuf {
        self.0.join("transfers")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// Like [`Self::with_socket`], for one in `transfers/`.
    pub fn with_relay_socket<T>(&self, name: &str, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let folder = in_folder(&self.transfers().join(name), || File::open(self.transfers()))?;
        act(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).as_ref())
    }

    /// The `FAIRQ_SOCKET` of a keeper's container. Only its mount leads there.
    pub fn container_socket(&self, keeper: Token) -> PathBuf {
        self.transfers().join(keeper.to_string())
    }

    pub fn script_file(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.script"))
    }

    /// The daemon's one copy of a large script, to which its keepers link.
    pub fn shared_script_file(&self, name: Token) -> PathBuf {
        self.files().join(format!("{name}.{SHARED_SCRIPT}"))
    }

    pub fn input_file(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.input"))
    }

    pub fn host_file(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.hosts"))
    }

    pub fn order_file(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.container"))
    }

    /// It leads to the keeper's temporary folder, so that the daemon finds that if the keeper dies.
    pub fn temporary_link(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.tmp"))
    }

    pub fn remove_temporary_folder(&self, keeper: Token) {
        let link = self.temporary_link(keeper);
        let _ = fs::read_link(&link).and_then(|folder| trees::remove(&folder));
        let _ = fs::remove_file(link);
    }

    pub fn record_file(&self, token: Token) -> PathBuf {
        self.runs().join(token.to_string())
    }

    fn spare_record_file(&self, keeper: Token) -> PathBuf {
        self.files().join(format!("{keeper}.blank"))
    }

    /// Records that none of a keeper's processes is left.
    pub fn remove_keeper(&self, keeper: Token) {
        self.remove_temporary_folder(keeper);
        let files =
            [self.script_file(keeper), self.input_file(keeper), self.host_file(keeper), self.order_file(keeper)];
        for path in files.into_iter().chain([
            self.spare_record_file(keeper),
            self.container_socket(keeper),
            self.socket(keeper),
        ]) {
            let _ = fs::remove_file(path);
        }
    }

    pub fn store(&self, record: &Record) -> io::Result<()> {
        self.append(record.report.token, &fairq_common::json::to_bytes(record))
    }

    /// Stores a record's JSON after the earlier ones, so that a write that is cut short leaves those.
    pub fn append(&self, token: Token, record: &[u8]) -> io::Result<()> {
        let path = self.record_file(token);
        in_folder(&path, || File::options().create(true).append(true).open(&path))?.write_all(&[b"\n", record].concat())
    }

    /// Making a file takes far longer than filling and renaming one, so a keeper makes the next
    /// while no result is waiting for it.
    pub fn make_spare_record(&self, keeper: Token) -> Option<File> {
        private_file().write(true).truncate(true).open(self.spare_record_file(keeper)).ok()
    }

    /// Like [`Self::append`], in a file of [`Self::make_spare_record`].
    pub fn store_in(&self, mut spare: File, keeper: Token, token: Token, record: &[u8]) -> io::Result<()> {
        spare.write_all(record)?;
        fs::rename(self.spare_record_file(keeper), self.record_file(token))
    }

    pub fn has_record(&self, token: Token) -> bool {
        self.record_file(token).exists()
    }

    /// The latest whole record of an allocation.
    pub fn record(&self, token: Token) -> Option<Record> {
        let bytes = fs::read(self.record_file(token)).ok()?;
        bytes.rsplit(|byte| *byte == b'\n').find_map(|line| serde_json::from_slice(line).ok())
    }
}

/// The name of an attempt's scratch directory, and the stem of its logs.
pub fn attempt_name(job: JobId, task: u64, attempt: u32, token: Token) -> String {
    format!("{job}.{task}.{attempt}.{token}")
}

/// The allocation or keeper that a log or a scratch directory is named for.
pub fn owner_of(name: &str) -> Option<Token> {
    parse_token(name.split('.').nth(3)?)
}

pub fn parse_token(text: &str) -> Option<Token> {
    u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Token)
}

/// The tokens that name the entries of `keepers/` or `runs/`.
pub fn tokens_in(folder: &Path) -> anyhow::Result<Vec<Token>> {
    let entries = fs::read_dir(folder).with_context(|| format!("can't read {}", folder.display()))?;
    Ok(entries.flatten().filter_map(|entry| parse_token(entry.file_name().to_str()?)).collect())
}

pub fn random_token() -> Token {
    Token(RandomState::new().hash_one(clock::now()))
}

/// Creates `path`, first restoring its folder if someone has deleted that to free space.
pub fn in_folder<T>(path: &Path, create: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match (create(), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == io::ErrorKind::NotFound => {
            make_private(folder).and_then(|()| create())
        }
        (result, _) => result,
    }
}

/// Starts the retention of a log or a scratch directory from now.
pub fn touch(path: &Path) {
    let now = rustix::fs::Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let times = rustix::fs::Timestamps { last_access: now, last_modification: now };
    let _ = rustix::fs::utimensat(rustix::fs::CWD, path, &times, rustix::fs::AtFlags::SYMLINK_NOFOLLOW);
}

/// Lets other accounts reach the entries of a folder that they know by name.
pub fn allow_traversal(folder: &Path) -> io::Result<()> {
    fs::set_permissions(folder, Permissions::from_mode(0o711))
}

/// Options that create a file which only its owner can open.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.create(true).mode(0o600);
    options
}

fn make_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

#[cfg(test)]
mod tests {
    use fairq_common::protocol::Report;

    use super::*;

    fn refusal(path: &Path) -> String {
        format!("{:#}", StateDir::open(path).unwrap_err())
    }

    #[test]
    fn each_start_keeps_the_home_and_is_a_new_incarnation() {
        let dir = tempfile::tempdir().unwrap();
        let start = || StateDir::open(dir.path()).unwrap().2;
        let (first, second) = (start(), start());
        assert_eq!((first.home, first.count, second.count), (second.home, 1, 2));
        assert_ne!(first.id, second.id);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("worker.json"), r#"{"format": 2}"#).unwrap();
        assert!(refusal(dir.path()).contains("it has format 2"));
    }

    #[test]
    fn somebody_elses_scratch_is_not_taken_over() {
        let dir = tempfile::tempdir().unwrap();
        fs::create_dir_all(dir.path().join("scratch/thesis")).unwrap();
        assert!(refusal(dir.path()).contains("files that no worker made"));
    }

    #[test]
    fn a_torn_record_costs_only_itself() {
        let dir = tempfile::tempdir().unwrap();
        let (state, ..) = StateDir::open(dir.path()).unwrap();
        let store = |revision| {
            let report = Report { token: Token(7), revision, ..Report::default() };
            let record = Record {
                inside: None,
                keeper: Token(1),
                serial: Default::default(),
                booking: Default::default(),
                report,
            };
            state.store(&record).unwrap();
        };
        store(1);
        let mut file = File::options().append(true).open(state.runs().join(Token(7).to_string())).unwrap();
        file.write_all(b"\n{\"keeper\":1,\"ser").unwrap();
        assert_eq!(state.record(Token(7)).unwrap().report.revision, 1);
        store(3);
        assert_eq!(state.record(Token(7)).unwrap().report.revision, 3);
    }

    #[test]
    fn a_name_never_leaves_its_folder() {
        assert!(StateDir::default_path("..", "../a/b", false).ends_with("workers/%2E./%2E.%2Fa%2Fb"));
    }
}
