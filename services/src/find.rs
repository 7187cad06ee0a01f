//! Where the servers' programs are.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use rustix::fs::{Access, access};

/// Directories, written like `PATH`, to search in place of the usual ones.
pub const PATH_VARIABLE: &str = "FAIRQ_SERVICES_PATH";

/// The directories that are searched, written like `PATH`.
pub fn search_path() -> OsString {
    if let Some(path) = env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
        return path;
    }
    let mut path = env::home_dir().unwrap_or_default().join(".local/share/fairq/services/bin").into_os_string();
    // Debian's rabbitmq-server on PATH is a wrapper that switches to the system's own account and data.
    path.push(":/usr/lib/rabbitmq/bin:");
    path.push(env::var_os("PATH").unwrap_or_default());
    path
}

/// The first of `names` in the first directory that has one.
pub fn program(names: &[&str]) -> Result<PathBuf> {
    env::split_paths(&search_path())
        .filter(|dir| dir.is_absolute())
        .flat_map(|dir| names.iter().map(move |name| dir.join(name)))
        .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok())
        .ok_or_else(|| {
            anyhow!(
                "{} is not installed; name its directory in {PATH_VARIABLE}, or install both servers:\n  \
                 with root     apt-get install rabbitmq-server redis-server\n  \
                 without root  micromamba create -p ~/.local/share/fairq/services -c conda-forge rabbitmq-server redis-server",
                names.join(" or ")
            )
        })
}
