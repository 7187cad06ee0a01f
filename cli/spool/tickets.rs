//! One small file for each job that has no results yet, in the spool's hidden `.fairq` folder.
//!
//! They are not kept in `NAME.out`, which some simulators empty when they start.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fairq_common::{JobId, json};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub path: String,
    /// New for each run of a file, so that it can be run again.
    pub key: String,
    /// `None` until the job is known to be accepted.
    pub id: Option<JobId>,
}

pub struct Tickets {
    dir: PathBuf,
    by_path: BTreeMap<String, Ticket>,
    _lock: File,
}

impl Tickets {
    pub fn open(root: &Path) -> Result<Self> {
        let dir = root.join(".fairq");
        match fs::create_dir(&dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other?,
        }
        let lock = File::options().append(true).create(true).open(dir.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another fairq spool is watching it"),
            other => other?,
        }
        let mut by_path = BTreeMap::new();
        for entry in fs::read_dir(&dir)? {
            let file = entry?.path();
            if file.extension().is_some_and(|extension| extension == "json") {
                let ticket: Ticket = serde_json::from_slice(&fs::read(&file)?)
                    .with_context(|| format!("{} is damaged; deleting it runs its file again", file.display()))?;
                by_path.insert(ticket.path.clone(), ticket);
            }
        }
        Ok(Self { dir, by_path, _lock: lock })
    }

    /// An unmounted share looks like a folder whose files were all deleted.
    pub fn check_present(&self) -> Result<()> {
        let lock = self.dir.join("lock");
        fs::metadata(&lock).map(drop).with_context(|| format!("the spool folder is away: {}", lock.display()))
    }

    pub fn has(&self, path: &str) -> bool {
        self.by_path.contains_key(path)
    }

    /// The tickets in the order in which their jobs were submitted.
    pub fn in_order(&self) -> Vec<Ticket> {
        let mut tickets: Vec<_> = self.by_path.values().cloned().collect();
        tickets.sort_by_key(|ticket| ticket.id.unwrap_or(JobId::MAX));
        tickets
    }

    pub fn add(&mut self, path: &str) -> Result<Ticket> {
        let ticket = Ticket { path: path.into(), key: format!("spool-{:032x}", fastrand::u128(..)), id: None };
        self.store(ticket.clone()).map(|()| ticket)
    }

    pub fn mark_accepted(&mut self, ticket: &Ticket, id: JobId) -> Result<()> {
        self.store(Ticket { id: Some(id), ..ticket.clone() })
    }

    pub fn remove(&mut self, ticket: &Ticket) -> Result<()> {
        let file = self.file(ticket);
        match fs::remove_file(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.with_context(|| format!("can't remove {}", file.display()))?,
        }
        self.by_path.remove(&ticket.path);
        Ok(())
    }

    fn store(&mut self, ticket: Ticket) -> Result<()> {
        let write = || {
            let draft = self.dir.join("draft");
            let mut file = File::create(&draft)?;
            file.write_all(&json::to_bytes(&ticket))?;
            file.sync_all()?;
            fs::rename(draft, self.file(&ticket))?;
            File::open(&self.dir)?.sync_all()
        };
        write().with_context(|| format!("can't write to {}", self.dir.display()))?;
        self.by_path.insert(ticket.path.clone(), ticket);
        Ok(())
    }

    fn file(&self, ticket: &Ticket) -> PathBuf {
        self.dir.join(format!("{}.json", ticket.key.replace('/', "_")))
    }
}
