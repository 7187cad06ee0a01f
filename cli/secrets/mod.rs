//! Passwords and certificates, which are made once and then kept.

mod address;
mod authority;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use ring::rand::{SystemRandom, generate};

pub use self::address::{Address, with_account};
pub use self::authority::Authority;

/// A folder that only its owner can enter.
pub struct Vault(PathBuf);

impl Vault {
    pub fn open(dir: &Path) -> Result<Self> {
        // Closing a folder that has other uses, such as /etc, would do harm. Volumes are empty folders.
        let entries: Vec<_> = fs::read_dir(dir).into_iter().flatten().flatten().collect();
        let is_ours = entries.iter().any(|entry| entry.file_name().to_string_lossy().starts_with("authority."));
        let is_new = entries.iter().all(|entry| fs::read_dir(entry.path()).is_ok_and(|mut all| all.next().is_none()));
        ensure!(is_ours || is_new, "{} holds other files; give the secrets a directory of their own", dir.display());
        make_folder(dir, 0o700).map(|()| Self(dir.into()))
    }

    pub fn password(&self, name: &str) -> Result<String> {
        Ok(self.keep(&format!("{name}.password"), new_password)?.trim().into())
    }

    pub fn secret_key(&self) -> Result<String> {
        secret_key(&self.0.join("secret.key"))
    }

    fn keep(&self, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
        keep(&self.0.join(name), make)
    }
}

/// The key that seals users' secrets, which is made if the file is not there.
pub fn secret_key(path: &Path) -> Result<String> {
    keep(path, || Ok(format!("{}{}\n", new_password()?, new_password()?)))
}

/// What the file holds, or else what `make` gives, which it holds from then on.
fn keep(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let text = make()?;
            write(path, &text, 0o600).map(|()| text)
        }
        stored => {
            let text = stored.with_context(|| format!("can't read {}", path.display()))?;
            ensure!(!text.trim().is_empty(), "{} is empty; delete it to have a new one made", path.display());
            Ok(text)
        }
    }
}

/// 128 bits, in characters that need no quoting anywhere.
pub fn new_password() -> Result<String> {
    let random = generate(&SystemRandom::new()).map_err(|_| anyhow!("the system gives no random numbers"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(random.expose())))
}

/// Also sets the mode of a folder that is there already, as a volume is.
pub fn make_folder(dir: &Path, mode: u32) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(mode).create(dir);
    made.and_then(|()| fs::set_permissions(dir, Permissions::from_mode(mode)))
        .with_context(|| format!("can't prepare {}", dir.display()))
}

/// Replaces a file in one step, since a running server may be reading it.
pub fn write(path: &Path, text: &str, mode: u32) -> Result<()> {
    let draft = path.with_added_extension("new");
    let replace = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    replace().with_context(|| format!("can't write {}", path.display()))
}
