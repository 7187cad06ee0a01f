//! Tells people and programs how to reach a running `fairq dev`.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use fairq_common::{Endpoint, endpoint, text};

use super::processes::Processes;
use crate::output::print_line;

const LINK_LIFE: Duration = Duration::from_secs(30 * 86_400);
const LOGGED_LINK_LIFE: Duration = Duration::from_secs(600);

/// Other commands find the cluster for as long as this lives.
pub struct Announcement {
    _locked: Option<File>,
}

impl Announcement {
    pub fn publish(dir: &Path, processes: &Processes, dashboard: Option<String>) -> Result<Self> {
        let (url, namespace) = (processes.amqp_url(), processes.endpoint.namespace());
        let env_file = dir.join("env");
        let variables = format!("export FAIRQ_AMQP={url}\nexport FAIRQ_NAMESPACE={namespace}\n");
        open_private(&env_file).and_then(|file| replace(&file, &variables)).context(env_file.display().to_string())?;

        let settings = toml::to_string(&processes.settings)?;
        let locked = claim(&endpoint::dev_file(), &settings).context(endpoint::dev_file().display().to_string())?;

        let is_found =
            Endpoint::find(None, None).is_ok_and(|found| format!("{found:?}") == format!("{:?}", processes.endpoint));
        let source = format!(". '{}'", env_file.display());
        let first = match is_found {
            true => String::new(),
            false => format!("{source}    # or your commands would reach another cluster\n  "),
        };
        // A log is read by more people than a terminal is.
        let url = if io::stdout().is_terminal() {
            url
        } else {
            format!("{}, with the password in that file", processes.endpoint)
        };
        let others = match processes.settings.public_amqp {
            Some(_) => "\n  fairq accounts add-user NAME\n  fairq accounts add-host NAME",
            None => "",
        };
        let dashboard =
            dashboard.map(|url| dashboard_lines(dir, &url, &processes.endpoint)).transpose()?.unwrap_or_default();
        print_line(format_args!(
            "fairq is ready, with {}. In another terminal:\n\n  {first}fairq run -- hostname{others}\n\n{dashboard}\
             Other AMQP clients publish to the exchange {namespace:?} with the routing key \"submit\".\n  \
             Variables  {source}\n  Broker     {url}\n  Refusals   fairq jobs --rejected\n  Logs       {}\n\n\
             Ctrl-C stops everything.",
            text::count(processes.worker_names.len() as u64, "worker"),
            dir.display(),
        ))?;
        Ok(Self { _locked: locked })
    }
}

/// A link that logs in is as good as the password, so one that goes to a log is short-lived.
fn dashboard_lines(dir: &Path, url: &str, endpoint: &Endpoint) -> Result<String> {
    if !["http://127.", "http://[::1]"].iter().any(|loopback| url.starts_with(loopback)) {
        return Ok(format!("The dashboard is at {url}. Log in with a broker account.\n\n"));
    }
    let (link, file) = (fairq_web::login_link(url, endpoint, LINK_LIFE), dir.join("dashboard"));
    open_private(&file).and_then(|file| replace(&file, &format!("{link}\n"))).context(file.display().to_string())?;
    if io::stdout().is_terminal() {
        return Ok(format!("This link opens the dashboard, and logs you in:\n\n  {link}\n\n"));
    }
    let (link, file) = (fairq_web::login_link(url, endpoint, LOGGED_LINK_LIFE), file.display());
    Ok(format!(
        "For ten minutes this link opens the dashboard and logs you in. {file} has one that lasts.\n\n  {link}\n\n"
    ))
}

/// Locks the file and writes the settings into it. Gives `None` if another `fairq dev` has it.
fn claim(path: &Path, settings: &str) -> io::Result<Option<File>> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let file = open_private(path)?;
    // A command that looks for the cluster holds the lock for a moment too.
    for _ in 0..20 {
        if file.try_lock().is_ok() {
            return replace(&file, settings).map(|()| Some(file));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(None)
}

fn open_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

fn replace(mut file: &File, text: &str) -> io::Result<()> {
    file.set_len(0)?;
    file.write_all(text.as_bytes())
}
